"""`load`, on FP8 checkpoints that are written here from each format's definition."""

import json

import kernels
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import skinny_kernels as sk
from skinny_cli.export import export
from skinny_kernels.models.quantize.guard import plain

from ..simulator.posing import pose_as
from .test_quantize import assert_computes, assert_native, assert_same_bits, quantised, snapshot
from .test_swap import ALL_SWAPPED, logits, ops_run, tiny

FN = torch.float8_e4m3fn
UP = "model.layers.0.mlp.up_proj"


def compressed(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, **more}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


FINE_GRAINED = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# name -> quantization_config, what a scale covers, its name and dtype, other tensors of each quantised layer
FORMATS = {
    "fine-grained": (FINE_GRAINED, "block", "weight_scale_inv", torch.float32, ()),
    "static": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        "tensor",
        "weight_scale",
        torch.float32,
        ("input_scale",),
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "channel", "weight_scale", torch.float32, ()),
    "compressed-tensor": (compressed("tensor"), "tensor", "weight_scale", torch.bfloat16, ("input_scale",)),
    "compressed-channel": (compressed("channel"), "channel", "weight_scale", torch.float16, ()),
    "compressed-block": (compressed("block", block_structure=[128, 128]), "block", "weight_scale", torch.bfloat16, ()),
}


def write(folder, name, family="qwen2", edit=lambda tensors: None, config=None, **sizes):
    """Returns the tensors that were written, and the 16-bit model that they stand for."""
    default_config, layout, scale_name, scale_dtype, others = FORMATS[name]
    tiny(family, **sizes).save_pretrained(folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    real = dict(tensors)
    for key in [key for key in tensors if key.endswith(("proj.weight", ".w1.weight"))]:
        (n, k), prefix = tensors[key].shape, key.removesuffix("weight")
        shape = {"tensor": (1, 1), "channel": (n, 1), "block": (-(-n // 128), -(-k // 128))}[layout]
        scale = (torch.rand(shape) + 0.3).div(1000).to(scale_dtype)
        spread = scale.float().repeat_interleave(128, 0)[:n] if layout == "block" else scale.float()
        weight = (torch.randn(n, k) * 150).clamp(-448, 448)
        weight[0, :4] = torch.tensor([-0.0, 448, -448, 2**-9])  # the edges of the conversion to e4m3fnuz
        tensors[key], tensors[prefix + scale_name] = weight.to(FN), scale.view(1) if layout == "tensor" else scale
        real[key] = tensors[key].float() * (spread.repeat_interleave(128, 1)[:, :k] if layout == "block" else spread)
        tensors |= {prefix + other: torch.rand(1) for other in others}
    save_file(real, folder / "model.safetensors", {"format": "pt"})
    twin = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False)
    edit(tensors)
    (folder / "model.safetensors").unlink()  # the twin may have it mapped
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": config or default_config}))
    return tensors, twin


def load_on(gpu, folder, **options):
    """The simulator runs on the loaded tensors themselves, and those of a mapped file are not aligned as a GPU's."""
    return sk.load(folder, device_map=gpu, disable_mmap=True, **options)


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_runs_and_is_saved_back_bit_for_bit(gpu, tmp_path, name):
    tensors, twin = write(tmp_path, name, hidden_size=144, intermediate_size=272, num_hidden_layers=1)
    model = load_on(gpu, tmp_path)
    assert len(quantised(model)) == 7 and ops_run(model) == {"rms_norm": 3, "linear": 8, "silu_mul": 1}
    assert_native(model)
    assert_computes(model, twin)
    again, config = saved(model, tmp_path / "again")
    assert_same_bits(again, tensors)
    assert config["quantization_config"] == FORMATS[name][0]


def test_transformers_reads_the_fine_grained_checkpoint_alike(tmp_path):
    write(tmp_path, "fine-grained", hidden_size=256, intermediate_size=384, head_dim=64)
    config = AutoConfig.from_pretrained(tmp_path)
    config.quantization_config["dequantize"] = True
    assert_computes(sk.load(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path, config=config, use_kernels=False))


def test_moves_between_the_cpu_and_gfx942(tmp_path):
    tensors, twin = write(tmp_path, "compressed-channel")
    model = load_on("cpu", tmp_path)
    layer, on_cpu = model.get_submodule(UP), logits(model)
    with pose_as("gfx942"):
        unconverted = logits(model)  # as when a hook moves the tensors, and not `to`
        model.to("cpu")
        assert layer.weight.dtype == torch.float8_e4m3fnuz and layer.operands()[0] is plain(layer.weight)
        assert torch.equal(logits(model), unconverted)
        assert_computes(model, twin)
        model.load_state_dict(snapshot(model))
    assert torch.equal(logits(model), on_cpu)
    model.to("cpu")
    assert layer.weight.dtype == FN and torch.equal(logits(model), on_cpu)
    assert_same_bits(snapshot(model), tensors)


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma2"])
def test_what_we_quantise_is_saved_as_compressed_tensors(gpu, tmp_path, family):
    tiny(family).save_pretrained(tmp_path)
    model = load_on(gpu, tmp_path, weights="fp8")
    model.save_pretrained(tmp_path / "fp8", max_shard_size="40KB")
    with torch.inference_mode():
        again = load_on(gpu, tmp_path / "fp8", weights="fp8")
    assert_native(again)
    assert_same_bits(snapshot(again), snapshot(model))
    assert torch.equal(logits(again), logits(model))
    try:
        stock = AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", use_kernels=False, device_map=gpu)
    except ImportError as error:
        assert "compressed" in str(error)
    else:
        assert (logits(stock) - logits(model)).norm() < 0.1 * logits(model).norm()


def test_a_16_bit_checkpoint(tmp_path, on_references):
    tiny().save_pretrained(tmp_path)
    model = sk.load(tmp_path, dtype=torch.float16)
    assert ops_run(model) == ALL_SWAPPED and not quantised(model) and model.dtype == torch.float16
    with pytest.raises(ValueError, match="weights is 'fp4'"):
        sk.load(tmp_path / "absent", weights="fp4")


def test_arguments_reach_from_pretrained(tmp_path):
    tensors, _ = write(tmp_path / "inner", "fbgemm")
    options = {"dtype": torch.float16, "attn_implementation": "eager", "rms_norm_eps": 0.5}
    model = sk.load(tmp_path, subfolder="inner", weights="fp8", **options)
    assert model.model.norm.variance_epsilon == 0.5 and model.config._attn_implementation == "eager"
    assert model.get_submodule("model.layers.0.self_attn.q_proj").bias.dtype == model.dtype == torch.float16
    assert_same_bits({"": model.get_submodule(UP).weight_scale}, {"": tensors[f"{UP}.weight_scale"]})
    assert model.config.quantization_config == FORMATS["fbgemm"][0]
    with pytest.raises(ValueError, match="tp_plan cannot be used with a quantised checkpoint"):
        sk.load(tmp_path / "inner", tp_plan="auto")


def test_keys_that_the_loader_renames(tmp_path):
    def rename(tensors):
        for key in list(tensors):
            tensors[key.replace(".mlp.", ".ffn.").removeprefix("model.")] = tensors.pop(key)

    _, twin = write(tmp_path, "compressed-tensor", edit=rename)
    model = sk.load(tmp_path, key_mapping={r"\.ffn\.": ".mlp."})
    assert len(quantised(model)) == 14
    assert_computes(model, twin)


def test_scales_of_the_kv_cache_are_saved_back(tmp_path):
    scales = {f"model.layers.0.self_attn.{name}": torch.rand(1) for name in ("k_scale", "v_scale")}
    tensors, _ = write(tmp_path, "compressed-tensor", edit=lambda tensors: tensors.update(scales))
    assert_same_bits(saved(sk.load(tmp_path), tmp_path / "again")[0], tensors)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded modules")
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_an_offloaded_checkpoint(gpu, may_fall_back, tmp_path, offload_buffers):
    tensors, _ = write(tmp_path, "compressed-block")
    here = gpu.index if gpu.type == "cuda" else "cpu"
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), here)
    places |= {"model.layers.0": "disk", "model.layers.1": "cpu"}
    model = sk.load(tmp_path, device_map=places, offload_folder=tmp_path / "disk", offload_buffers=offload_buffers)
    assert model.get_submodule(UP).weight.is_meta and ops_run(model) == ALL_SWAPPED
    resident = logits(load_on(gpu, tmp_path))
    assert (logits(model) - resident).norm() < 0.02 * resident.norm()
    assert_same_bits(saved(model, tmp_path / "again")[0], tensors)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq", "bits": 4}, "quant_method is 'hqq'"),
        (FINE_GRAINED | {"weight_block_size": [1, 32]}, r"blocks of \[1, 32\]"),
        (compressed("block", block_structure=[64, 64]), r"blocks of \[64, 64\]"),
        (compressed("group", group_size=32), "strategy 'group'"),
        (compressed("channel", type="int"), "weights are int8"),
        (compressed("channel", num_bits=4), "weights are float4"),
        (compressed("channel", symmetric=False), "asymmetric"),
        (compressed("channel") | {"format": "dense"}, "stored as 'dense'"),
        (compressed("channel") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (compressed("channel") | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_a_config_that_we_cannot_take_is_named_before_any_weight_is_read(tmp_path, config, message):
    AutoConfig.for_model("llama", quantization_config=config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        sk.load(tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (f"{UP}.weight_scale", None, "up_proj must have one of weight_scale and weight_scale_inv"),
        (f"{UP}.weight_scale", torch.ones(96, 2), r"weight_scale has shape \(96, 2\)"),
        (f"{UP}.weight_scale", torch.ones(96, 1, dtype=torch.uint8), "weight_scale is torch.uint8"),
        (f"{UP}.weight_g_idx", torch.ones(64), "weight_g_idx"),
        (f"{UP}.weight", torch.ones(96, 64).to(torch.float8_e5m2), "weight is torch.float8_e5m2"),
        (f"{UP}.weight", torch.ones(96, 8, dtype=torch.int32), "up_proj is packed, but the config announces no"),
        (f"{UP}.weight", torch.ones(64, 96).to(FN), r"\(64, 96\), not"),
        ("model.embed_tokens.weight", torch.ones(128, 64).to(FN), "embed_tokens.weight is quantised"),
    ],
)
def test_a_tensor_that_we_cannot_take_is_named(tmp_path, key, value, message):
    write(tmp_path, "fbgemm", edit=lambda tensors: tensors.pop(key) if value is None else tensors.update({key: value}))
    with pytest.raises(ValueError, match=message):
        sk.load(tmp_path)


def test_a_quantised_weight_under_an_unknown_name_is_refused(tmp_path):
    write(tmp_path, "fbgemm", edit=lambda tensors: tensors.update({f"{UP}.packed": tensors.pop(f"{UP}.weight")}))
    with pytest.raises(ValueError, match=rf"no place for {UP}\.packed"):
        sk.load(tmp_path)


def test_quantised_layers_beyond_the_models_are_passed_over(tmp_path):
    write(tmp_path, "fbgemm", "llama")
    assert len(quantised(sk.load(tmp_path, num_hidden_layers=1))) == 7


def test_experts_with_a_gate_in_fp8_and_an_up_in_16_bits_are_refused(tmp_path):
    write(tmp_path, "fine-grained", "mixtral")
    with pytest.raises(ValueError, match=r"gate_up_proj differ in format"):
        sk.load(tmp_path)


def test_two_builds_load_in_one_process(tmp_path):
    write(tmp_path / "model", "fbgemm")
    export(tmp_path)
    other = kernels.get_local_kernel(tmp_path)
    assert torch.equal(logits(other.load(tmp_path / "model")), logits(sk.load(tmp_path / "model")))
