"""Wrote the files in `exported/`: one linear layer each, of a small model that another project quantised and exported.

Each file holds the layer's tensors, a sample of the packer's own dequantised weight, and in its metadata the settings
that the packer wrote. To write a project's files again:

    pip install --target FOLDER amd-quark==0.13    # or another requirement in EXPORTS; then delete FOLDER/torch*
    PYTHONPATH=FOLDER python tests/models/checkpoints/make_exported.py amd-quark==0.13 [NAME ...]

They ran on a CPU, with transformers 5.27.1 and torch 2.13.0, or 2.16.0 for 4-bit floats. That has no
`torch.jit.script`, which ModelOpt needs, so it was set to a function that returns its argument.
"""

import copy
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig

FOLDER = Path(__file__).parent / "exported"
LAYER = "model.layers.0.mlp.down_proj"
SAMPLE = slice(None, None, 3), slice(None, None, 5)  # meets every place in a word
TOKENS = torch.arange(32)[None]
QUARK, MODELOPT, AUTOROUND = "amd-quark==0.13", "nvidia-modelopt==0.49.0", "auto-round==0.16.1"
COMPRESSED = "compressed-tensors==0.21.0"


def small_model(n, k):
    """Its rows differ in size and are off centre, so that a misplaced scale or zero point shows."""
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=32, hidden_size=n, intermediate_size=k, num_hidden_layers=1, num_attention_heads=2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    weight = (torch.randn(n, k) + torch.rand(n, 1) - 0.5) * (torch.rand(n, 1) + 0.3) * torch.linspace(0.02, 0.08, k)
    model.get_submodule(LAYER).weight.data.copy_(weight)
    return model


def by_quark(dtype, covers, model, folder, pack_method="reorder", outputs=False, override=False):
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config.config import QConfig, QLayerConfig, QTensorConfig
    from quark.torch.quantization.config.type import Dtype, QSchemeType, RoundType, ScaleType
    from quark.torch.quantization.observer import observer

    def spec(dtype, covers):
        return QTensorConfig(
            dtype=Dtype(dtype),
            qscheme=QSchemeType(f"per_{covers}"),
            observer_cls=getattr(observer, f"Per{covers.title()}MinMaxObserver"),
            ch_axis={"channel": 0, "group": -1}.get(covers),
            group_size=32 if covers == "group" else None,
            symmetric=not dtype.startswith("u"),
            scale_type=ScaleType.float,
            round_method=RoundType.half_even,
            is_dynamic=False,
        )

    static = spec("fp8_e4m3", "tensor") if outputs else None
    layer = QLayerConfig(weight=spec(dtype, covers), input_tensors=static, output_tensors=static)
    others = QLayerConfig(weight=spec("fp8_e4m3", "tensor")) if override else layer
    config = QConfig(others, layer_quant_config={"*down_proj": layer} if override else {}, exclude=["lm_head"])
    quantizer = ModelQuantizer(config)
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(TOKENS)))
    real = model.get_submodule(LAYER).weight.clone()
    export_safetensors(model, folder, pack_method=pack_method)
    return real


def by_modelopt(recipe, model, folder):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model.config.architectures = [type(model).__name__]
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(TOKENS))
    layer = model.get_submodule(LAYER)
    if "NVFP4" in recipe:  # whose quantiser needs a GPU
        packed, scale, factor = NVFP4QTensor.quantize(layer.weight, 16)
        real = packed.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})
    else:
        real = layer.weight_quantizer(layer.weight).clone()
    export_hf_checkpoint(model, export_dir=folder)
    return real


def by_autoround(format, model, folder, **scheme):
    from auto_round import AutoRound
    from transformers import ByT5Tokenizer

    options = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True, "device_map": "cpu", "group_size": 32}
    quantised, _ = AutoRound(copy.deepcopy(model), ByT5Tokenizer(), **options, **scheme).quantize()
    real = quantised.get_submodule(LAYER).weight
    AutoRound(model, ByT5Tokenizer(), **options, **scheme).quantize_and_save(folder, format=format)
    return real


def by_compressor(model, folder, format="int-quantized", **weights):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = q.QuantizationArgs(**weights)
    attention = q.QuantizationScheme(targets=["LlamaAttention"], input_activations=q.QuantizationArgs(type="float"))
    groups = {"group_0": attention, "group_1": q.QuantizationScheme(targets=[LAYER], weights=arguments, format=format)}
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups=groups))
    layer = model.get_submodule(LAYER)
    ends = layer.weight.reshape(len(layer.weight_scale), layer.weight_scale[0].numel(), -1).aminmax(dim=2)
    if (overall := getattr(layer, "weight_global_scale", None)) is not None:
        overall.copy_(generate_gparam(*layer.weight.aminmax()))
    for own, fitted in zip(
        (layer.weight_scale, layer.weight_zero_point), calculate_qparams(*ends, arguments, overall), strict=True
    ):
        own.copy_(fitted.view(own.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(twin := copy.deepcopy(model))
    return twin.get_submodule(LAYER).weight


def floats_by_compressor(format, **weights):
    return partial(by_compressor, format=f"{format}-pack-quantized", type="float", num_bits=4, **weights)


SMALL, BLOCKS = (64, 96), (128, 256)
# name -> the packer, its export, and the layer's (N, K)
EXPORTS = {
    "quark-fp8": (QUARK, partial(by_quark, "fp8_e4m3", "tensor"), SMALL),
    "quark-fp8-static": (QUARK, partial(by_quark, "fp8_e4m3", "tensor", outputs=True), SMALL),
    "quark-fp8-channel": (QUARK, partial(by_quark, "fp8_e4m3", "channel"), SMALL),
    "quark-uint4": (QUARK, partial(by_quark, "uint4", "group"), SMALL),
    "quark-uint4-in-order": (QUARK, partial(by_quark, "uint4", "group", pack_method="order"), SMALL),
    "quark-uint4-channel": (QUARK, partial(by_quark, "uint4", "channel"), SMALL),
    "quark-int4-override": (QUARK, partial(by_quark, "int4", "group", override=True), SMALL),
    "quark-int4-channel": (QUARK, partial(by_quark, "int4", "channel"), SMALL),
    "quark-uint4-tensor": (QUARK, partial(by_quark, "uint4", "tensor"), SMALL),
    "quark-int8-tensor": (QUARK, partial(by_quark, "int8", "tensor"), SMALL),
    "quark-int8-channel": (QUARK, partial(by_quark, "int8", "channel"), SMALL),
    "quark-uint8": (QUARK, partial(by_quark, "uint8", "group"), SMALL),
    "modelopt-fp8": (MODELOPT, partial(by_modelopt, "FP8_DEFAULT_CFG"), SMALL),
    "modelopt-fp8-channel": (MODELOPT, partial(by_modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"), SMALL),
    "modelopt-fp8-block": (MODELOPT, partial(by_modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"), BLOCKS),
    "modelopt-nvfp4": (MODELOPT, partial(by_modelopt, "NVFP4_DEFAULT_CFG"), SMALL),
    "autoround-4": (AUTOROUND, partial(by_autoround, "auto_round"), SMALL),
    "autoround-4-asymmetric": (AUTOROUND, partial(by_autoround, "auto_round:gptqmodel", sym=False), SMALL),
    "autoround-4-awq": (AUTOROUND, partial(by_autoround, "auto_round:auto_awq", sym=False), SMALL),
    "autoround-2-asymmetric": (AUTOROUND, partial(by_autoround, "auto_round", bits=2, sym=False), SMALL),
    "autoround-3-override": (AUTOROUND, partial(by_autoround, "auto_round", layer_config={LAYER: {"bits": 3}}), SMALL),
    "compressed-nvfp4": (
        COMPRESSED,
        floats_by_compressor("nvfp4", strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn),
        SMALL,
    ),
    "compressed-mxfp4": (
        COMPRESSED,
        floats_by_compressor("mxfp4", strategy="group", group_size=32, scale_dtype=torch.uint8),
        SMALL,
    ),
    "compressed-int8-channel": (COMPRESSED, partial(by_compressor, strategy="channel"), SMALL),
    "compressed-int8-tensor": (COMPRESSED, partial(by_compressor, strategy="tensor", symmetric=False), SMALL),
    "compressed-int4-bytes": (
        COMPRESSED,
        partial(by_compressor, num_bits=4, group_size=32, symmetric=False),
        SMALL,
    ),
    "compressed-int4-tensor": (
        COMPRESSED,
        partial(by_compressor, format="pack-quantized", num_bits=4, strategy="tensor"),
        SMALL,
    ),
}

if __name__ == "__main__":
    for name, (packer, export, shape) in EXPORTS.items():
        if packer == sys.argv[1] and name in (sys.argv[2:] or EXPORTS):
            with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
                real = export(small_model(*shape), scratch)
                (file,) = Path(scratch).rglob("*.safetensors")
                tensors = {k.removeprefix(f"{LAYER}."): t for k, t in load_file(file).items() if k.startswith(LAYER)}
                settings = {"config.json": json.loads(file.with_name("config.json").read_text())["quantization_config"]}
                settings |= {path.name: json.loads(path.read_text()) for path in file.parent.glob("*quant*.json")}
                metadata = {"packer": packer, "settings": json.dumps(settings)}
                save_file(tensors | {"real": real[SAMPLE].contiguous()}, FOLDER / f"{name}.safetensors", metadata)
