"""`load`, on layers that Quark, ModelOpt, AutoRound and compressed-tensors quantised and exported themselves."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import skinny_kernels as sk

from .checkpoints.make_exported import EXPORTS, FOLDER, LAYER, SAMPLE
from .test_integers import make_twin, real_weight
from .test_load import load_on
from .test_quantize import assert_computes, assert_same_bits, snapshot
from .test_repacking import edit_config
from .test_repacking import write as write_packed
from .test_saved_folders import put_settings
from .test_swap import tiny


def write(folder, name, edit=lambda settings: None, changes=None, place="config.json"):
    """A model with the layer in it. Returns it in 16 bits, and the sample of the packer's own dequantised weight."""
    with safe_open(FOLDER / f"{name}.safetensors", "pt") as file:
        parts, settings = load_file(FOLDER / f"{name}.safetensors"), json.loads(file.metadata()["settings"])[place]
    real, (n, k) = parts.pop("real"), EXPORTS[name][2]
    (twin := tiny(hidden_size=n, intermediate_size=k, num_hidden_layers=1)).save_pretrained(folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {f"{LAYER}.{leaf}": tensor for leaf, tensor in ({"weight": None} | parts | (changes or {})).items()}
    save_file({k: t for k, t in tensors.items() if t is not None}, folder / "model.safetensors", {"format": "pt"})
    edit(settings)
    put_settings(folder, "quantization_config" if place == "config.json" else place, settings)
    return twin, real


def assert_packers_weight(model, real):
    """The packer rounded its own to bf16. AutoRound did so before it rounded the scales to fp16."""
    ours = real_weight(model.get_submodule(LAYER)).cpu()[SAMPLE]
    torch.testing.assert_close(ours, real.float(), rtol=2**-8 + 2**-11, atol=0)


@pytest.mark.parametrize("name", EXPORTS)
def test_the_packers_own_weight(gpu, tmp_path, name):
    twin, real = write(tmp_path, name)
    assert_packers_weight(model := load_on(gpu, tmp_path), real)
    assert_computes(model, make_twin(twin, model).to(gpu))
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(snapshot(sk.load(tmp_path / "again")), snapshot(model))


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("modelopt-fp8", "hf_quant_config.json"),
        ("modelopt-fp8-channel", "hf_quant_config.json"),
        ("modelopt-nvfp4", "hf_quant_config.json"),
        ("modelopt-fp8-block", "hf_quant_config.json"),
        ("autoround-3-override", "quantization_config.json"),
    ],
)
def test_settings_in_the_packers_own_file(tmp_path, name, place):
    _, real = write(tmp_path, name, place=place)
    assert_packers_weight(sk.load(tmp_path), real)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("autogptq-4", "quantize_config.json", {"bits": 4, "group_size": 128, "sym": False, "desc_act": False}),
        ("autoawq-4", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_settings_files_that_name_no_method(tmp_path, name, file, settings):
    twin = write_packed(tmp_path, name)
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / file).write_text(json.dumps(settings))
    assert_computes(sk.load(tmp_path), twin)


def setting(*path, **values):
    def edit(settings):
        for key in path:
            settings = settings[key]
        settings.update(values)

    return edit


WEIGHT = "global_quant_config", "weight"
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {LAYER: {"quant_algo": "FP8"}}}


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("modelopt-fp8", lambda settings: settings.pop("quant_method")),
        ("modelopt-fp8", setting(**MIXED)),
        ("quark-uint4", setting(algo_config=[{"name": "awq"}, {"name": "rotation", "r1": True, "r2": True}])),
        ("autoround-4", setting(extra_config={"lm_head": {"bits": 16, "data_type": "float"}})),
    ],
)
def test_other_spellings_of_the_settings(tmp_path, name, edit):
    _, real = write(tmp_path, name, edit)
    assert_packers_weight(sk.load(tmp_path), real)


def with_signed_layers(settings):
    settings["layer_quant_config"] = {"*": {"weight": settings["global_quant_config"]["weight"] | {"dtype": "int4"}}}


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("quark-fp8", setting(*WEIGHT, dtype="fp8_e5m2"), "dtype is 'fp8_e5m2'"),
        ("quark-fp8", setting("global_quant_config", weight=[{}, {}]), "several stages"),
        ("quark-fp8", setting("export", weight_format="fake_quantized"), "weight_format is 'fake_quantized'"),
        ("quark-fp8-channel", setting(*WEIGHT, ch_axis=1), "each channel along axis 1"),
        ("quark-uint4", setting(*WEIGHT, dtype="fp4"), "dtype is 'fp4'"),
        ("quark-uint4", setting(*WEIGHT, ch_axis=0), "each group along axis 0"),
        ("quark-uint4", setting(*WEIGHT, group_size=64), "weight_scale of"),
        ("quark-uint4", setting("export", pack_method="shuffle"), "pack_method is 'shuffle'"),
        ("quark-uint4", setting(algo_config=[{"name": "rotation", "r4": True}]), "'rotation' changes the layers"),
        ("quark-uint4", setting(algo_config={"name": "svdquant"}), "'svdquant' changes the layers"),
        ("quark-uint4", with_signed_layers, "more than one"),
        ("modelopt-nvfp4", setting(quant_algo="NVFP4_AWQ"), "quant_algo is 'NVFP4_AWQ'"),
        ("compressed-mxfp4", setting("config_groups", "group_1", "weights", group_size=16), "in groups of 32"),
        ("modelopt-fp8", setting(quant_algo="W4A8_AWQ"), "quant_algo is 'W4A8_AWQ'"),
        ("modelopt-fp8-block", setting(group_size=64), r"blocks of \[64, 64\]"),
        ("autoround-4", setting(packing_format="auto_round"), "off by one"),
        ("autoround-4", setting(packing_format="auto_round:llm_compressor"), "packing_format is"),
        ("autoround-4", setting(data_type="mx_fp"), "data_type is 'mx_fp'"),
        ("autoround-4", setting(rotation_config={"block_size": 32}), "rotation_config"),
        ("autoround-3-override", setting(extra_config=None), "qweight of"),
        ("compressed-int8-channel", setting("config_groups", "group_1", "weights", num_bits=4), "more than 4 bits"),
    ],
)
def test_settings_that_we_cannot_take_are_named(tmp_path, name, edit, message):
    write(tmp_path, name, edit)
    with pytest.raises(ValueError, match=message):
        sk.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("quark-uint4", {"weight_zero_point": None}, "has no weight_zero_point"),
        ("quark-uint4", {"weight_zero_point": torch.ones(3, 64)}, "weight_zero_point of torch.float32"),
        ("quark-uint4", {"input_rotation": torch.eye(32)}, "input_rotation"),
        ("modelopt-nvfp4", {"weight_scale_2": None}, "but nvfp4 has"),
        ("modelopt-nvfp4", {"pre_quant_scale": torch.ones(96)}, "pre_quant_scale"),
        ("compressed-nvfp4", {"weight_global_scale": torch.zeros(1)}, "not finite"),
        ("compressed-mxfp4", {"weight_scale": torch.full((64, 3), 255, dtype=torch.uint8)}, "not finite"),
        ("quark-fp8", {"bias_scale": torch.ones(())}, "bias_scale"),
        ("compressed-int8-channel", {"weight_scale": None}, "has no weight_scale"),
        ("compressed-int8-tensor", {"weight_zero_point": None}, "has no weight_zero_point"),
    ],
)
def test_tensors_that_we_cannot_take_are_named(tmp_path, name, changes, message):
    write(tmp_path, name, changes=changes)
    with pytest.raises(ValueError, match=message):
        sk.load(tmp_path)
