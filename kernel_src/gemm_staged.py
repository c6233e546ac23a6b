"""GEMM for Hopper: tiles queue in shared memory, where the warpgroup matrix instruction reads them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from . import abi
from .epilogue import load_terms, store_result
from .hopper import keep_rolled, prefetch_rows, release_next_kernel, wait_for_earlier_kernels


@gluon.jit
def _source(
    first: gl.tensor, stride: gl.tensor, rows: gl.tensor, ring: gl.shared_memory_descriptor, SLICES: gl.constexpr
) -> gl.tuple:
    """Pointers to a ring's first tile, whose line i is slice i % SLICES of row i // SLICES, and their byte offsets."""
    SIZE: gl.constexpr = ring.dtype.primitive_bitwidth // 8
    LANES: gl.constexpr = ring.shape[2] * SIZE // 16
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16 // SIZE], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    line = gl.arange(0, ring.shape[1], gl.SliceLayout(1, LAYOUT))[:, None]
    k = line % SLICES * ring.shape[2] + gl.arange(0, ring.shape[2], gl.SliceLayout(0, LAYOUT))[None, :]
    row = line // SLICES
    return first.to(gl.pointer_type(ring.dtype)) + row * (stride >> (SIZE - 1)) + k, k, row < rows


@gluon.jit
def _fetch(slot: gl.shared_memory_descriptor, source: gl.tuple, at: gl.tensor, end: gl.tensor) -> None:
    """Start copying the tile `at` elements along K. What lies outside the matrix becomes zero."""
    pointers, k, live = source
    async_copy.async_copy_global_to_shared(slot, pointers + at, live & (k < end - at))


@gluon.jit
def gemm_staged(
    x: abi.Pointer16,
    weight: abi.Pointer16,
    out: abi.Pointer,
    bias: abi.Pointer,
    x_scale: abi.Pointer,
    weight_scale: abi.Pointer,
    x_stride: abi.Long16x,
    weight_stride: abi.Long16x,
    out_stride: abi.Long,
    bias_stride: abi.Long,
    m: abi.Int,
    n: abi.Int,
    k_bytes: abi.Int16x,
    split_bytes: abi.Int16x,
    prefetch_bytes: abi.Int16x,
    x_scale_stride: abi.Int,
    weight_scale_stride: abi.Int,
    bias_kind: abi.Int,
    out_kind: abi.Int,
    static_weight: abi.Int,
    T: gl.constexpr,
    DTYPE: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SLICE_BYTES: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    """Computes what `gemm_direct` does, from the same arguments, through a ring of DEPTH tiles.

    The instruction takes 16 weight rows per warp, 64 at least, which would leave few blocks on a narrow
    output. So its rows are BLOCK_N weight rows times SLICES slices of K, and its columns likewise for x.
    The products of matching slices are the ones wanted; the others cost nothing that matters.
    """
    release_next_kernel(T)
    LINES: gl.constexpr = 16 * gl.num_warps()
    SLICES: gl.constexpr = LINES // BLOCK_N
    SHIFT: gl.constexpr = 0 if DTYPE.is_fp8() else 1
    SLICE: gl.constexpr = SLICE_BYTES >> SHIFT
    STEP: gl.constexpr = SLICES * SLICE
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth)
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, SLICES * BLOCK_M, 32 >> SHIFT])
    w_ring = gl.allocate_shared_memory(DTYPE, [DEPTH, LINES, SLICE], SHARED)
    x_ring = gl.allocate_shared_memory(DTYPE, [DEPTH, SLICES * BLOCK_M, SLICE], SHARED)
    first_n = gl.program_id(0) * BLOCK_N
    first_m = gl.program_id(1) * BLOCK_M
    start = gl.program_id(2) * split_bytes
    size = gl.minimum(split_bytes, k_bytes - start)
    end = size >> SHIFT
    weight += first_n * weight_stride + start
    w_source = _source(weight, weight_stride, n - first_n, w_ring, SLICES)
    x_source = _source(x + first_m * x_stride + start, x_stride, m - first_m, x_ring, SLICES)

    HEAD_BYTES: gl.constexpr = (DEPTH - 1) * SLICES * SLICE_BYTES
    skip = gl.where(static_weight != 0, HEAD_BYTES, 0)
    ahead = gl.minimum(size, HEAD_BYTES + prefetch_bytes) - skip
    prefetch_rows(weight + skip, weight_stride, gl.minimum(BLOCK_N, n - first_n), ahead, T)
    if static_weight == 0:
        wait_for_earlier_kernels(T)
    for i in gl.static_range(DEPTH - 1):
        _fetch(w_ring.index(i), w_source, i * STEP, end)
    wait_for_earlier_kernels(T)
    for i in gl.static_range(DEPTH - 1):
        _fetch(x_ring.index(i), x_source, i * STEP, end)
        async_copy.commit_group()

    OUT: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [min(BLOCK_N // 8, gl.num_warps()), max(1, 8 * gl.num_warps() // BLOCK_N)], [0, 1])
    column = first_n + gl.arange(0, BLOCK_N, gl.SliceLayout(1, OUT))[:, None]
    row = first_m + gl.arange(0, BLOCK_M, gl.SliceLayout(0, OUT))[None, :]
    terms = load_terms(
        row, column, m, n, x_scale, x_scale_stride, weight_scale, weight_scale_stride, bias, bias_stride, bias_kind, T
    )

    acc = gl.zeros([LINES, SLICES * BLOCK_M], gl.float32, ACC)
    slot, free = 0, DEPTH - 1
    for at in range(0, end, STEP):
        keep_rolled(T)
        async_copy.wait_group(DEPTH - 2)
        fence_async_shared()
        # With FP8 the instruction keeps only some 14 bits of a sum, so each step's is added up outside it.
        start_from = gl.zeros_like(acc) if DTYPE.is_fp8() else acc
        product = warpgroup_mma(
            w_ring.index(slot), x_ring.index(slot).permute((1, 0)), start_from, use_acc=not DTYPE.is_fp8(), is_async=True
        )
        _fetch(w_ring.index(free), w_source, at + (DEPTH - 1) * STEP, end)
        _fetch(x_ring.index(free), x_source, at + (DEPTH - 1) * STEP, end)
        async_copy.commit_group()
        product = warpgroup_mma_wait(0, deps=(product,))
        acc = acc + product if DTYPE.is_fp8() else product
        slot, free = gl.where(slot == DEPTH - 1, 0, slot + 1), slot
    async_copy.wait_group(0)

    if SLICES > 1:
        w_slice = gl.arange(0, LINES, gl.SliceLayout(1, ACC))[:, None] % SLICES
        x_slice = gl.arange(0, SLICES * BLOCK_M, gl.SliceLayout(0, ACC))[None, :] % SLICES
        matching = gl.where(w_slice == x_slice, acc, 0.0).reshape(BLOCK_N, SLICES, BLOCK_M, SLICES)
        total = gl.convert_layout(gl.sum(gl.sum(matching, 3), 1), OUT)
    else:
        total = gl.convert_layout(acc, OUT)
    inside = (row < m) & (column < n)
    store_result(total, terms, bias_kind, out, (gl.program_id(2) * m + row) * out_stride + column, inside, out_kind)
