"""The GEMMs of a mixture of experts. `routing` says what pairs and jobs are."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import abi
from ..activation import silu_or_gelu
from ..formats import codec_for
from ..layouts import axis
from .direct import direct_loop, x_layout
from .epilogue import Epilogue
from .norm import FoldedNorm
from .work import BlockWork, Operand, PickedRows, SecondWeight


@gluon.jit
def _pairs_at(places: gl.tensor, place: gl.tensor, job: gl.tensor, listed: gl.tensor) -> gl.tensor:
    """The job's pairs, and beyond those anything."""
    return gl.load(places + place, listed, job, cache_modifier=".cg")


@gluon.jit
def gemm_experts(
    x: abi.Pointer16,
    norm_weight: abi.Pointer16,
    weight: abi.Pointer16,
    indices: abi.Pointer,
    jobs: abi.Pointer,
    out: abi.Pointer16,
    x_stride: abi.Long16x,
    weight_stride: abi.Long16x,
    expert_stride: abi.Long16x,
    experts: abi.Int,
    top_k: abi.Int,
    n: abi.Int,
    k: abi.Int8x,
    gelu: abi.Int,
    offset: abi.Int,
    eps: abi.Float,
    ARCH: gl.constexpr,
    LOOP: gl.constexpr,
    DTYPE: gl.constexpr,
    WEIGHT: gl.constexpr,
    NORM: gl.constexpr,
    GATED: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SLICE_BYTES: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    """A row of `out`, (pairs, n), for each pair. The grid is (jobs, N tiles), so an expert's jobs share its reads.

    If `jobs` is null, each pair is a job. A pair whose index is outside the experts gets no result.

    GATED   x has the pairs' rows, an expert has n rows of the gate and then n of up, and `out` is of DTYPE
    else    x has a row for each pair, and `out` is fp32. It must follow the GATED launch.
    """
    # The second launch starts only when all before the first is complete, and so can read its weights during the first.
    if GATED:
        ARCH.wait_for_earlier_kernels()
    ARCH.release_next_kernel()
    CODEC: gl.constexpr = codec_for(ARCH, WEIGHT, DTYPE, 0)
    ROWS: gl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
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
        first_n = gl.program_id(1) * ROWS
        rows = Operand(weight + expert * expert_stride + first_n * weight_stride, weight_stride, first_n, n - first_n)
        picked = PickedRows(x, x_stride, 0, count, picks // top_k if GATED else picks)
        work = BlockWork(picked, rows, 0, k, 1, 1, (), ())
        epilogue = Epilogue(out, n, (), (), out, gl.to_tensor(0), (), (), count, n, ())
        norm, up = (), ()
        if NORM:
            norm = FoldedNorm(Operand(norm_weight, 0, 0, 1), eps, (offset,))
        if GATED:
            up = SecondWeight(Operand(rows.first + n * weight_stride, weight_stride, first_n, rows.rows), (), epilogue)
        SLICE: gl.constexpr = SLICE_BYTES * 8 // CODEC.bits
        ys, row, column = direct_loop(work, epilogue, norm, up, CODEC, BLOCK_M, BLOCK_N, SLICE, DEPTH, LOOP)
        at, inside = _pairs_at(places, row, job, listed) * n + column, (row < count) & (column < n)
        if GATED:
            gl.store(out.to(gl.pointer_type(DTYPE)) + at, (silu_or_gelu(ys[0], gelu, ARCH) * ys[1]).to(DTYPE), inside)
        else:
            gl.store(out.to(gl.pointer_type(gl.float32)) + at, ys[0], inside)
