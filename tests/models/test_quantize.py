"""`accelerate(weights="fp8")`, and the layers that it makes."""

import copy
import weakref

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel, Qwen2VLVisionConfig

import skinny_kernels as sk
from skinny_kernels import layers
from skinny_kernels.models.quantize import apply
from skinny_kernels.models.quantize.linear import QuantizedLinear
from skinny_kernels.ops.quantize_weight import quantize_with_room

from ..conftest import SMOLLM2
from ..simulator.posing import pose_as
from ..support import bits
from .perplexity import perplexity
from .test_swap import ALL_SWAPPED, TOKENS, logits, ops_run, tiny


def quantised(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


def snapshot(model):
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert (tensor.dtype, tensor.shape) == (second[name].dtype, second[name].shape), name
        assert torch.equal(bits(tensor.flatten()), bits(second[name].flatten())), name


def assert_computes(model, stock):
    """`model` is as close to the fp32 result of the 16-bit model `stock` as rounding explains."""
    exact = logits(copy.deepcopy(stock).float()).cpu()
    assert (logits(model).cpu() - exact).norm() < 2 * (logits(stock).cpu() - exact).norm()


def assert_native(model):
    for module in quantised(model).values():
        weight, _, scale = module.operands()
        assert weight.dtype == sk.fp8_dtype(weight.device) and scale.dtype == torch.float32
        assert layers.is_static(module, weight) and scale is module.operands()[2]
        assert "forward" not in vars(module) and not weight.requires_grad


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gemma2"])
def test_families(gpu, family):
    model = tiny(family, gpu)
    twin = copy.deepcopy(model)
    report = sk.accelerate(model, weights="fp8")
    assert list(report.unquantised) == ["lm_head", "model.embed_tokens"] and "it is a head" in str(report)
    assert len(quantised(model)) == (8 if family == "phi3" else 14) == ops_run(model)["linear"] - 1
    assert_native(model)
    state = snapshot(model)
    for name in quantised(model):
        weight, scale = twin.get_submodule(name).weight, state[f"{name}.weight_scale"]
        assert state[f"{name}.weight"].dtype == torch.float8_e4m3fn and scale.shape == (len(weight), 1)
        real = (state[f"{name}.weight"].float() * scale).to(gpu)
        assert report.swapped[name] == "QuantizedLinear" and (real - weight).norm() < 0.035 * weight.norm()
        weight.data.copy_(real)
    assert_computes(model, twin)


def test_generate_after_a_long_prompt(gpu):
    model = tiny(device=gpu)
    sk.accelerate(model, weights="fp8")
    with sk.record_paths() as routes:
        output = model.generate(TOKENS.repeat(1, 14).to(gpu), max_new_tokens=2, min_new_tokens=2, do_sample=False)
    assert output.shape == (1, 72) and {route.path for route in routes} == {"kernel", "vendor"}


def test_a_gpu_without_fp8(may_fall_back):
    model = tiny()
    sk.accelerate(model, weights="fp8")
    result = logits(model)
    with pose_as("gfx90a"):
        with pytest.raises(ValueError, match="gfx90a, which has no FP8"):
            sk.accelerate(tiny(), weights="fp8")
        assert "no kernels for torch.float8_e4m3fn" in str(sk.accelerate(model))
        assert (logits(model) - result).norm() < 0.05 * result.norm()


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_each_weight_is_freed_before_the_next_is_quantised(monkeypatch, format):
    model, alive = tiny(), []
    sk.accelerate(model)
    weights = [weakref.ref(module.weight) for module in model.model.modules() if isinstance(module, nn.Linear)]

    def counting(*args, **options):
        alive.append(sum(reference() is not None for reference in weights))
        return quantize_with_room(*args, **options)

    monkeypatch.setattr(apply, "quantize_with_room", counting)
    sk.accelerate(model, weights=format)
    assert alive == list(range(14, 0, -1))


@pytest.mark.parametrize("held", [False, True])
def test_later_layers_use_the_memory_that_was_freed(monkeypatch, held):
    model = nn.Sequential(*(nn.Linear(1024, 512, False, dtype=torch.bfloat16) for _ in range(3)))
    expected = [sk.quantize_weight(layer.weight, "int4") for layer in model]
    state, rooms = model.state_dict() if held else {}, []
    monkeypatch.setattr(apply, "quantize_with_room", lambda *a: rooms.append(a[3]) or quantize_with_room(*a))
    sk.accelerate(model, weights="int4")
    saved = 0 if state else 512 * 1024 * (16 - 4.25) / 8
    assert rooms == [0, saved, 2 * saved]
    for layer, weight in zip(model, expected, strict=True):
        assert torch.equal(layer.weight, weight.data) and torch.equal(layer.weight_groups, weight.scales)


@pytest.mark.parametrize(("format", "size", "kept"), [("fp8", 2048, 4.1), ("int4", 4096, 2.2)])
def test_peak_memory(real_gpu, format, size, kept):
    model = nn.Sequential(*(nn.Linear(size, size, False, real_gpu, torch.bfloat16) for _ in range(8)))
    layer_bytes, before = 2 * size * size, torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    sk.accelerate(model, weights=format)
    assert torch.cuda.max_memory_allocated() <= before + layer_bytes
    assert torch.cuda.memory_allocated() < before - (8 - kept) * layer_bytes


@pytest.mark.parametrize("weights", ["fp8", {"self_attn": "fp8", "mlp": "int4"}], ids=["fp8", "mixed"])
def test_an_interrupted_run_saves_rightly_and_can_go_on(monkeypatch, tmp_path, weights):
    model = tiny()
    whole = copy.deepcopy(model)

    def failing(*args, **options):
        if len(quantised(model)) == 3:
            raise torch.OutOfMemoryError
        return quantize_with_room(*args, **options)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(apply, "quantize_with_room", failing)
        sk.accelerate(model, weights=weights)
    assert len(model.config.quantization_config["ignore"]) == 12
    model.save_pretrained(tmp_path)
    assert_same_bits(snapshot(sk.load(tmp_path)), snapshot(model))
    assert sk.accelerate(model, weights=weights) == sk.accelerate(whole, weights=weights)
    assert model.config.quantization_config == whole.config.quantization_config
    assert_same_bits(snapshot(model), snapshot(whole))


def test_layers_that_stay_16_bit():
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in ("plain", "tied", "twin", "patched", "wide")})
    model.update({"odd": nn.Linear(24, 16), "attention": nn.MultiheadAttention(16, 2)})
    model.bfloat16().wide.float()
    model.twin.weight, model.patched.forward = model.tied.weight, lambda x: x
    reasons = sk.accelerate(model, weights="fp8").unquantised
    words = {"tied": "tied", "twin": "tied", "patched": "not a plain", "wide": "float32", "odd": "multiple of 16"}
    assert all(word in reasons[name] for name, word in (words | {"attention.out_proj": "reads its"}).items())
    assert list(quantised(model)) == ["plain"]


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_weight_that_is_read_from_further_up_stays(format):
    """RWKV divides two weights of each block in place, at its first call."""
    twin = copy.deepcopy(model := tiny("rwkv", attention_hidden_size=64, rescale_every=1))
    report = sk.accelerate(model, weights=format)
    read = {name for name, why in report.unquantised.items() if "reads its weight" in why}
    assert read == {f"rwkv.blocks.{i}.{part}" for i in (0, 1) for part in ("attention.output", "feed_forward.value")}
    for name, layer in quantised(model).items():
        twin.get_submodule(name).weight.data.copy_(layer.dequantize())
    torch.testing.assert_close(logits(model), logits(twin), atol=0.2, rtol=0.05)


def test_a_getter_that_nothing_calls_keeps_no_weight():
    sizes = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2}
    tower = Qwen2VisionTransformerPretrainedModel(Qwen2VLVisionConfig(**sizes)).bfloat16()
    assert "blocks.0.mlp.fc2" in sk.accelerate(tower, weights="fp8").quantised


def foreign_quantisation():
    model = tiny()
    model.config.quantization_config = {"quant_method": "gptq"}
    return model


def with_a_nan():
    model = tiny()
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = torch.nan
    return model


def partly_in_fp8():
    model = tiny()
    sk.accelerate(model, weights={"layers.1": "fp8"})
    return model


def partly_on_meta():
    model = tiny()
    model.model.layers[1].to("meta")
    return model


@pytest.mark.parametrize(
    ("make", "weights", "message"),
    [
        (tiny, "FP8", "must be None, 'fp8', 'mxfp4', 'nvfp4', or 'int1' to 'int8'"),
        (tiny, torch.float8_e4m3fn, "must be None, 'fp8'"),
        (tiny, "int9", "weights is 'int9'"),
        (tiny, {}, "or map patterns"),
        (tiny, {"mlp": 4}, r"weights\['mlp'\] is 4"),
        (tiny, {"mlp": "int4", "attn": "int8"}, "'attn' in weights matches no linear layer"),
        (tiny, {"*": "int4", "down_proj": "int8"}, r"'down_proj' in weights has no effect.*before '\*'"),
        (tiny, {"*": None}, "no layer can be quantised"),
        (lambda: tiny(tie_word_embeddings=True), {"lm_head": "int8", "*": "int4"}, "'lm_head' matches.*tied"),
        (with_a_nan, "int4", r"layers\.1\.mlp\.up_proj\.weight holds NaN"),
        (partly_in_fp8, "int4", r"layers\.1\.self_attn\.q_proj is fp8 already"),
        (lambda: tiny(dtype=torch.float32), "fp8", "not bf16 or fp16"),
        (lambda: nn.LayerNorm(8), "fp8", "no nn.Linear"),
        (foreign_quantisation, "fp8", "quantization_config already"),
        (partly_on_meta, "fp8", "layers.1.self_attn.q_proj is offloaded or on the meta device"),
    ],
)
def test_a_refusal_changes_nothing(make, weights, message):
    model = make()
    sk.accelerate(model)
    before = [(type(module), dict(vars(module))) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        sk.accelerate(model, weights=weights)
    assert [(type(module), vars(module)) for module in model.modules()] == before


def test_casts_spare_weights_and_scales(gpu):
    model = tiny("qwen2", gpu)
    sk.accelerate(model, weights="fp8")
    before, result = snapshot(model), logits(model)
    model.float().to(torch.bfloat16).to(gpu, torch.float32).bfloat16()
    assert_same_bits(snapshot(model), before)
    layer = model.half().model.layers[0].self_attn.q_proj
    assert layer.bias.dtype == torch.float16 and (logits(model) - result).norm() < 0.1 * result.norm()
    assert_native(model)


def test_a_cast_that_also_moves(real_gpu, may_fall_back):
    model = tiny("qwen2")
    sk.accelerate(model, weights="fp8")
    before, result = snapshot(model), logits(model)
    model.to(real_gpu, torch.float32).to(torch.bfloat16)
    assert (logits(model).cpu() - result).norm() < 0.1 * result.norm()
    assert_same_bits(snapshot(model.to("cpu", torch.bfloat16)), before)


def test_load_state_dict(gpu):
    model, other = tiny(device=gpu), tiny(device=gpu)
    plain = snapshot(other)
    sk.accelerate(model, weights="fp8")
    sk.accelerate(other, weights="fp8")
    with pytest.raises(TypeError, match=r"q_proj\.weight is torch\.bfloat16"):
        model.load_state_dict(plain, strict=False)
    model.load_state_dict(other.state_dict())
    layer = model.model.layers[0].mlp.up_proj
    assert torch.equal(logits(model), logits(other)) and not layers.is_static(layer, layer.operands()[0])


def test_restore_keeps_only_the_quantised_layers():
    model = tiny()
    sk.accelerate(model, weights="fp8")
    before, result = snapshot(model), logits(model)
    with pytest.warns(UserWarning, match="leaves 14 quantised layers"):
        sk.restore(model)
    assert ops_run(model) == {"linear": 14}
    sk.accelerate(model, weights="fp8")
    assert_same_bits(snapshot(model), before)
    assert torch.equal(logits(copy.deepcopy(model)), result)


def test_inference_mode(gpu):
    with torch.inference_mode():
        model = tiny(device=gpu)
        sk.accelerate(model, weights="fp8")
        assert_native(model)
        assert ops_run(model) == ALL_SWAPPED


def test_hooks_autocast_and_gradients():
    layer, seen = nn.Linear(32, 8).bfloat16(), []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    sk.accelerate(layer, weights="fp8")
    x = torch.randn(1, 32, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        layer(x).sum().backward()
    weight, _, scale = layer.operands()
    assert seen == [torch.float16] and (layer.bias.grad == 1).all()
    torch.testing.assert_close(x.grad[0], (weight.float() * scale).sum(0), rtol=2e-3, atol=1e-3)


@pytest.mark.slow
def test_compiled(gpu):
    torch.compiler.reset()
    model = tiny(device=gpu)
    sk.accelerate(model, weights="fp8")
    eager = logits(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert torch.equal(logits(model), eager) and ops_run(model) == ALL_SWAPPED


@pytest.mark.slow
def test_smollm2_perplexity(record_property):
    """With the GPU's kernels, if there is one."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16, use_kernels=False).to(device)
    stock = perplexity(model)
    sk.accelerate(model, weights="fp8")
    fp8 = perplexity(model)
    record_property("perplexity in bf16 and in FP8", (stock, fp8))
    assert len(quantised(model)) == 210 and fp8 < 1.03 * stock < 40
