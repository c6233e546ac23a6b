"""Which modules our layers can stand in for."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from torch import nn

from .stock_code import Original, PatchedError, Witness, require_same


def original(family: str, part: str, folder: str | None = None) -> Original:
    """A class of transformers, such as ("Llama", "MLP")."""
    folder = folder or family.lower()
    return Original(f"transformers.models.{folder}.modeling_{folder}", family + part)


# A module qualifies for a layer by having the very code of one of these, which transformers copies into many families.
_LINEARS = {"Linear": (Original("torch.nn.modules.linear", "Linear"), original("Falcon", "Linear"))}
_NORMS = {
    "RMSNorm": (original("Llama", "RMSNorm"), original("T5", "LayerNorm"), original("Llama4", "TextRMSNorm")),
    "GemmaRMSNorm": (original("Gemma", "RMSNorm"), original("Qwen4Exp", "TextRMSNorm", "qwen4_exp")),
    "OlmoRMSNorm": (original("Olmo2", "RMSNorm"), original("Helium", "RMSNorm"), original("Moshi", "RMSNorm")),
    "Gemma4RMSNorm": (original("Gemma4", "RMSNorm"),),
    "GatedRMSNorm": (original("Qwen3Next", "RMSNormGated", "qwen3_next"),),
    "WeightlessRMSNorm": (original("NanoChat", "RMSNorm"),),
    "TorchRMSNorm": (Original("torch.nn.modules.normalization", "RMSNorm"),),
}
_MLPS = {"SwiGLUMLP": (original("Llama", "MLP"),), "PackedSwiGLUMLP": (original("Phi3", "MLP"),)}
_EXPERTS = {"Experts": (original("Mixtral", "Experts"),)}
ORIGINALS: dict[str, tuple[Original, ...]] = {**_LINEARS, **_NORMS, **_MLPS, **_EXPERTS}
SILUS = (Original("transformers.activations", "SiLUActivation"), Original("torch.nn.modules.activation", "SiLU"))


class MlpParts(NamedTuple):
    """The attributes that hold an MLP's modules."""

    gate_up: tuple[str, ...]
    activation: str
    down: str = "down_proj"


MLPS = {
    "SwiGLUMLP": MlpParts(("gate_proj", "up_proj"), "act_fn"),
    "PackedSwiGLUMLP": MlpParts(("gate_up_proj",), "activation_fn"),
}
ACTIVATIONS = {layer: parts.activation for layer, parts in MLPS.items()} | {"Experts": "act_fn"}


def witness_of(cls: type, *originals: Original) -> Witness | None:
    """None unless the class's `forward` is the code of one of the originals."""
    for each in originals:
        with suppress(PatchedError):
            return require_same(cls, "forward", each)
    return None


def _layer_for(module: nn.Module) -> str | None:
    """Each original's source file takes milliseconds to read, so the module's attributes narrow the search."""
    is_norm = hasattr(module, "variance_epsilon") or hasattr(module, "eps")
    rows: Mapping[str, object] = _NORMS if is_norm else _LINEARS if hasattr(module, "in_features") else _MLPS
    rows = _EXPERTS if "gate_up_proj" in module._parameters else rows
    return next((layer for layer in rows if witness_of(type(module), *ORIGINALS[layer])), None)


def match(module: nn.Module) -> tuple[str | None, str | None]:
    """(the name of our layer for it, None); (None, why not) for a norm, MLP or linear layer; else (None, None)."""
    layer = _layer_for(module)
    if layer in _NORMS and (getattr(module, "group_size", None) or len(getattr(module, "normalized_shape", ())) > 1):
        return None, "it normalises over something else than the last dimension"
    if layer in ACTIVATIONS and not witness_of(activation := type(getattr(module, ACTIVATIONS[layer])), *SILUS):
        return None, f"its activation is {activation.__name__}, not SiLU"
    if layer is not None:
        return layer, None
    named_alike = type(module).__name__.endswith(("Norm", "MLP", "Linear", "Conv1D", "Experts"))
    if isinstance(module, nn.Linear) or (named_alike and "base_layer" not in module._modules):  # which PEFT wraps
        return None, "it computes something else than our layers do"
    return None, None


@functools.cache
def _tagged_class(stock: type, layer: str) -> type[nn.Module]:
    return type(stock.__name__, (stock,), {"kernel_layer_name": layer, "__module__": stock.__module__})


def tag_layers(model: nn.Module) -> nn.Module:
    """Make the model's linear layers, SwiGLU MLPs and RMSNorms visible to `kernels.kernelize`, and return it.

    Their names in a kernel mapping are those of the classes in `layers`. Only these instances are changed.
    """
    for module in model.modules():
        layer, _ = match(module)
        if layer is not None and layer not in _EXPERTS and not hasattr(type(module), "kernel_layer_name"):
            module.__class__ = _tagged_class(type(module), layer)  # type: ignore[arg-type]
    return model
