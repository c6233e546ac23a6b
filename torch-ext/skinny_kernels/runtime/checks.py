"""Argument checks that the ops share. Each error names the argument and says how to mend it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .devices import fp8_dtype

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FP8_LIMITS = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}


def check_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device} but the input is on {device}; move it with .to('{device}')")


def check_rows(name: str, x: Tensor, *, fp8: bool = False) -> None:
    """An op's main input: (..., width), of a floating-point type."""
    check_tensor(name, x)
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension; give it one with .reshape(1)")
    if fp8 and x.dtype in FP8_LIMITS:
        check_native_fp8(name, x)
    elif x.dtype not in FLOATS:
        raise TypeError(f"{name} is {x.dtype}, which this op does not take; convert it with .to(torch.bfloat16)")


def check_native_fp8(name: str, tensor: Tensor) -> None:
    native = fp8_dtype(tensor.device)
    if tensor.dtype != native:
        raise TypeError(
            f"{name} is {tensor.dtype}, but the FP8 format of {tensor.device} is {native}. The same bytes mean other "
            f"values in the two, so do not view() it: requantise with quantize_fp8({name}.float() * its_scale)"
        )


def check_matches(name: str, tensor: Tensor, x: Tensor, shape: Sequence[int]) -> None:
    """A tensor of x's device and dtype, with the given shape."""
    check_tensor(name, tensor, x.device)
    if tensor.dtype != x.dtype:
        raise TypeError(f"{name} is {tensor.dtype} but the input is {x.dtype}; convert it with .to({x.dtype})")
    check_shape(name, tensor, shape)


def check_number(name: str, number: float) -> None:
    if not isinstance(number, (int, float, torch.SymFloat)):
        raise TypeError(f"{name} must be a Python float, not {type(number).__name__}")
    if not isinstance(number, torch.SymFloat) and abs(number) > torch.finfo(torch.float32).max:
        raise ValueError(f"{name} is {number}, but it must be within the range of fp32")


def check_eps(eps: float) -> None:
    check_number("eps", eps)
    if not eps >= 0:
        raise ValueError(f"eps is {eps}, but it must not be negative; models use 1e-5 or 1e-6")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but it must have shape {tuple(shape)}")


def check_writable(name: str, tensor: Tensor) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(f"{name} is written in place, but it is an expanded view; pass {name}.contiguous()")


def check_scale(
    name: str, scale: Tensor, device: torch.device, rows: Sequence[int], blocks: tuple[int, ...] | None = None
) -> None:
    """fp32: one value, one for each row of a tensor whose leading dimensions are `rows`, or of shape `blocks`."""
    if not isinstance(scale, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(scale).__name__}; pass torch.tensor(value, device=...)")
    check_tensor(name, scale, device)
    if scale.dtype != torch.float32:
        raise TypeError(f"{name} is {scale.dtype}, but scales are torch.float32; convert it with .float()")
    shape = tuple(scale.shape)
    per_row = shape == (*rows, 1) or shape == tuple(rows) or shape == (math.prod(rows), 1)
    if not (per_row or scale.numel() == 1 or (blocks is not None and shape == blocks)):
        raise ValueError(
            f"{name} has shape {shape}, but it must hold one value, or one per row with shape {(*rows, 1)}"
            + ("" if blocks is None else f", or one per block of 128 with shape {blocks}")
        )
