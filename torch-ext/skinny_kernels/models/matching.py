"""Which modules our layers can stand in for."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from ..layers import SILU_CLASSES

_ACTIVATIONS = {"SwiGLUMLP": "act_fn", "PackedSwiGLUMLP": "activation_fn"}  # our layer -> the attribute that holds it


def _code(function: Callable[..., Any] | None) -> tuple[Any, ...] | None:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts, code.co_argcount)


def _maths(cls: type[nn.Module]) -> tuple[Any, ...]:
    """The code of the forward, and of `_norm`, where Gemma's norm does half of its work."""
    return _code(cls.forward), _code(getattr(cls, "_norm", None))


@functools.cache
def _known_maths() -> dict[Any, str]:
    """A name or a signature says nothing of the maths, so a class qualifies by having the very same code.

    transformers copies a class into each family that shares them.
    """
    from transformers.models.gemma import modeling_gemma as gemma
    from transformers.models.llama import modeling_llama as llama
    from transformers.models.phi3 import modeling_phi3 as phi3

    return {
        _maths(llama.LlamaRMSNorm): "RMSNorm",
        _maths(gemma.GemmaRMSNorm): "GemmaRMSNorm",
        _maths(llama.LlamaMLP): "SwiGLUMLP",
        _maths(phi3.Phi3MLP): "PackedSwiGLUMLP",
        _maths(nn.Linear): "Linear",
    }


def match(module: nn.Module) -> tuple[str | None, str | None]:
    """(the name of our layer for it, None); (None, why not) for a norm, MLP or linear layer; else (None, None)."""
    layer = _known_maths().get(_maths(type(module)))
    if layer in _ACTIVATIONS:
        activation = type(getattr(module, _ACTIVATIONS[layer])).__name__
        if activation not in SILU_CLASSES:
            return None, f"its activation is {activation}, not SiLU"
    if layer is not None:
        return layer, None
    if isinstance(module, nn.Linear) or type(module).__name__.endswith(("Norm", "MLP", "Linear", "Conv1D")):
        return None, "it computes something else than our layers do"
    return None, None


def is_ours(forward: Any) -> bool:
    """By name, so that one build recognises the layers of another."""
    return "RESIDENT" in getattr(getattr(forward, "__func__", None), "__globals__", ())


def may_replace(module: nn.Module, forward: Any) -> bool:
    """Another Hub kernel computes what the class does. A forward that anyone else set might not."""
    stock = forward is None or getattr(forward, "__func__", None) is type(module).forward
    return stock or is_ours(forward) or (hasattr(module, "kernel_layer_name") and isinstance(forward, MethodType))


@functools.cache
def _tagged_class(original: type, layer: str) -> type[nn.Module]:
    return type(original.__name__, (original,), {"kernel_layer_name": layer, "__module__": original.__module__})


def tag_layers(model: nn.Module) -> nn.Module:
    """Make the model's linear layers, SwiGLU MLPs and RMSNorms visible to `kernels.kernelize`, and return it.

    Their names in a kernel mapping are those of the classes in `layers`. Only these instances are changed.
    """
    for module in model.modules():
        layer, _ = match(module)
        if layer is not None and not hasattr(type(module), "kernel_layer_name"):
            module.__class__ = _tagged_class(type(module), layer)  # type: ignore[arg-type]
    return model
