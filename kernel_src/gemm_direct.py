"""The GEMM main loop for every target: weights go from memory straight into the matrix instruction's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna3 import buffer_load

from .epilogue import load_terms, store_result
from .gemm_sparse import sparse_multiply_add, sparse_result, sparse_zeros
from .hopper import finish_before_wait, keep_rolled, load_streaming, prefetch_rows, wait_for_earlier_kernels
from .mma import accumulator_layout, multiply_add, widen_weights
from .scales import load_block_scale
from .schedule import keep_order


@gluon.jit
def _axis(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """0 ... SIZE-1 along one of three axes."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@gluon.jit
def _source(operand: gl.tuple, ROWS: gl.constexpr, WORDS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """An operand as 32-bit words: its first, the offsets of its rows, and the first step's offsets along K."""
    # Rows past the end repeat the last one, which is cheaper than a mask. Their results are never stored.
    row = gl.minimum(_axis(ROWS, 1 + LAYOUT.operand_index, LAYOUT), operand.rows - 1)
    word = _axis(gl.num_warps(), 0, LAYOUT) * WORDS + _axis(WORDS, 2 - LAYOUT.operand_index, LAYOUT)
    return operand.first.to(gl.pointer_type(gl.uint32)), row * (operand.stride >> 2), word


@gluon.jit
def _load(source: gl.tuple, k: gl.tensor, end: gl.tensor, DTYPE: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """The step that starts at element `k`, with zeros from `end` on, if that is given."""
    first, row, word = source
    SHIFT: gl.constexpr = 2 if DTYPE.is_fp8() else 1
    IS_WEIGHT: gl.constexpr = word.type.layout.operand_index == 0
    inside = None if end is None else word < (end - k) >> SHIFT
    if T.name == "gfx90a" and IS_WEIGHT and end is None:
        # Triton drops the cache modifier of this target's buffer loads.
        return gl.load(first + row + word + (k >> SHIFT), cache_modifier=".cg")
    elif T.backend == "hip":
        # A buffer load is masked without a branch; after a branch, LLVM waits for every load in flight at once.
        # Its offsets have 32 bits (`Target.tile_reach`). ".cg" makes it non-temporal.
        return buffer_load(first + (k >> SHIFT), row.to(gl.int32) + word, inside, cache=".cg" if IS_WEIGHT else None)
    elif IS_WEIGHT:
        return load_streaming(first + row + word + (k >> SHIFT), inside)
    else:
        return gl.load(first + row + word + (k >> SHIFT), inside, None if end is None else 0)


@gluon.jit
def _load_scales(
    tile: gl.tuple,
    e: gl.tuple,
    k: gl.tensor,
    acc: gl.tensor,
    BLOCK_SCALES: gl.constexpr,
    DTYPE: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    """The block scales of the step that starts at element `k`, if there are any, shaped to multiply its products."""
    ACC: gl.constexpr = acc.type.layout
    scales = ()
    if BLOCK_SCALES:
        k += _axis(gl.num_warps(), 0, ACC) * 128
        if DTYPE.is_fp8():
            row = tile.x.first_row + gl.minimum(_axis(acc.shape[2], 2, ACC), tile.x.rows - 1)
            scales += (load_block_scale(e.x_scales, row, tile.first_k + k, k < tile.depth, T),)
        column = tile.weight.first_row + gl.minimum(_axis(acc.shape[1], 1, ACC), tile.weight.rows - 1)
        scales += (load_block_scale(e.weight_scales, column, tile.first_k + k, k < tile.depth, T),)
    return scales


@gluon.jit
def _step(
    accs: gl.tuple,
    w: gl.tensor,
    x: gl.tensor,
    scales: gl.tuple,
    DTYPE: gl.constexpr,
    W_DTYPE: gl.constexpr,
    SPARSE: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    """Add one step's products. The accumulators take turns: the first is used, and goes to the back."""
    if SPARSE:
        acc = sparse_multiply_add(w, x, accs[0])
    elif len(scales) == 0:
        acc = multiply_add(w, x, accs[0], DTYPE, W_DTYPE, T)
    else:
        product = multiply_add(w, x, gl.zeros_like(accs[0]), DTYPE, W_DTYPE, T)
        for i in gl.static_range(len(scales)):
            product *= scales[i]
        acc = accs[0] + product
    return accs[1:] + (acc,)


@gluon.jit
def direct_loop(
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
    LOOP: gl.constexpr,
) -> None:
    """Each warp takes SLICE elements of every row per step, and keeps DEPTH steps in flight.

    One sum across the warps ends the block: split-K with no workspace. LOOP is "direct", or one of its two forms:

    early   turns FP8 weights into 16 bits as they arrive, and so before the wait; it pays when K is short
    sparse  multiplies with gfx942's sparse instruction
    """
    WARPS: gl.constexpr = gl.num_warps()
    ACC: gl.constexpr = accumulator_layout(T, DTYPE, W_DTYPE, WARPS)
    STEP: gl.constexpr = WARPS * SLICE
    ROUND: gl.constexpr = DEPTH * STEP
    W_BITS: gl.constexpr = W_DTYPE.primitive_bitwidth
    X_BITS: gl.constexpr = DTYPE.primitive_bitwidth
    EARLY: gl.constexpr = LOOP == "early"
    SPARSE: gl.constexpr = LOOP == "sparse"
    HELD: gl.constexpr = DTYPE if EARLY else W_DTYPE
    # A thread loads 16 bytes of a weight row at a time, and the matching elements of x.
    w_source = _source(tile.weight, BLOCK_N, SLICE * W_BITS // 32, gl.DotOperandLayout(0, ACC, 4))
    x_source = _source(tile.x, BLOCK_M, SLICE * X_BITS // 32, gl.DotOperandLayout(1, ACC, 4 * X_BITS // W_BITS))
    # The last, ragged round of K goes first, so that the main loop needs no masks.
    last = (tile.depth - 1) // ROUND * ROUND
    ws, xs, scales, accs = (), (), (), ()
    # A small tile is one chain of dependent instructions; an accumulator per step lets them overlap.
    for _ in gl.static_range(DEPTH if BLOCK_M * BLOCK_N <= 256 and not BLOCK_SCALES else 1):
        accs += (sparse_zeros(BLOCK_N) if SPARSE else gl.zeros([WARPS, BLOCK_N, BLOCK_M], gl.float32, ACC),)

    if T.pdl:
        if tile.static_weight == 0:
            size = (tile.depth - last) * (W_BITS // 8) * tile.starts_early
            prefetch_rows(tile.weight.first + last * (W_BITS // 8), tile.weight.stride, tile.weight.rows, size, T)
            wait_for_earlier_kernels(T)
        for i in gl.static_range(DEPTH):
            w = _load(w_source, last + i * STEP, tile.depth, W_DTYPE, T)
            if EARLY:
                w = widen_weights(w, DTYPE)
                finish_before_wait(w)
            ws += (w,)
        wait_for_earlier_kernels(T)
    for i in gl.static_range(DEPTH):
        if not T.pdl:
            ws += (_load(w_source, last + i * STEP, tile.depth, W_DTYPE, T),)
        xs += (_load(x_source, last + i * STEP, tile.depth, DTYPE, T),)
        scales += (_load_scales(tile, epilogue, last + i * STEP, accs[0], BLOCK_SCALES, DTYPE, T),)
        keep_order(T)

    SUM: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, T.warp_size // 16], [1, 1, WARPS], [1, 2, 0])
    OUT: gl.constexpr = gl.SliceLayout(0, SUM)
    column = tile.weight.first_row + gl.arange(0, BLOCK_N, gl.SliceLayout(1, OUT))[:, None]
    row = tile.x.first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(0, OUT))[None, :]
    terms = load_terms(epilogue, row, column, W_DTYPE.is_fp8() and not BLOCK_SCALES, T)

    for k in range(0, last, ROUND):
        keep_rolled(T)
        old_ws, old_xs, old_scales, ws, xs, scales = ws, xs, scales, (), (), ()
        for i in gl.static_range(DEPTH):
            accs = _step(accs, old_ws[i], old_xs[i], old_scales[i], DTYPE, HELD, SPARSE, T)
            fresh = _load(w_source, k + i * STEP, None, W_DTYPE, T)
            xs += (_load(x_source, k + i * STEP, None, DTYPE, T),)
            scales += (_load_scales(tile, epilogue, k + i * STEP, accs[0], BLOCK_SCALES, DTYPE, T),)
            ws += (widen_weights(fresh, DTYPE) if EARLY else fresh,)
            keep_order(T)
    for i in gl.static_range(DEPTH):
        accs = _step(accs, ws[i], xs[i], scales[i], DTYPE, HELD, SPARSE, T)

    acc = accs[0]
    for i in gl.static_range(1, len(accs)):
        acc += accs[i]
    if SPARSE:
        acc = sparse_result(acc)
    store_result(epilogue, gl.sum(gl.convert_layout(acc, SUM), 0), terms, row, column)
