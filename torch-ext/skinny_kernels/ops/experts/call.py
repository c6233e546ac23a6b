"""One `experts` call: what it holds, what makes it valid, and what it computes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.checks import check_matches, check_number, check_rows, check_shape, check_tensor, check_writable
from ..rows.activation import GATES
from ..rows.norm import check_norm, check_norm_weight, exact_norm
from .stack import Stack


class ExpertsCall(NamedTuple):
    x: Tensor
    gate_up: Tensor
    down: Tensor
    indices: Tensor
    shares: Tensor
    gate_up_scales: Tensor | None
    down_scales: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    norm_weight: Tensor | None
    shared: Tensor | None
    shared_gate: Tensor | None
    residual: Tensor | None
    formats: str  # of the two stacks, with a comma between; empty for a plain tensor
    sizes: Sequence[int]  # E, N, K and the group size of each that `formats` names
    activation: str
    limit: float | None
    slope: float
    up_offset: float
    eps: float
    norm_offset: float

    def stacks(self) -> tuple[Stack, Stack]:
        first, second = self.formats.split(",")
        return (
            _stack(self.gate_up, self.gate_up_scales, self.gate_up_bias, first, self.sizes[:4]),
            _stack(self.down, self.down_scales, self.down_bias, second, self.sizes[-4:]),
        )


def _stack(data: Tensor, scales: Tensor | None, bias: Tensor | None, format: str, sizes: Sequence[int]) -> Stack:
    return Stack(data, scales, bias, format, *((sizes[:3], sizes[3]) if format else (data.shape, 0)))


def check(*args: Any) -> None:
    c = ExpertsCall(*args)
    check_rows("x", c.x)
    *rows, width = c.x.shape
    for name in ("gate_up", "down", "indices", "shares"):
        check_tensor(name, getattr(c, name), c.x.device)
    gate_up, down = c.stacks()
    if len(down.shape) != 3 or not down.shape[0]:
        raise ValueError(f"down has shape {tuple(down.shape)}, but it must have shape (E, {width}, I), with E > 0")
    count, _, inner = down.shape
    down.check("down", c.x, (count, width, inner))
    gate_up.check("gate_up", c.x, (count, 2 * inner, width))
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
    for name in ("slope", "up_offset", *["limit"] * (c.limit is not None)):
        check_number(name, getattr(c, name))
    if c.activation != "silu" and c.slope != 1:
        raise ValueError("slope is that of SiLU's sigmoid; leave it out")
    if c.norm_weight is not None:
        check_norm_weight("norm_weight", c.norm_weight, c.x)
        check_norm(c.x, None, c.norm_weight, c.eps, 0.0, False)
        check_number("norm_offset", c.norm_offset)
    elif type(c.norm_offset) is Tensor or c.norm_offset:
        raise ValueError("norm_offset is added to norm_weight, which is not given; leave it out")


def _gated(c: ExpertsCall, gate: Tensor, up: Tensor) -> Tensor:
    if c.limit is not None:
        gate, up = gate.clamp(max=c.limit), up.clamp(-c.limit, c.limit)
    if c.activation == "silu":
        return gate * (gate * c.slope).sigmoid() * (up + c.up_offset)
    return torch.nn.functional.gelu(gate, approximate="tanh") * (up + c.up_offset)


def exact_experts(*args: Any, wide: torch.dtype) -> Tensor:
    """In `wide` and not in place. On a GPU every row goes through every expert, so that nothing waits for it."""
    c = ExpertsCall(*args)
    x, shares = c.x.to(wide, copy=True), c.shares.to(wide)  # autograd keeps x, which may be the residual itself
    if c.norm_weight is not None:
        x = exact_norm(x, None, c.norm_weight, c.eps, c.norm_offset, False)
    gate_up, down = c.stacks()
    outside = (c.indices < 0) | (c.indices >= down.shape[0])
    may_skip = type(c.indices) is Tensor and x.is_cpu and not (torch.compiler.is_compiling() or torch.is_grad_enabled())
    total = torch.zeros_like(x).masked_fill((outside & (shares != 0)).any(-1, keepdim=True), torch.nan)
    for expert in range(down.shape[0]):
        chose = c.indices == expert
        taken = chose.any(-1, keepdim=True)
        if not may_skip or taken.any():
            inner = _gated(c, *gate_up.apply(expert, torch.where(taken, x, 0)).tensor_split(2, -1))
            share = torch.where(chose, shares, 0).sum(-1, keepdim=True)
            total = total + torch.where(taken, down.apply(expert, inner), 0) * share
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
