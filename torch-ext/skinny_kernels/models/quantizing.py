"""Quantises a model's linear layers, one at a time."""

import dis
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..ops.quantize import quantize_fp8
from ..runtime import devices
from .formats import per_channel_config
from .matching import match
from .quantized import QuantizedLinear
from .sharding import is_sharded

WEIGHT_FORMATS = ("fp8",)


def check_format(weights: object) -> None:
    if weights is not None and weights not in WEIGHT_FORMATS:
        choices = " or ".join(map(repr, (None, *WEIGHT_FORMATS)))
        raise ValueError(f"weights is {weights!r}, but it must be {choices}; None keeps the model's precision")


def choose_layers(model: nn.Module, foreign: set[nn.Module]) -> tuple[list[nn.Module], dict[str, str]]:
    """The linear layers to quantise, and by name why each other one stays. Changes nothing.

    `foreign` are the modules whose forward other code has replaced.
    """
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    quantised = any(isinstance(module, QuantizedLinear) for module in model.modules())
    for owner in _owners(model):
        if getattr(owner.config, "quantization_config", None) not in (None, _description(owner)):
            if not quantised:
                raise ValueError("the model's config has a quantization_config already; pass weights=None")
            return [], dict.fromkeys(linears, "its checkpoint keeps it so")
    for name, module in linears.items():
        if is_sharded(module.weight):
            raise ValueError(f"{name} is sharded, and a sharded model cannot be quantised; pass weights=None")
        if module.weight.is_meta:
            raise ValueError(
                f"{name} is offloaded or on the meta device, so it cannot be quantised. Quantise the model on the "
                "CPU, save it with save_pretrained, and open that with load(folder, device_map=...)"
            )
        if (gpu := devices.gpu_of(module.weight.device)) and not gpu.manifest.select(weight="fp8"):
            raise ValueError(f"{name} is on a {gpu.manifest.target}, which has no FP8; pass weights=None")

    heads = {head for owner in _owners(model) for head in (owner.get_output_embeddings(), *owner.children())}
    users = Counter(parameter.data_ptr() for module in model.modules() for parameter in module.parameters(False))
    exposed = weights_read_by_parents(model)

    def obstacle(module: nn.Linear) -> str | None:
        if module in heads:
            return "it is a head of the model"
        if users[module.weight.data_ptr()] > 1:
            return "its weight is tied to another"
        if match(module)[0] != "Linear" or module in foreign or type(module.weight) is not nn.Parameter:
            return "it is not a plain nn.Linear"
        if module in exposed:
            return "its parent reads its weight"
        if module.weight.dtype not in (torch.bfloat16, torch.float16):
            return f"its weight is {module.weight.dtype}, not bf16 or fp16"
        if module.in_features % 16:
            return "its input size is not a multiple of 16, which the FP8 kernels need"
        return None

    kept = {name: reason for name, module in linears.items() if (reason := obstacle(module))}
    if len(kept) == len(linears) and not quantised:
        reasons = "; ".join(dict.fromkeys(kept.values())) or "the model has no nn.Linear"
        raise ValueError(f"no layer can be quantised: {reasons}")
    return [module for name, module in linears.items() if name not in kept], kept


def quantize_layers(model: nn.Module, chosen: list[Any]) -> None:
    """Each 16-bit weight is dropped before the next is read. If interrupted, the model still runs and saves rightly."""
    done = 0
    try:
        with torch.inference_mode(False):  # inference tensors count no writes, so they could never be static
            for module in chosen:
                weight, scale = quantize_fp8(module.weight.detach())
                QuantizedLinear.convert(module, weight, "weight_scale", scale)
                done += 1
    finally:
        for owner in _owners(model) if done else ():
            owner.config.quantization_config = _description(owner)


def weights_read_by_parents(model: nn.Module) -> set[nn.Module]:
    """Modules whose parent's code says `self.child.weight`. It would take an FP8 weight without its scale."""
    return {
        child
        for parent in model.modules()
        for name, child in parent.named_children()
        if name in _attributes_before_weight(type(parent))  # type: ignore[arg-type]
    }


@functools.cache
def _attributes_before_weight(cls: type) -> set[str]:
    bases = [base for base in cls.__mro__ if base.__name__ not in ("Module", "PreTrainedModel", "GenerationMixin")]
    methods = [inspect.unwrap(f) for base in bases for f in vars(base).values() if inspect.isfunction(f)]
    return {
        first.argval
        for method in methods
        if "init" not in method.__name__.split("_") and "reset" not in method.__name__.split("_")
        for first, second in itertools.pairwise(dis.get_instructions(method))
        if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight"
    }


def _owners(module: nn.Module) -> Iterator[Any]:
    """The outermost transformers models in `module`: their configs are what `save_pretrained` writes."""
    from transformers import PreTrainedModel

    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _owners(child)


def _description(owner: nn.Module) -> dict[str, Any]:
    names = [name for name, module in owner.named_modules() if isinstance(module, nn.Linear)]
    # A base model shares its config with the causal model around it, whose head it cannot see.
    return per_channel_config(sorted({*names, "lm_head"}))
