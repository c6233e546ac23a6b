"""Attention for a few new tokens of each sequence."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...runtime import devices, layout
from ...runtime.launch import MOST_BLOCKS, Launch, ceil_div, launcher
from ...runtime.manifest import Variant
from ...runtime.paths import Route, recorders, take
from ...runtime.plans import Run, planned
from ...runtime.register import falling_back, on_copies, register
from ...runtime.torch_private import increment_version
from ...runtime.workspace import workspace_cap
from .call import AttentionCall, check, reference, token_by_token
from .choice import AttentionProblem, attention_variants, choose_attention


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

    For T new tokens of each sequence, q, k, v, cos, sin, gate and the result have a second axis of T. The call gives
    the bits of T calls at successive positions, of which `position` is the first.

    Args:
        q: (B, H, D).
        k, v: (B, G, D), where G divides H.
        key_cache, value_cache: (B, G, S, D), written in place. Slots after `position` are not read.
        cos, sin: (B, R) or (1, R), as transformers has them. R is the rotary dimension: element i < R / 2
            rotates with element i + R / 2, and those from R on stay.
        position: int64, (B,) or (1,): the new token's slot, which is also how many come before it. None means the
            last slots. One outside the cache writes nothing, and gives NaN.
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


_TENSORS = AttentionCall._fields.index("window")
_POINTERS = (*AttentionCall._fields[:_TENSORS], "out")  # the kernel names its tensors as the op does
_BY_SEQUENCE = "cos", "sin", "position", "mask"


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


def _to_copy(c: AttentionCall) -> list[int]:
    """The positions of the tensors that the kernel cannot read where they lie. The caches are never among them."""
    (heads, head_dim), groups = c.q.shape[2:], c.k.shape[2]
    q, k, v = (_aligned(t) and layout.row_stride(t[:, :, 0]) is not None for t in c[:3])
    q_fits = q and _strides(c.q)[2] * heads < 2**30
    q_fits = q_fits and (c.gate is None or (_aligned(c.gate) and _strides(c.gate) == _strides(c.q)))
    usable = [q_fits, *(fits and _strides(t)[2] == head_dim * (groups > 1) for fits, t in ((k, c.k), (v, c.v)))]
    alike = _strides(c.cos)[1] == _strides(c.sin)[1]
    usable += [True, True, *(t.numel() == 0 or (_aligned(t) and alike) for t in (c.cos, c.sin)), True]
    usable += [layout.row_stride(c.mask) is not None, layout.rows_aligned(c.q_norm), layout.rows_aligned(c.k_norm)]
    usable += [c.gate is None or q_fits, layout.row_stride(c.sinks) is not None]
    return [i for i, ok in enumerate(usable) if not ok]


def _merge(gpu: devices.Gpu, merger: Variant, rows: int, splits: int, head_dim: int) -> Launch:
    grid = rows, ceil_div(head_dim, merger.params["width"]), 1
    return launcher(gpu, merger, grid, ("partials", "out"), splits=splits, head_dim=head_dim)


def _plan(*args: Any) -> Run:
    c = AttentionCall(*args)
    name, device, dtype, shape = "decode_attention", c.q.device, c.q.dtype, c.q.shape
    c = c if len(shape) > 3 else c.changed(lambda tensor: tensor.unsqueeze(1))
    (batch, tokens, heads, head_dim), (_, groups, capacity, _) = c.q.shape, c.key_cache.shape
    gpu = devices.gpu_of(device)
    if gpu is None:
        return falling_back(name, f"no binaries for {device}", reference)
    size = batch * heads * head_dim  # of one token's queries
    if not has_kernel(gpu, dtype, head_dim, c.cos.shape[2]) or not 0 < size < 2**25 or batch > MOST_BLOCKS:
        return falling_back(name, f"no kernel for {dtype} of shape {tuple(shape)}, or its RoPE", reference)
    if any(weight is not None and weight.dtype != dtype for weight in (c.q_norm, c.k_norm)):
        return falling_back(name, "no kernel for an fp32 q_norm or k_norm", reference)
    batch_stride, head_stride, slot_stride, _ = _strides(c.key_cache)
    if (
        _strides(c.key_cache) != _strides(c.value_cache)
        or not (_aligned(c.key_cache) and _aligned(c.value_cache))
        or max(slot_stride << 9, capacity, heads << 14) >= 2**30  # what 32-bit offsets and the grid reach
    ):
        return falling_back(name, "the caches differ in their strides, or are not aligned to 16 bytes", reference)
    if copies := _to_copy(c):
        return on_copies(_plan, copies)

    problem = AttentionProblem(layout.KERNEL_DTYPES[dtype], batch, groups, heads // groups, head_dim, bool(c.soft_cap))
    # A cache that grows needs a new plan for each token, so those plans share what they can.
    partition = planned(choose_attention, gpu, problem)
    window = min(c.window or capacity, capacity)
    variant, splits = partition.variant, partition.splits_for(window - 1)  # as many as any position could use
    rows, workspace = batch * tokens, tokens * problem.workspace_bytes(splits)
    if tokens > 1 and (workspace > workspace_cap() or rows > MOST_BLOCKS or tokens * size >= 2**25):
        return partial(token_by_token, attention_op)
    bind = partial(
        launcher,
        gpu,
        variant,
        **{f"{name}_stride": layout.row_stride(getattr(c, name)[:, :, 0]) or 0 for name in "qkv"},
        **{f"{name}_stride": 0 if (t := getattr(c, name)) is None else _strides(t)[0] for name in _BY_SEQUENCE},
        angle_stride=_strides(c.cos)[1],
        tokens=tokens,
        batch_stride=batch_stride,
        head_stride=head_stride,
        slot_stride=slot_stride,
        q_head_stride=_strides(c.q)[2],
        heads=heads,
        group=heads // groups,
        head_dim=head_dim,
        rotary_pairs=c.cos.shape[2] // 2,
        capacity=capacity,
        unsplit_slots=partition.unsplit_slots,
        prefetch=partition.step * (slot_stride == head_dim),
        v_norm=bool(c.v_norm),
        eps=c.eps,
        offset=c.offset,
        soft_cap=(c.soft_cap or 0.0) * math.log2(math.e),
        scale=(head_dim**-0.5 if c.scale is None else c.scale) * math.log2(math.e),
    )
    launch = bind((splits, problem.tiles(variant), rows), _POINTERS, window=window, appends=tokens == 1)
    # Several tokens need one another's keys. The same binary appends them first, so that they have the same bits.
    append = tokens > 1 and bind((1, problem.tiles(variant), rows), _POINTERS, window=1, appends=True)
    route = Route(name, "kernel", f"{variant.name}, {splits} parts")
    new_output = layout.allocator(shape, dtype, device)
    merge = splits > 1 and planned(_merge, gpu, partition.merger(gpu.manifest), rows * heads, splits, head_dim)
    new_workspace = layout.allocator((workspace // 4,), torch.float32, device)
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
        if append:
            append(*pointers, out.data_ptr())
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
    check=check,
    plan=_plan,
    reference=reference,
    fake=lambda q, *args: q.new_empty(q.shape),
    key_argument=3,
)
