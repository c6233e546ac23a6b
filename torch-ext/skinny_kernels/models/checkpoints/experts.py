"""Gives a checkpoint's quantised experts a place to be read into, and then makes stacks of them.

Files hold them in one of three ways: as `QuantizedExperts` does, as a linear layer for each part of each expert, or as
gpt-oss's blocks. The first two are then read as any linear layer is.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import layout
from .. import hf
from ..quantize.experts import STACKS, QuantizedExperts, can_convert, gate_first, is_gpt_oss, linear_of
from ..quantize.fp8_linear import Float8Linear
from ..quantize.linear import QuantizedLinear
from ..quantize.tiled_linear import TiledLinear
from .float4 import GPT_OSS, Float4Scheme
from .refusal import inconsistent, offloaded, unsupported

Headers = dict[str, dict[str, Tensor]]  # module name -> tensor name -> meta tensor
_PARTS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def make_room(name: str, module: Any, headers: Headers, floats: Sequence[Float4Scheme]) -> Callable[[], None] | None:
    """For a module with stacks, on the meta device. Returns what to call once its tensors are read, if anything."""
    parts = next((names for names in _PARTS if f"{name}.0.{names[0]}" in headers), None)
    has_blocks, is_own = f"{STACKS[0]}_{GPT_OSS.codes}" in headers.get(name, ()), f"{name}.{STACKS[0]}" in headers
    if not (parts or has_blocks or is_own):
        return None
    if not can_convert(module) or (not is_own and has_blocks != is_gpt_oss(module)):
        raise unsupported(f"its experts are quantised, but {type(module).__name__} is not code that reads them so")
    hf.mark_initialized(module)
    if is_own:
        QuantizedExperts.convert(module)
        for leaf, linear in module.named_children():
            _require(headers, [f"{name}.{leaf}"], *dict(linear.named_parameters()))
        return None
    if parts:
        return _hold_linears(name, module, headers, parts)
    if GPT_OSS not in floats:
        raise inconsistent(f"{name} holds blocks of MXFP4, but its settings do not announce them")
    return _hold_blocks(name, module, headers[name])


def _require(headers: Headers, names: list[str], *leaves: str) -> None:
    """transformers would fill a missing tensor at random."""
    for name in names:
        if name not in headers:
            raise inconsistent(f"it lacks {name}")
        if missing := [leaf for leaf in leaves if leaf not in headers[name]]:
            raise inconsistent(f"it lacks {name}.{missing[0]}")


def _hold_linears(name: str, module: Any, headers: Headers, parts: Sequence[str]) -> Callable[[], None]:
    stock, children = type(module), dict(module._modules)
    down = QuantizedExperts.take_over(module)["down_proj"]
    count, width, inner = down.shape
    _require(headers, names := [f"{name}.{expert}.{part}" for expert in range(count) for part in parts])
    if biased := [each for each in names if "bias" in headers[each] and "qweight" not in headers[each]]:
        raise inconsistent(f"{biased[0]} has a bias, but the model's config gives it none")
    for expert in range(count):
        sizes = zip(parts, ((inner, width), (inner, width), (width, inner)), strict=True)
        module.add_module(
            str(expert), nn.ModuleDict({part: linear_of(*size, down.new_empty(size)) for part, size in sizes})
        )

    def stack() -> None:
        experts: list[Any] = [module._modules.pop(str(expert)) for expert in range(count)]
        for leaf, own in zip(STACKS, (parts[:2], parts[2:]), strict=True):
            linears = [expert.pop(part) for expert in experts for part in own]
            module.add_module(leaf, _stacked(f"{name}.{leaf}", linears).train(module.training))
        if not any(
            isinstance(linear, QuantizedLinear) for linear in module.children()
        ):  # so it stays transformers' own
            stacks = {
                leaf: nn.Parameter(each.weight.unflatten(0, (count, -1))) for leaf, each in module.named_children()
            }
            module.__class__, module._modules = stock, children
            module._parameters.update(stacks)

    return stack


def _stacked(name: str, linears: list[Any]) -> nn.Linear:
    first, (n, k) = linears[0], (linears[0].out_features, linears[0].in_features)
    if any(linear.weight.is_meta for linear in linears):
        raise offloaded(name)
    if not any(isinstance(linear, QuantizedLinear) for linear in linears):
        return linear_of(
            len(linears) * n, k, torch.cat([linear.weight.detach() for linear in linears]).requires_grad_()
        )
    if len({isinstance(linear, QuantizedLinear) and linear.describe() for linear in linears}) > 1:
        raise unsupported(f"the parts of {name} differ in format")
    if getattr(first, "weight_columns", None) is not None:
        raise unsupported(f"the experts of {name} are in act-order")
    weights = [linear.quantized_weight() for linear in linears]
    scales = [weight.scales for weight in weights]
    if isinstance(first, Float8Linear):
        scales = [s if layout.in_blocks(s, weights[0].data) else s.reshape(-1, 1).expand(n, 1) for s in scales]
    w = weights[0].as_matrix()
    if n % w.format.row_step(w) or len({scale.shape for scale in scales}) > 1:
        raise unsupported(f"the parts of {name} have {n} rows, which their blocks or tiles do not divide alike")
    data = torch.cat([weight.data.view(torch.uint8) for weight in weights]).view(w.data.dtype)
    stack = linear_of(len(linears) * n, k, torch.empty(0, dtype=first.compute_dtype))
    if isinstance(first, Float8Linear):
        Float8Linear.convert(stack, data, "weight_scale", torch.cat(scales))
    else:
        TiledLinear.convert(stack, replace(weights[0], data=data, scales=torch.cat(scales)))
    return stack


def _hold_blocks(name: str, module: Any, tensors: dict[str, Tensor]) -> Callable[[], None]:
    own = QuantizedExperts.take_over(module)
    for leaf in STACKS:
        count, k, n = own[leaf].shape
        forms = {GPT_OSS.codes: (count, n, k / 32, 16), GPT_OSS.scale: (count, n, k / 32)}
        for end, shape in forms.items():
            tensor = tensors.get(f"{leaf}_{end}")
            if tensor is None or (tensor.dtype, tensor.shape) != (torch.uint8, shape):
                raise inconsistent(f"{name} has no {leaf}_{end} of torch.uint8 that fits {count} experts of {(n, k)}")
            module.register_parameter(f"{leaf}_{end}", nn.Parameter(tensor, requires_grad=False))
        if f"{leaf}_bias" not in tensors:
            raise inconsistent(f"{name} has no {leaf}_bias")
        module.register_parameter(f"{leaf}_bias", own[f"{leaf}_bias"])
    return partial(_repack_blocks, name, module)


def _repack_blocks(name: str, module: Any) -> None:
    for leaf in STACKS:
        tensors = [module._parameters.pop(f"{leaf}_{end}").detach() for end in (GPT_OSS.codes, GPT_OSS.scale, "bias")]
        if any(tensor.is_meta for tensor in tensors):
            raise offloaded(name)
        codes, scale, bias = ((gate_first(t) if leaf == "gate_up_proj" else t).flatten(0, 1) for t in tensors)
        del tensors
        weight = GPT_OSS.repack(f"{name}.{leaf}", {GPT_OSS.codes: codes.flatten(1), GPT_OSS.scale: scale})
        stack = linear_of(weight.shape[0], weight.shape[1], bias.new_empty(0), bias.requires_grad_())
        TiledLinear.convert(stack, weight)
        module.add_module(leaf, stack.train(module.training))
