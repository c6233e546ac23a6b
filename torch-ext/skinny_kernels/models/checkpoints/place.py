"""Shapes an empty model after a quantised checkpoint, so that transformers' loader can fill it.

The tensors in the files decide which layers are quantised. The config's lists of names are not consulted: each
format matches them in its own way, and they may be in the names of an older transformers.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...formats import TILED, QuantizedWeight
from ...formats.fp8 import FN
from .. import hf
from ..matching import match
from ..quantize.apply import own_description
from ..quantize.experts import STACKS
from ..quantize.fp8_linear import Float8Linear
from ..quantize.linear import QuantizedLinear
from ..quantize.tiled_linear import TENSOR_NAMES, TiledLinear
from .config import SCALE_DTYPES, SCALE_NAMES, UNUSED_NAMES, Layout, Settings, read_config, scale_shapes
from .experts import Headers, make_room
from .files import is_codes
from .float4 import FACTOR_NAMES, Float4Scheme
from .refusal import inconsistent, offloaded, unsupported
from .repack import find_scheme, repack
from .storage import PART_NAMES, VALUE_NAMES, Scheme

_PART_NAMES = PART_NAMES | FACTOR_NAMES
# Tensors that would change what a module computes, whatever its class.
_ALTERS_A_MODULE = re.compile(r"^(weight_.*|scales|qzeros)$|rotation|hadamard|pre_quant|smooth")


class ForeignLayer(NamedTuple):
    """A layer that holds another project's codes, in place of its weight, while the checkpoint is loaded."""

    name: str
    scheme: Scheme | Float4Scheme
    dtype: torch.dtype  # of the weight that it had
    spare_bias: bool  # the files have one, and the model does not. AutoGPTQ used to write zeros.


class QuantizedLoader:
    """What `from_pretrained` calls before and after it reads the weights."""

    def __init__(self, settings: Settings, where: str | None, key_mapping: Any) -> None:
        """`where` the checkpoint states the settings; None if it does not, and its tensors imply them."""
        self.settings, self.where, self.key_mapping = settings, where, key_mapping
        self.announced = read_config(settings)
        self.foreign: list[ForeignLayer] = []
        self.stacking = True  # whether transformers makes the stacks of experts, as it may of 16-bit ones
        self.stackers: list[Callable[[], None]] = []

    def before(self, model: Any, files: list[str]) -> None:
        """Give the model, which is on the meta device, a place for each tensor of each quantised layer in `files`."""
        stored = {key: tensor for file in files for key, tensor in hf.read_headers(file).items()}
        self.stacking = not any(_needs_our_stacking(key, tensor) for key, tensor in stored.items())
        if not self.stacking:
            self._place_experts(model, stored)
        modules, headers, tied = dict(model.named_modules()), self._headers(model, stored), hf.tied_keys(model)
        self._check_announced(headers)
        exposed = hf.weights_read_by_parents(model)
        for name in filter(modules.__contains__, headers):
            module, tensors = modules[name], headers[name]
            for leaf, parameter in list(module.named_parameters(recurse=False)):
                forms = VALUE_NAMES if leaf == "weight" else {leaf}
                if not (parameter.is_floating_point() and any(is_codes(tensors[s]) for s in forms & tensors.keys())):
                    continue
                if leaf != "weight" or match(module)[0] != "Linear" or module in exposed or f"{name}.weight" in tied:
                    what = f"{name}.{leaf} is quantised, but is not the weight of a plain, untied linear layer"
                    raise unsupported(what)
                self._convert(name, module, tensors)
            for leaf in UNUSED_NAMES:
                if leaf in tensors and not hasattr(module, leaf):
                    module.register_buffer(leaf, tensors[leaf])
        _check_nothing_is_dropped(model, headers, tied)

    def after(self, model: Any) -> None:
        """Each foreign layer's tensors are dropped before the next is read."""
        for layer in self.foreign:
            _repack_layer(model.get_submodule(layer.name), layer)
        for stack in self.stackers:
            stack()
        if not self.stacking:
            hf.save_as_it_is(model)
        if self.where or any(isinstance(module, QuantizedLinear) for module in model.modules()):
            model.config.quantization_config = own_description(model) or self.settings

    def _place_experts(self, model: Any, stored: dict[str, Tensor]) -> None:
        mixtures = {name: module for name, module in model.named_modules() if STACKS[0] in module._parameters}
        # Once renamed, a key may still lack the model's prefix, or have it in a model that does not.
        prefix, headers = f"{model.base_model_prefix}.", Headers()
        for name, tensors in self._headers(model, stored).items():
            headers |= dict.fromkeys((name, prefix + name, name.removeprefix(prefix)), tensors)
        for name, module in mixtures.items():
            if stacker := make_room(name, module, headers, self.announced.floats):
                self.stackers.append(stacker)

    def _convert(self, name: str, module: Any, tensors: dict[str, Tensor]) -> None:
        n, k = module.out_features, module.in_features
        if module.bias is not None and "bias" not in tensors:
            raise inconsistent(f"{name} has no bias, but the model's config gives it one")
        hf.mark_initialized(module)
        if "weight" in tensors and tensors["weight"].is_floating_point() and is_codes(tensors["weight"]):
            scale_name = _checked_scale(name, tensors, (n, k), self.announced.layouts)
            Float8Linear.convert(module, tensors["weight"], scale_name, tensors[scale_name])
        elif self.announced.own and (self.where or "weight_groups" in tensors):
            TiledLinear.convert(module, _checked_words(name, tensors, n, k), tensors.get("weight_columns"))
        elif self.where is None:
            raise inconsistent(
                f"{name} holds packed integers, but no quantization_config says how they are packed",
                "Put the config.json that its packer wrote beside it",
            )
        else:
            self._hold_foreign(name, module, tensors)

    def _hold_foreign(self, name: str, module: Any, tensors: dict[str, Tensor]) -> None:
        parts = {leaf: t for leaf, t in tensors.items() if leaf in _PART_NAMES or leaf not in ("bias", *UNUSED_NAMES)}
        n, k, (_, integers, floats, _) = module.out_features, module.in_features, self.announced
        faults = {each: each.fault(parts, n, k) for each in floats}
        scheme: Scheme | Float4Scheme | None = next((each for each in floats if faults[each] is None), None)
        if scheme is None and floats and not integers:
            raise unsupported(f"{name} {faults[floats[0]]}")
        scheme = scheme or find_scheme(name, parts, n, k, integers)
        if spare_bias := module.bias is None and "bias" in tensors:
            parts["bias"] = tensors["bias"]
        self.foreign.append(ForeignLayer(name, scheme, module.weight.dtype, spare_bias))
        del module.weight
        module.weight = torch.empty(0)  # no parameter, but something for a parent to initialise
        for leaf, tensor in parts.items():
            setattr(module, leaf, nn.Parameter(tensor, requires_grad=False))

    def _headers(self, model: Any, stored: dict[str, Tensor]) -> Headers:
        """In the names that the loader will give the tensors."""
        own = model.state_dict()
        leaves = *SCALE_NAMES, *UNUSED_NAMES, *TENSOR_NAMES[1:], *_PART_NAMES - {"weight"}
        places = own | {f"{name}.{leaf}": True for name, _ in model.named_modules() for leaf in leaves}
        place_of = hf.key_renamer(model, self.key_mapping, places, self.stacking)
        headers: Headers = defaultdict(dict)
        for key, tensor in stored.items():
            place, rearranged = place_of(key)
            if rearranged and place in own and is_codes(tensor):
                raise unsupported(f"{key} is quantised, but transformers rearranges it into {place}")
            name, _, leaf = place.rpartition(".")
            headers[name][leaf] = tensor
        return headers

    def _check_announced(self, headers: Headers) -> None:
        """Else the files are of another model than the settings, such as an older one in the same folder."""
        holds_codes = any(t.dim() > 1 and is_codes(t) for each in headers.values() for t in each.values())
        if self.where and any(self.announced[:3]) and not holds_codes:
            raise inconsistent(
                f"{self.where} announces quantised weights, but the files hold none",
                f"If they are stale, save the model again into an empty folder. If not, remove {self.where}",
            )


def _needs_our_stacking(key: str, tensor: Tensor) -> bool:
    is_own = key.endswith(tuple(f".experts.{leaf}.weight" for leaf in STACKS))
    return is_own or (".experts." in key and tensor.dim() > 1 and is_codes(tensor))


def _repack_layer(module: Any, layer: ForeignLayer) -> None:
    parts = {leaf: tensor.detach() for leaf, tensor in module.named_parameters() if leaf in _PART_NAMES}
    if any(tensor.is_meta for tensor in parts.values()):
        raise offloaded(layer.name)
    if layer.spare_bias:
        if module.bias.any():
            raise inconsistent(f"{layer.name} has a bias, but the model's config gives it none")
        module.bias = None
    if isinstance(layer.scheme, Float4Scheme):
        weight, columns = layer.scheme.repack(layer.name, parts), None
    else:
        weight, columns = repack(layer.name, parts, module.out_features, module.in_features, layer.scheme)
    for leaf in {*parts, "weight"}:
        delattr(module, leaf)
    module.weight = nn.Parameter(torch.empty(0, dtype=layer.dtype))
    TiledLinear.convert(module, weight, columns)


def _check_nothing_is_dropped(model: Any, headers: Headers, tied: set[str]) -> None:
    """Whole modules may be left over, such as a vision tower, but not while the model lacks weights. A module that the
    model has must take all of its tensors that matter."""
    stored = {f"{name}.{leaf}".removeprefix("."): t for name, tensors in headers.items() for leaf, t in tensors.items()}
    own, modules = model.state_dict(), dict(model.named_modules())
    left_over = [key for key in stored if key not in own]
    quantised = [key for key in left_over if is_codes(stored[key])]
    lacking = [key for key, _ in model.named_parameters() if key not in stored and key not in tied]
    if quantised and lacking:
        raise unsupported(f"the model has no place for {quantised[0]}, and the files have no {lacking[0]}")
    for key in left_over:
        name, _, leaf = key.rpartition(".")
        if leaf == "scales" and f"{name}.qweight" not in stored:
            raise unsupported(f"the model has no place for {key}, by which AWQ divides an activation")
        if name in modules and leaf in SCALE_NAMES:
            raise inconsistent(f"it has {key}, but the weight that this would scale is not quantised")
        in_linear = any(isinstance(modules.get(each), nn.Linear) for each in (name, name.rpartition(".")[0]))
        if (in_linear and leaf != "bias") or (name in modules and _ALTERS_A_MODULE.search(leaf)):
            raise unsupported(f"the model has no place for {key}")


def _checked_words(name: str, tensors: dict[str, Tensor], n: int, k: int) -> QuantizedWeight:
    """A weight in our own format. No two formats or group sizes have the same types and shapes."""
    _check_names(name, tensors, *TENSOR_NAMES)
    data, groups, columns = map(tensors.get, TENSOR_NAMES)
    if columns is not None and (columns.dtype, columns.shape) != (torch.int32, (k,)):
        raise inconsistent(f"{name}.weight_columns is {columns.dtype} {tuple(columns.shape)}, not torch.int32 {(k,)}")
    if data is None or data.dtype != torch.int32:
        raise inconsistent(f"{name} has no weight of torch.int32")
    if groups is None or groups.dtype not in (torch.int32, torch.uint8):
        raise inconsistent(f"{name} has no weight_groups of torch.int32 or torch.uint8")
    shapes = tuple(data.shape), tuple(groups.shape)
    for format in TILED.values():
        for size in format.group_sizes:
            if format.forms(n, k, size) == ((data.dtype, shapes[0]), (groups.dtype, shapes[1])):
                return QuantizedWeight(format.name, (n, k), size, data, groups)
    raise inconsistent(f"{name}.weight and weight_groups have the shapes {shapes}, which fit no layer of {(n, k)}")


def _check_names(name: str, tensors: dict[str, Tensor], *known: str) -> None:
    if unknown := tensors.keys() - {"bias", *known, *UNUSED_NAMES}:
        raise unsupported(f"{name} has the unknown tensors {sorted(unknown)}")


def _checked_scale(name: str, tensors: dict[str, Tensor], shape: tuple[int, int], layouts: list[Layout]) -> str:
    """The name of the scale of a quantised weight, if the two are what the config announces."""
    weight = tensors["weight"]
    if weight.dtype != FN or weight.shape != shape:
        raise unsupported(f"{name}.weight is {weight.dtype} {tuple(weight.shape)}, not {FN} {tuple(shape)}")
    _check_names(name, tensors, "weight", *SCALE_NAMES)
    found = [leaf for leaf in SCALE_NAMES if leaf in tensors]
    if len(found) != 1:
        raise inconsistent(f"{name} must have one of {' and '.join(SCALE_NAMES)}, but has {len(found)}")
    scale, shapes = tensors[found[0]], [s for layout in layouts for s in scale_shapes(layout, *shape)]
    if scale.dtype not in SCALE_DTYPES:
        raise unsupported(f"{name}.{found[0]} is {scale.dtype}")
    if scale.shape not in shapes:
        raise unsupported(f"{name}.{found[0]} has shape {tuple(scale.shape)}, but the config implies one of {shapes}")
    return found[0]
