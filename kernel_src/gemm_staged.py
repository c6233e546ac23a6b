"""The GEMM main loop for Hopper: producer warps fill a queue in shared memory, and consumer warps multiply from it.

The warpgroup matrix instruction takes 16 weight rows per warp and 64 at least, which would leave few blocks on
a narrow output. So each of its rows, a "line", is one of several slices of K of a weight row, and its columns
are slices of x likewise. The products of matching slices are the ones wanted; the others cost nothing that matters.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from .epilogue import apply_terms, load_terms, store_result
from .hopper import keep_rolled, prefetch_rows, retire_warps, wait_for_earlier_kernels
from .scales import scale_address
from .staged_step import multiply_add

PRODUCER_WARPS = gl.constexpr(4)


class Queue(NamedTuple):
    """Rings in shared memory, with a slot for each step in flight."""

    weight: gl.shared_memory_descriptor  # (slots, lines, slice), where words of 4-bit values count for 8
    x: gl.shared_memory_descriptor
    weight_scales: gl.shared_memory_descriptor  # (slots, blocks of 128 in a slice * lines), or () if not in the loop
    x_scales: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor  # a barrier for each slot
    emptied: gl.shared_memory_descriptor


@gluon.jit
def _source(operand: gl.tuple, ring: gl.shared_memory_descriptor, SLICES: gl.constexpr) -> gl.tuple:
    """Pointers to a ring's first tile, their positions along K, and which of its lines exist."""
    SIZE: gl.constexpr = ring.dtype.primitive_bitwidth // 8
    LANES: gl.constexpr = min(32, ring.shape[2] * SIZE // 16)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16 // SIZE], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    line = gl.arange(0, ring.shape[1], gl.SliceLayout(1, LAYOUT))[:, None]
    k = line % SLICES * ring.shape[2] + gl.arange(0, ring.shape[2], gl.SliceLayout(0, LAYOUT))[None, :]
    row = line // SLICES
    first, stride = operand.first.to(gl.pointer_type(ring.dtype)), operand.stride >> (SIZE // 2)
    if ring.dtype.is_int():  # units of 16 rows by 16 words
        pointers = first + row // 16 * (16 * stride) + (k // 16 * 256 + row % 16 * 16 + k % 16)
        k = k // 16 * 128
    else:
        pointers = first + row * stride + k
    return pointers, k, row < operand.rows


@gluon.jit
def _fetch(slot: gl.shared_memory_descriptor, source: gl.tuple, at: gl.tensor, end: gl.tensor) -> None:
    """Start copying the tile `at` elements along K. What lies outside the matrix becomes zero."""
    pointers, k, live = source
    async_copy.async_copy_global_to_shared(
        slot, pointers + (2 * at if slot.dtype.is_int() else at), live & (k < end - at)
    )


@gluon.jit
def _fetch_scales(
    ring: gl.shared_memory_descriptor,
    slot: gl.tensor,
    scales: gl.tuple,
    operand: gl.tuple,
    tile: gl.tuple,
    at: gl.tensor,
    SLICES: gl.constexpr,
    SLICE: gl.constexpr,
    PACKED: gl.constexpr,
) -> None:
    LINES: gl.constexpr = ring.shape[1] // (SLICE // 128)
    index = gl.arange(0, ring.shape[1], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    line = index % LINES
    row, k = line // SLICES, at + line % SLICES * SLICE + index // LINES * 128
    address = scale_address(scales, operand.first_row + row, tile.first_k + k) + (row % 16 if PACKED else 0)
    async_copy.async_copy_global_to_shared(ring.index(slot), address, (row < operand.rows) & (k < tile.depth))


@gluon.jit
def _fill(
    queue: gl.tuple,
    slot: gl.tensor,
    x_source: gl.tuple,
    tile: gl.tuple,
    e: gl.tuple,
    at: gl.tensor,
    end: gl.tensor,
    SLICES: gl.constexpr,
    BLOCK_SCALES: gl.constexpr,
) -> None:
    """Fetch all of a step but its weights, and have the slot's barrier flip when everything has arrived."""
    _fetch(queue.x.index(slot), x_source, at, end)
    if BLOCK_SCALES:
        SLICE: gl.constexpr = queue.x.shape[2]
        PACKED: gl.constexpr = queue.weight.dtype.is_int()
        _fetch_scales(queue.weight_scales, slot, e.weight_scales, tile.weight, tile, at, SLICES, SLICE, PACKED)
        if queue.x.dtype.is_fp8():
            _fetch_scales(queue.x_scales, slot, e.x_scales, tile.x, tile, at, SLICES, SLICE, False)
    async_copy.mbarrier_arrive(queue.filled.index(slot), increment_count=False)


@gluon.jit
def _advance(slot: gl.tensor, phase: gl.tensor, DEPTH: gl.constexpr) -> gl.tuple:
    wraps = slot == DEPTH - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _produce(
    queue: gl.tuple, tile: gl.tuple, e: gl.tuple, T: gl.constexpr, SLICES: gl.constexpr, BLOCK_SCALES: gl.constexpr
) -> None:
    DEPTH: gl.constexpr = queue.x.shape[0]
    STEP: gl.constexpr = SLICES * queue.x.shape[2]
    PACKED: gl.constexpr = queue.weight.dtype.is_int()
    COPY: gl.constexpr = 32 if PACKED else 128 // queue.weight.dtype.primitive_bitwidth  # elements in 16 bytes
    end = tile.depth // COPY * COPY  # the same number, but the compiler can see that it is aligned
    steps = (end + STEP - 1) // STEP
    # Blocks start at different places along K and wrap round, which spreads them over the memory channels.
    first = 3 * gl.program_id(0) % gl.maximum(steps - DEPTH + 1, 1)

    # Steps whose weights are fetched before the wait. x queues behind them, which delays a loop that is bound by work.
    AHEAD: gl.constexpr = DEPTH if queue.weight.dtype == queue.x.dtype else 2
    ahead = gl.minimum(AHEAD, steps) * tile.static_weight * tile.starts_early
    if ahead < gl.minimum(DEPTH, steps):
        ROWS: gl.constexpr = 16 if PACKED else 1  # that lie in one run of memory
        SIZE: gl.constexpr = 16 * ROWS // COPY
        w, size = tile.weight, gl.minimum(end - first * STEP, DEPTH * STEP) * SIZE * tile.starts_early
        prefetch_rows(w.first + first * STEP * SIZE, w.stride * ROWS, w.rows // ROWS, size, T)
    w_source, x_source = _source(tile.weight, queue.weight, SLICES), _source(tile.x, queue.x, SLICES)
    # Not unrolled: a kernel's first instructions come from memory, and fewer of them start it sooner.
    for i in range(ahead):
        keep_rolled(T)
        _fetch(queue.weight.index(i), w_source, (first + i) * STEP, end)
    wait_for_earlier_kernels(T)
    for i in range(ahead):
        keep_rolled(T)
        _fill(queue, i, x_source, tile, e, (first + i) * STEP, end, SLICES, BLOCK_SCALES)

    # A new barrier counts as past phase 1, so the slots that were never filled hold nothing up.
    slot, phase = _advance(ahead - 1, 1, DEPTH)
    for step in range(first + ahead, first + steps):
        keep_rolled(T)
        at = gl.where(step < steps, step, step - steps) * STEP
        mbarrier.wait(queue.emptied.index(slot), phase)
        if BLOCK_SCALES or queue.weight.dtype != queue.x.dtype:
            # The wait orders the consumers' loads before these copies, but racecheck sees that only after a barrier.
            gl.thread_barrier()
        _fetch(queue.weight.index(slot), w_source, at, end)
        _fill(queue, slot, x_source, tile, e, at, end, SLICES, BLOCK_SCALES)
        slot, phase = _advance(slot, phase, DEPTH)
    async_copy.commit_group()
    async_copy.wait_group(0)
    retire_warps(T)


@gluon.jit
def _consume(
    queue: gl.tuple, tile: gl.tuple, e: gl.tuple, T: gl.constexpr, SLICES: gl.constexpr, BLOCK_SCALES: gl.constexpr
) -> gl.tuple:
    """The block's sums, and what the epilogue needs with them."""
    WARPS: gl.constexpr = gl.num_warps()
    W_LINES: gl.constexpr = queue.weight.shape[1]
    X_LINES: gl.constexpr = queue.x.shape[1]
    BLOCK_N: gl.constexpr = W_LINES // SLICES
    BLOCK_M: gl.constexpr = X_LINES // SLICES
    ACC: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [WARPS, 1], [16, X_LINES, 256 // queue.x.dtype.primitive_bitwidth]
    )
    VECTOR: gl.constexpr = min(8, BLOCK_M * BLOCK_N // (32 * WARPS))
    LANES: gl.constexpr = BLOCK_N // VECTOR
    OUT: gl.constexpr = gl.BlockedLayout([VECTOR, 1], [LANES, 32 // LANES], [1, WARPS], [0, 1])
    column = tile.weight.first_row + gl.arange(0, BLOCK_N, gl.SliceLayout(1, OUT))[:, None]
    row = tile.x.first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(0, OUT))[None, :]
    wait_for_earlier_kernels(T)
    PACKED: gl.constexpr = queue.weight.dtype.is_int()  # which leaves no registers for a bias
    if not PACKED:
        terms = load_terms(e, row, column, queue.weight.dtype.is_fp8() and not BLOCK_SCALES, T)

    acc = gl.zeros([W_LINES, X_LINES], gl.float32, ACC)
    slot, phase = 0, 0
    for _ in range(0, tile.depth, SLICES * queue.x.shape[2]):
        keep_rolled(T)
        mbarrier.wait(queue.filled.index(slot), phase)
        fence_async_shared()  # the matrix instruction reads through another proxy than the copies wrote through
        acc = multiply_add(queue, slot, acc, BLOCK_SCALES)
        gl.thread_barrier()  # one thread arrives for all
        mbarrier.arrive(queue.emptied.index(slot))
        slot, phase = _advance(slot, phase, queue.x.shape[0])

    if PACKED:
        terms = load_terms(e, row, column, False, T)
    if SLICES > 1:
        w_slice = gl.arange(0, W_LINES, gl.SliceLayout(1, ACC))[:, None] % SLICES
        x_slice = gl.arange(0, X_LINES, gl.SliceLayout(0, ACC))[None, :] % SLICES
        matching = gl.where(w_slice == x_slice, acc, 0.0).reshape(BLOCK_N, SLICES, BLOCK_M, SLICES)
        total = gl.sum(gl.sum(matching, 3), 1)
    else:
        total = acc
    return total, terms, row, column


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
    """The queue holds DEPTH steps, whose lines are SLICE elements long. The kernel's own warps are the consumers."""
    W_LINES: gl.constexpr = 16 * gl.num_warps()
    SLICES: gl.constexpr = W_LINES // BLOCK_N
    X_LINES: gl.constexpr = SLICES * BLOCK_M
    W_BITS: gl.constexpr = W_DTYPE.primitive_bitwidth
    X_BITS: gl.constexpr = DTYPE.primitive_bitwidth
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    BLOCKS: gl.constexpr = SLICE // 128
    if W_BITS == 4:
        gl.static_assert(SLICES == 1)
        weights = gl.allocate_shared_memory(
            gl.uint32, [DEPTH, W_LINES, SLICE // 8], gl.SwizzledSharedLayout(4, 1, 8, [1, 0])
        )
    else:
        weights = gl.allocate_shared_memory(W_DTYPE, [DEPTH, W_LINES, SLICE], gl.NVMMASharedLayout(128, W_BITS))
    queue = Queue(
        weights,
        gl.allocate_shared_memory(DTYPE, [DEPTH, X_LINES, SLICE], gl.NVMMASharedLayout(128, X_BITS)),
        gl.allocate_shared_memory(gl.float32, [DEPTH, BLOCKS * W_LINES], PLAIN) if BLOCK_SCALES else (),
        gl.allocate_shared_memory(gl.float32, [DEPTH, BLOCKS * X_LINES], PLAIN) if BLOCK_SCALES and X_BITS == 8 else (),
        gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout()),
    )
    for i in gl.static_range(DEPTH):
        mbarrier.init(queue.filled.index(i), count=32 * PRODUCER_WARPS)
        mbarrier.init(queue.emptied.index(i), count=1)
    # A producer holds an address for each of its 16-byte copies; the consumers get the registers that are left.
    COPIES: gl.constexpr = (W_LINES * W_BITS + X_LINES * X_BITS) * SLICE // (128 * 32 * PRODUCER_WARPS)
    REGISTERS: gl.constexpr = ((52 if W_BITS == 4 else 44 if BLOCK_SCALES else 36) + 3 * COPIES + 7) // 8 * 8
    total, terms, row, column = gl.warp_specialize(
        [
            (_consume, (queue, tile, epilogue, T, SLICES, BLOCK_SCALES)),
            (_produce, (queue, tile, epilogue, T, SLICES, BLOCK_SCALES)),
        ],
        [PRODUCER_WARPS],
        [REGISTERS],
    )
    # Out here the queue is finished with, so the change of layout can reuse its memory.
    store_result(epilogue, apply_terms(epilogue, gl.convert_layout(total, row.type.layout), terms), row, column)
