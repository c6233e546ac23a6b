"""`accelerate` with integer and mixed formats, and the layers that it makes."""

import copy
import io

import pytest
import torch
from torch import nn

import skinny_kernels as sk
from skinny_kernels import layers
from skinny_kernels.models.quantize.tiled_linear import TiledLinear

from ..simulator.posing import pose_as
from .decoding import ALL, continued, generate, read, step_by_step
from .perplexity import TOPICS, min_max, perplexity, rounded
from .test_quantize import assert_computes, assert_same_bits, quantised, snapshot
from .test_swap import ALL_SWAPPED, TOKENS, logits, ops_run, tiny

MIXED = {"layers.0.*.k_proj": None, "v_proj": "fp8", "layers.[1-9].mlp": "int3", "gate_proj": "int8", "*": "int5"}


def real_weight(layer):
    """What the layer multiplies by, in fp32."""
    return layer.dequantize(torch.float32)


def make_twin(stock, model):
    for name, layer in quantised(model).items():
        stock.get_submodule(name).weight.data.copy_(real_weight(layer))
    return stock


def shuffle_columns(model, names):
    """Make these layers act-order, all in one order."""
    columns = torch.randperm(model.get_submodule(names[0]).in_features, device=model.device).int()
    for layer in map(model.get_submodule, names):
        TiledLinear.convert(layer, layer.operands()[0], columns.clone())


def act_order(model):
    attention, mlp = "model.layers.0.self_attn.", "model.layers.0.mlp."
    shuffle_columns(model, [f"{attention}{letter}_proj" for letter in "qkv"])
    shuffle_columns(model, [f"{mlp}gate_proj", f"{mlp}up_proj"])
    shuffle_columns(model, [f"{mlp}down_proj"])


@pytest.mark.parametrize(
    ("bits", "family"), list(enumerate(["llama", "qwen2", "phi3", "gemma2", "qwen3", "granite", "olmo2", "mistral"], 1))
)
def test_each_width(gpu, bits, family):
    model, size = tiny(family, gpu, num_hidden_layers=1), (32, 64, 128)[bits % 3]
    twin = copy.deepcopy(model)
    report = sk.accelerate(model, weights=f"int{bits}", group_size=size)
    assert f"Quantised {4 if family == 'phi3' else 7} Linear: int{bits} in groups of {size}." in str(report)
    assert list(report.unquantised) == ["lm_head", "model.embed_tokens"] and not report.notes
    for name, layer in quantised(model).items():
        weight = twin.get_submodule(name).weight
        assert (real_weight(layer) - weight).norm() < 2 * 2**-bits * weight.norm()
        assert layers.is_static(layer, layer.operands()[0])
    assert_computes(model, make_twin(twin, model))


def test_the_first_pattern_that_matches_decides():
    report = sk.accelerate(tiny(num_hidden_layers=11), weights={"layers.1": "int2"} | MIXED)
    formats = {name.removeprefix("model.layers."): how.split()[0] for name, how in report.quantised.items()}
    assert {name[:2] for name, format in formats.items() if format == "int2"} == {"1."}
    assert formats["0.self_attn.v_proj"] == "fp8" and formats["2.self_attn.k_proj"] == "int5"
    assert [formats[f"{i}.mlp.gate_proj"] for i in (0, 9, 10)] == ["int8", "int3", "int8"]
    assert report.unquantised == {
        "model.layers.0.self_attn.k_proj": "weights['layers.0.*.k_proj'] is None",
        "lm_head": "it is a head of the model",
        "model.embed_tokens": "it is in Embedding, not in an nn.Linear",
    }
    assert sk.accelerate(tiny(), weights={"mlp": "int4"}).unquantised["lm_head"] == "no pattern matches it"


@pytest.mark.parametrize("group_size", [16, 256, 64.0, None])
def test_a_bad_group_size_is_refused_before_loading(tmp_path, group_size):
    with pytest.raises(ValueError, match="group_size is"):
        sk.load(tmp_path / "absent", weights="int4", group_size=group_size)


def test_any_shape_and_the_true_size():
    model = nn.Sequential(nn.Linear(256, 48, False), nn.Linear(21, 5)).bfloat16()
    assert not sk.accelerate(model, weights="int3").unquantised
    assert sum(tensor.nbytes for tensor in model[0].state_dict().values()) == 48 * (256 * 3 // 8 + 2 * 4)
    x = torch.randn(2, 21).bfloat16()
    torch.testing.assert_close(model[1](x), (x.float() @ real_weight(model[1]).t() + model[1].bias).bfloat16())


def test_a_gpu_without_fp8_takes_integers():
    with pose_as("gfx90a"):
        model = tiny(num_hidden_layers=1)
        twin = copy.deepcopy(model)
        with pytest.raises(ValueError, match="v_proj is on a gfx90a"):
            sk.accelerate(model, weights={"v_proj": "fp8", "*": "int4"})
        assert sk.accelerate(model, weights="int4").unfused is None
        assert_computes(model, make_twin(twin, model))


@pytest.mark.parametrize(
    ("family", "weights", "edit"),
    [
        ("qwen2", MIXED, None),
        ("phi3", {"lm_head": "int8", "*": "int4"}, None),
        ("llama", "int4", act_order),
    ],
    ids=["mixed", "head", "act-order"],
)
def test_fused_decoding(gpu, family, weights, edit):
    model = tiny(family, gpu)
    twin = copy.deepcopy(model)
    sk.accelerate(model, weights=weights)
    if edit:
        edit(model)
    assert sk.accelerate(model).unfused is None
    tokens = continued(2)
    exact = step_by_step(copy.deepcopy(make_twin(twin, model)).float(), tokens)
    assert (step_by_step(model, tokens) - exact).norm() < 1.5 * (step_by_step(twin, tokens) - exact).norm()
    with sk.record_paths() as routes:
        output = generate(model, 1, max_new_tokens=3, suppress_tokens=[0], **ALL)
    expected = step_by_step(model, output.sequences[:, :-1])
    assert (torch.stack(output.logits[1:], 1) - expected).norm() < 0.01 * expected.norm()
    assert "decode_attention" in {route.op for route in routes}


def test_different_orders_of_one_input_are_not_fused(gpu):
    model = tiny(device=gpu, num_hidden_layers=1)
    twin = copy.deepcopy(model)
    sk.accelerate(model, weights="int4")
    for name in ("gate_proj", "up_proj"):
        shuffle_columns(model, [f"model.layers.0.mlp.{name}"])
        assert "different orders" in sk.accelerate(model).unfused
    assert_computes(model, make_twin(twin, model))
    with pytest.raises(ValueError, match="the last dimension of x"):
        model.model.layers[0].mlp.up_proj(torch.ones(1, 65, dtype=torch.bfloat16, device=gpu))


@pytest.mark.parametrize("written", ["data", "scales"])
def test_a_write_to_either_tensor_ends_the_promise(gpu, written):
    model = tiny(device=gpu)
    sk.accelerate(model, weights="int4")
    assert read(model).blocks[0].qkv.static_weight
    getattr(model.model.layers[0].self_attn.k_proj.operands()[0], written).zero_()
    assert [block.qkv.static_weight for block in read(model).attentions] == [False, True]


def test_generate_after_a_long_prompt(gpu):
    model = tiny(device=gpu, num_hidden_layers=1)
    sk.accelerate(model, weights="int4")
    with sk.record_paths() as routes:
        output = model.generate(TOKENS.repeat(1, 14).to(gpu), max_new_tokens=2, min_new_tokens=2, do_sample=False)
    assert output.shape == (1, 72) and {route.path for route in routes} == {"kernel", "vendor"}


def test_casts_copies_and_restore():
    model = tiny("qwen2")
    with torch.inference_mode():
        sk.accelerate(model, weights="int4")
    layer = model.model.layers[0].self_attn.q_proj
    assert layers.is_static(layer, layer.operands()[0])
    before, result = snapshot(model), logits(model)
    model.float().type(torch.float64).to("cpu", torch.bfloat16)
    assert_same_bits(snapshot(model), before)
    assert (logits(model.half()) - result).norm() < 0.1 * result.norm() and layer.bias.dtype == torch.float16
    result = logits(model)
    assert torch.equal(logits(copy.deepcopy(model)), result)
    with pytest.warns(UserWarning, match="leaves 14 quantised layers"):
        sk.restore(model)
    assert ops_run(model) == {"linear": 14}
    torch.save(layer, file := io.BytesIO())
    x = torch.randn(1, 64).half()
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), layer(x))


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(assign):
    model, alike, wider, shuffled = (tiny() for _ in range(4))
    plain = snapshot(model)
    for each, format in ((model, "int4"), (alike, "int4"), (wider, "int5"), (shuffled, "int4")):
        sk.accelerate(each, weights=format)
    act_order(shuffled)
    layer = model.model.layers[0].self_attn.q_proj
    before = snapshot(layer)
    for state, error in ((plain, TypeError), (snapshot(wider), ValueError), (snapshot(shuffled), ValueError)):
        with pytest.raises(error, match=r"q_proj\.weight"):
            model.load_state_dict(state, strict=False, assign=assign)
    assert_same_bits(snapshot(layer), before)
    model.load_state_dict(alike.state_dict(), assign=assign)
    assert torch.equal(logits(model), logits(alike)) and not layers.is_static(layer, layer.operands()[0])


def test_autocast_and_gradients():
    layer = nn.Linear(32, 8).bfloat16()
    sk.accelerate(layer, weights="int4")
    x = torch.randn(1, 32, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        (y := layer(x)).sum().backward()
    assert y.dtype == torch.float16 and (layer.bias.grad == 1).all()
    torch.testing.assert_close(x.grad[0], real_weight(layer).sum(0), rtol=2e-3, atol=1e-3)


@pytest.mark.slow
def test_compiled(gpu):
    torch.compiler.reset()
    model = tiny(device=gpu)
    sk.accelerate(model, weights=MIXED)
    shuffle_columns(model, ["model.layers.0.mlp.down_proj"])
    eager = logits(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert torch.equal(logits(model), eager) and ops_run(model) == ALL_SWAPPED


@pytest.mark.slow
def test_smollm2_is_better_than_by_min_max():
    ours, baseline = (perplexity(model, TOPICS[:4]) for model in (rounded("int4"), rounded("int4", fit=min_max)))
    assert ours < 0.95 * baseline and ours < 35
