"""`save_pretrained` and `load`, for models with integer layers."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import skinny_kernels as sk
from skinny_kernels import layers

from .checkpoints import make_golden as golden
from .test_integers import MIXED, act_order, real_weight
from .test_load import UP, load_on, saved
from .test_quantize import assert_same_bits, quantised, snapshot
from .test_swap import ALL_SWAPPED, logits, ops_run, tiny


@pytest.mark.parametrize(
    ("family", "weights"),
    [("qwen2", MIXED), ("gemma2", "int2"), ("phi3", {"lm_head": "int8", "*": "int4"}), ("llama", {"lm_head": "fp8"})],
    ids=["mixed", "tied", "head", "FP8 head"],
)
def test_a_round_trip(gpu, tmp_path, family, weights):
    tiny(family).save_pretrained(tmp_path)
    model = load_on(gpu, tmp_path, weights=weights, group_size=32)
    model.save_pretrained(tmp_path / "saved", max_shard_size="30KB")
    with torch.inference_mode():
        again = load_on(gpu, tmp_path / "saved")
    assert all(layers.is_static(layer, layer.operands()[0]) for layer in quantised(again).values())
    assert_same_bits(snapshot(again), snapshot(model))
    assert torch.equal(logits(again), logits(model)) and sk.accelerate(again) == sk.accelerate(model)
    assert_same_bits(snapshot(sk.load(tmp_path / "saved", weights=weights)), snapshot(model))
    assert "lm_head" not in model.config.quantization_config.get("ignore", ())


def test_version_1_means_what_it_did(tmp_path):
    model = sk.load(golden.FOLDER)
    for name, (_, size, _) in golden.LAYERS.items():
        layer = model.get_submodule(name)
        values, scale, zero, columns = golden.parts(name, layer.out_features, layer.in_features)
        group, x = torch.arange(layer.in_features) // size, torch.eye(layer.in_features, dtype=torch.float64)
        real = (values - zero[:, group]) * scale[:, group]
        assert torch.equal(layer(x), (x if columns is None else x[:, columns]) @ real.t()), name
    assert (real_weight(model.get_submodule(golden.IN_FP8)) == 0.875).all()
    tensors, config = saved(model, tmp_path)
    assert_same_bits(tensors, load_file(golden.FOLDER / "model.safetensors"))
    sk.accelerate(fresh := tiny(), weights="int4")
    assert config["quantization_config"] == fresh.config.quantization_config


def test_released_fp8_means_what_it_did(tmp_path):
    model = sk.load(golden.FP8_FOLDER)
    assert len(quantised(model)) == 7
    for name, layer in quantised(model).items():
        assert torch.equal(real_weight(layer).double(), golden.fp8_weight(name, *layer.weight.shape)), name
    tensors, config = saved(model, tmp_path)
    assert_same_bits(tensors, load_file(golden.FP8_FOLDER / "model.safetensors"))
    sk.accelerate(fresh := tiny(), weights="fp8")
    assert config["quantization_config"] == fresh.config.quantization_config


@pytest.mark.parametrize("version", [3, None])
def test_another_version_is_refused(tmp_path, version):
    config = AutoConfig.from_pretrained(golden.FOLDER)
    config.quantization_config["version"] = version
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"version {version} of the skinny-kernels format.*upgrade"):
        sk.load(tmp_path)


STOCK_PROGRAM = """
import sys
from transformers import AutoConfig, AutoModelForCausalLM

bare = AutoConfig.from_pretrained(sys.argv[1])
del bare.quantization_config
for options in ({}, {"ignore_mismatched_sizes": True}, {"config": bare}):
    try:
        AutoModelForCausalLM.from_pretrained(sys.argv[1], use_kernels=False, **options)
        print("loaded")
    except Exception as error:
        print(repr(error))
assert "skinny_kernels" not in sys.modules
"""


def test_transformers_alone_fails_to_open_it(tmp_path):
    sk.accelerate(model := tiny(), weights={"layers.1.mlp.up_proj": "int8"})
    model.save_pretrained(tmp_path)
    command = [sys.executable, "-c", STOCK_PROGRAM, tmp_path]
    plain, insisting, bare = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "quant_method" in plain and "quant_method" in insisting and "mismatch" in bare


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded modules")
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_offloading(gpu, may_fall_back, tmp_path, offload_buffers):
    sk.accelerate(model := tiny("qwen2", gpu), weights={"layers.1.*.v_proj": "fp8", "*": "int4"})
    act_order(model)
    model.save_pretrained(tmp_path)
    here = gpu.index if gpu.type == "cuda" else "cpu"
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), here)
    places |= {"model.layers.0": "disk", "model.layers.1": "cpu"}
    again = sk.load(tmp_path, device_map=places, offload_folder=tmp_path / "disk", offload_buffers=offload_buffers)
    assert again.get_submodule(UP).weight_groups.is_meta and ops_run(again) == ALL_SWAPPED
    assert (logits(again) - logits(model)).norm() < 0.02 * logits(model).norm()
    assert_same_bits(saved(again, tmp_path / "again")[0], snapshot(model))


@pytest.mark.parametrize(
    ("leaf", "value", "message"),
    [
        ("weight_groups", None, "up_proj has no weight_groups"),
        ("weight_groups", torch.ones(9, 1, 16), "up_proj has no weight_groups of torch.int32"),
        ("weight_groups", torch.ones(9, 3, 16).int(), "fit no layer"),
        ("weight", torch.ones(8, 1, 128).int(), "fit no layer"),
        ("weight", None, "no place for .*up_proj.weight_groups"),
        ("weight_columns", torch.ones(3).int(), r"weight_columns is torch.int32 \(3,\)"),
        ("weight_rotation", torch.ones(1), "unknown tensors"),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, leaf, value, message):
    shutil.copy(golden.FOLDER / "config.json", tmp_path)
    tensors = load_file(golden.FOLDER / "model.safetensors") | {f"{UP}.{leaf}": value}
    save_file({key: t for key, t in tensors.items() if t is not None}, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=message):
        sk.load(tmp_path)
