"""`linear` on torch's own GEMMs."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime.devices import Gpu
from ..runtime.launch import Launch, ceil_div
from ..runtime.problem import workspace_cap
from . import layout
from .checks import FP8_LIMITS

_HALVES = (torch.bfloat16, torch.float16)


def native(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    dtype: torch.dtype,
) -> Callable[..., Tensor] | None:
    """torch's GEMM for exactly these arguments, if it has one."""
    if x.dtype != weight.dtype or (bias is not None and bias.dtype != dtype):
        return None
    if x_scale is None or weight_scale is None:
        return _linear if x.dtype == dtype else None
    takes = (
        x.device.type == "cuda"
        and dtype in (_HALVES if x_scale.numel() == weight_scale.numel() == 1 else (torch.bfloat16,))
        and not (layout.in_blocks(x_scale, x) or layout.in_blocks(weight_scale, weight))
        and weight.shape[0] % 16 == 0
        and all(t is None or (t.is_contiguous() and layout.rows_aligned(t)) for t in (x, weight, bias))
    )
    return functools.partial(_scaled_mm, dtype) if takes else None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *_: None) -> Tensor:
    if not torch._C._is_any_autocast_enabled():  # much cheaper than disabling it
        return torch.nn.functional.linear(x, weight, bias).contiguous()
    with torch._C._DisableAutocast():
        return torch.nn.functional.linear(x, weight, bias).contiguous()


def _scaled_mm(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None, *scales: Any) -> Tensor:
    # `view` gives a single row the stride that the GEMM expects, whatever it had.
    rows = x if x.stride() == (x.shape[-1], 1) else x.view(-1).view(-1, x.shape[-1])
    if scales[0].numel() == scales[1].numel() == 1:
        scales = tuple([s.view(()) if s.dim() else s for s in scales])
    else:
        scales = scales[0].reshape(-1, 1).expand(len(rows), 1), scales[1].reshape(1, -1).expand(1, len(weight))
    a, b = (s if s.is_contiguous() and s.data_ptr() % 16 == 0 else layout.dense_copy(s) for s in scales)
    y = torch._scaled_mm(rows, weight.t(), a, b, bias, out_dtype=dtype)
    return y if rows is x else y.view(*x.shape[:-1], -1)


def can_dequantize(x: Tensor, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether `Dequantizing` gives this result. If not, the kernels take any number of rows."""
    return (
        dtype in (_HALVES if x.dtype in FP8_LIMITS else (x.dtype,))
        and (bias is None or bias.dtype == dtype)
        and 2 * x.shape[-1] <= workspace_cap() // 16
    )


class Slices:
    """Yields (rows, those rows in 16 bits) of a quantised matrix, reusing one buffer of at most `room` bytes."""

    def __init__(
        self, gpu: Gpu, kernel: str, shape: tuple[int, int], dtype: torch.dtype, q: Tensor, room: int, **values: int
    ) -> None:
        variant = gpu.manifest.only(kernel, dtype=layout.KERNEL_DTYPES[dtype])
        (self.total, width), tile = shape, variant.params["rows"]
        # Whole tiles, of 8 rows or more, keep each slice of the output aligned.
        step = min(self.total, room // (2 * width) // tile * tile)
        self.new_buffer = layout.allocator((step, width), dtype, q.device)
        self.launches = []
        for first in range(0, self.total, step):
            rows = min(step, self.total - first)
            grid = ceil_div(rows, tile), ceil_div(width, variant.params["block"]), 1
            launch = Launch(gpu, variant, grid, first_row=first, rows=rows, width=width, **values)
            self.launches.append((first, rows, launch))

    def __call__(self, q: Tensor, scale: Tensor) -> Iterator[tuple[slice, Tensor]]:
        buffer = self.new_buffer()
        for first, rows, launch in self.launches:
            launch(q.data_ptr(), scale.data_ptr(), buffer.data_ptr())
            yield slice(first, first + rows), buffer[:rows]


def fp8_slices(gpu: Gpu, q: Tensor, scales: layout.ScaleStrides, dtype: torch.dtype, room: int) -> Slices:
    values = {f"scale_{name}": value for name, value in scales._asdict().items()}
    shape = math.prod(q.shape[:-1]), q.shape[-1]
    return Slices(gpu, "dequantize", shape, dtype, q, room, q_stride=layout.row_stride(q) or 0, **values)


class Dequantizing:
    """torch's 16-bit GEMM on quantised operands, each turned into 16 bits a slice at a time."""

    def __init__(self, x: Tensor, dtype: torch.dtype, weight_slices: Slices, x_slices: Slices | None = None) -> None:
        self.new_output = layout.allocator((*x.shape[:-1], weight_slices.total), dtype, x.device)
        self.weight_slices, self.x_slices = weight_slices, x_slices

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Any, weight_scale: Any) -> Tensor:
        if self.x_slices is None and len(self.weight_slices.launches) == 1:
            ((_, whole),) = self.weight_slices(weight, weight_scale)
            return _linear(x, whole, bias)  # the usual prefill, which the host's time bounds
        result = self.new_output()
        out = result.view(-1, self.weight_slices.total)
        for columns, w in self.weight_slices(weight, weight_scale):
            parts = self.x_slices(x, x_scale) if self.x_slices else [(slice(None), x.flatten(0, -2))]
            for rows, a in parts:
                if bias is None:
                    torch.mm(a, w.t(), out=out[rows, columns])
                else:
                    torch.addmm(bias[columns], a, w.t(), out=out[rows, columns])
            del a  # its buffer, before the next one is made
        return result
