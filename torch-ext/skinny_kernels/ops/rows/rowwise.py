"""What the norm, the gated activations and quantisation share: FP8 output, and the launch of the one row kernel.

Their registered ops take a leading part of these arguments:

    x, scale, row_scale, other, weight, eps, offset, static_weight

The result is FP8 if `scale` (which is read) or `row_scale` (which is written) is given. A norm that adds `other` to its
result has a `factor` after its weight, and no FP8 form.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime import devices, layout
from ...runtime.checks import FP8_LIMITS, check_scale, check_shape, check_tensor, check_writable
from ...runtime.launch import launcher
from ...runtime.paths import Route, recorders, take
from ...runtime.plans import Run
from ...runtime.register import falling_back, on_copies, register
from ...runtime.torch_private import in_default_device_mode, increment_version, outside_innermost_mode
from .choice import choose_rowwise

MIN_SCALE = 2.0**-126
_X, _ROW_SCALE, _OTHER, _WEIGHT = 0, 2, 3, 4


def quantized(
    op: Callable[..., Tensor], name: str, x: Tensor, scale: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    """Call a row op for FP8 output, with the given scale or with one computed per row."""
    if scale is not None:
        return op(x, scale, None, *rest), scale
    if in_default_device_mode():
        return outside_innermost_mode(quantized, (op, name, x, scale, *rest))
    check_tensor(name, x)
    row_scale = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return op(x, None, row_scale, *rest), row_scale


def define(
    schema: str, kernel_op: str, check_inputs: Callable[..., None], formula: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Register a row op. The functions take its arguments less the scales; `formula` gives the unrounded result."""
    name, adds = schema.partition("(")[0], "factor" in schema

    def output(
        x: Tensor, scale: Tensor | None, row_scale: Tensor | None, other: Tensor | None = None, *_: Any
    ) -> tuple[tuple[int, ...], torch.dtype]:
        width = x.shape[-1] // 2 if kernel_op == "silu_mul" and other is None else x.shape[-1]
        return (*x.shape[:-1], width), x.dtype if scale is None and row_scale is None else devices.fp8_dtype(x.device)

    def check(x: Tensor, scale: Tensor | None, row_scale: Tensor | None, *rest: Any) -> None:
        check_inputs(x, *rest)
        if adds and not (scale is row_scale is None):
            raise ValueError(f"{name} has no FP8 form, and so takes no scale")
        if scale is not None:
            check_scale("scale", scale, x.device, x.shape[:-1])
        if row_scale is not None:
            check_scale("row_scale", row_scale, x.device, x.shape[:-1])
            check_shape("row_scale", row_scale, (*x.shape[:-1], 1))
            check_writable("row_scale", row_scale)
        if scale is not None and row_scale is not None:
            raise ValueError("scale and row_scale were both given; pass one of them")

    def fake(x: Tensor, *args: Any) -> Tensor:
        shape, dtype = output(x, *args)
        return x.new_empty(shape, dtype=dtype)

    def reference(x: Tensor, scale: Tensor | None, row_scale: Tensor | None, *rest: Any) -> Tensor:
        y = formula(x, *rest)
        dtype = output(x, scale, row_scale, *rest)[1]
        if row_scale is not None:
            peak = y.abs().amax(-1, keepdim=True) if y.shape[-1] else torch.zeros_like(row_scale)
            scale = (peak.float() * (1 / FP8_LIMITS[dtype])).clamp(min=MIN_SCALE)
            row_scale.copy_(scale)
        if scale is not None:
            y = (y / layout.per_row(scale, x.shape[:-1])).clamp(-FP8_LIMITS[dtype], FP8_LIMITS[dtype])
        return y.to(dtype).contiguous()

    def plan(*args: Any) -> Run:
        x, (shape, dtype), gpu = args[_X], output(*args), devices.gpu_of(args[_X].device)
        if reason := _why_no_kernel(gpu, x, shape, dtype):
            return falling_back(name, reason, reference)
        copies = _to_copy(*args)
        if not copies:
            return _launching(name, kernel_op, adds, gpu, on_copies(plan, [_X]), shape, dtype, *args)
        run = on_copies(plan, copies, [_ROW_SCALE, _OTHER] if kernel_op == "norm" and not adds else [_ROW_SCALE])
        # A copy of the weight has just been written, so it is not static.
        return (lambda *args: run(*args[:-1], False)) if _WEIGHT in copies else run

    return register(schema, check=check, plan=plan, reference=reference, fake=fake)


def _why_no_kernel(gpu: devices.Gpu | None, x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> str | None:
    rows, width = math.prod(shape[:-1]), shape[-1]
    if gpu is None:
        return f"no binaries for {x.device}"
    if x.dtype not in layout.KERNEL_DTYPES or rows * width == 0 or max(rows, width) >= 2**30:
        return f"no kernel for {x.dtype} of shape {tuple(x.shape)}"
    return f"{gpu.manifest.target} has no FP8" if dtype != x.dtype and not gpu.manifest.fp8 else None


def _to_copy(x: Tensor, scale: Tensor | None, row_scale: Tensor | None, *rest: Any) -> list[int]:
    """The positions of the arguments whose strides the kernel cannot follow."""
    dense_scales = 0 if row_scale is None or row_scale.is_contiguous() else None
    strides = layout.row_stride(x), layout.scale_strides(scale, x), dense_scales, *map(layout.row_stride, rest[:2])
    return [i for i, stride in enumerate(strides) if stride is None]


def _launching(
    name: str,
    kernel_op: str,
    adds: bool,
    gpu: Any,
    on_copy_of_x: Run,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    x: Tensor,
    scale: Tensor | None,
    row_scale: Tensor | None,
    other: Tensor | None = None,
    weight: Tensor | None = None,
    *options: Any,
) -> Run:
    eps, offset, static_weight = options[-3:] or (0.0, 0.0, False)
    rows, width, in_place = math.prod(shape[:-1]), shape[-1], kernel_op == "norm" and other is not None and not adds
    x_stride, other_stride = layout.row_stride(x) or 0, layout.row_stride(other) or 0
    variant, grid, prefetch = choose_rowwise(
        gpu,
        kernel_op,
        layout.KERNEL_DTYPES[x.dtype],
        dtype != x.dtype,
        rows,
        width,
        whole_rows=kernel_op == "norm" or row_scale is not None,
        aligned=width % 8 == 0 and all(map(layout.rows_aligned, (x, other, weight))),
        fp32_weight=weight is not None and weight.dtype == torch.float32,
        adds=adds,
    )
    launch = launcher(
        gpu,
        variant,
        grid,
        ("x", "other", "weight", "out", "scale"),
        x_stride=x_stride,
        other_stride=x_stride if other is None else other_stride,
        rows=rows,
        width=width,
        scale_stride=(layout.scale_strides(scale, x) or layout.ScaleStrides()).stride,
        dynamic=row_scale is not None,
        static_weight=bool(static_weight),
        prefetch=prefetch,
        gelu=name == "gelu_mul",
        eps=eps,
        offset=offset,
    )
    route, new_output = Route(name, "kernel", variant.name), layout.allocator(shape, dtype, x.device)
    overlap = layout.overlap(x, other) if other is not None and in_place else range(0)
    half = 2 * width if kernel_op == "silu_mul" else 0  # bytes from the gate to `up`, where both are in x

    def run(x: Tensor, scale: Any, row_scale: Any, other: Any = None, weight: Any = None, *options: Any) -> Tensor:
        x_at, scales = x.data_ptr(), options[0] if adds else row_scale if scale is None else scale
        other_at = half and x_at + half if other is None else other.data_ptr()
        if in_place and x_at - other_at in overlap:
            return on_copy_of_x(x, scale, row_scale, other, weight, *options)
        if recorders:
            take(route, x.device)
        out = new_output()
        weight_at = 0 if weight is None else weight.data_ptr()
        launch(x_at, other_at, weight_at, out.data_ptr(), 0 if scales is None else scales.data_ptr())
        if in_place:
            increment_version((other,))
        if row_scale is not None:
            increment_version((row_scale,))
        return out

    return run
