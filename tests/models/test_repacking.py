"""`load`, on layers that GPTQ's, AWQ's and compressed-tensors' own packers wrote."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import skinny_kernels as sk
from skinny_kernels.models.checkpoints import repack

from .checkpoints.make_packed import CASES, FOLDER
from .test_integers import real_weight
from .test_load import compressed, load_on
from .test_quantize import assert_computes, assert_same_bits, quantised, snapshot
from .test_swap import tiny

DOWN = "model.layers.0.mlp.down_proj"
REFUSED = {
    "autogptq-4-damaged": "down_proj has a zero point of 0",
    "old-compressed-3": r"weight_packed of torch.int32 \(64, 4\), but the config implies torch.int32 \(64, 3\)",
}


def read(name):
    with safe_open(FOLDER / f"{name}.safetensors", "pt") as file:
        return load_file(FOLDER / f"{name}.safetensors"), json.loads(file.metadata()["quantization_config"])


def write(folder, name, settings=None, changes=None, rename=lambda key: key):
    """A model with the packed layer in it. Returns the 16-bit model that it stands for."""
    parts, config = read(name)
    twin = tiny(dtype=torch.float16, intermediate_size=CASES[name].k, num_hidden_layers=1)
    twin.save_pretrained(folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {f"{DOWN}.{leaf}": tensor for leaf, tensor in ({"weight": None} | parts | (changes or {})).items()}
    save_file(
        {rename(k): t for k, t in tensors.items() if t is not None}, folder / "model.safetensors", {"format": "pt"}
    )
    edit_config(folder, quantization_config=config | (settings or {}))
    twin.get_submodule(DOWN).weight.data.copy_(CASES[name].parts()[0])
    return twin


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def assert_exact(model, name):
    assert torch.equal(real_weight(model.get_submodule(DOWN)).cpu().double(), CASES[name].parts()[0])


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSED])
def test_nothing_is_lost(gpu, tmp_path, monkeypatch, name):
    monkeypatch.setattr(repack, "_ROWS", 48)
    twin = write(tmp_path, name)
    model = load_on(gpu, tmp_path)
    layer = model.get_submodule(DOWN)
    assert_exact(model, name)
    assert layer.state_dict().keys() == {"weight", "weight_groups", *["weight_columns"] * CASES[name].act_order}
    assert layer.format == f"int{CASES[name].bits}" and sk.accelerate(model).unfused is None
    assert_computes(model, twin.to(gpu))
    model.save_pretrained(tmp_path / "ours")
    assert_same_bits(snapshot(sk.load(tmp_path / "ours")), snapshot(model))


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_packer_leaves_unreadable_is_named(tmp_path, name):
    write(tmp_path, name)
    with pytest.raises(ValueError, match=REFUSED[name]):
        sk.load(tmp_path)


@pytest.mark.parametrize("name", ["autogptq-4", "autoawq-4", "compressed-4"])
def test_another_dtype_and_renamed_keys(tmp_path, name):
    """fp16 scales have more bits than bf16 holds."""
    write(tmp_path, name, rename=lambda key: key.replace(".mlp.", ".ffn.").removeprefix("model."))
    model = sk.load(tmp_path, dtype=torch.bfloat16, key_mapping={r"\.ffn\.": ".mlp."})
    assert model.dtype == torch.bfloat16
    assert_exact(model, name)


def test_a_bias_is_kept(tmp_path):
    write(tmp_path, "autogptq-4", changes={"bias": (bias := torch.randn(64).half())})
    with pytest.raises(ValueError, match="down_proj has a bias, but the model's config gives it none"):
        sk.load(tmp_path)
    edit_config(tmp_path, mlp_bias=True)
    assert torch.equal(sk.load(tmp_path).get_submodule(DOWN).bias, bias)


def test_settings_for_single_layers(tmp_path):
    overrides = {"+:.*down_proj": {"bits": 3, "group_size": 32}, "-:.*up_proj": {}}
    write(tmp_path, "gptqmodel-3-v1", {"bits": 4, "group_size": 128, "dynamic": overrides})
    assert_exact(sk.load(tmp_path), "gptqmodel-3-v1")


def test_fp8_beside_integers(tmp_path):
    groups = read("compressed-4")[1]["config_groups"]["group_0"], compressed("tensor")["config_groups"]["group_0"]
    named = {
        stored: group | {"format": stored}
        for stored, group in zip(("pack-quantized", "float-quantized"), groups, strict=True)
    }
    write(
        tmp_path, "compressed-4", {"format": "mixed-precision", "config_groups": named}, {"input_scale": torch.ones(1)}
    )
    tensors, up = (
        {k: t.clone() for k, t in load_file(tmp_path / "model.safetensors").items()},
        DOWN.replace("down", "up"),
    )
    tensors |= {f"{up}.weight": tensors[f"{up}.weight"].to(torch.float8_e4m3fn), f"{up}.weight_scale": torch.ones(1)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model = sk.load(tmp_path)
    assert [layer.format for layer in quantised(model).values()] == ["fp8", "int4"]
    model.save_pretrained(tmp_path / "ours")
    assert_same_bits(snapshot(sk.load(tmp_path / "ours")), snapshot(model))


def integers(**weights):
    return {"config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4, **weights}}}}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("autogptq-4", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("autogptq-4", {"is_marlin_format": True}, "is_marlin_format"),
        ("autogptq-4", {"group_size": 16}, "group_size is 16"),
        ("autogptq-4", {"group_size": 32}, r"scales of torch.float16 \(2, 64\), but the config implies"),
        ("autogptq-4", {"bits": 8}, "qweight of torch.int32"),
        ("autogptq-4", {"dynamic": {"+:.*": {"group_size": 96}}}, "more than one"),
        ("gptqmodel-4-v1", {"bits": 5}, "5 bits"),
        ("gptqmodel-4-v1", {"format": "gptq_p"}, "format is 'gptq_p'"),
        ("gptqmodel-4-v1", {"format": "gptq_v2"}, "disagree"),
        ("gptqmodel-4-v1", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ("gptqmodel-4-v1", {"rotation": "hadamard"}, "rotation"),
        ("gptqmodel-4-v2-symmetric", {"format": None, "checkpoint_format": None}, "off by one"),
        ("autogptq-4-symmetric-act-order", {"checkpoint_format": "gptq_v2"}, "off by one"),
        ("autoawq-4", {"version": "GEMV"}, "version is 'GEMV'"),
        ("autoawq-4", {"backend": "llm-awq"}, "llm-awq"),
        ("autoawq-4", {"quant_method": "gptq"}, "qweight of torch.int32"),
        ("autoawq-4", {"quant_method": "fbgemm_fp8"}, "announces no packed integers"),
        ("compressed-4", {"format": "marlin-24"}, "int4, stored as 'marlin-24'"),
        ("compressed-4", integers(strategy="block"), "strategy 'block'"),
        ("compressed-4", integers(strategy="group", group_size=32, actorder="group"), "has no weight_g_idx"),
        ("compressed-8-rows", integers(strategy="channel", num_bits=7), "not multiples of 32"),
    ],
)
def test_a_config_that_we_cannot_take_is_named(tmp_path, name, settings, message):
    write(tmp_path, name, settings)
    with pytest.raises(ValueError, match=message):
        sk.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("autogptq-4-symmetric-act-order", {"g_idx": None}, "has no g_idx"),
        ("autogptq-4", {"g_idx": torch.arange(160).int() % 2}, "does not give each group 128 columns"),
        ("autogptq-4", {"qzeros": None}, "has no qzeros"),
        ("autogptq-4", {"qweight": None}, "no place for"),
        ("autoawq-4", {"lora_A": torch.ones(1)}, r"unknown tensors \['lora_A'\]"),
        ("autoawq-4", {"scales": torch.full((2, 64), torch.inf).half()}, "not finite"),
        ("compressed-4", {"weight_scale": torch.full((64, 3), 0.1)}, "more than 16 bits"),
        ("compressed-4", {"weight_zero_point": None}, "has no weight_zero_point"),
        ("compressed-4", {"weight_shape": torch.tensor([64, 95])}, r"weight_shape of \(64, 95\)"),
    ],
)
def test_a_tensor_that_we_cannot_take_is_named(tmp_path, name, changes, message):
    write(tmp_path, name, changes=changes)
    with pytest.raises(ValueError, match=message):
        sk.load(tmp_path)


@pytest.mark.parametrize("module", ["act_fn", "absent"])
def test_awqs_scaled_activation_is_refused(tmp_path, module):
    def rename(key):
        return key.replace("down_proj.of_the_activation", f"{module}.scales")

    write(tmp_path, "autoawq-4", changes={"of_the_activation": torch.ones(128)}, rename=rename)
    with pytest.raises(ValueError, match=rf"{module}\.scales, by which AWQ divides"):
        sk.load(tmp_path)


@pytest.mark.parametrize("name", ["autoawq-4", "compressed-4"])
def test_packed_experts_lose_nothing(tmp_path, name):
    parts, config = read(name)
    tiny("mixtral", intermediate_size=CASES[name].k, num_local_experts=2).save_pretrained(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    for key in [key for key in tensors if key.endswith(".w2.weight")]:
        del tensors[key]
        tensors |= {key.removesuffix("weight") + leaf: tensor.clone() for leaf, tensor in parts.items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit_config(tmp_path, quantization_config=config)
    stack = sk.load(tmp_path).model.layers[0].mlp.experts.down_proj
    assert torch.equal(real_weight(stack).double(), CASES[name].parts()[0].repeat(2, 1))


def test_negative_scales(gpu, tmp_path):
    """Some quantisers use them, to give a group's largest value the longer side of the range."""
    twin = write(tmp_path, "autogptq-4", changes={"scales": -read("autogptq-4")[0]["scales"]})
    twin.get_submodule(DOWN).weight.data.neg_()
    assert_computes(load_on(gpu, tmp_path), twin.to(gpu))


def test_a_checkpoint_whose_config_does_not_say_so_is_refused(tmp_path):
    write(tmp_path, "autogptq-4")
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(ValueError, match=r"down_proj holds packed integers, but no quantization_config"):
        sk.load(tmp_path)


def test_offloading_elsewhere_but_not_of_a_packed_layer(tmp_path):
    twin = write(tmp_path, "autoawq-4")
    options = {"offload_folder": tmp_path / "disk"}
    assert_computes(sk.load(tmp_path, device_map={"model": "cpu", "lm_head": "disk"}, **options), twin)
    with pytest.raises(ValueError, match="down_proj is offloaded, so it cannot be repacked"):
        sk.load(tmp_path, device_map={"model": "disk", "lm_head": "cpu"}, **options)
