"""RMSNorm, with a residual add before or after it, or an FP8 cast."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import (
    check_eps,
    check_matches,
    check_number,
    check_rows,
    check_shape,
    check_tensor,
    check_writable,
)
from . import rowwise


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor | None = None,
    offset: float = 0.0,
    static_weight: bool = False,
) -> Tensor:
    """h * rsqrt(mean(h * h) + eps) * (weight + offset) over the last dimension, in fp32 with one rounding.

    Args:
        x: (..., H).
        weight: (H,), of x's dtype or fp32.
        residual: (..., H), of x's dtype. It becomes residual + x in place, and h is that sum. Without it, h is x.
        offset: 1.0 gives Gemma's norm.
        static_weight: a promise that `weight` was not written since the stream was last synchronised,
            nor inside the current graph. The kernel then reads it before earlier kernels end.

    Returns:
        (..., H), of x's dtype.
    """
    return _op(x, None, None, residual, weight, eps, offset, static_weight)


def rms_norm_fp8(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor | None = None,
    offset: float = 0.0,
    scale: Tensor | None = None,
    static_weight: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` and then `quantize_fp8`, in one kernel. Returns (q, scale)."""
    return rowwise.quantized(_op, "x", x, scale, residual, weight, eps, offset, static_weight)


def add_normed(
    x: Tensor, addend: Tensor, weight: Tensor, eps: float, offset: float, static_weight: bool, factor: Tensor | None
) -> Tensor:
    """(rms_norm(x) + addend) * factor, with one rounding. All have one dtype, and `factor` is (1,)."""
    return _add_op(x, None, None, addend, weight, factor, eps, offset, static_weight)


def check_norm_weight(name: str, weight: Tensor, x: Tensor) -> None:
    """One value for each of x's columns, in x's dtype or in fp32, which is how some models keep their norms."""
    check_tensor(name, weight, x.device)
    if weight.dtype == torch.float32:
        check_shape(name, weight, x.shape[-1:])
    else:
        check_matches(name, weight, x, x.shape[-1:])


def check_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float, static_weight: bool
) -> None:
    check_rows("x", x)
    check_norm_weight("weight", weight, x)
    if residual is not None:
        check_matches("residual", residual, x, x.shape)
        check_writable("residual", residual)
    check_eps(eps)
    check_number("offset", offset)


def exact_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float, static_weight: bool
) -> Tensor:
    if residual is not None:
        x = residual + x
        residual.copy_(x)
    h = x.to(torch.promote_types(x.dtype, torch.float32))
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * (weight.to(h.dtype) + offset)


def _check_add(x: Tensor, addend: Tensor, weight: Tensor, factor: Tensor | None, *options: Any) -> None:
    check_norm(x, None, weight, *options)
    for name, tensor, shape in (
        ("addend", addend, x.shape),
        ("weight", weight, x.shape[-1:]),
        ("factor", factor, (1,)),
    ):
        if tensor is not None:
            check_matches(name, tensor, x, shape)


def _add_formula(x: Tensor, addend: Tensor, weight: Tensor, factor: Tensor | None, *options: Any) -> Tensor:
    total = exact_norm(x, None, weight, *options) + addend
    return total if factor is None else total * factor


_add_op = rowwise.define(
    "add_normed(Tensor x, Tensor? scale, Tensor? row_scale, Tensor addend, Tensor weight, Tensor? factor,"
    " float eps, float offset, bool static_weight) -> Tensor",
    "norm",
    _check_add,
    _add_formula,
)
_op = rowwise.define(
    "rms_norm(Tensor x, Tensor? scale, Tensor(a!)? row_scale, Tensor(b!)? residual, Tensor weight,"
    " float eps, float offset, bool static_weight) -> Tensor",
    "norm",
    check_norm,
    exact_norm,
)
