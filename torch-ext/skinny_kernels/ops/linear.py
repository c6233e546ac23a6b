"""The skinny GEMM."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime.paths import recorders, take
from ..runtime.plans import plans, remember, signature
from . import layout
from .checks import FLOATS, FP8_LIMITS, check_native_fp8, check_rows, check_scale, check_shape, check_tensor, check_writable
from .dispatch import register
from .linear_plan import plan_linear, scaled_mm


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    static_weight: bool = False,
    split_k: int | None = None,
) -> Tensor:
    """(x * x_scale) @ (weight * weight_scale).T + bias, summed in fp32.

    Args:
        x: (..., K). The kernels take up to 64 rows, and torch's GEMM takes more.
        weight: (N, K), of x's dtype or FP8.
        bias: (N,), of x's dtype, the result's, or fp32.
        x_scale: for FP8 x only, which needs it. fp32: one value, or (..., 1).
        weight_scale: for an FP8 weight only, which needs it. fp32: one value, (N,) or (N, 1).
        out_dtype: by default x's. For FP8 x it is fp16 if the bias is, and otherwise bf16.
        static_weight: a promise that `weight` was not written since the stream was last synchronised,
            nor inside the current graph. The kernel then reads it before earlier kernels end.
        split_k: into how many parts to cut K, at most. Fewer are used where K is short, or where the fp32
            partial results would pass 128 MiB. None chooses.

    Returns:
        (..., N).
    """
    return _linear(x, weight, bias, x_scale, weight_scale, out_dtype, static_weight, split_k)


def _result_dtype(x: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is not None:
        return out_dtype
    if x.dtype not in FP8_LIMITS:
        return x.dtype
    return torch.float16 if bias is not None and bias.dtype == torch.float16 else torch.bfloat16


def _check_operands(x_name: str, x: Tensor, name: str, weight: Tensor, split_k: int | None) -> None:
    check_rows(x_name, x, fp8=True)
    check_tensor(name, weight, x.device)
    if weight.dtype in FP8_LIMITS:
        check_native_fp8(name, weight)
    elif weight.dtype != x.dtype:
        mend = "quantise it with quantize_fp8" if x.dtype in FP8_LIMITS else f"convert it with .to({x.dtype})"
        raise TypeError(f"{name} is {weight.dtype} but {x_name} is {x.dtype}; {mend}")
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"{name} has shape {tuple(weight.shape)}, but it must be (N, {x.shape[-1]}), as in nn.Linear, "
            f"to match the last dimension of {x_name}"
        )
    if split_k is not None and (not isinstance(split_k, (int, torch.SymInt)) or split_k < 1):
        raise ValueError(f"split_k is {split_k!r}, but it must be a positive integer or None")


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    out_dtype: torch.dtype | None,
    static_weight: bool,
    split_k: int | None,
) -> None:
    _check_operands("x", x, "weight", weight, split_k)
    for name, tensor, scale in (("x", x, x_scale), ("weight", weight, weight_scale)):
        if tensor.dtype in FP8_LIMITS and scale is None:
            raise ValueError(f"{name} is FP8, so {name}_scale is needed; pass the scale that it was quantised with")
        if tensor.dtype not in FP8_LIMITS and scale is not None:
            raise ValueError(f"{name}_scale is for FP8 only, but {name} is {tensor.dtype}; leave it out")
        if scale is not None:
            check_scale(f"{name}_scale", scale, x.device, tensor.shape[:-1])
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {out_dtype}, but it must be torch.bfloat16, torch.float16 or torch.float32")
    if bias is not None:
        check_tensor("bias", bias, x.device)
        check_shape("bias", bias, weight.shape[:1])
        dtype = _result_dtype(x, bias, out_dtype)
        if bias.dtype not in FLOATS or bias.dtype not in (x.dtype, dtype, torch.float32):
            raise TypeError(f"bias is {bias.dtype} but the result is {dtype}; convert it with .to({dtype})")


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    out_dtype: torch.dtype | None,
    *_: Any,
) -> Tensor:
    dtype = _result_dtype(x, bias, out_dtype)
    if x.dtype == weight.dtype == dtype and x_scale is None and (bias is None or bias.dtype == dtype):
        return torch.nn.functional.linear(x, weight, bias).to(dtype).contiguous()
    wide = torch.float64 if torch.float64 in (x.dtype, dtype) else torch.float32
    x, weight = x.to(wide), weight.to(wide)
    if x_scale is not None:
        x = x * layout.per_row(x_scale, x.shape[:-1])
    if weight_scale is not None:
        weight = weight * layout.per_row(weight_scale, weight.shape[:-1])
    y = torch.nn.functional.linear(x, weight)
    return (y if bias is None else y + bias).to(dtype).contiguous()


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    return layout.allocate(x, (*x.shape[:-1], weight.shape[0]), _result_dtype(x, bias, args[2]))


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    out_dtype: torch.dtype | None,
    static_weight: bool,
    split_k: int | None,
    in_place: bool = False,
) -> Tensor:
    """With `in_place`, the bias is a matrix that receives the result, and the caller has checked the arguments."""
    key = (
        signature(x),
        signature(weight),
        signature(bias),
        signature(x_scale),
        signature(weight_scale),
        out_dtype,
        static_weight,
        split_k,
        in_place,
    )
    plan = plans.get(key)
    if plan is None or plan.gemm is None:
        tensors: list[Any] = [x, weight, bias, x_scale, weight_scale]
        if plan is None:
            if not in_place:
                _check(x, weight, bias, x_scale, weight_scale, out_dtype, static_weight, split_k)
            dtype = _result_dtype(x, bias, out_dtype)
            plan = remember(key, plan_linear(x, weight, bias, x_scale, weight_scale, dtype, static_weight, split_k))
        if plan.copies:
            dense: Any = [layout.dense_copy(t) if i in plan.copies else t for i, t in enumerate(tensors)]
            return _run(*(*dense, out_dtype, static_weight, split_k, in_place))
        if plan.gemm is None:
            if math.prod(plan.shape) * x.shape[-1]:
                take(plan.route, x.device)
            by_torch = scaled_mm if plan.route.path == "vendor" and x_scale is not None else _reference
            return by_torch(x, weight, bias, x_scale, weight_scale, plan.dtype)
    route, shape, dtype, gemm, sum_splits, workspace_floats, _ = plan
    if recorders:
        take(route, x.device)
    out = bias if in_place and bias is not None else layout.allocate(x, shape, dtype)
    bias_at = 0 if bias is None else bias.data_ptr()
    x_scale_at = 0 if x_scale is None else x_scale.data_ptr()
    weight_scale_at = 0 if weight_scale is None else weight_scale.data_ptr()
    if sum_splits is None:
        gemm(x.data_ptr(), weight.data_ptr(), out.data_ptr(), bias_at, x_scale_at, weight_scale_at)
    else:
        partials = layout.allocate(x, (workspace_floats,), torch.float32)
        gemm(x.data_ptr(), weight.data_ptr(), partials.data_ptr(), 0, 0, 0)
        sum_splits(partials.data_ptr(), out.data_ptr(), bias_at, x_scale_at, weight_scale_at)
    return out


_linear = register(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor? x_scale, Tensor? weight_scale,"
    " ScalarType? out_dtype, bool static_weight, int? split_k) -> Tensor",
    check=_check,
    run=_run,
    reference=_reference,
    fake=_fake,
)


def _check_add(skinny_a: Tensor, weight: Tensor, output: Tensor, scale_tensor: Tensor, split_k: int | None) -> None:
    _check_operands("skinny_a", skinny_a, "b.t()", weight, split_k)
    check_scale("scale_tensor", scale_tensor, skinny_a.device, skinny_a.shape[:-1])
    check_tensor("output", output, skinny_a.device)
    check_rows("output", output)
    check_shape("output", output, (*skinny_a.shape[:-1], weight.shape[0]))
    check_writable("output", output)


def _reference_add(x: Tensor, weight: Tensor, output: Tensor, scale: Tensor, split_k: int | None) -> None:
    output.copy_(_reference(x, weight, output, scale, None, output.dtype))


def _run_add(x: Tensor, weight: Tensor, output: Tensor, scale: Tensor, split_k: int | None) -> None:
    _check_add(x, weight, output, scale, split_k)
    result = _run(x, weight, output, scale, None, output.dtype, False, split_k, in_place=True)
    if result is output:
        torch._C._increment_version((output,))
    else:
        output.copy_(result)


# output += scale_tensor * (skinny_a @ weight.T), with one rounding.
linear_add = register(
    "linear_add(Tensor skinny_a, Tensor weight, Tensor(a!) output, Tensor scale_tensor, int? split_k) -> ()",
    check=_check_add,
    run=_run_add,
    reference=_reference_add,
    fake=lambda *args: None,
)
