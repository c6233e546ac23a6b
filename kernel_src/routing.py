"""What goes round the experts' GEMMs: each row's choice of experts, the rows of each expert, and the weighted sum.

A pair is a row and one of its choices. Pair `row * top_k + j` is that row's choice j.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import abi
from .activation import LOG2_E, sigmoid
from .sampling.entries import rank_of
from .sampling.filters import running_sum

_GONE = gl.constexpr(-(2**31))  # below every value's rank


@gluon.jit
def _load_floats(pointer: gl.tensor, kind: gl.tensor, index: gl.tensor, inside: gl.tensor) -> gl.tensor:
    """As fp32. They are zeros where they are not inside, or if `kind` is 0."""
    narrow = gl.load(pointer.to(gl.pointer_type(gl.uint16)) + index, inside & (kind != 0) & (kind != abi.FP32), 0)
    wide = gl.load(pointer.to(gl.pointer_type(gl.float32)) + index, inside & (kind == abi.FP32), 0.0)
    as_fp16, as_bf16 = narrow.to(gl.float16, bitcast=True), narrow.to(gl.bfloat16, bitcast=True)
    return gl.where(kind == abi.FP16, as_fp16.to(gl.float32), as_bf16.to(gl.float32)) + wide


@gluon.jit
def _first_best(ranks: gl.tensor, expert: gl.tensor) -> gl.tensor:
    return gl.min(gl.where(ranks == gl.max(ranks, 0), expert, expert.shape[0]), 0)


@gluon.jit
def _in_best_groups(
    values: gl.tensor, expert: gl.tensor, experts: gl.tensor, size: gl.tensor, count: gl.tensor
) -> gl.tensor:
    """Whether each expert is in one of the `count` groups whose two greatest values have the greatest sum."""
    ranks, sums, kept = rank_of(values), gl.full_like(expert, _GONE), expert < 0
    for first in range(0, experts, size):
        member = (expert >= first) & (expert < first + size)
        best = expert == _first_best(gl.where(member, ranks, _GONE), expert)
        second = expert == _first_best(gl.where(member & ~best, ranks, _GONE), expert)
        sums = gl.where(member, rank_of(gl.sum(gl.where(best | second, values, 0.0), 0)), sums)
    for _ in range(count):
        first = _first_best(gl.where(kept, _GONE, sums), expert)
        kept |= (expert >= first) & (expert < first + size)
    return kept


@gluon.jit
def choose_experts(
    logits: abi.Pointer,
    bias: abi.Pointer,
    indices: abi.Pointer,
    shares: abi.Pointer,
    logits_kind: abi.Int,
    bias_kind: abi.Int,
    experts: abi.Int,
    top_k: abi.Int,
    group_size: abi.Int,
    top_groups: abi.Int,
    softmax: abi.Int,
    renormalize: abi.Int,
    scale: abi.Float,
    ARCH: gl.constexpr,
    EXPERTS: gl.constexpr,
    ALIGNED: gl.constexpr,
) -> None:
    """One warp takes a row of dense logits. The best expert comes first, and of equals, the lowest."""
    ARCH.release_next_kernel()
    expert = gl.arange(0, EXPERTS, gl.BlockedLayout([1], [ARCH.warp_size], [1], [0]))
    row, inside = gl.program_id(0).to(gl.int64), expert < experts
    ARCH.wait_for_earlier_kernels()
    values = gl.where(inside, _load_floats(logits, logits_kind, row * experts + expert, inside), float("-inf"))
    if softmax != 0:
        scores = gl.exp2((values - gl.max(values, 0)) * LOG2_E)
        scores /= gl.sum(scores, 0)
    else:
        scores = sigmoid(values, ARCH)
    if (bias_kind != 0) | (top_groups != 0):  # otherwise the logits have the scores' order, and fewer ties
        values = scores + _load_floats(bias, bias_kind, expert, inside)
    if top_groups != 0:
        values = gl.where(_in_best_groups(values, expert, experts, group_size, top_groups), values, float("-inf"))
    ranks, place = gl.where(inside, rank_of(values), _GONE), gl.full_like(expert, -1)
    for j in range(top_k):
        ARCH.keep_rolled()
        best = expert == _first_best(ranks, expert)
        ranks, place = gl.where(best, _GONE, ranks), gl.where(best, j, place)
    if renormalize != 0:
        scores /= gl.sum(gl.where(place >= 0, scores, 0.0), 0) + 1e-20
    gl.store(indices.to(gl.pointer_type(gl.int64)) + row * top_k + place, expert.to(gl.int64), place >= 0)
    gl.store(shares.to(gl.pointer_type(gl.float32)) + row * top_k + place, scores * scale, place >= 0)


@gluon.jit
def group_pairs(
    indices: abi.Pointer,
    jobs: abi.Pointer,
    pairs: abi.Int,
    experts: abi.Int,
    job_count: abi.Int,
    tile_shift: abi.Int,
    ARCH: gl.constexpr,
    PAIRS: gl.constexpr,
    ALIGNED: gl.constexpr,
) -> None:
    """Sorts up to PAIRS pairs into jobs, each of which is an expert and up to a tile of the pairs that chose it.

    `jobs` is int32: each job's expert, then each one's number of pairs, which is 0 for a spare job, and then a tile of
    places for each one's pairs. One block does it all, with a thread for each expert.
    """
    ARCH.release_next_kernel()
    THREADS: gl.constexpr = gl.num_warps() * ARCH.warp_size
    RUN: gl.constexpr = 16
    READING: gl.constexpr = gl.BlockedLayout([1, 1], [ARCH.warp_size // RUN, RUN], [gl.num_warps(), 1], [1, 0])
    MATCHING: gl.constexpr = gl.BlockedLayout([1, RUN], [ARCH.warp_size, 1], [gl.num_warps(), 1], [1, 0])
    FLAT: gl.constexpr = gl.BlockedLayout([1], [ARCH.warp_size], [gl.num_warps()], [0])  # which a scan needs
    ALONG: gl.constexpr = gl.SliceLayout(0, MATCHING)
    pair = gl.arange(0, PAIRS // RUN, gl.SliceLayout(1, READING))[:, None] * RUN
    pair += gl.arange(0, RUN, gl.SliceLayout(0, READING))[None, :]
    jobs, tile = jobs.to(gl.pointer_type(gl.int32)), 1 << tile_shift
    thread, runs = gl.arange(0, THREADS, gl.SliceLayout(1, MATCHING)), gl.cdiv(pairs, RUN)
    ARCH.wait_for_earlier_kernels()
    chosen = gl.load(indices.to(gl.pointer_type(gl.int64)) + pair, pair < pairs, -1)
    chosen = gl.where((chosen >= 0) & (chosen < experts), chosen, -1).to(gl.int32)
    listed = gl.allocate_shared_memory(gl.int32, [PAIRS // RUN, RUN], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    listed.reinterpret(gl.int32, [PAIRS // RUN, RUN], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])).store(chosen)
    used = 0
    for first in range(0, experts, THREADS):
        expert, count = first + thread, gl.zeros_like(thread)
        for run in range(runs):
            ARCH.keep_rolled()
            count += gl.sum((listed.index(run).load(ALONG)[None, :] == expert[:, None]).to(gl.int32), 1)
        own = (count + tile - 1) >> tile_shift
        ends = running_sum(gl.convert_layout(own, FLAT, assert_trivial=True), 0)
        job = used + gl.convert_layout(ends, own.type.layout, assert_trivial=True) - own
        used += gl.sum(own, 0)
        for i in range(gl.max(own, 0)):
            ARCH.keep_rolled()
            gl.store(jobs + job + i, expert, i < own)
            gl.store(jobs + job_count + job + i, gl.minimum(count - i * tile, tile), i < own)
        place = 2 * job_count + job * tile
        for run in range(runs):
            ARCH.keep_rolled()
            mine = (listed.index(run).load(ALONG)[None, :] == expert[:, None]).to(gl.int32)
            at = place[:, None] + running_sum(mine, 1) - 1
            gl.store(jobs + at, (run * RUN + gl.arange(0, RUN, ALONG))[None, :].broadcast_to(at.shape), mine != 0)
            place += gl.sum(mine, 1)
    for spare in range(used, job_count, THREADS):
        ARCH.keep_rolled()
        gl.store(jobs + job_count + spare + thread, 0, spare + thread < job_count)


@gluon.jit
def sum_experts(
    results: abi.Pointer,
    indices: abi.Pointer,
    shares: abi.Pointer,
    shared: abi.Pointer,
    shared_gate: abi.Pointer,
    out: abi.Pointer,
    width: abi.Int,
    experts: abi.Int,
    top_k: abi.Int,
    shares_kind: abi.Int,
    accumulate: abi.Int,
    ARCH: gl.constexpr,
    DTYPE: gl.constexpr,
    BLOCK: gl.constexpr,
    ALIGNED: gl.constexpr,
) -> None:
    """out = each row's fp32 results times their shares, in that order, plus shared * sigmoid(shared_gate).

    Those two may be null. An index outside the experts gives NaN, unless its share is 0.
    All tensors are dense, and the grid is (column tiles, rows).
    """
    ARCH.release_next_kernel()
    POINTER: gl.constexpr = gl.pointer_type(DTYPE)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [ARCH.warp_size], [gl.num_warps()], [0])
    row, column = gl.program_id(1), gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, LAYOUT)
    at, inside = row * width + column, column < width
    ARCH.wait_for_earlier_kernels()
    earlier = gl.load(out.to(POINTER) + at, inside & (accumulate != 0), 0.0)
    extra = gl.load(shared.to(POINTER) + at, inside & (shared.to(gl.int64) != 0), 0.0)
    gate = gl.load(shared_gate.to(POINTER) + row, shared_gate.to(gl.int64) != 0, float("inf"))
    total = gl.zeros([BLOCK], gl.float32, LAYOUT)
    for first in range(0, top_k, 8):
        ARCH.keep_rolled()
        for i in gl.static_range(8):  # unrolled, so that the loads overlap
            pair, exists = row * top_k + first + i + gl.zeros_like(column), inside & (first + i < top_k)
            expert = gl.load(indices.to(gl.pointer_type(gl.int64)) + pair, exists, 0)
            share = _load_floats(shares, shares_kind, pair, exists)
            result = gl.load(results.to(gl.pointer_type(gl.float32)) + pair * width + column, exists, 0.0)
            total += gl.where(
                (expert >= 0) & (expert < experts), share * result, gl.where(share == 0, 0.0, float("nan"))
            )
    total += extra.to(gl.float32) * sigmoid(gate.to(gl.float32), ARCH)
    gl.store(out.to(POINTER) + at, (total + earlier.to(gl.float32)).to(DTYPE), inside)
