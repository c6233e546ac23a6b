"""The `quantization_config` of the public FP8 formats. In all of them, real = stored x scale."""

import math
from typing import Any, Literal

Layout = Literal["tensor", "channel", "block"]  # what one scale covers

SCALE_NAMES = ("weight_scale", "weight_scale_inv")
# For quantising activations and the KV cache, or all zeros. We compute without them, and keep them to save them back.
UNUSED_NAMES = (
    "activation_scale",
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "output_scale",
    "weight_zero_point",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
)


def unreadable(what: str) -> ValueError:
    return ValueError(
        f"load cannot read this checkpoint: {what}. It reads linear layers in FP8 (e4m3fn), with a scale for each "
        "tensor, output channel or 128x128 block. Open others with from_pretrained, and then call accelerate."
    )


def scale_layouts(config: dict[str, Any]) -> set[Layout]:
    """The layouts that a checkpoint's `quantization_config` announces. Raises for whatever we cannot compute."""
    method = config.get("quant_method")
    if method == "fbgemm_fp8":
        return {"channel"}
    if method == "fp8":
        if "weight_block_size" not in config:  # transformers then means blocks, and vLLM tensors
            return {"block", "tensor"}
        return {"tensor" if config["weight_block_size"] is None else _block(config["weight_block_size"])}
    if method != "compressed-tensors":
        raise unreadable(f"its quant_method is {method!r}")
    if config.get("transform_config"):
        raise unreadable("its transform_config rotates the weights")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unreadable(f"its weights are stored as {sparsity!r}")
    return {_group_layout(group, config.get("format")) for group in (config.get("config_groups") or {}).values()}


def _block(size: Any) -> Layout:
    if list(size or ()) != [128, 128]:
        raise unreadable(f"its scales are for blocks of {size}")
    return "block"


def _group_layout(group: Any, default_format: str | None) -> Layout:
    weights = group.get("weights") if isinstance(group, dict) else None
    if weights is None:
        raise unreadable(f"its config group {group} does not describe weights")
    if (kind := f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}") != "float8":
        raise unreadable(f"its weights are {kind}")
    if (stored := group.get("format") or default_format) not in ("float-quantized", "naive-quantized"):
        raise unreadable(f"its weights are stored as {stored!r}")
    if not weights.get("symmetric", True):
        raise unreadable("its weights are asymmetric")
    strategy = weights.get("strategy")
    if strategy not in ("tensor", "channel", "block"):
        raise unreadable(f"its weights have the strategy {strategy!r}")
    return _block(weights.get("block_structure")) if strategy == "block" else strategy


def scale_shapes(layout: Layout, n: int, k: int) -> list[tuple[int, ...]]:
    if layout == "block":
        return [(math.ceil(n / 128), math.ceil(k / 128))]
    return [(n, 1), (n,)] if layout == "channel" else [(), (1,), (1, 1)]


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
