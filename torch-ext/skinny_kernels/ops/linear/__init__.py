"""`linear`, which flattens its arguments for one of three registered ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats import QuantizedWeight
from .registered import linear_add, linear_fused, linear_plain

Weight = Tensor | QuantizedWeight
Parts = Sequence[Tensor | None]
_NO_SIZES: tuple[int, ...] = ()
_OWN_SCALES = "weight_scale is given, but a QuantizedWeight holds its own scales; leave it out"
_ONE_WEIGHT = "residual goes with one weight, and no swiglu or geglu; add it to the result instead"


def linear(
    x: Tensor,
    weight: Weight | Sequence[Weight],
    bias: Tensor | Parts | None = None,
    *,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | Parts | None = None,
    out_dtype: torch.dtype | None = None,
    static_weight: bool = False,
    split_k: int | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    swiglu: bool = False,
    geglu: bool = False,
    residual: Tensor | None = None,
    multiplier: float = 1.0,
) -> Any:
    """(x * x_scale) @ (weight * weight_scale).T + bias, summed in fp32.

    Args:
        x: (..., K). The kernels take up to 64 rows, and torch's GEMM takes more. On the kernels, each token of
            (B, T, K) has the bits that it has in (B, 1, K), if B * T is at most 8.
        weight: (N, K), of x's dtype, FP8, or a `QuantizedWeight`. Or a tuple of up to three that share x, such as
            q, k and v; `bias` and `weight_scale` are then None or tuples too, and so is the result.
        bias: (N,), of x's dtype, the result's, or fp32.
        x_scale: for FP8 x only, which needs it. fp32: one value, (..., 1), or one for each 128
            elements of a row, (..., ceil(K / 128)).
        weight_scale: for an FP8 tensor only, which needs it. fp32: one value, (N,), (N, 1), or one for
            each 128 x 128 block, (ceil(N / 128), ceil(K / 128)).
        out_dtype: by default x's. For FP8 x it is fp16 if the bias is, and otherwise bf16.
        static_weight: a promise that `weight` and `norm_weight` were not written since the stream was last
            synchronised, nor inside the current graph. The kernel then reads them before earlier kernels end.
        split_k: into how many parts to cut K, at most. Fewer are used where K is short, or where the fp32
            partial results would pass 128 MiB. None chooses, and so do integer weights.
        norm_weight: (K,), of x's dtype or fp32. With it, `rms_norm(x, norm_weight, eps)` takes the place of x.
        norm_offset: is added to `norm_weight`; 1.0 gives Gemma's norm.
        swiglu: the result is silu(gate) * up, (..., I), where `weight` is (gate, up) or one (2 * I, K), gate first.
        geglu: the same with GELU, in its form with tanh.
        residual: (..., N). The result is added to it in place, and it is returned. For one weight, without a gate.
        multiplier: of the result, on its way to `residual`.

    Returns:
        (..., N).
    """
    if residual is None and (type(multiplier) is Tensor or multiplier != 1):
        raise ValueError("multiplier is for the result's way to residual, which is not given; multiply the result")
    if norm_weight is None and (type(norm_offset) is Tensor or norm_offset):
        raise ValueError("norm_offset is added to norm_weight, which is not given; leave it out")
    if geglu and swiglu:
        raise ValueError("swiglu and geglu were both given; pass one of them")
    gate = "silu" if swiglu else "gelu" if geglu else None
    # The plainest calls come first, since they compete with torch's own for the host's time.
    if isinstance(weight, Tensor):
        format, sizes = "", _NO_SIZES
    elif isinstance(weight, QuantizedWeight):
        if weight_scale is not None:
            raise ValueError(_OWN_SCALES)
        format, sizes = weight.format, (*weight.shape, weight.group_size)
        weight_scale, weight = weight.scales, weight.data
    elif not isinstance(weight, (tuple, list)):
        raise TypeError(f"weight must be a tensor, not {type(weight).__name__}")
    elif residual is not None:
        raise ValueError(_ONE_WEIGHT)
    else:
        tensors = _flattened(x, weight, bias, x_scale, weight_scale, norm_weight)
        results = linear_fused(*tensors, out_dtype, static_weight, split_k, eps, norm_offset, gate)
        return results[0] if gate else tuple(results)

    if residual is None:
        if norm_weight is None and not gate:
            return linear_plain(
                x, weight, bias, x_scale, weight_scale, format, sizes, out_dtype, static_weight, split_k
            )
        tensors = x, weight, bias, x_scale, weight_scale, norm_weight, None, None, None, None, None, None, format, sizes
        return linear_fused(*tensors, out_dtype, static_weight, split_k, eps, norm_offset, gate)[0]
    if gate:
        raise ValueError(_ONE_WEIGHT)
    if out_dtype is not None and out_dtype != getattr(residual, "dtype", out_dtype):
        raise TypeError(f"out_dtype is {out_dtype} but residual is {residual.dtype}; leave out_dtype out")
    options = static_weight, split_k, eps, norm_offset, multiplier
    linear_add(x, weight, bias, x_scale, weight_scale, norm_weight, residual, format, sizes, *options)
    return residual


def _flattened(x: Tensor, weights: Any, biases: Any, x_scale: Any, scales: Any, norm_weight: Any) -> Sequence[Any]:
    """The tensors, formats and sizes that `linear_fused` takes for a tuple of weights."""
    count = len(weights)
    if not 1 <= count <= 3:
        raise ValueError("weight is a tuple, so it must hold one, two or three tensors")
    w = [*weights, None, None]
    b = (None, None, None) if biases is None else _padded("bias", biases, count)
    s = [None, None, None] if scales is None else _padded("weight_scale", scales, count)
    formats, sizes = "", _NO_SIZES
    for i, weight in enumerate(weights):
        if isinstance(weight, QuantizedWeight):
            if s[i] is not None:
                raise ValueError(_OWN_SCALES)
            w[i], s[i] = weight.data, weight.scales
            formats += weight.format
            sizes += (*weight.shape, weight.group_size)
        elif not isinstance(weight, Tensor):
            raise ValueError("weight is a tuple, so it must hold one, two or three tensors")
        formats += ","
    return x, w[0], b[0], x_scale, s[0], norm_weight, w[1], b[1], s[1], w[2], b[2], s[2], formats, sizes


def _padded(name: str, values: Any, count: int) -> list[Any]:
    if not isinstance(values, (tuple, list)) or len(values) != count:
        raise ValueError(f"weight is a tuple of {count}, so {name} must be None or a tuple of {count} too")
    return [*values, None, None]
