"""`linear` on up to three integer weights of one form, as ops that return the results or add one to a tensor."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.paths import recorders, take
from ..runtime.plans import plans, remember, signature
from . import layout, packing
from .checks import check_rows, check_tensor
from .dispatch import register
from .gemm import addend, check_result
from .gemm_add import check_residual, shares_memory, write_back
from .linear_fused import check_fusion, gated
from .linear_plan import MOST_ROWS
from .norm import rms_norm
from .packed_plan import Call, plan_packed


def _check(c: Call) -> None:
    check_rows("x", c.x)
    for data, scales, bias, n in c.parts():
        if c.x.shape[-1] != c.k:
            raise ValueError(f"weight has shape {(n, c.k)}, but it must be (N, {c.x.shape[-1]}) to match x's last size")
        check_tensor("weight", data, c.x.device)
        check_tensor("weight.scales", scales, c.x.device)
        packing.check_words(data, scales, n, c.k, c.bits, c.group_size)
        check_result(c.x, n, bias, c.out_dtype)
    check_fusion(c.x, c.norm_weight, c.eps, c.sizes, c.swiglu)


def _after_norm(c: Call) -> Call:
    if c.norm_weight is None:
        return c
    return c._replace(x=rms_norm(c.x, c.norm_weight, c.eps, static_weight=c.static_weight), norm_weight=None)


def _reference(c: Call, residual: Tensor | None = None) -> list[Tensor]:
    x, dtype = _after_norm(c).x, c.dtype()
    wide = torch.float64 if torch.float64 in (x.dtype, dtype) else torch.float32
    ys = []
    for data, scales, bias, n in c.parts():
        weight = packing.real_weight(data, scales, n, c.k, c.group_size)
        # A copy of x, because autograd keeps it, and it may be the residual.
        y, term = torch.nn.functional.linear(x.to(wide, copy=True), weight.to(wide)), addend(residual, bias)
        ys.append((y if term is None else y + term).to(dtype).contiguous())
    return gated(ys) if c.swiglu else ys


def _run(args: tuple[Any, ...], residual: Tensor | None = None) -> list[Tensor]:
    """`residual` is checked and dense. It is the result, if that was added to it in place."""
    key = ("packed", *map(signature, args[:11]), *args[11], args[12:], residual is None)
    plan = plans.get(key)
    if plan is None:
        _check(Call(*args))
        plan = remember(key, plan_packed(Call(*args), residual is not None))
    step, route, launch = plan
    if step != "launch":
        return _prepare(plan, Call(*args), residual)
    if recorders:
        take(route, args[0].device)
    return launch(args, residual)


def _prepare(plan: Any, c: Call, residual: Tensor | None) -> list[Tensor]:
    """Each step of a plan but the launch."""
    if plan.step == "norm":
        return _run(_after_norm(c), residual)
    if plan.step == "apart":
        ys = [_run(c.only(*part))[0] for part in c.parts()]
        return gated(ys) if c.swiglu else ys
    if plan.step == "copy":
        x = torch.nn.functional.pad(c.x, (0, -c.k % 8)).contiguous() if c.k % 8 else layout.dense_copy(c.x)
        biases: Any = {f"bias_{i}": layout.dense_copy(b) for i, (_, _, b, _) in enumerate(c.parts()) if b is not None}
        return _run(c._replace(x=x, k=x.shape[-1], **biases), residual)
    if c.x.numel() and sum(c.sizes):
        take(plan.route, c.x.device)
    if plan.step == "vendor":
        return [plan.launch(c.x, c.data_0, c.bias_0, None, c.scales_0)]
    return _reference(c, residual)


def _fake(c: Call) -> list[Tensor]:
    return [c.x.new_empty((*c.x.shape[:-1], n), dtype=c.dtype()) for n in c.widths()]


linear_packed = register(
    "linear_packed(Tensor x, Tensor? norm_weight, Tensor data_0, Tensor? data_1, Tensor? data_2, Tensor scales_0,"
    " Tensor? scales_1, Tensor? scales_2, Tensor? bias_0, Tensor? bias_1, Tensor? bias_2, SymInt[] sizes, SymInt k,"
    " int bits, int group_size, ScalarType? out_dtype, float eps, bool swiglu, bool static_weight) -> Tensor[]",
    check=lambda *args: _check(Call(*args)),
    run=lambda *args: _run(args),
    reference=lambda *args: _reference(Call(*args)),
    fake=lambda *args: _fake(Call(*args)),
)


def _call(x: Tensor, data: Tensor, scales: Tensor, residual: Tensor, bias: Tensor | None, n: int, *args: Any) -> Call:
    k, bits, group_size, static_weight = args
    tensors = x, None, data, None, None, scales, None, None, bias, None, None
    return Call(*tensors, [n], k, bits, group_size, getattr(residual, "dtype", None), 0.0, False, static_weight)


def _check_residual(x: Tensor, data: Tensor, scales: Tensor, residual: Tensor, bias: Tensor | None, *args: Any) -> None:
    check_rows("x", x)
    check_residual(x, args[0], residual, bias)
    _check(_call(x, data, scales, residual, bias, *args))


def _reference_residual(*args: Any) -> None:
    args[3].copy_(_reference(_call(*args), args[3])[0])


def _run_residual(*args: Any) -> None:
    call, residual = _call(*args), args[3]
    key = ("packed residual", *map(signature, args[:5]), args[5:])
    if key not in plans:
        _check_residual(*args)
        remember(key, None)
    if residual.numel() > MOST_ROWS * call.sizes[0]:
        residual.add_(_run(call)[0])
        return
    if shares_memory(call.x, residual):
        call = call._replace(x=call.x.clone())
    write_back(residual, _run(call, residual.contiguous())[0])


linear_packed_residual = register(
    "linear_packed_residual(Tensor x, Tensor data, Tensor scales, Tensor(a!) residual, Tensor? bias, SymInt n,"
    " SymInt k, int bits, int group_size, bool static_weight) -> ()",
    check=_check_residual,
    run=_run_residual,
    reference=_reference_residual,
    fake=lambda *args: None,
)
