"""Attention for one new token of each sequence."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime import devices, layout
from ...runtime.checks import (
    check_eps,
    check_matches,
    check_number,
    check_rows,
    check_shape,
    check_tensor,
    check_writable,
)
from ...runtime.launch import MOST_BLOCKS, Launch, ceil_div, launcher
from ...runtime.manifest import Variant
from ...runtime.paths import Route, recorders, take
from ...runtime.plans import Run, planned
from ...runtime.register import falling_back, on_copies, register
from ...runtime.torch_private import increment_version
from ..rows.norm import check_norm_weight
from .choice import AttentionProblem, attention_variants, choose_attention
from .rope import exact_rotation, normed


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    position: Tensor | None = None,
    mask: Tensor | None = None,
    window: int | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    scale: float | None = None,
    offset: float = 0.0,
    soft_cap: float | None = None,
    v_norm: bool = False,
    sinks: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Normalise q and k, apply RoPE, append k and v to the cache, and attend to it. All floats have one dtype.

    On the kernel's path, a sequence's bits depend on the slots that it sees, and never on the cache's capacity.

    Args:
        q: (B, H, D).
        k, v: (B, G, D), where G divides H.
        key_cache, value_cache: (B, G, S, D), written in place. Slots after `position` are not read.
        cos, sin: (B, R) or (1, R), as transformers has them. R is the rotary dimension: element i < R / 2
            rotates with element i + R / 2, and those from R on stay.
        position: int64, (B,) or (1,): the new token's slot, which is also how many come before it. None means the
            last slot. One outside the cache writes nothing, and gives NaN.
        mask: bool, (B, S). False hides an earlier slot, which must still hold finite values.
        window: how many slots are seen at most, the new one included.
        q_norm, k_norm: (D,): weights of an RMSNorm over each head, before RoPE. They may be fp32, which falls back.
        scale: of the scores; D ** -0.5 by default.
        offset: is added to `q_norm` and `k_norm`; 1.0 gives Gemma's norm.
        soft_cap: each scaled score s becomes soft_cap * tanh(s / soft_cap).
        v_norm: whether v goes through an RMSNorm over each head, with no weight.
        sinks: (H,): one more score for each head's softmax, whose value is zero. It is neither scaled nor capped.
        gate: (B, H, D). The result is multiplied by sigmoid(gate).

    Returns:
        (B, H, D).
    """
    tensors = q, k, v, key_cache, value_cache, cos, sin, position, mask, q_norm, k_norm, gate, sinks
    return attention_op(*tensors, window, eps, scale, offset, soft_cap, v_norm)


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


_TENSORS = AttentionCall._fields.index("window")
_POINTERS = (*AttentionCall._fields[:_TENSORS], "out")  # the kernel names its tensors as the op does
_LEAST_CAP, _MOST_CAP = 0.001, 1000  # the kernel's tanh is exact to a share of the cap, and not of the score


def _check(*args: Any) -> None:
    c = AttentionCall(*args)
    check_rows("q", c.q)
    for name, tensor, axes in (("q", c.q, "BHD"), ("key_cache", c.key_cache, "BGSD"), ("cos", c.cos, "BR")):
        check_tensor(name, tensor)
        if tensor.dim() != len(axes):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but it must have shape ({', '.join(axes)})")
    (batch, heads, width), (_, groups, slots, _), rotary_dim = c.q.shape, c.key_cache.shape, c.cos.shape[1]
    if groups == 0 or heads % groups or slots == 0:
        raise ValueError(
            f"key_cache has {groups} heads of {slots} slots; it needs a slot, and heads that divide {heads}"
        )
    if rotary_dim % 2 or rotary_dim > width:
        raise ValueError(f"cos has {rotary_dim} columns, but it must have an even number, and at most q's {width}")
    for name, tensor in (("k", c.k), ("v", c.v)):
        check_matches(name, tensor, c.q, (batch, groups, width))
    for name, tensor in (("key_cache", c.key_cache), ("value_cache", c.value_cache)):
        check_matches(name, tensor, c.q, (batch, groups, slots, width))
        check_writable(name, tensor)
    for name, tensor in (("cos", c.cos), ("sin", c.sin)):
        check_matches(name, tensor, c.q, (1 if c.cos.shape[0] == 1 else batch, rotary_dim))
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
    """The result and the two caches, in `wide` and not in place. q, k and v are rounded to their dtype for use."""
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


def _reference(*args: Any) -> Tensor:
    result, keys, values = exact_attention(*args, wide=torch.promote_types(args[0].dtype, torch.float32))
    args[3].copy_(keys)
    args[4].copy_(values)
    return result.to(args[0].dtype).contiguous()


def has_kernel(gpu: devices.Gpu, dtype: torch.dtype, head_dim: int, rotary_dim: int) -> bool:
    return (
        bool(attention_variants(gpu.manifest, layout.KERNEL_DTYPES.get(dtype), head_dim))
        and (head_dim | rotary_dim) % 16 == 0
    )


def _strides(tensor: Tensor) -> list[int]:
    filled = tensor.numel() > 0
    return [stride * (size > 1 and filled) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _aligned(tensor: Tensor) -> bool:
    *outer, inner = _strides(tensor)
    return inner == 1 and tensor.data_ptr() % 16 == 0 and not any(stride % 8 for stride in outer)


def _merge(gpu: devices.Gpu, merger: Variant, rows: int, splits: int, head_dim: int) -> Launch:
    grid = rows, ceil_div(head_dim, merger.params["width"]), 1
    return launcher(gpu, merger, grid, ("partials", "out"), splits=splits, head_dim=head_dim)


def _plan(*args: Any) -> Run:
    c = AttentionCall(*args)
    name, device, dtype = "decode_attention", c.q.device, c.q.dtype
    (batch, heads, head_dim), (_, groups, capacity, _) = c.q.shape, c.key_cache.shape
    gpu = devices.gpu_of(device)
    if gpu is None:
        return falling_back(name, f"no binaries for {device}", _reference)
    if not has_kernel(gpu, dtype, head_dim, c.cos.shape[1]) or not 0 < c.q.numel() < 2**25 or batch > MOST_BLOCKS:
        return falling_back(name, f"no kernel for {dtype} of shape {tuple(c.q.shape)}, or its RoPE", _reference)
    if any(weight is not None and weight.dtype != dtype for weight in (c.q_norm, c.k_norm)):
        return falling_back(name, "no kernel for an fp32 q_norm or k_norm", _reference)
    batch_stride, head_stride, slot_stride, _ = _strides(c.key_cache)
    if (
        _strides(c.key_cache) != _strides(c.value_cache)
        or not (_aligned(c.key_cache) and _aligned(c.value_cache))
        or max(slot_stride << 9, capacity, heads << 14) >= 2**30  # what 32-bit offsets and the grid reach
    ):
        return falling_back(name, "the caches differ in their strides, or are not aligned to 16 bytes", _reference)
    q_fits = _aligned(c.q) and _strides(c.q)[1] * heads < 2**30
    q_fits = q_fits and (c.gate is None or (_aligned(c.gate) and _strides(c.gate) == _strides(c.q)))
    usable = [q_fits, *(_aligned(t) and _strides(t)[1] == head_dim * (groups > 1) for t in c[1:3])]
    usable += [True, True, *(t.numel() == 0 or layout.rows_aligned(t) for t in (c.cos, c.sin)), True]
    usable += [layout.row_stride(c.mask) is not None, layout.rows_aligned(c.q_norm), layout.rows_aligned(c.k_norm)]
    usable += [c.gate is None or q_fits, layout.row_stride(c.sinks) is not None]
    if not all(usable):
        return on_copies(_plan, [i for i, ok in enumerate(usable) if not ok])  # never of a cache

    problem = AttentionProblem(layout.KERNEL_DTYPES[dtype], batch, groups, heads // groups, head_dim, bool(c.soft_cap))
    # A cache that grows needs a new plan for each token, so those plans share what they can.
    partition = planned(choose_attention, gpu, problem)
    window = min(c.window or capacity, capacity)
    variant, splits = partition.variant, partition.splits_for(window - 1)  # as many as any position could use
    strided = ("q", "k", "v", "cos", "sin", "position", "mask")
    launch = launcher(
        gpu,
        variant,
        (splits, problem.tiles(variant), batch),
        _POINTERS,
        **{f"{name}_stride": 0 if (t := getattr(c, name)) is None else _strides(t)[0] for name in strided},
        batch_stride=batch_stride,
        head_stride=head_stride,
        slot_stride=slot_stride,
        q_head_stride=_strides(c.q)[1],
        heads=heads,
        group=heads // groups,
        head_dim=head_dim,
        rotary_pairs=c.cos.shape[1] // 2,
        capacity=capacity,
        window=window,
        unsplit_slots=partition.unsplit_slots,
        prefetch=partition.step * (slot_stride == head_dim),
        v_norm=bool(c.v_norm),
        eps=c.eps,
        offset=c.offset,
        soft_cap=(c.soft_cap or 0.0) * math.log2(math.e),
        scale=(head_dim**-0.5 if c.scale is None else c.scale) * math.log2(math.e),
    )
    route = Route(name, "kernel", f"{variant.name}, {splits} parts")
    new_output = layout.allocator(c.q.shape, dtype, device)
    merge = splits > 1 and planned(_merge, gpu, partition.merger(gpu.manifest), batch * heads, splits, head_dim)
    new_workspace = layout.allocator((problem.workspace_bytes(splits) // 4,), torch.float32, device)
    # The append might overwrite these before they are read.
    inputs = [i for i in (0, 1, 2, c._fields.index("gate")) if args[i] is not None]
    overlaps = [(i, cache, layout.overlap(args[i], args[cache])) for i in inputs for cache in (3, 4)]
    on_copies_of_inputs = on_copies(_plan, inputs)

    def run(*args: Any) -> Tensor:
        pointers = [0 if t is None else t.data_ptr() for t in args[:_TENSORS]]
        for i, cache, overlap in overlaps:
            if pointers[i] - pointers[cache] in overlap:
                return on_copies_of_inputs(*args)
        if recorders:
            take(route, device)
        out = new_output()
        if merge:
            partials = new_workspace()
            launch(*pointers, partials.data_ptr())
            merge(partials.data_ptr(), out.data_ptr())
        else:
            launch(*pointers, out.data_ptr())
        increment_version(args[3:5])
        return out

    return run


attention_op = register(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor cos,"
    " Tensor sin, Tensor? position, Tensor? mask, Tensor? q_norm, Tensor? k_norm, Tensor? gate, Tensor? sinks,"
    " SymInt? window, float eps, float? scale, float offset, float? soft_cap, bool v_norm) -> Tensor",
    check=_check,
    plan=_plan,
    reference=_reference,
    fake=lambda q, *args: q.new_empty(q.shape),
    key_argument=3,
)
