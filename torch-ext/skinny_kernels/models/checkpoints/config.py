"""What each project's quantisation settings announce, and the settings that `save_pretrained` writes.

A format is a row of `METHODS`. It turns settings into FP8 layouts and schemes of integers or 4-bit floats, which are
all that the rest of the loader knows.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from . import float4, storage
from .float4 import Float4Scheme
from .refusal import inconsistent, unsupported
from .storage import WHOLE_ROW, WHOLE_TENSOR, Scheme

Layout = Literal["tensor", "channel", "block"]  # what one scale of an FP8 weight covers; real = stored x scale
Settings = dict[str, Any]
Kinds = Iterable[Layout | Scheme | Float4Scheme]

OWN_FORMAT, OWN_VERSIONS = "skinny-kernels", (1, 2)  # the second has 4-bit floats and experts
SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SCALE_NAMES = ("weight_scale", "weight_scale_inv")
# For quantising activations and the KV cache, or all zeros. We compute without them, and keep them to save them back.
UNUSED_NAMES = (
    *(f"{what}_{part}" for what in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")),
    *("activation_scale", "input_scale_ub", "kv_scale", "prob_output_scale", "k_bias", "v_bias", "weight_zero_point"),
    "input_global_scale",
)


class Announced(NamedTuple):
    """The kinds of quantised layer that a checkpoint may have."""

    layouts: list[Layout]
    schemes: list[Scheme]
    floats: list[Float4Scheme]
    own: bool = False  # weights as `TiledLinear` holds them


def read_config(config: Any) -> Announced:
    """What a checkpoint's settings announce. Raises for whatever we cannot compute."""
    try:
        if config.get("format") == OWN_FORMAT:
            return _own(config.get("version"))
        if (method := METHODS.get(name := method_of(config))) is None:
            raise unsupported(f"its quant_method is {name!r}")
        for key in method.refused:
            if config.get(key):
                raise unsupported(f"its config sets {key}")
        kinds = list(dict.fromkeys(method.kinds(config)))
    except (AttributeError, KeyError, TypeError) as error:
        raise inconsistent(f"its quantisation settings are malformed ({error!r})") from error
    return Announced(*([k for k in kinds if isinstance(k, cls)] for cls in (str, Scheme, Float4Scheme)))  # type: ignore[arg-type]


def method_of(config: Settings) -> str:
    """Some versions of ModelOpt write no `quant_method`."""
    by_modelopt = "quant_algo" in config or "quant_algo" in (config.get("quantization") or ())
    return config.get("quant_method") or ("modelopt" if by_modelopt else None)  # type: ignore[return-value]


def _own(version: Any) -> Announced:
    if version not in OWN_VERSIONS:
        raise ValueError(
            f"this checkpoint is in version {version!r} of the {OWN_FORMAT} format, but this release reads "
            f"up to version {OWN_VERSIONS[-1]}; upgrade skinny-kernels"
        )
    return Announced(["tensor", "channel", "block"], [], [], own=True)


def _fine_grained(config: Settings) -> Kinds:
    if "weight_block_size" not in config:  # transformers then means blocks, and vLLM tensors
        return "block", "tensor"
    return ["tensor" if config["weight_block_size"] is None else _block(config["weight_block_size"])]


def _variants(config: Settings, key: str) -> list[Settings]:
    """The settings, and each form of them that `key` gives to some of the layers."""
    return [config, *(config | (changes or {}) for changes in (config.get(key) or {}).values())]


def _gptq(config: Settings) -> Iterator[Scheme]:
    for each in _variants(config, "dynamic"):
        stored = _setting(each, ("checkpoint_format", "format"), "gptq", "gptq_v2")
        _setting(each, ("pack_dtype",), "int32")
        by_gptqmodel = "gptqmodel:" in str((each.get("meta") or {}).get("quantizer")).lower()
        yield Scheme(
            storage.GPTQ,
            _bits(each.get("bits"), (2, 3, 4, 8)),
            _group_size(each.get("group_size")),
            bool(each.get("sym")),
            bool(each.get("desc_act")) and each["group_size"] != WHOLE_ROW,
            "v2" if stored == "gptq_v2" else "v1 of GPTQModel" if by_gptqmodel else "v1",
        )


def _awq(config: Settings) -> Iterator[Scheme]:
    for each in _variants(config, "dynamic"):
        _setting(each, ("version", "checkpoint_format", "format"), "gemm")
        if each.get("backend") == "llm-awq":
            raise unsupported("its backend is 'llm-awq'")
        bits, size = each.get("bits", each.get("w_bit")), each.get("group_size", each.get("q_group_size"))
        yield Scheme(storage.AWQ, _bits(bits, (4,)), _group_size(size))


_LIKE_GPTQ_V1, _LIKE_GPTQ_V2 = (storage.GPTQ, (2, 3, 4, 8), "v1"), (storage.GPTQ, (2, 3, 4, 8), "v2")
# packing_format -> the storage, its widths, and its kind of zero points
_AUTO_ROUND_PACKINGS: dict[str, tuple[storage.Storage, tuple[int, ...], Any]] = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), _LIKE_GPTQ_V1),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), _LIKE_GPTQ_V2),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), (storage.AWQ, (4,), "v2")),
}


def _auto_round(config: Settings) -> Iterator[Scheme]:
    key = "packing_format" if "packing_format" in config else "backend"  # its name in early versions
    stored, widths, zeros = _AUTO_ROUND_PACKINGS[_setting(config, (key,), *_AUTO_ROUND_PACKINGS)]
    for each in _variants(config, "extra_config"):
        if each.get("bits") not in (16, 32):
            _setting(each, ("data_type",), "int", "int_sym", "int_asym")
            size = _group_size(each.get("group_size"))
            yield Scheme(stored, _bits(each.get("bits"), widths), size, bool(each.get("sym")), zeros=zeros)


_COMPRESSED_INTEGERS = {
    "pack-quantized": storage.COMPRESSED_PACKED,
    "int-quantized": storage.COMPRESSED_BYTES,
    "naive-quantized": storage.COMPRESSED_BYTES,
}


# format -> its scheme, and the strategy and group size that it must state
_COMPRESSED_FLOATS = {
    "nvfp4-pack-quantized": (float4.COMPRESSED_NVFP4, ("tensor_group", 16)),
    "mxfp4-pack-quantized": (float4.COMPRESSED_MXFP4, ("group", 32)),
}


def _compressed_tensors(config: Settings) -> Kinds:
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported(f"its weights are stored as {sparsity!r}")
    for group in (config.get("config_groups") or {}).values():
        if not isinstance(group, dict):
            raise unsupported(f"its config group {group} does not describe weights")
        if group.get("weights") is not None:  # else it is for activations or the KV cache alone
            yield _compressed_weights(group["weights"], group.get("format") or config.get("format"))


def _compressed_weights(weights: Settings, stored: Any) -> Layout | Scheme | Float4Scheme:
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy")
    symmetric = bool(weights.get("symmetric", True))
    if kind == "int" and stored in _COMPRESSED_INTEGERS:
        if strategy not in ("group", "channel", "tensor"):
            raise unsupported(f"its integer weights have the strategy {strategy!r}")
        size = {"channel": WHOLE_ROW, "tensor": WHOLE_TENSOR}.get(strategy) or _group_size(weights.get("group_size"))
        act_order = weights.get("actorder") in (True, "group", "dynamic")
        return Scheme(_COMPRESSED_INTEGERS[stored], _bits(bits, tuple(range(1, 9))), size, symmetric, act_order)
    if (kind, bits) == ("float", 4) and stored in _COMPRESSED_FLOATS:
        scheme, grouping = _COMPRESSED_FLOATS[stored]
        if (strategy, weights.get("group_size")) != grouping or not symmetric:
            raise unsupported(f"its 4-bit floats are not symmetric ones in groups of {grouping[1]}")
        return scheme
    if (kind, bits) != ("float", 8) or stored not in ("float-quantized", "naive-quantized"):
        raise unsupported(f"its weights are {kind}{bits}, stored as {stored!r}")
    if not symmetric:
        raise unsupported("its weights are asymmetric")
    if strategy not in ("tensor", "channel", "block"):
        raise unsupported(f"its weights have the strategy {strategy!r}")
    return _block(weights.get("block_structure")) if strategy == "block" else strategy


_QUARK_INTEGERS = {"int4": (4, True), "uint4": (4, False), "int8": (8, True), "uint8": (8, False)}  # bits, signed
_QUARK_AT_RUN_TIME = ("r3", "r4", "online_r1_rotation")  # its other rotations are folded into the weights


def _quark(config: Settings) -> Kinds:
    export, algorithms = config.get("export") or {}, config.get("algo_config") or []
    _setting(export, ("weight_format",), "real_quantized")
    reordered = _setting(export, ("pack_method",), "reorder", "order") == "reorder"
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if algorithm.get("name") == "svdquant" or any(map(algorithm.get, _QUARK_AT_RUN_TIME)):
            raise unsupported(f"its algorithm {algorithm.get('name')!r} changes the layers' inputs at run time")
    overrides = (config.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
    for layer in (config["global_quant_config"] or {}, *(each for named in overrides for each in named.values())):
        if isinstance(weight := layer.get("weight"), list):
            raise unsupported("its weights are quantised in several stages")
        if weight is not None and weight["dtype"] not in ("bfloat16", "float16"):
            yield _quark_weight(weight, reordered)


def _quark_weight(weight: Settings, reordered: bool) -> Layout | Scheme:
    dtype = _setting(weight, ("dtype",), "fp8_e4m3", *_QUARK_INTEGERS)
    last = "per_block" if dtype == "fp8_e4m3" else "per_group"
    covers = _setting(weight, ("qscheme",), "per_tensor", "per_channel", last).removeprefix("per_")
    if weight.get("ch_axis") not in {"channel": (0, -2), "group": (1, -1)}.get(covers, [weight.get("ch_axis")]):
        raise unsupported(f"its scales are for each {covers} along axis {weight.get('ch_axis')}")
    if dtype == "fp8_e4m3":
        return _block(weight.get("block_size")) if covers == "block" else covers  # type: ignore[return-value]
    bits, signed = _QUARK_INTEGERS[dtype]
    size = {"channel": WHOLE_ROW, "tensor": WHOLE_TENSOR}.get(covers) or _group_size(weight.get("group_size"))
    return Scheme(storage.quark(bits, signed, covers == "group", reordered), bits, size, bool(weight.get("symmetric")))


_MODELOPT_KINDS: dict[str, Layout | Float4Scheme] = {
    "fp8": "tensor",
    "fp8_per_channel_per_token": "channel",
    "fp8_pb_wo": "block",
    "nvfp4": float4.MODELOPT_NVFP4,
    "w4a16_nvfp4": float4.MODELOPT_NVFP4,
}


def _modelopt(config: Settings) -> Kinds:
    config = config.get("quantization") or config  # hf_quant_config.json nests them
    if config.get("quant_algo") == "MIXED_PRECISION":
        layers = list(config["quantized_layers"].values())
    else:
        layers = [config] if config["quant_algo"] is not None else []  # else only the KV cache is quantised
    for layer in layers:
        kind = _MODELOPT_KINDS[_setting(layer, ("quant_algo",), *_MODELOPT_KINDS)]
        yield _block([layer.get("group_size") or 128] * 2) if kind == "block" else kind


class Method(NamedTuple):
    kinds: Callable[[Settings], Kinds]
    refused: tuple[str, ...] = ()  # settings that change what a layer computes, or how it is stored


_GPTQ_EXTRAS = ("rotation", "adapter", "is_marlin_format")
METHODS = {
    "fp8": Method(_fine_grained),
    "fbgemm_fp8": Method(lambda config: ["channel"]),
    "mxfp4": Method(lambda config: [float4.GPT_OSS]),
    "gptq": Method(_gptq, _GPTQ_EXTRAS),
    "awq": Method(_awq, _GPTQ_EXTRAS),
    "auto-round": Method(_auto_round, ("rotation_config", "spinquant_config", "hadamard_config")),
    "compressed-tensors": Method(_compressed_tensors, ("transform_config", "moe_sparsity_config")),
    "quark": Method(_quark),
    "modelopt": Method(_modelopt),
}


def _setting(config: Settings, names: tuple[str, ...], *known: str) -> str:
    """A setting that goes by several names. The first of `known` is its default."""
    given = {name: str(config[name]).lower() for name in names if config.get(name) is not None}
    for name, value in given.items():
        if value not in known:
            raise unsupported(f"its {name} is {config[name]!r}")
    if len(set(given.values())) > 1:
        raise inconsistent(f"its settings {given} disagree")
    return next(iter(given.values()), known[0])


def _bits(bits: Any, known: tuple[int, ...]) -> int:
    if bits not in known:
        raise unsupported(f"its weights have {bits!r} bits")
    return int(bits)


def _group_size(size: Any) -> int:
    if not (isinstance(size, int) and (size == WHOLE_ROW or (size > 0 and size % 32 == 0))):
        raise unsupported(f"its group_size is {size!r}, not a multiple of 32")
    return size


def _block(size: Any) -> Layout:
    if list(size or ()) != [128, 128]:
        raise unsupported(f"its scales are for blocks of {size}")
    return "block"


def scale_shapes(layout: Layout, n: int, k: int) -> list[tuple[int, ...]]:
    if layout == "block":
        rows, columns = math.ceil(n / 128), math.ceil(k / 128)
        return [(rows, columns), (rows, 1, columns, 1)]  # the second is ModelOpt's
    return [(n, 1), (n,)] if layout == "channel" else [(), (1,), (1, 1)]


def own_config(version: int) -> dict[str, Any]:
    """Our own format. The types and shapes of a layer's tensors give its format and group size.

    It has no `quant_method` on purpose. transformers raises without one, but only warns of one that it does not know.
    """
    return {"format": OWN_FORMAT, "version": version, "open_with": "skinny_kernels.load"}


def per_channel_config(unquantised: list[str]) -> dict[str, Any]:
    """What `weights="fp8"` is saved as. Of the three formats, only this one can say that activations stay 16-bit."""
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True, "dynamic": False}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
        "ignore": unquantised,
    }
