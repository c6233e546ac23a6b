"""The skinny GEMM of one weight, as ops that add its result to a tensor."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..runtime.paths import recorders, take
from ..runtime.plans import plans, remember, signature
from .checks import FP8_LIMITS, check_rows, check_scale, check_shape, check_tensor, check_writable
from .dispatch import register
from .gemm import addend, check_gemm, check_operands, check_result, gemm, reference_gemm, run_gemm
from .linear_plan import LONG, MOST_ROWS, Plan, plan_linear


def _check_add(skinny_a: Tensor, weight: Tensor, output: Tensor, scale_tensor: Tensor, split_k: int | None) -> None:
    check_operands("skinny_a", skinny_a, "b.t()", weight, split_k)
    if skinny_a.dtype not in FP8_LIMITS:
        raise TypeError(
            f"skinny_a is {skinny_a.dtype}, but it must be FP8; quantise it with quantize_fp8, or call linear"
        )
    check_scale("scale_tensor", scale_tensor, skinny_a.device, skinny_a.shape[:-1])
    check_tensor("output", output, skinny_a.device)
    check_rows("output", output)
    check_shape("output", output, (*skinny_a.shape[:-1], weight.shape[0]))
    check_writable("output", output)


def _reference_add(x: Tensor, weight: Tensor, output: Tensor, scale: Tensor, split_k: int | None) -> None:
    output.copy_(reference_gemm(x, weight, output, scale, None, output.dtype))


def _run_add(x: Tensor, weight: Tensor, output: Tensor, scale: Tensor, split_k: int | None) -> None:
    _check_add(x, weight, output, scale, split_k)
    write_back(output, run_gemm(x, weight, None, scale, None, output.dtype, False, split_k, output))


def shares_memory(x: Tensor, residual: Tensor) -> bool:
    """If so, one block may write the residual while another still reads x."""
    return x.untyped_storage().data_ptr() == residual.untyped_storage().data_ptr()


def write_back(output: Tensor, result: Tensor) -> None:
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


def _check_residual(x: Tensor, weight: Tensor, residual: Tensor, *args: Any) -> None:
    bias, x_scale, weight_scale, static_weight, split_k = args
    check_gemm(x, weight, None, x_scale, weight_scale, None, static_weight, split_k)
    check_residual(x, weight.shape[0], residual, bias)


def check_residual(x: Tensor, n: int, residual: Tensor, bias: Tensor | None) -> None:
    check_tensor("residual", residual, x.device)
    check_rows("residual", residual)
    check_result(x, n, bias, residual.dtype)
    check_shape("residual", residual, (*x.shape[:-1], n))
    check_writable("residual", residual)


def _reference_residual(x: Tensor, weight: Tensor, residual: Tensor, bias: Tensor | None, *args: Any) -> None:
    # Autograd keeps x, which may be the residual itself.
    residual.copy_(reference_gemm(x.clone(), weight, addend(residual, bias), args[0], args[1], residual.dtype))


_APART, _IN_VENDOR = Plan(LONG), Plan(LONG)  # for many rows: an add after the GEMM, or in torch's


def _plan_residual(x: Tensor, weight: Tensor, residual: Tensor, bias: Tensor | None, *args: Any) -> Plan:
    _check_residual(x, weight, residual, bias, *args)
    x_scale, weight_scale, static_weight, split_k = args
    few = residual.numel() <= MOST_ROWS * len(weight)
    options = x_scale, weight_scale, residual.dtype, static_weight, split_k
    plan = plan_linear(x, weight, bias, *options, residual if few else None)
    if few:
        return plan
    plain = plan.route is LONG and bias is None and weight_scale is None and residual.is_contiguous()
    return _IN_VENDOR if plain else _APART


def run_residual(
    x: Tensor, weight: Tensor, residual: Tensor, bias: Tensor | None, *args: Any, key: Hashable = None
) -> None:
    """A `key` is as for `run_fused`."""
    x_scale, weight_scale, static_weight, split_k = args
    if key is None:
        key = ("residual", *map(signature, (x, weight, residual, bias, x_scale, weight_scale)), static_weight, split_k)
    plan = plans.get(key) or remember(key, _plan_residual(x, weight, residual, bias, *args))
    options = x_scale, weight_scale, residual.dtype, static_weight, split_k
    if plan is _APART:
        residual.add_(gemm(x, weight, bias, *options))
        return
    if copied := shares_memory(x, residual):
        x = x.clone()
    if plan is not _IN_VENDOR:
        write_back(residual, run_gemm(x, weight, bias, *options, residual, None if copied else plan))
        return
    if recorders:
        take(LONG, x.device)
    if x.dim() > 2:
        x, residual = x.flatten(0, -2), residual.flatten(0, -2)
    residual.addmm_(x, weight.t())


linear_residual = register(
    "linear_residual(Tensor x, Tensor weight, Tensor(a!) residual, Tensor? bias, Tensor? x_scale,"
    " Tensor? weight_scale, bool static_weight, int? split_k) -> ()",
    check=_check_residual,
    run=run_residual,
    reference=_reference_residual,
    fake=lambda *args: None,
)
