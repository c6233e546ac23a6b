"""Experts that `accelerate` quantises, and those that `load` finds quantised."""

import copy
import json
import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import skinny_kernels as sk
from skinny_cli.bench.subject import take_real_values
from skinny_kernels.models.quantize.experts import QuantizedExperts
from skinny_kernels.models.quantize.linear import QuantizedLinear

from .decoding import ALL, EXPERTS, HYBRID, assert_same, continued, generate, step_by_step
from .test_load import load_on
from .test_quantize import assert_same_bits, snapshot
from .test_repacking import edit_config
from .test_swap import logits, tiny

WIDTHS = EXPERTS | {"moe_intermediate_size": 32}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": WIDTHS,
    "qwen3_5_moe_text": HYBRID | WIDTHS,
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 4},
    "granitemoe": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "eos_token_id": 2},
}


def mixture(family, device="cpu", **more):
    return tiny(family, device, **copy.deepcopy(MIXTURES[family]) | more)


def twin_of(stock, model):
    """`stock` in fp32, with the real values of the model's quantised weights."""
    twin = copy.deepcopy(stock).float()
    take_real_values(twin, model, [name for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)])
    return twin


def assert_close_in_fp32(model, twin):
    torch.testing.assert_close(logits(copy.deepcopy(model).float()), logits(twin), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("mixtral", "fp8"),
        ("qwen3_moe", "int4"),
        ("qwen3_moe", {"down_proj": None, "*": "nvfp4"}),
        ("qwen3_5_moe_text", {"experts": "int3"}),
        ("gpt_oss", {"experts": "mxfp4"}),
        ("gpt_oss", {"down_proj": "int8"}),
        ("olmoe", "nvfp4"),
        ("granitemoe", "int8"),
    ],
    ids=str,
)
def test_they_decode_as_their_real_values_do_and_reopen(references, on_references, tmp_path, family, weights):
    stock = mixture(family)
    report = sk.accelerate(model := copy.deepcopy(stock), weights=weights)
    assert report.decoding == ("graph" if family in ("olmoe", "granitemoe") else "fused"), report
    assert any("experts" in name for name in report.quantised)
    assert not report.quantised.keys() & report.unquantised.keys()
    assert sk.accelerate(model, weights=weights).quantised == report.quantised
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["version"] == 2
    assert_same_bits(snapshot(again := sk.load(tmp_path)), snapshot(model))
    twin = twin_of(stock, again)
    assert_same(generate(again.float(), **ALL), generate(twin, **ALL))
    assert sum(references)


@pytest.mark.parametrize(("family", "weights"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8"), ("mixtral", "int4")])
def test_a_fused_step_is_as_exact_as_stock(gpu, fp8, family, weights):
    """Every row takes all experts, so that no rounding changes the routing."""
    stock = mixture(
        family, gpu, num_experts_per_tok=4, **{"num_experts" if "qwen" in family else "num_local_experts": 4}
    )
    report = sk.accelerate(model := copy.deepcopy(stock), weights={"experts": weights})
    assert report.unfused is None or "graph" in report.unfused
    twin, tokens = twin_of(stock, model), continued(4)
    exact, rounded = step_by_step(twin, tokens), step_by_step(twin.bfloat16(), tokens)
    with sk.record_paths() as routes:
        assert (step_by_step(model, tokens) - exact).norm() <= 1.25 * (rounded - exact).norm()
    assert {"decode_attention", "experts", "route"} <= {route.op for route in routes}


def test_what_stays_16_bit_is_reported():
    report = sk.accelerate(mixture("qwen3_moe", moe_intermediate_size=24), weights="int4")
    assert "multiples of 16" in report.unquantised["model.layers.0.mlp.experts.down_proj"]
    model = mixture("gpt_oss")
    model.model.layers[0].mlp.experts._apply_gate = lambda gate_up: gate_up[..., ::2]
    report = sk.accelerate(model, weights="int4")
    assert [f"model.layers.{i}.mlp.experts.down_proj" in report.quantised for i in (0, 1)] == [False, True]


def test_they_take_no_adapter_but_the_other_layers_do():
    sk.accelerate(model := mixture("gpt_oss"), weights="int4")
    with pytest.raises(TypeError, match="take no adapter"):
        get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["down_proj"]))
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted(torch.tensor([[5, 9, 3]])).logits.float().square().mean().backward()
    assert all(parameter.grad.any() for parameter in adapted.parameters() if parameter.requires_grad)


def test_an_adapter_on_the_stacks_is_kept_or_refused(tmp_path):
    stock = mixture("qwen3_moe")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    adapted = get_peft_model(copy.deepcopy(stock), LoraConfig(**targets, init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    report = sk.accelerate(adapted, weights="int8")
    assert not any("experts" in name for name in report.quantised) and logits(adapted).isfinite().all()
    sk.accelerate(stock, weights="int8")
    before = logits(stock)
    with pytest.raises(TypeError, match="take no adapter"):
        PeftModel.from_pretrained(copy.deepcopy(stock), tmp_path)
    with pytest.raises(TypeError, match="take no adapter"):
        stock.load_adapter(str(tmp_path))
    assert torch.equal(logits(stock), before)


def test_what_is_not_quantised_still_trains_and_can_be_set():
    sk.accelerate(model := mixture("gpt_oss"), weights={"down_proj": "int8"})
    layer = model.model.layers[0].mlp.experts
    model(torch.tensor([[5, 9, 3]])).logits.float().square().mean().backward()
    assert all(each.grad.any() for each in (*layer.gate_up_proj.parameters(), layer.down_proj.bias))
    before, layer.limit = logits(model), 0.1
    assert not torch.equal(logits(model), before)


def test_the_model_below_the_head_reopens(tmp_path):
    sk.accelerate(model := mixture("mixtral"), weights={"experts.down_proj": "nvfp4"})
    model.model.save_pretrained(tmp_path)
    assert_same_bits(snapshot(sk.load(tmp_path)), snapshot(model.model))


@pytest.mark.slow
def test_they_compile_whole():
    sk.accelerate(model := mixture("gpt_oss"), weights="mxfp4")
    layer = model.model.layers[0].mlp.experts
    inputs = torch.randn(2, 64).bfloat16(), torch.tensor([[0, 3], [5, 1]]), torch.rand(2, 2)
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), layer(*inputs))


@pytest.mark.parametrize("lost", ["gate_up_proj.weight", "gate_up_proj.bias"])
def test_our_own_without_a_16_bit_tensor_is_refused(tmp_path, lost):
    sk.accelerate(model := mixture("gpt_oss"), weights={"down_proj": "int8"})
    model.save_pretrained(tmp_path)
    drop(tmp_path, lost)
    with pytest.raises(ValueError, match=f"lacks .*{lost}"):
        sk.load(tmp_path)


def drop(folder, end):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items() if not key.endswith(end)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_offloaded_experts(tmp_path):
    sk.accelerate(model := mixture("mixtral"), weights="int4")
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "lm_head"), "cpu")
    opened = sk.load(tmp_path, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "disk")
    assert torch.equal(logits(opened), logits(model))
    assert opened.model.layers[1].mlp.experts.down_proj.weight.is_meta


def rewrite(folder, stock, settings, change):
    """Save the model, with the tensors that `change(key, tensor)` gives in place of each of the experts'."""
    stock.save_pretrained(folder)
    tensors = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        tensors |= change(key, tensor.clone()) if ".experts." in key else {key: tensor.clone()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=settings)


def in_fp8_blocks(weight):
    scale = (torch.rand(len(weight) // 128, weight.shape[1] // 128) + 1) / 256
    each = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scale}, codes.float() * each


def in_fp8_tensors(weight):
    codes = (weight.float() / (scale := weight.abs().max().float() / 448)).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(())}, codes.float() * scale


def in_nvfp4(weight):
    codes, scale, _ = sk.quantize_weight(weight, "nvfp4").to_codes()
    factor = (torch.rand(()) + 1) / 8000
    parts = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scale.view(torch.float8_e4m3fn).clone()}
    return parts | {"weight_scale_2": factor}, sk.QuantizedWeight.from_codes(codes, scale, "nvfp4", factor).dequantize()


def in_bytes(weight):
    codes = (weight / (scale := weight.abs().amax(1, keepdim=True) / 120)).round().to(torch.int8)
    return {"weight": codes, "weight_scale": scale}, codes * scale.float()


BYTES = {"weights": {"num_bits": 8, "strategy": "channel"}, "format": "int-quantized"}
PACKERS = {
    "fp8 blocks": (in_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "fp8 tensors": (in_fp8_tensors, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "nvfp4": (in_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "int8": (in_bytes, {"quant_method": "compressed-tensors", "config_groups": {"group_0": BYTES}}),
}


def write_linears(folder, family, packer, skip="$^", missing="$^"):
    """A linear layer for each part of each expert, as packers write them. Returns the model of their real values."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 32}
    stock, (pack, settings), reals = mixture(family, **sizes), PACKERS[packer], {}

    def change(key, weight):
        parts, reals[key] = ({"weight": weight}, weight) if re.search(skip, key) else pack(weight)
        return {} if re.search(missing, key) else {key.removesuffix("weight") + leaf: t for leaf, t in parts.items()}

    rewrite(folder, stock, settings, change)
    rewrite(folder / "real", stock, None, lambda key, _: {key: reals[key].float()})
    return type(stock).from_pretrained(folder / "real", dtype=torch.float32)


@pytest.mark.parametrize(
    ("family", "packer", "skip"),
    [
        ("qwen3_moe", "fp8 blocks", "$^"),
        ("mixtral", "fp8 tensors", "$^"),
        ("qwen3_moe", "nvfp4", r"layers\.0"),
        ("olmoe", "int8", "down_proj"),
    ],
)
def test_a_packers_experts_become_stacks(tmp_path, family, packer, skip):
    twin = write_linears(tmp_path, family, packer, skip)
    model = sk.load(tmp_path)
    assert [isinstance(layer.mlp.experts, QuantizedExperts) for layer in model.model.layers] == ["0" not in skip, True]
    assert_close_in_fp32(model, twin)
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(snapshot(sk.load(tmp_path / "again")), snapshot(model))


def test_block_scales_reach_the_kernels(gpu, fp8, tmp_path):
    twin = write_linears(tmp_path, "qwen3_moe", "fp8 blocks").model.layers[0].mlp.experts
    layer = load_on(gpu, tmp_path).model.layers[0].mlp.experts
    x, indices, shares = torch.randn(2, 128).bfloat16(), torch.tensor([[5, 0], [1, 5]]), torch.rand(2, 2)
    with torch.no_grad():
        result, exact = layer(x.to(gpu), indices.to(gpu), shares.to(gpu)).cpu(), twin(x.float(), indices, shares)
    assert (result - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"skip": r"experts\.2\."}, "differ in format"), ({"missing": r"3\.up_proj"}, "lacks .*3.up_proj")],
)
def test_experts_that_make_no_stack_are_refused(tmp_path, options, message):
    write_linears(tmp_path, "qwen3_moe", "nvfp4", **options)
    with pytest.raises(ValueError, match=message):
        sk.load(tmp_path)


def write_gpt_oss(folder):
    stock = mixture("gpt_oss")
    twin = copy.deepcopy(stock).float()

    def change(key, tensor):
        if key.endswith("bias"):
            return {key: tensor}
        count, k, n = tensor.shape
        blocks, scales = (
            torch.randint(256, (count, n, k // 32, 16)).byte(),
            torch.randint(120, 124, (count, n, k // 32)).byte(),
        )
        twin.get_parameter(key).data.copy_(convert_moe_packed_tensors(blocks, scales))
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}

    rewrite(folder, stock, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, change)
    return twin


def test_gpt_oss_opens_as_transformers_reads_it(references, tmp_path):
    twin, model = write_gpt_oss(tmp_path), sk.load(tmp_path)
    assert sk.accelerate(model).decoding == "fused"
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(snapshot(sk.load(tmp_path / "again")), snapshot(model))
    assert_same(generate(model.float(), **ALL), generate(twin, **ALL))


@pytest.mark.parametrize("lost", ["down_proj_scales", "down_proj_bias"])
def test_gpt_oss_without_a_tensor_is_refused(tmp_path, lost):
    write_gpt_oss(tmp_path)
    drop(tmp_path, lost)
    with pytest.raises(ValueError, match=f"has no {lost}"):
        sk.load(tmp_path)
