"""One `decode_attention` call: what it holds, what makes it valid, and what it computes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
from ..rows.norm import check_norm_weight
from .rope import exact_rotation, normed


class AttentionCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    key_cache: Tensor
    value_cache: Tensor
    cos: Tensor
    sin: Tensor
    position: Tensor | None = None
    mask: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    gate: Tensor | None = None
    sinks: Tensor | None = None
    window: int | None = None
    eps: float = 1e-6
    scale: float | None = None
    offset: float = 0.0
    soft_cap: float | None = None
    v_norm: bool = False

    def changed(self, change: Callable[[Tensor], Tensor]) -> "AttentionCall":
        """With `change` applied to each tensor that has a row for each token."""
        names = "q", "k", "v", "cos", "sin", "gate"
        changes: dict[str, Any] = {name: change(t) for name in names if (t := getattr(self, name)) is not None}
        return self._replace(**changes)


_LEAST_CAP, _MOST_CAP = 0.001, 1000  # the kernel's tanh is exact to a share of the cap, and not of the score


def check(*args: Any) -> None:
    c = AttentionCall(*args)
    check_rows("q", c.q)
    row = "BT" if c.q.dim() > 3 else "B"
    for name, tensor, axes in (("q", c.q, row + "HD"), ("key_cache", c.key_cache, "BGSD"), ("cos", c.cos, row + "R")):
        check_tensor(name, tensor)
        if tensor.dim() != len(axes):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but it must have shape ({', '.join(axes)})")
    (batch, *tokens, heads, width), (_, groups, slots, _), rotary_dim = c.q.shape, c.key_cache.shape, c.cos.shape[-1]
    if tokens == [0]:
        raise ValueError(f"q has shape {tuple(c.q.shape)}, but it must have a new token for each sequence")
    if groups == 0 or heads % groups or slots == 0:
        raise ValueError(
            f"key_cache has {groups} heads of {slots} slots; it needs a slot, and heads that divide {heads}"
        )
    if rotary_dim % 2 or rotary_dim > width:
        raise ValueError(f"cos has {rotary_dim} columns, but it must have an even number, and at most q's {width}")
    for name, tensor in (("k", c.k), ("v", c.v)):
        check_matches(name, tensor, c.q, (batch, *tokens, groups, width))
    for name, tensor in (("key_cache", c.key_cache), ("value_cache", c.value_cache)):
        check_matches(name, tensor, c.q, (batch, groups, slots, width))
        check_writable(name, tensor)
    for name, tensor in (("cos", c.cos), ("sin", c.sin)):
        check_matches(name, tensor, c.q, (1 if c.cos.shape[0] == 1 else batch, *tokens, rotary_dim))
    for name, weight in (("q_norm", c.q_norm), ("k_norm", c.k_norm)):
        if weight is not None:
            check_norm_weight(name, weight, c.q)
    for name, given, shape in (("gate", c.gate, c.q.shape), ("sinks", c.sinks, (heads,))):
        if given is not None:
            check_matches(name, given, c.q, shape)
    for name, given, dtype in (("position", c.position, torch.int64), ("mask", c.mask, torch.bool)):
        if given is not None:
            check_tensor(name, given, c.q.device)
            if given.dtype != dtype:
                raise TypeError(f"{name} is {given.dtype}, but it must be {dtype}; convert it with .to({dtype})")
    if c.position is not None and c.position.shape != (1,):
        check_shape("position", c.position, (batch,))
    if c.mask is not None:
        check_shape("mask", c.mask, (batch, slots))
    if c.window is not None and (not isinstance(c.window, (int, torch.SymInt)) or c.window < 1):
        raise ValueError(f"window is {c.window!r}, but it must be a positive integer or None")
    check_eps(c.eps)
    for name, number in (("offset", c.offset), ("scale", c.scale), ("soft_cap", c.soft_cap)):
        if number is not None or name == "offset":
            check_number(name, number)  # type: ignore[arg-type]
    if not isinstance(c.v_norm, int):
        raise TypeError(f"v_norm must be True or False, not {type(c.v_norm).__name__}; that norm has no weight")
    if c.soft_cap is not None and not _LEAST_CAP <= c.soft_cap <= _MOST_CAP:
        raise ValueError(f"soft_cap is {c.soft_cap}, but it must be None, or from {_LEAST_CAP} to {_MOST_CAP}")


def _rotated(x: Tensor, weight: Tensor | None, c: AttentionCall, wide: torch.dtype) -> Tensor:
    return exact_rotation(x.to(wide), c.cos, c.sin, weight, c.eps, c.offset)


def exact_attention(*args: Any, wide: torch.dtype, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """One token's result and the two caches, in `wide` and not in place. q, k and v are rounded before their use."""
    c = AttentionCall(*args, **options)
    batch, groups, slots, width = c.key_cache.shape
    slot = torch.arange(slots, device=c.q.device)
    newest = (slot[-1:] if c.position is None else c.position).expand(batch)[:, None]
    seen = (slot < newest) & (slot > newest - min(c.window or slots, slots))
    new = (slot == newest)[:, None, :, None]
    seen = new | (seen if c.mask is None else seen & c.mask)[:, None, :, None]
    keys = torch.where(new, _rotated(c.k, c.k_norm, c, wide)[:, :, None], c.key_cache.to(wide))
    values = torch.where(new, (normed(c.v.to(wide), c.eps) if c.v_norm else c.v)[:, :, None], c.value_cache.to(wide))
    q = _rotated(c.q, c.q_norm, c, wide).to(c.q.dtype).to(wide).unflatten(1, (groups, c.q.shape[1] // groups))
    scores = q @ torch.where(seen, keys, 0).to(c.q.dtype).to(wide).mT
    scores = scores * (max(width, 1) ** -0.5 if c.scale is None else c.scale)
    if c.soft_cap is not None:
        scores = c.soft_cap * (scores / c.soft_cap).tanh()
    scores = scores.masked_fill(~seen.mT, -math.inf)
    if c.sinks is not None:
        scores = torch.cat((scores, c.sinks.reshape(*q.shape[1:3], 1).expand(batch, -1, -1, -1)), -1)
    result = (scores.softmax(-1)[..., :slots] @ torch.where(seen, values, 0).to(c.q.dtype).to(wide)).flatten(1, 2)
    if c.gate is not None:
        result = result * c.gate.to(wide).sigmoid()
    return torch.where(new.any(2), result, math.nan), keys, values


def token_by_token(attention: Callable[..., Tensor], *args: Any) -> Tensor:
    """What a call with several tokens means."""
    c = AttentionCall(*args)
    tokens, results = c.q.shape[1], []
    first = c.q.new_full((1,), c.key_cache.shape[2] - tokens, dtype=torch.int64) if c.position is None else c.position
    c = c.changed(Tensor.clone)  # they may lie in the cache
    for token in range(tokens):
        results.append(
            attention(*c.changed(partial(Tensor.select, dim=1, index=token))._replace(position=first + token))
        )
    return torch.stack(results, 1)


def reference(*args: Any) -> Tensor:
    if args[0].dim() > 3:
        return token_by_token(reference, *args)
    result, keys, values = exact_attention(*args, wide=torch.promote_types(args[0].dtype, torch.float32))
    args[3].copy_(keys)
    args[4].copy_(values)
    return result.to(args[0].dtype).contiguous()
