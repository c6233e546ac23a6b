"""`linear`, which hands each form of call to its registered op."""

from typing import Any

import torch
from torch import Tensor

from .gemm import gemm, linear_residual
from .linear_fused import Parts, check_fused, composed, linear_fused
from .norm import rms_norm


def linear(
    x: Tensor,
    weight: Tensor | Parts,
    bias: Tensor | Parts | None = None,
    *,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | Parts | None = None,
    out_dtype: torch.dtype | None = None,
    static_weight: bool = False,
    split_k: int | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    swiglu: bool = False,
    residual: Tensor | None = None,
) -> Any:
    """(x * x_scale) @ (weight * weight_scale).T + bias, summed in fp32.

    Args:
        x: (..., K). The kernels take up to 64 rows, and torch's GEMM takes more.
        weight: (N, K), of x's dtype or FP8. Or a tuple of up to three that share x, such as q, k and v;
            `bias` and `weight_scale` are then None or tuples too, and so is the result.
        bias: (N,), of x's dtype, the result's, or fp32.
        x_scale: for FP8 x only, which needs it. fp32: one value, (..., 1), or one for each 128
            elements of a row, (..., ceil(K / 128)).
        weight_scale: for an FP8 weight only, which needs it. fp32: one value, (N,), (N, 1), or one for
            each 128 x 128 block, (ceil(N / 128), ceil(K / 128)).
        out_dtype: by default x's. For FP8 x it is fp16 if the bias is, and otherwise bf16.
        static_weight: a promise that `weight` and `norm_weight` were not written since the stream was last
            synchronised, nor inside the current graph. The kernel then reads them before earlier kernels end.
        split_k: into how many parts to cut K, at most. Fewer are used where K is short, or where the fp32
            partial results would pass 128 MiB. None chooses.
        norm_weight: (K,). With it, `rms_norm(x, norm_weight, eps)` takes the place of x.
        swiglu: the result is silu(gate) * up, (..., I), where `weight` is (gate, up) or one (2 * I, K), gate first.
        residual: (..., N). The result is added to it in place, and it is returned. For one weight, without `swiglu`.

    Returns:
        (..., N).
    """
    several = isinstance(weight, (tuple, list))
    if residual is not None:
        if several or swiglu:
            raise ValueError("residual goes with one weight and no swiglu; add it to the result instead")
        if out_dtype is not None and out_dtype != getattr(residual, "dtype", out_dtype):
            raise TypeError(f"out_dtype is {out_dtype} but residual is {residual.dtype}; leave out_dtype out")
        if norm_weight is not None:
            x = rms_norm(x, norm_weight, eps, static_weight=static_weight)
        linear_residual(x, weight, residual, bias, x_scale, weight_scale, static_weight, split_k)
        return residual
    if not several and not swiglu and norm_weight is None:
        return gemm(x, weight, bias, x_scale, weight_scale, out_dtype, static_weight, split_k)

    count = len(weight) if several else 0
    if several and not (1 <= count <= 3 and all(isinstance(part, Tensor) for part in weight)):
        raise ValueError("weight is a tuple, so it must hold one, two or three tensors")
    parts = (
        *_three("weight", weight, count),
        *_three("bias", bias, count),
        *_three("weight_scale", weight_scale, count),
    )
    args: tuple[Any, ...] = (x, norm_weight, *parts, eps, swiglu, static_weight)
    if x_scale is None and out_dtype is None and split_k is None:
        results = linear_fused(*args)
    else:
        check_fused(*args, x_scale=x_scale, out_dtype=out_dtype, split_k=split_k)
        results = composed(*args, x_scale=x_scale, out_dtype=out_dtype, split_k=split_k)
    return tuple(results) if several and not swiglu else results[0]


def _three(name: str, value: Any, count: int) -> Parts:
    """`value` for each of three weights. `count` is how many the caller has in a tuple, or 0."""
    if value is None or count == 0:
        return value, None, None
    if not isinstance(value, (tuple, list)) or len(value) != count:
        raise ValueError(f"weight is a tuple of {count}, so {name} must be None or a tuple of {count} too")
    return (*value, None, None)[:3]
