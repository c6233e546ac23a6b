"""Which modules our layers can stand in for."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ..layers import SILU_CLASSES


def _code(function: Callable[..., Any]) -> tuple[Any, ...] | None:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts, code.co_argcount)


@functools.cache
def _known_forwards() -> dict[Any, str]:
    """A name or a signature says nothing of the maths, so a class qualifies by having the very same code.

    transformers copies Llama's classes into each family that shares them.
    """
    from transformers.models.llama import modeling_llama as llama

    return {
        _code(llama.LlamaRMSNorm.forward): "RMSNorm",
        _code(llama.LlamaMLP.forward): "SwiGLUMLP",
        _code(nn.Linear.forward): "Linear",
    }


def match(module: nn.Module) -> tuple[str | None, str | None]:
    """(the name of our layer for it, None); (None, why not) for a norm, MLP or linear layer; else (None, None)."""
    layer = _known_forwards().get(_code(type(module).forward))
    if layer == "SwiGLUMLP" and (activation := type(module.act_fn).__name__) not in SILU_CLASSES:
        return None, f"its activation is {activation}, not SiLU"
    if layer is not None:
        return layer, None
    if isinstance(module, nn.Linear) or type(module).__name__.endswith(("Norm", "MLP", "Linear", "Conv1D")):
        return None, "it computes something else than our layers do"
    return None, None


@functools.cache
def _tagged_class(original: type, layer: str) -> type[nn.Module]:
    return type(original.__name__, (original,), {"kernel_layer_name": layer, "__module__": original.__module__})


def tag_layers(model: nn.Module) -> nn.Module:
    """Make the model's linear layers, SwiGLU MLPs and RMSNorms visible to `kernels.kernelize`, and return it.

    Their names in a kernel mapping are "Linear", "SwiGLUMLP" and "RMSNorm". Only these instances are changed.
    """
    for module in model.modules():
        layer, _ = match(module)
        if layer is not None and not hasattr(type(module), "kernel_layer_name"):
            module.__class__ = _tagged_class(type(module), layer)  # type: ignore[arg-type]
    return model
