"""`linear` on torch's own GEMMs. Each function gives a plan, or None if torch has no GEMM for the call."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as torch_linear

from ...formats.base import Matrix
from ...formats.fp8 import FP8_ROWS
from ...runtime import layout
from ...runtime.devices import Gpu
from ...runtime.paths import Route, recorders, take
from ...runtime.plans import Run, any_alignment
from ...runtime.torch_private import is_any_autocast_enabled, quick_view, without_autocast
from ...runtime.workspace import workspace_cap
from .call import Call
from .problem import MOST_ROWS

_LONG = Route("linear", "vendor", f"more than {MOST_ROWS} rows")
_SLICED = Route("linear", "vendor", f"more than {MOST_ROWS} rows, dequantised in slices")
_FASTER = Route("linear", "vendor", "faster at this size")
_HALVES = (torch.bfloat16, torch.float16)


def native(call: Call) -> Run | None:
    """For exactly these types, scales and strides."""
    x, x_scale, (w,), dtype = call.x, call.x_scale, call.weights, call.dtype()
    route = _LONG if call.m > MOST_ROWS else _FASTER
    if call.residual is not None or x.dtype != w.data.dtype or (w.bias is not None and w.bias.dtype != dtype):
        return None
    if x_scale is None:
        return _plain(route, x) if x.dtype == dtype else None
    takes = (
        x.device.type == "cuda"
        and dtype in (_HALVES if x_scale.numel() == w.scales.numel() == 1 else (torch.bfloat16,))
        and not (layout.in_blocks(x_scale, x) or w.format.scales_along_k(w))
        and w.n % 16 == 0
        and all(t is None or (t.is_contiguous() and layout.rows_aligned(t)) for t in (x, w.data, w.bias))
    )
    return _scaled(route, x, w.data, x_scale, w.scales, dtype) if takes else None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not is_any_autocast_enabled():
        return torch_linear(x, weight, bias).contiguous()
    with without_autocast(x.device):
        return torch_linear(x, weight, bias).contiguous()


def _plain(route: Route, x: Tensor) -> Run:
    dense = x.is_contiguous()

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        if recorders:
            take(route, x.device)
        return (torch_linear if dense and not is_any_autocast_enabled() else _linear)(x, weight, bias)

    return any_alignment(run)


def _scaled(route: Route, x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Run:
    (n, k), m, shape = weight.shape, math.prod(x.shape[:-1]), (*x.shape[:-1], len(weight))
    shapes = ((), ()) if x_scale.numel() == weight_scale.numel() == 1 else ((m, 1), (1, n))
    scale_as, flat = _scale_as(x_scale, shapes[0]), x.stride() == (k, 1)
    weight_scale_as, transposed, scaled_mm = _scale_as(weight_scale, shapes[1]), ((k, n), (1, k), 0), torch._scaled_mm

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, *_: Any) -> Tensor:
        if recorders:
            take(route, x.device)
        rows = x if flat else quick_view(x, (m, k), (k, 1), 0)
        a, b = scale_as(a) if scale_as else a, weight_scale_as(b) if weight_scale_as else b
        y = scaled_mm(rows, quick_view(weight, *transposed), a, b, bias, None, dtype)
        return y if flat else y.view(*shape)

    return run


def _scale_as(scale: Tensor, shape: tuple[int, ...]) -> Run | None:
    """What gives the scale this shape, dense and aligned, unless it has it."""
    if not (scale.numel() == math.prod(shape) and scale.is_contiguous() and scale.data_ptr() % 16 == 0):
        return lambda given: layout.dense_copy(given.reshape(-1).expand(math.prod(shape))).view(shape)
    strides = (shape[1], 1) if shape else ()
    if (scale.shape, scale.stride()) == (shape, strides):
        return None
    return lambda given: quick_view(given, shape, strides, 0)


def adding(call: Call) -> Run | None:
    """Into the residual, for a dense x of many rows."""
    x, (w,), residual = call.x, call.weights, call.residual
    assert residual is not None
    plain = x.dtype == w.data.dtype == residual.dtype and x.dtype in _HALVES and w.bias is None
    if not (plain and x.is_contiguous() and residual.is_contiguous() and w.data.numel()):
        return None
    n, k, flat, overlap = w.n, w.k, x.dim() == 2, layout.overlap(x, residual)
    transposed, multiplier = ((k, n), w.data.stride()[::-1], 0), call.multiplier

    def run(x: Tensor, weight: Tensor, *rest: Any) -> None:
        if recorders:
            take(_LONG, x.device)
        residual = rest[4]
        if x.data_ptr() - residual.data_ptr() in overlap:
            x = x.clone()
        if not flat:
            x, residual = x.view(-1, k), residual.view(-1, n)
        residual.addmm_(x, quick_view(weight, *transposed), alpha=multiplier)

    return any_alignment(run)


def dequantizing(gpu: Gpu, call: Call) -> Run | None:
    """The 16-bit GEMM on quantised operands, each turned into 16 bits a slice at a time."""
    x, (w,), dtype, quantized_x = call.x, call.weights, call.dtype(), call.x_scale is not None
    if (
        call.residual is not None
        or dtype not in (_HALVES if quantized_x else (x.dtype,))
        or (w.bias is not None and w.bias.dtype != dtype)
        or 2 * w.k > workspace_cap() // 16
    ):
        return None
    n, room = w.n, workspace_cap() // (1 + quantized_x)
    if (weight_slices := w.format.slices(gpu, w, dtype, room)) is None:
        return None
    rows = Matrix(FP8_ROWS, x, call.x_scale, None, call.m, w.k, 0)
    x_slices = FP8_ROWS.slices(gpu, rows, dtype, room) if quantized_x else None
    new_output = layout.allocator((*x.shape[:-1], n), dtype, x.device)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Any, weight_scale: Any, *_rest: Any) -> Tensor:
        if recorders:
            take(_SLICED, x.device)
        if x_slices is None and len(weight_slices.launches) == 1:
            ((_, whole),) = weight_slices(weight, weight_scale)
            return _linear(x, whole, bias)  # the usual prefill, which the host's time bounds
        result = new_output()
        out = result.view(-1, n)
        for columns, w in weight_slices(weight, weight_scale):
            for rows, a in x_slices(x, x_scale) if x_slices else [(slice(None), x.flatten(0, -2))]:
                if bias is None:
                    torch.mm(a, w.t(), out=out[rows, columns])
                else:
                    torch.addmm(bias[columns], a, w.t(), out=out[rows, columns])
            del a  # its buffer, before the next one is made
        return result

    return run
