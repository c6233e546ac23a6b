"""The GEMMs of a mixture of experts. `routing` says what pairs and jobs are."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import abi
from ..activation import silu_or_gelu
from ..formats import codec_for
from ..formats.scales import ScalePointer
from ..layouts import axis
from .direct import direct_loop, x_layout
from .epilogue import Epilogue, store_result
from .norm import FoldedNorm
from .work import BlockWork, Operand, PickedRows, SecondWeight, tiles_from

_NO_PAIR = gl.constexpr(2**31 - 1)


@gluon.jit
def _at_most(value: gl.tensor, limit: gl.tensor) -> gl.tensor:
    """NaN stays NaN."""
    return gl.where(value > limit, limit, value)


@gluon.jit
def _pairs_at(places: gl.tensor, place: gl.tensor, job: gl.tensor, listed: gl.tensor) -> gl.tensor:
    """The job's pairs, and beyond those anything."""
    return gl.load(places + place, listed, job, cache_modifier=".cg")


@gluon.jit
def _rows_from(
    matrix: gl.tuple, first_n: gl.tensor, strides: gl.tuple, ROWS: gl.constexpr, CODEC: gl.constexpr
) -> gl.tuple:
    """An expert's Operand and scales from row `first_n` on. Past its end they repeat its last rows."""
    weight, scales, n = matrix
    stride, scale_stride, scale_k_stride, shift = strides
    if CODEC.tile_rows > 1:
        return tiles_from(weight, scales, n, first_n, (stride, scale_stride.to(gl.int64), shift), ROWS)
    else:
        first_n = gl.minimum(first_n, n - 1)
        rows = Operand(weight + first_n * stride, stride, first_n, n - first_n)
        return rows, ScalePointer(scales, scale_stride, scale_k_stride, shift)


@gluon.jit
def gemm_experts(
    x: abi.Pointer16,
    norm_weight: abi.Pointer16,
    weight: abi.Pointer16,
    scales: abi.Pointer,
    bias: abi.Pointer,
    indices: abi.Pointer,
    jobs: abi.Pointer,
    out: abi.Pointer16,
    x_stride: abi.Long16x,
    weight_stride: abi.Long16x,
    expert_stride: abi.Long16x,
    expert_scale_stride: abi.Long,
    scale_stride: abi.Int,
    scale_k_stride: abi.Int,
    scale_shift: abi.Int,
    experts: abi.Int,
    top_k: abi.Int,
    n: abi.Int,
    k: abi.Int8x,
    bias_kind: abi.Int,
    out_kind: abi.Int,
    gated: abi.Int,
    gelu: abi.Int,
    offset: abi.Int,
    eps: abi.Float,
    limit: abi.Float,
    slope: abi.Float,
    up_offset: abi.Float,
    ARCH: gl.constexpr,
    LOOP: gl.constexpr,
    DTYPE: gl.constexpr,
    WEIGHT: gl.constexpr,
    GROUP: gl.constexpr,
    NORM: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SLICE_BYTES: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    """A row of `out`, (pairs, n), for each pair. The grid is (jobs, N tiles), so an expert's jobs share its reads.

    If `jobs` is null, each pair is a job. A pair whose index is outside the experts gets no result.
    The strides from one expert to the next are in bytes, and the others are as in `gemm_packed` or `gemm_skinny`.
    Biases have 16 bits, and FP8 always has block scales.

    gated   x has the pairs' rows, and an expert has n rows of the gate and then n of up. Each takes half of a block.
    else    x has a row for each pair. It must follow the gated launch.
    """
    # The second launch starts only when all before the first is complete, and so can read its weights during the first.
    if gated != 0:
        ARCH.wait_for_earlier_kernels()
    ARCH.release_next_kernel()
    CODEC: gl.constexpr = codec_for(ARCH, WEIGHT, DTYPE, GROUP)
    if WEIGHT == "fp8":
        k = (k >> 4) * 16  # the runtime promises whole 16-byte loads; this tells the compiler
    ROWS: gl.constexpr = max(16, BLOCK_N // 2)
    job, job_count, listed = gl.program_id(0), gl.num_programs(0), jobs.to(gl.int64) != 0
    jobs = jobs.to(gl.pointer_type(gl.int32))
    places = jobs + 2 * job_count + job * BLOCK_M
    # These loads pass L1, which may be stale before the wait.
    index = gl.load(indices.to(gl.pointer_type(gl.int64)) + job, ~listed, 0, cache_modifier=".cg")
    expert = index + gl.load(jobs + job, listed, 0, cache_modifier=".cg")
    count = gl.load(jobs + job_count + job, listed, 1, cache_modifier=".cg")
    place = axis(BLOCK_M, 2, x_layout(CODEC, gl.num_warps()))
    picks = gl.where(place < count, _pairs_at(places, place, job, listed), 0)
    if (count > 0) & (expert >= 0) & (expert < experts):
        first_n, all_n = gl.program_id(1) * (BLOCK_N >> gated), n << gated
        matrix = weight + expert * expert_stride, scales + expert * expert_scale_stride, all_n
        strides = weight_stride, scale_stride, scale_k_stride, scale_shift
        rows, own_scales = _rows_from(matrix, first_n, strides, ROWS, CODEC)
        picked = PickedRows(x, x_stride, 0, count, picks // gl.where(gated != 0, top_k, 1))
        work = BlockWork(picked, rows, 0, k, 1, 1, (), own_scales)
        bias += 2 * expert * all_n
        epilogue = Epilogue(out, n, (), (), bias, bias_kind, (), (), count, all_n, ())
        norm, second = (), ()
        if NORM:
            norm = FoldedNorm(Operand(norm_weight, 0, 0, 1), eps, (offset,))
        if BLOCK_N > 16:
            lower, lower_scales = _rows_from(matrix, first_n + gl.where(gated != 0, n, ROWS), strides, ROWS, CODEC)
            second = SecondWeight(lower, lower_scales, epilogue)
        SLICE: gl.constexpr = 128 if CODEC.group > 0 else SLICE_BYTES // 2
        ys, row, column = direct_loop(work, epilogue, norm, second, CODEC, BLOCK_M, BLOCK_N, SLICE, DEPTH, LOOP)
        y, pair = ys[0], gl.where(row < count, _pairs_at(places, row, job, listed), _NO_PAIR)
        if BLOCK_N > 16:
            pair, column = pair.broadcast_to(y.shape), column.broadcast_to(y.shape)
            second_column = column + ROWS
            if gated != 0:
                y = silu_or_gelu(_at_most(y, limit), gelu, ARCH, slope)
                y *= up_offset - _at_most(-_at_most(ys[1], limit), limit)
                second_column = gl.full_like(column, 0) + n
            y, pair, column = gl.join(y, ys[1]), gl.join(pair, pair), gl.join(column, second_column)  # as `gemm_packed`
        store_result(Epilogue(out, n, out_kind, (0, 1.0), (), (), (), (), _NO_PAIR, n, ()), y, pair, column)
