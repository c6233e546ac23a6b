"""The GEMM main loop for Hopper: tiles queue in shared memory, where the warpgroup matrix instruction reads them.

That instruction takes 16 weight rows per warp and 64 at least, which would leave few blocks on a narrow output.
So each of its rows, a "line", is one of several slices of K of a weight row, and its columns are slices of x
likewise. The products of matching slices are the ones wanted; the others cost nothing that matters.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from .epilogue import load_terms, store_result
from .hopper import keep_rolled, prefetch_rows, wait_for_earlier_kernels, widen
from .scales import load_block_scale


@gluon.jit
def _source(operand: gl.tuple, ring: gl.shared_memory_descriptor, SLICES: gl.constexpr) -> gl.tuple:
    """Pointers to a ring's first tile, their positions along K, and which of its lines exist."""
    SIZE: gl.constexpr = ring.dtype.primitive_bitwidth // 8
    LANES: gl.constexpr = min(32, ring.shape[2] * SIZE // 16)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16 // SIZE], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    line = gl.arange(0, ring.shape[1], gl.SliceLayout(1, LAYOUT))[:, None]
    k = line % SLICES * ring.shape[2] + gl.arange(0, ring.shape[2], gl.SliceLayout(0, LAYOUT))[None, :]
    row = line // SLICES
    pointers = operand.first.to(gl.pointer_type(ring.dtype)) + row * (operand.stride >> (SIZE - 1)) + k
    return pointers, k, row < operand.rows


@gluon.jit
def _fetch(slot: gl.shared_memory_descriptor, source: gl.tuple, at: gl.tensor, end: gl.tensor) -> None:
    """Start copying the tile `at` elements along K. What lies outside the matrix becomes zero."""
    pointers, k, live = source
    async_copy.async_copy_global_to_shared(slot, pointers + at, live & (k < end - at))


@gluon.jit
def _line_scales(
    scales: gl.tuple, operand: gl.tuple, tile: gl.tuple, at: gl.tensor, line: gl.tensor, SLICES: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    k, row = at + line % SLICES * 128, line // SLICES
    return load_block_scale(scales, operand.first_row + row, tile.first_k + k, (row < operand.rows) & (k < tile.depth), T)


@gluon.jit
def _rot(at: gl.tensor, rot: gl.tensor, padded: gl.tensor) -> gl.tensor:
    return gl.multiple_of(gl.where(at >= padded, at, gl.where(at + rot >= padded, at + rot - padded, at + rot)), 16)


@gluon.jit
def staged_loop(
    tile: gl.tuple,
    epilogue: gl.tuple,
    T: gl.constexpr,
    DTYPE: gl.constexpr,
    W_DTYPE: gl.constexpr,
    BLOCK_SCALES: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SLICE: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    """A ring holds DEPTH tiles, whose lines are SLICE elements long."""
    WARPS: gl.constexpr = gl.num_warps()
    LINES: gl.constexpr = 16 * WARPS
    SLICES: gl.constexpr = LINES // BLOCK_N
    STEP: gl.constexpr = SLICES * SLICE
    W_BITS: gl.constexpr = W_DTYPE.primitive_bitwidth
    X_BITS: gl.constexpr = DTYPE.primitive_bitwidth
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, SLICES * BLOCK_M, 256 // X_BITS])
    w_ring = gl.allocate_shared_memory(W_DTYPE, [DEPTH, LINES, SLICE], gl.NVMMASharedLayout(128, W_BITS))
    x_ring = gl.allocate_shared_memory(DTYPE, [DEPTH, SLICES * BLOCK_M, SLICE], gl.NVMMASharedLayout(128, X_BITS))
    w_source, x_source = _source(tile.weight, w_ring, SLICES), _source(tile.x, x_ring, SLICES)
    steps = (tile.depth + STEP - 1) // STEP
    padded = steps * STEP
    rot = tile.stagger % steps * STEP

    if tile.static_weight == 0:
        size = gl.minimum(tile.depth, (DEPTH - 1) * STEP) * (W_BITS // 8)
        prefetch_rows(tile.weight.first, tile.weight.stride, tile.weight.rows, size, T)
        wait_for_earlier_kernels(T)
    for i in gl.static_range(DEPTH - 1):
        _fetch(w_ring.index(i), w_source, _rot(i * STEP, rot, padded), tile.depth)
    wait_for_earlier_kernels(T)
    for i in gl.static_range(DEPTH - 1):
        _fetch(x_ring.index(i), x_source, _rot(i * STEP, rot, padded), tile.depth)
        async_copy.commit_group()

    VECTOR: gl.constexpr = min(8, BLOCK_M * BLOCK_N // (32 * WARPS))
    LANES: gl.constexpr = BLOCK_N // VECTOR
    OUT: gl.constexpr = gl.BlockedLayout([VECTOR, 1], [LANES, 32 // LANES], [1, WARPS], [0, 1])
    column = tile.weight.first_row + gl.arange(0, BLOCK_N, gl.SliceLayout(1, OUT))[:, None]
    row = tile.x.first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(0, OUT))[None, :]
    terms = load_terms(epilogue, row, column, DTYPE.is_fp8() and not BLOCK_SCALES, T)

    w_line = gl.arange(0, LINES, gl.SliceLayout(1, ACC))[:, None]
    x_line = gl.arange(0, SLICES * BLOCK_M, gl.SliceLayout(0, ACC))[None, :]
    # With FP8 the instruction keeps only some 14 bits of a sum, so each step's is added up outside it.
    APART: gl.constexpr = BLOCK_SCALES or DTYPE.is_fp8()
    acc = gl.zeros([LINES, SLICES * BLOCK_M], gl.float32, ACC)
    slot, free = 0, DEPTH - 1
    for at in range(0, tile.depth, STEP):
        keep_rolled(T)
        async_copy.wait_group(DEPTH - 2)
        fence_async_shared()
        w_scale, x_scale = 1.0, 1.0
        if BLOCK_SCALES:
            w_scale = _line_scales(epilogue.weight_scales, tile.weight, tile, _rot(at, rot, padded), w_line, SLICES, T)
            if DTYPE.is_fp8():
                x_scale = _line_scales(epilogue.x_scales, tile.x, tile, _rot(at, rot, padded), x_line, SLICES, T)
        w = w_ring.index(slot) if W_BITS == X_BITS else widen(w_ring.index(slot).load(gl.DotOperandLayout(0, ACC, 2)), DTYPE)
        x = x_ring.index(slot).permute((1, 0))
        product = warpgroup_mma(w, x, gl.zeros_like(acc) if APART else acc, use_acc=not APART, is_async=True)
        _fetch(w_ring.index(free), w_source, _rot(at + (DEPTH - 1) * STEP, rot, padded), tile.depth)
        _fetch(x_ring.index(free), x_source, _rot(at + (DEPTH - 1) * STEP, rot, padded), tile.depth)
        async_copy.commit_group()
        product, _ = warpgroup_mma_wait(0, deps=(product, w))
        acc = acc + product * x_scale * w_scale if APART else product
        slot, free = gl.where(slot == DEPTH - 1, 0, slot + 1), slot
    async_copy.wait_group(0)

    if SLICES > 1:
        matching = gl.where(w_line % SLICES == x_line % SLICES, acc, 0.0).reshape(BLOCK_N, SLICES, BLOCK_M, SLICES)
        total = gl.convert_layout(gl.sum(gl.sum(matching, 3), 1), OUT)
    else:
        total = gl.convert_layout(acc, OUT)
    store_result(epilogue, total, terms, row, column)
