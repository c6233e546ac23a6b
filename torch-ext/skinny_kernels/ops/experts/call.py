"""One `experts` call: what it holds, what makes it valid, and what it computes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...runtime.checks import check_matches, check_number, check_rows, check_shape, check_tensor, check_writable
from ..rows.activation import GATES
from ..rows.norm import check_norm, check_norm_weight, exact_norm


class ExpertsCall(NamedTuple):
    x: Tensor
    gate_up: Tensor
    down: Tensor
    indices: Tensor
    shares: Tensor
    norm_weight: Tensor | None
    shared: Tensor | None
    shared_gate: Tensor | None
    residual: Tensor | None
    activation: str
    eps: float
    norm_offset: float


def check(*args: Any) -> None:
    c = ExpertsCall(*args)
    check_rows("x", c.x)
    *rows, width = c.x.shape
    for name in ("down", "indices", "shares"):
        check_tensor(name, getattr(c, name), c.x.device)
    if c.down.dim() != 3 or not len(c.down):
        raise ValueError(f"down has shape {tuple(c.down.shape)}, but it must have shape (E, {width}, I), with E > 0")
    count, _, inner = c.down.shape
    check_matches("down", c.down, c.x, (count, width, inner))
    check_matches("gate_up", c.gate_up, c.x, (count, 2 * inner, width))
    if c.indices.dtype != torch.int64:
        raise TypeError(f"indices is {c.indices.dtype}, but it must be torch.int64; convert it with .long()")
    check_shape("indices", c.indices, (*rows, c.indices.shape[-1] if c.indices.dim() else 1))
    check_rows("shares", c.shares)
    check_shape("shares", c.shares, c.indices.shape)
    for name, shape in (("shared", c.x.shape), ("shared_gate", (*rows, 1)), ("residual", c.x.shape)):
        if getattr(c, name) is not None:
            check_matches(name, getattr(c, name), c.x, shape)
    if c.residual is not None:
        check_writable("residual", c.residual)
    if c.shared_gate is not None and c.shared is None:
        raise ValueError("shared_gate multiplies shared, which is not given; leave it out")
    if c.activation not in tuple(GATES):
        raise ValueError(f"activation is {c.activation!r}, but it must be one of {list(GATES)}")
    if c.norm_weight is not None:
        check_norm_weight("norm_weight", c.norm_weight, c.x)
        check_norm(c.x, None, c.norm_weight, c.eps, 0.0, False)
        check_number("norm_offset", c.norm_offset)
    elif type(c.norm_offset) is Tensor or c.norm_offset:
        raise ValueError("norm_offset is added to norm_weight, which is not given; leave it out")


def exact_experts(*args: Any, wide: torch.dtype) -> Tensor:
    """In `wide` and not in place. Every row goes through every expert, so that nothing waits for the device."""
    c = ExpertsCall(*args)
    x, shares = c.x.to(wide, copy=True), c.shares.to(wide)  # autograd keeps x, which may be the residual itself
    if c.norm_weight is not None:
        x = exact_norm(x, None, c.norm_weight, c.eps, c.norm_offset, False)
    outside = (c.indices < 0) | (c.indices >= len(c.down))
    total = torch.zeros_like(x).masked_fill((outside & (shares != 0)).any(-1, keepdim=True), torch.nan)
    for expert, (gate_up, down) in enumerate(zip(c.gate_up.unbind(), c.down.unbind(), strict=True)):
        chose = c.indices == expert
        taken = chose.any(-1, keepdim=True)
        gate, up = linear(torch.where(taken, x, 0), gate_up.to(wide)).tensor_split(2, -1)
        gate = (
            torch.nn.functional.silu(gate)
            if c.activation == "silu"
            else torch.nn.functional.gelu(gate, approximate="tanh")
        )
        share = torch.where(chose, shares, 0).sum(-1, keepdim=True)
        total = total + torch.where(taken, linear(gate * up, down.to(wide)), 0) * share
    if c.shared is not None:
        total = total + c.shared.to(wide, copy=True) * (
            1 if c.shared_gate is None else c.shared_gate.to(wide).sigmoid()
        )
    return total if c.residual is None else total + c.residual


def reference(*args: Any) -> Tensor | None:
    c = ExpertsCall(*args)
    result = exact_experts(*args, wide=torch.promote_types(c.x.dtype, torch.float32))
    if c.residual is None:
        return result.to(c.x.dtype).contiguous()
    c.residual.copy_(result)
    return None
