"""SmolLM2's real layers, on hidden states recorded from text."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama import modeling_llama as llama

import skinny_kernels as sk
from skinny_kernels.runtime.plans import force

from ..conftest import SMOLLM2
from ..support import paths
from .decoding import step_by_step

pytestmark = pytest.mark.slow
LAYERS = (0, 11, 29)  # layer 11 makes the largest activations, and layer 29 is given them
TEXT = (
    "A graphics card spends most of a decoding step waiting for memory, because every weight has to be read "
    "once for each new token, however few rows the batch has. The arithmetic is nearly free."
)


@pytest.fixture(scope="module")
def recording(request):
    """Kept in pytest's cache, so that a machine without the Hub can be given the file."""
    file = request.config.cache.mkdir("smollm2") / "layers.pt"
    if not file.exists():
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16, use_kernels=False)
        with torch.no_grad():
            states = model(
                **AutoTokenizer.from_pretrained(SMOLLM2)(TEXT, return_tensors="pt"), output_hidden_states=True
            )
        layers = {i: (model.model.layers[i].state_dict(), states.hidden_states[i]) for i in LAYERS}
        aside = file.with_suffix(f".{id(model)}")
        torch.save({"config": model.config.to_dict(), "layers": layers}, aside)
        aside.replace(file)
    return torch.load(file)


@pytest.fixture(params=LAYERS)
def layer_and_input(request, recording):
    config = LlamaConfig.from_dict(recording["config"], attn_implementation="sdpa")
    state, hidden = recording["layers"][request.param]
    layer = llama.LlamaDecoderLayer(config, 0).bfloat16().requires_grad_(False).eval()
    layer.load_state_dict(state)
    return layer, hidden


def rotation(layer, hidden):
    positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
    return llama.LlamaRotaryEmbedding(layer.self_attn.config).to(hidden.device)(hidden, positions)


def forward(layer, hidden):
    return layer(hidden, attention_mask=None, position_embeddings=rotation(layer, hidden)).float()


def error(result, exact):
    """Relative, and per token, so that the first token's huge values do not hide the others."""
    return ((result - exact).norm(dim=-1) / exact.norm(dim=-1)).square().mean().sqrt().item()


@pytest.mark.parametrize("tokens", [8, None])
def test_bf16(gpu, layer_and_input, tokens, record_property):
    layer, hidden = layer_and_input[0].to(gpu), layer_and_input[1][:, :tokens].to(gpu)
    exact, stock = forward(copy.deepcopy(layer).float(), hidden.float()), forward(layer, hidden)
    assert len(sk.accelerate(layer).swapped) == 10
    with force(vendor=False), sk.record_paths() as routes:
        ours = forward(layer, hidden)
    record_property("error over stock's", error(ours, exact) / error(stock, exact))
    assert paths(routes) == {"kernel"} and error(ours, exact) <= 1.25 * error(stock, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fused_decoding(gpu, layer_and_input, dtype, record_property):
    """A model of this one layer, in which token i stands for the hidden state of the text's token i."""
    layer, hidden = layer_and_input
    config = LlamaConfig.from_dict(layer.self_attn.config.to_dict(), num_hidden_layers=1, tie_word_embeddings=False)
    config.vocab_size, config.pad_token_id = 64, None
    stock = llama.LlamaForCausalLM(config).eval()
    stock.model.layers[0].load_state_dict(layer.state_dict())
    stock.model.embed_tokens.weight.data[1 : 1 + hidden.shape[1]] = hidden[0]
    stock.to(gpu, dtype)
    ours, tokens = copy.deepcopy(stock), torch.arange(1, 1 + (hidden.shape[1] if gpu.type == "cuda" else 9))[None]
    assert sk.accelerate(ours).unfused is None
    exact = step_by_step(copy.deepcopy(stock).float(), tokens, 1)
    theirs, mine = (error(step_by_step(model, tokens, 1), exact) for model in (stock, ours))
    record_property("error over stock's", mine / theirs)
    assert mine <= 1.25 * theirs


def fp8_forward(layer, hidden, ops):
    """The layer with every GEMM in FP8 x FP8. `ops` is the package, or its formulas."""
    attention, mlp, residual = layer.self_attn, layer.mlp, hidden.clone()

    def project(quantized, *modules):
        weight, weight_scale = ops.quantize_fp8(torch.cat([module.weight for module in modules]))
        return ops.linear(quantized[0], weight, x_scale=quantized[1], weight_scale=weight_scale)

    eps = layer.input_layernorm.variance_epsilon
    normed = ops.rms_norm_fp8(residual, layer.input_layernorm.weight, eps)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    q, k, v = (project(normed, p).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2) for p in projections)
    q, k = llama.apply_rotary_pos_emb(q, k, *rotation(layer, hidden))
    mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    out = project(ops.quantize_fp8(mixed.transpose(1, 2).flatten(2)), attention.o_proj)
    normed = ops.rms_norm_fp8(out, layer.post_attention_layernorm.weight, eps, residual=residual)
    return (residual + project(ops.silu_mul_fp8(project(normed, mlp.gate_proj, mlp.up_proj)), mlp.down_proj)).float()


class Formulas:
    @staticmethod
    def quantize_fp8(x):
        dtype = sk.fp8_dtype(x.device)
        scale = x.float().abs().amax(-1, keepdim=True) / (224 if dtype == torch.float8_e4m3fnuz else 448)
        return (x / scale).to(dtype), scale

    @staticmethod
    def rms_norm_fp8(x, weight, eps, residual=None):
        h = (x if residual is None else residual.add_(x)).float()
        return Formulas.quantize_fp8(torch.nn.functional.rms_norm(h, weight.shape, weight.float(), eps))

    @staticmethod
    def silu_mul_fp8(gate_up):
        gate, up = gate_up.float().chunk(2, -1)
        return Formulas.quantize_fp8(torch.nn.functional.silu(gate) * up)

    @staticmethod
    def linear(x, weight, x_scale, weight_scale):
        return ((x.float() * x_scale) @ (weight.float() * weight_scale).t()).bfloat16()


def test_fp8(gpu, fp8, layer_and_input):
    layer, hidden = layer_and_input[0].to(gpu), layer_and_input[1][:, :16].to(gpu)
    exact = forward(copy.deepcopy(layer).float(), hidden.float())
    with force(vendor=False), sk.record_paths() as routes:
        ours = error(fp8_forward(layer, hidden, sk), exact)
    assert paths(routes) == {"kernel"}
    assert ours <= 1.25 * error(fp8_forward(layer, hidden, Formulas), exact) and ours < 0.1
