"""Quantises a model's linear layers, one at a time."""

import copy
import functools
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...formats.float4 import FLOAT4
from ...ops.quantize_weight import quantize_with_room
from ...runtime import devices
from .. import hf
from ..checkpoints.config import own_config, per_channel_config
from ..matching import match
from .experts import QuantizedExperts, can_convert, stand_ins
from .fp8_linear import Float8Linear
from .guard import write_error
from .linear import QuantizedLinear
from .patterns import EVERY_LAYER, first_matches
from .tiled_linear import TiledLinear


def choose_layers(
    model: nn.Module, rules: dict[str, str | None], foreign: set[nn.Module]
) -> tuple[dict[str, str], dict[str, str]]:
    """By name: the format of each linear layer or stack of experts to quantise, and why each other matrix stays.

    It changes nothing. `rules` maps patterns to formats, and other code has replaced the forward of `foreign` modules.
    """
    modules = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    stacks = {name: m for name, m in modules.items() if isinstance(_parent(model, name), QuantizedExperts)}
    for name, module in model.named_modules():
        if module not in foreign and can_convert(module):
            stacks.update(stand_ins(name, module))
    modules |= stacks
    if not modules:
        raise ValueError("no layer can be quantised: the model has no nn.Linear")
    patterns = first_matches(rules, modules)
    formats = {name: format for name, pattern in patterns.items() if (format := rules[pattern])}
    linears = {name: module for name, module in modules.items() if not isinstance(module, QuantizedLinear)}
    for name, module in modules.items():
        if name not in linears and formats.get(name, module.format) != module.format:
            raise ValueError(
                f"{name} is {module.format} already and its 16-bit weight is gone, so it cannot become "
                f"{formats[name]}; start from the 16-bit model, or leave this layer out of weights"
            )
    for owner in owners(model):
        if getattr(owner.config, "quantization_config", None) not in (None, _description(owner)):
            if len(linears) == len(modules):
                raise ValueError("the model's config has a quantization_config already; pass weights=None")
            return {}, _other_matrices(model) | dict.fromkeys(linears, "its checkpoint keeps it so")
    for name, module in linears.items():
        _check_place(name, module.weight, formats.get(name))

    heads = {head for owner in owners(model) for head in (owner.get_output_embeddings(), *owner.children())}
    users = Counter(parameter.data_ptr() for module in model.modules() for parameter in module.parameters(False))
    exposed, adapted = hf.weights_read_by_parents(model), _adapters_layers(model)

    def obstacle(name: str, module: nn.Linear) -> str | None:
        if name not in formats:
            return f"weights[{patterns[name]!r}] is None" if name in patterns else "no pattern matches it"
        if module in adapted:
            return adapted[module]
        if name in stacks and ".base_layer." in name:
            return "its adapter reads its weight"
        if module in heads and patterns[name].split(".")[-1] != name.split(".")[-1]:
            return "it is a head of the model"
        if users[module.weight.data_ptr()] > 1:
            return "its weight is tied to another"
        if match(module)[0] != "Linear" or module in foreign or type(module.weight) is not nn.Parameter:
            return "it is not a plain nn.Linear"
        if module in exposed:
            return "a module above it reads its weight"
        if module.weight.dtype not in (torch.bfloat16, torch.float16):
            return f"its weight is {module.weight.dtype}, not bf16 or fp16"
        if name in stacks and (module.in_features % 16 or module.out_features // _parent(model, name).num_experts % 16):
            return "the widths of its experts are not multiples of 16, which the kernels need"
        if formats[name] == "fp8" and module.in_features % 16:
            return "its input size is not a multiple of 16, which the FP8 kernels need"
        return None

    kept = {name: reason for name, module in linears.items() if (reason := obstacle(name, module))}
    _check_effect(formats, patterns, kept)
    chosen = {name: module for name, module in linears.items() if name not in kept}
    for name, module in chosen.items():
        if formats[name] != "fp8" and not _is_finite(module.weight):
            raise ValueError(
                f"{name}.weight holds NaN or infinity, which {formats[name]} cannot; mend it with nan_to_num"
            )
    others = {
        name: reason for name, reason in _other_matrices(model).items() if name.removesuffix("_bias") not in stacks
    }
    return {name: formats[name] for name in chosen}, kept | others


def _parent(model: nn.Module, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def _other_matrices(model: nn.Module) -> dict[str, str]:
    """Why each weight of two or more dimensions stays, that is not a linear layer's."""
    return {
        key.removesuffix(".weight"): f"it is in {type(module).__name__}, not in an nn.Linear"
        for name, module in model.named_modules()
        for key, parameter in module.named_parameters(name, recurse=False)
        if parameter.dim() > 1 and parameter.is_floating_point() and not isinstance(module, nn.Linear)
    }


def _adapters_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Why the modules that PEFT has added stay, and those that it wraps with anything but LoRA."""
    reasons: dict[nn.Module, str] = {}
    for wrapper in model.modules():
        if parts := getattr(type(wrapper), "adapter_layer_names", None):
            for name, child in wrapper.named_children():
                if name not in ("base_layer", "original_module"):
                    reasons |= dict.fromkeys(child.modules(), "it is part of an adapter")
                elif "lora_A" not in parts:
                    reasons |= dict.fromkeys(child.modules(), "its adapter may read its weight")
    return reasons


def _check_place(name: str, weight: Tensor, format: str | None) -> None:
    if hf.is_sharded(weight):
        raise ValueError(f"{name} is sharded, and a sharded model cannot be quantised; pass weights=None")
    if weight.is_meta:
        raise ValueError(
            f"{name} is offloaded or on the meta device, so it cannot be quantised. Quantise the model on the "
            "CPU, save it with save_pretrained, and open that with load(folder, device_map=...)"
        )
    if format == "fp8" and (gpu := devices.gpu_of(weight.device)) and not gpu.manifest.select(weight="fp8"):
        raise ValueError(f"{name} is on a {gpu.manifest.target}, which has no FP8; pass weights='int8' or None")


def _check_effect(formats: dict[str, str], patterns: dict[str, str], kept: dict[str, str]) -> None:
    """The call, and each pattern but "*" that asks for a format, must leave some layer quantised."""
    effective = {patterns[name] for name in formats if name not in kept}
    idle = [patterns[name] for name in formats if patterns[name] not in (*effective, EVERY_LAYER)]
    if idle:
        reasons = "; ".join(dict.fromkeys(kept[name] for name in formats if patterns[name] == idle[0]))
        raise ValueError(f"no layer that {idle[0]!r} matches can be quantised: {reasons}")
    if kept and not effective:
        raise ValueError(f"no layer can be quantised: {'; '.join(dict.fromkeys(kept.values()))}")


def _is_finite(weight: Tensor) -> bool:
    """With no temporary of the weight's size."""
    return not weight.numel() or bool(torch.stack(weight.detach().aminmax()).isfinite().all())


def quantize_layers(model: nn.Module, chosen: dict[str, str], group_size: int) -> None:
    """Each 16-bit weight is dropped before the next is read. If interrupted, the model still runs and saves rightly."""
    changed = False
    freed: Counter[torch.device] = Counter()  # bytes, which later layers can use without raising the peak
    try:
        with torch.inference_mode(False):  # inference tensors count no writes, so they could never be static
            for name, format in chosen.items():
                if name.rpartition(".")[2] in _parent(model, name)._parameters:
                    QuantizedExperts.convert(_parent(model, name))
                    changed = True
                module: Any = model.get_submodule(name)
                device, size = module.weight.device, module.weight.nbytes
                old = weakref.ref(module.weight.untyped_storage())  # someone else may hold it
                weight = quantize_with_room(module.weight, format, group_size, max(0, freed[device]))
                if format == "fp8":
                    Float8Linear.convert(module, weight.data, "weight_scale", weight.scales)
                else:
                    TiledLinear.convert(module, weight)
                changed = True
                freed[device] += size * (old() is None) - weight.data.nbytes - weight.scales.nbytes
    finally:
        for wrapper in model.modules():
            if vars(wrapper).get("merged_adapters") and isinstance(wrapper._modules.get("base_layer"), QuantizedLinear):
                vars(wrapper)["merged_adapters"] = _MergedForGood(vars(wrapper)["merged_adapters"])
        for owner in owners(model) if changed else ():
            _record_format(model, owner)
        for owner in owners(model):
            if isinstance(owner.get_output_embeddings(), QuantizedLinear):
                owner.resize_token_embeddings = functools.partial(_keep_vocabulary, owner.get_input_embeddings())


class _MergedForGood(list[str]):
    """PEFT takes an adapter off this list before it writes the weight, and would then apply that adapter twice."""

    def pop(self, index: Any = -1) -> str:
        raise write_error("Unmerging an adapter")


def _keep_vocabulary(
    embedding: nn.Embedding,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *_: Any,
    **__: Any,
) -> nn.Embedding:
    """transformers' own method would resize the embedding, and only then fail on the quantised head."""
    size = embedding.num_embeddings
    if new_num_tokens not in (None, size) or size % (pad_to_multiple_of or 1):
        raise write_error("Resizing the vocabulary")
    return embedding


def _record_format(model: nn.Module, owner: Any) -> None:
    """In a config of the model's own: `from_config` shares one between all the models that are made from it."""
    shared, config = owner.config, copy.copy(owner.config)
    config.quantization_config = _description(owner)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = config
    layers = [name for name, module in owner.named_modules() if isinstance(module, QuantizedLinear)]
    hf.save_unconverted(owner, [f"{name}.weight" for name in layers])
    if any(isinstance(module, QuantizedExperts) for module in owner.modules()):
        hf.save_as_it_is(owner)


def owners(module: nn.Module) -> Iterator[Any]:
    """The outermost transformers models in `module`: their configs are what `save_pretrained` writes."""
    from transformers import PreTrainedModel

    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from owners(child)


def own_description(owner: nn.Module) -> dict[str, Any] | None:
    """The settings of our own format, if no other holds the model. Earlier releases read version 1."""
    formats = {module.format for module in owner.modules() if isinstance(module, TiledLinear)}
    if formats & FLOAT4.keys() or any(isinstance(module, QuantizedExperts) for module in owner.modules()):
        return own_config(2)
    return own_config(1) if formats else None


def _description(owner: nn.Module) -> dict[str, Any]:
    if own := own_description(owner):
        return own
    linears = {name: module for name, module in owner.named_modules() if isinstance(module, nn.Linear)}
    names = {name.removesuffix(".base_layer") for name, m in linears.items() if not isinstance(m, QuantizedLinear)}
    if not isinstance(getattr(owner, "lm_head", None), QuantizedLinear):
        names.add("lm_head")  # a base model's checkpoint may be opened as a causal model, whose head is 16-bit
    return per_channel_config(sorted(names))
