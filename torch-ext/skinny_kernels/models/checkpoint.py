"""Shapes an empty model after an FP8 checkpoint, so that transformers' loader can fill it.

The tensors in the files decide which layers are quantised. The config's lists of names are not consulted: each
format matches them in its own way, and they may be in the names of an older transformers.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..ops.fp8_formats import FN
from .formats import SCALE_NAMES, UNUSED_NAMES, Layout, scale_shapes, unreadable
from .matching import match
from .quantized import QuantizedLinear
from .quantizing import weights_read_by_parents


def prepare_for_checkpoint(model: Any, files: list[str], layouts: set[Layout], key_mapping: Any) -> None:
    """Give the model, which is on the meta device, a place for each FP8 weight and each scale in `files`."""
    modules, exposed = dict(model.named_modules()), weights_read_by_parents(model)
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    headers = _headers(model, files, key_mapping)
    _check_nothing_is_dropped(model, headers, tied)
    for name in filter(modules.__contains__, headers):
        module, tensors = modules[name], headers[name]
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            if leaf not in tensors or not _is_quantised(tensors[leaf]) or not parameter.is_floating_point():
                continue
            if leaf != "weight" or match(module)[0] != "Linear" or module in exposed or f"{name}.weight" in tied:
                raise unreadable(f"{name}.{leaf} is quantised, but is not the weight of a plain, untied linear layer")
            scale_name = _checked_scale(name, tensors, parameter.shape, layouts)
            QuantizedLinear.convert(module, tensors["weight"], scale_name, tensors[scale_name])
        for leaf in UNUSED_NAMES:
            if leaf in tensors and not hasattr(module, leaf):
                module.register_buffer(leaf, tensors[leaf])


def _is_quantised(tensor: Tensor) -> bool:
    return tensor.element_size() == 1 or not tensor.is_floating_point()


def _headers(model: Any, files: list[str], key_mapping: Any) -> dict[str, dict[str, Tensor]]:
    """Module name -> tensor name -> meta tensor, in the names that the loader will give them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
    from transformers.modeling_utils import load_state_dict

    mapping = get_model_conversion_mapping(model, key_mapping)
    renamings, converters = ([m for m in mapping if isinstance(m, kind)] for kind in (WeightRenaming, WeightConverter))
    own = model.state_dict()
    places = own | {
        f"{name}.{leaf}": True for name, _ in model.named_modules() for leaf in (*SCALE_NAMES, *UNUSED_NAMES)
    }
    headers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for file in files:
        for key, tensor in load_state_dict(file, map_location="meta").items():
            place, converter = rename_source_key(key, renamings, converters, model.base_model_prefix, places)
            if place not in places and key in places:
                place, converter = key, None
            if converter is not None and place in own and _is_quantised(tensor):
                raise unreadable(f"{key} is quantised, but transformers rearranges it into {place}")
            name, _, leaf = place.rpartition(".")
            headers[name][leaf] = tensor
    return headers


def _check_nothing_is_dropped(model: Any, headers: dict[str, dict[str, Tensor]], tied: set[str]) -> None:
    """Quantised tensors may be left over, such as a vision tower's, but not while the model lacks weights."""
    stored = {f"{name}.{leaf}".removeprefix("."): t for name, tensors in headers.items() for leaf, t in tensors.items()}
    own = model.state_dict()
    left_over = [key for key, tensor in stored.items() if key not in own and _is_quantised(tensor)]
    lacking = [key for key, _ in model.named_parameters() if key not in stored and key not in tied]
    if left_over and lacking:
        raise unreadable(f"the model has no place for {left_over[0]}, and the files have no {lacking[0]}")


def _checked_scale(name: str, tensors: dict[str, Tensor], shape: torch.Size, layouts: set[Layout]) -> str:
    """The name of the scale of a quantised weight, if the two are what the config announces."""
    weight = tensors["weight"]
    if weight.dtype != FN or weight.shape != shape:
        raise unreadable(f"{name}.weight is {weight.dtype} {tuple(weight.shape)}, not {FN} {tuple(shape)}")
    if unknown := tensors.keys() - {"weight", "bias", *SCALE_NAMES, *UNUSED_NAMES}:
        raise unreadable(f"{name} has the unknown tensors {sorted(unknown)}")
    found = [leaf for leaf in SCALE_NAMES if leaf in tensors]
    if len(found) != 1:
        raise unreadable(f"{name} must have one of {' and '.join(SCALE_NAMES)}, but has {len(found)}")
    scale, shapes = tensors[found[0]], [s for layout in sorted(layouts) for s in scale_shapes(layout, *shape)]
    if scale.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise unreadable(f"{name}.{found[0]} is {scale.dtype}")
    if scale.shape not in shapes:
        raise unreadable(f"{name}.{found[0]} has shape {tuple(scale.shape)}, but the config implies one of {shapes}")
    return found[0]
