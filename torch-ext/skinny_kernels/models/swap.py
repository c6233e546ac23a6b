"""`accelerate` and `restore`."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import nn

from .. import layers
from ..ops.layout import KERNEL_DTYPES
from ..runtime import devices
from .matching import match

_REPLACED = "_skinny_replaced_forward"  # on a swapped module: the instance's own earlier forward, or None


@dataclass
class Report:
    """What `accelerate` did. Print it for a summary."""

    swapped: dict[str, str] = field(default_factory=dict)  # module name -> our layer
    left: dict[str, str] = field(default_factory=dict)  # module name -> its class, and why
    notes: list[str] = field(default_factory=list)  # where the swapped layers will run PyTorch's code, and why

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {layer}" for layer, count in Counter(self.swapped.values()).items())
        lines = [f"Swapped {counts or 'nothing'}."]
        lines += [f"Left {count} {reason}." for reason, count in Counter(self.left.values()).items()]
        return "\n".join(lines + self.notes)


def accelerate(model: nn.Module) -> Report:
    """Run the model's RMSNorms, linear layers and SwiGLU MLPs on our kernels, in place. No weight is changed or copied.

    Call it again after moving the model or changing its weights: until then those layers run a little slower.
    """
    restore(model)
    report, weights = Report(), {}
    for name, module in model.named_modules():
        layer, reason = match(module)
        earlier = module.__dict__.get(_slot(module))
        if layer is not None and not _may_replace(module, earlier):
            layer, reason = None, "other code has replaced its forward"
        if reason is not None:
            report.left[name] = f"{type(module).__name__}: {reason}"
        if layer is None:
            continue
        module.__dict__[_REPLACED] = earlier
        module.__dict__[_slot(module)] = MethodType(getattr(layers, layer).forward, module)
        report.swapped[name] = layer
        if type(weight := module._parameters.get("weight")) is nn.Parameter and not weight.is_meta:
            weights[module] = weight

    for device, dtype in sorted({(weight.device, weight.dtype) for weight in weights.values()}, key=str):
        if devices.gpu_of(device) is None:
            report.notes.append(f"There are no kernels for {device}, so the layers there run on PyTorch.")
        elif dtype not in KERNEL_DTYPES:
            report.notes.append(f"There are no kernels for {dtype}, so those layers run on PyTorch. Load as bf16.")
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # from here on, nothing is still writing a weight
    for module, weight in weights.items():
        module.__dict__[layers.RESIDENT] = layers.stamp(weight)
    if hasattr(model, "set_use_kernels"):
        model.__dict__["set_use_kernels"] = functools.partial(_set_use_kernels, model)
    return report


def restore(model: nn.Module) -> None:
    """Undo `accelerate`."""
    for module in model.modules():
        module.__dict__.pop(layers.RESIDENT, None)
        if _REPLACED in module.__dict__:
            earlier, slot = module.__dict__.pop(_REPLACED), _slot(module)
            if not _is_ours(module.__dict__.get(slot)):
                continue  # replaced since, by someone else
            module.__dict__[slot] = earlier or MethodType(type(module).forward, module)
            if earlier is None and slot == "forward":
                del module.__dict__[slot]
    model.__dict__.pop("set_use_kernels", None)


def _slot(module: nn.Module) -> str:
    """The attribute that holds the forward. With a `device_map`, `forward` is a wrapper that moves tensors."""
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def _is_ours(forward: Any) -> bool:
    """By name, so that one build recognises the layers of another."""
    return "RESIDENT" in getattr(getattr(forward, "__func__", None), "__globals__", ())


def _may_replace(module: nn.Module, forward: Any) -> bool:
    """Another Hub kernel computes what the class does. A forward that anyone else set might not."""
    stock = forward is None or getattr(forward, "__func__", None) is type(module).forward
    return stock or _is_ours(forward) or (hasattr(module, "kernel_layer_name") and isinstance(forward, MethodType))


def _set_use_kernels(model: Any, *args: Any, **kwargs: Any) -> None:
    """transformers calls this from `train()` and `eval()`, and it resets every hooked layer, ours included."""
    restore(model)
    try:
        model.set_use_kernels(*args, **kwargs)
    finally:
        accelerate(model)
