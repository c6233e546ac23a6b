"""The GEMM main loop for every target: weights go from memory straight into the matrix instruction's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .direct_loads import load_gain, load_scales, load_step, load_weights, source_of, weight_sources
from .epilogue import apply_terms, load_terms
from .folded_norm import add_squares, apply_gain, row_factors
from .gemm_sparse import sparse_multiply_add, sparse_result, sparse_zeros
from .hopper import (
    await_loads,
    end_threads_from,
    finish_before_wait,
    keep_rolled,
    prefetch_rows,
    wait_for_earlier_kernels,
)
from .mma import accumulator_layout, multiply_add, widen_weights
from .packed_step import packed_multiply_add
from .schedule import keep_order


@gluon.jit
def _load_terms(
    tile: gl.tuple, e: gl.tuple, up: gl.tuple, row: gl.tensor, column: gl.tensor, SCALED: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    terms = (load_terms(e, row, column, SCALED, T),)
    if len(up) > 0:
        terms += (load_terms(up[1], row, column + (up[0].first_row - tile.weight.first_row), SCALED, T),)
    return terms


@gluon.jit
def _step(
    accs: gl.tuple,
    squares: gl.tuple,
    w: gl.tensor,
    x: gl.tensor,
    gain: gl.tuple,
    scales: gl.tuple,
    DTYPE: gl.constexpr,
    W_DTYPE: gl.constexpr,
    LOOP: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    """Add one step's products. The accumulators take turns: the first is used, and goes to the back."""
    if len(gain) > 0:
        squares = (add_squares(x, squares[0], T),)
        x = apply_gain(x, gain[0], T)
    if LOOP == "sparse":
        acc = sparse_multiply_add(w, x, accs[0])
    elif LOOP == "packed":
        acc = packed_multiply_add(w, x, accs[0], DTYPE, W_DTYPE, T)
    elif len(scales) == 0:
        acc = multiply_add(w, x, accs[0], DTYPE, W_DTYPE, T)
    else:
        product = multiply_add(w, x, gl.zeros_like(accs[0]), DTYPE, W_DTYPE, T)
        for i in gl.static_range(len(scales)):
            product *= scales[i]
        acc = accs[0] + product
    return accs[1:] + (acc,), squares


@gluon.jit
def _paced_step(
    accs: gl.tuple,
    squares: gl.tuple,
    loaded: gl.tuple,
    k: gl.tensor,
    end: gl.tensor,
    DTYPE: gl.constexpr,
    PACKING: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    """`_step`, unless it starts past the end. ptxas moves no load past the branch and the wait in it."""
    if k < end:
        await_loads(loaded[1], end)
        accs, squares = _step(accs, squares, loaded[0], loaded[1], loaded[2], (), DTYPE, PACKING, "packed", T)
    return accs, squares


@gluon.jit
def direct_loop(
    tile: gl.tuple,
    epilogue: gl.tuple,
    norm: gl.tuple,
    up: gl.tuple,
    T: gl.constexpr,
    DTYPE: gl.constexpr,
    W_DTYPE: gl.constexpr,
    BLOCK_SCALES: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SLICE: gl.constexpr,
    DEPTH: gl.constexpr,
    LOOP: gl.constexpr,
) -> gl.tuple:
    """The block's results for each weight, with their rows and the first weight's columns.

    Each warp takes SLICE elements of every row per step, and keeps DEPTH steps in flight.
    One sum across the warps ends the block: split-K with no workspace. LOOP is "direct", or one of its forms:

    early   turns FP8 weights into 16 bits as they arrive, and so before the wait; it pays when K is short
    sparse  multiplies with gfx942's sparse instruction
    packed  takes integer weights: W_DTYPE is a Packing, and an Epilogue's `weight_scales` are Groups

    `norm` is a Norm to apply to x, or (). `up` is the Operand and Epilogue of a second weight, or (). With one, each
    weight has half of the tile.
    """
    WARPS: gl.constexpr = gl.num_warps()
    ACC: gl.constexpr = accumulator_layout(T, DTYPE, W_DTYPE, WARPS)
    STEP: gl.constexpr = WARPS * SLICE
    ROUND: gl.constexpr = DEPTH * STEP
    W_BITS: gl.constexpr = W_DTYPE.primitive_bitwidth
    X_BITS: gl.constexpr = DTYPE.primitive_bitwidth
    EARLY: gl.constexpr = LOOP == "early"
    SPARSE: gl.constexpr = LOOP == "sparse"
    PACKED: gl.constexpr = LOOP == "packed"
    PACED: gl.constexpr = PACKED and T.backend == "cuda" and DEPTH == 2
    K_BYTES: gl.constexpr = W_BITS * (16 if PACKED else 1) // 8  # of one column of an Operand's row
    HELD: gl.constexpr = DTYPE if EARLY else W_DTYPE
    # A thread loads 16 bytes of a weight row at a time, and the matching elements of x.
    X_LAYOUT: gl.constexpr = gl.DotOperandLayout(1, ACC, 4 if PACKED else 4 * X_BITS // W_BITS)
    COLUMNS: gl.constexpr = BLOCK_N // 2 if len(up) > 0 else BLOCK_N
    w_sources = weight_sources(tile.weight, epilogue, COLUMNS, SLICE * W_BITS // 32, ACC, LOOP)
    x_source = source_of(tile.x, BLOCK_M, SLICE * X_BITS // 32, X_LAYOUT)
    gain_source, squares = (), ()
    if len(up) > 0:
        w_sources += weight_sources(up[0], up[1], COLUMNS, SLICE * W_BITS // 32, ACC, LOOP)
    if len(norm) > 0:
        gain_source = source_of(norm.gain, BLOCK_M, SLICE * X_BITS // 32, X_LAYOUT)
        squares = (gl.zeros([WARPS, 16, BLOCK_M], gl.float32, ACC),)
    # The last, ragged round of K goes first, so that the main loop needs no masks.
    last = (tile.depth - 1) // ROUND * ROUND
    ws, xs, gains, scales, accs = (), (), (), (), ()
    # A small tile is one chain of dependent instructions; an accumulator per step lets them overlap.
    for _ in gl.static_range(DEPTH if BLOCK_M * BLOCK_N <= 256 and not BLOCK_SCALES and not PACKED else 1):
        accs += (sparse_zeros(BLOCK_N) if SPARSE else gl.zeros([WARPS, BLOCK_N, BLOCK_M], gl.float32, ACC),)

    if T.pdl:
        if tile.static_weight == 0:
            size = (tile.depth - last) * K_BYTES * tile.starts_early
            prefetch_rows(tile.weight.first + last * K_BYTES, tile.weight.stride, tile.weight.rows, size, T)
            if len(up) > 0:
                prefetch_rows(up[0].first + last * K_BYTES, up[0].stride, up[0].rows, size, T)
            wait_for_earlier_kernels(T)
        for i in gl.static_range(DEPTH):
            w = load_weights(w_sources, last + i * STEP, tile.depth, W_DTYPE, ACC, LOOP, T)
            gains += (load_gain(gain_source, last + i * STEP, tile.depth, DTYPE, T),)
            if EARLY:
                w = widen_weights(w, DTYPE)
                finish_before_wait(w)
            ws += (w,)
        wait_for_earlier_kernels(T)
    for i in gl.static_range(DEPTH):
        if not T.pdl:
            ws += (load_weights(w_sources, last + i * STEP, tile.depth, W_DTYPE, ACC, LOOP, T),)
            gains += (load_gain(gain_source, last + i * STEP, tile.depth, DTYPE, T),)
        xs += (load_step(x_source, last + i * STEP, tile.depth, DTYPE, T),)
        scales += (load_scales(tile, epilogue, last + i * STEP, accs[0], BLOCK_SCALES, DTYPE, T),)
        keep_order(T)

    SUM: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, T.warp_size // 16], [1, 1, WARPS], [1, 2, 0])
    OUT: gl.constexpr = gl.SliceLayout(0, SUM)
    column = tile.weight.first_row + gl.arange(0, COLUMNS, gl.SliceLayout(1, OUT))[:, None]
    row = tile.x.first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(0, OUT))[None, :]
    SCALED: gl.constexpr = W_DTYPE.is_fp8() and not BLOCK_SCALES
    if not PACKED:  # which has no scales here, and no registers to spare for a bias
        terms = _load_terms(tile, epilogue, up, row, column, SCALED, T)

    # Paced, the steps run one ahead of the loads, which then have a whole step's time to arrive.
    if PACED:
        accs, squares = _step(accs, squares, ws[0], xs[0], gains[0], (), DTYPE, HELD, LOOP, T)
        due_k = last + STEP
    for k in range(0, last, ROUND):
        keep_rolled(T)
        old_ws, old_xs, old_gains, old_scales = ws, xs, gains, scales
        ws, xs, gains, scales = (), (), (), ()
        for i in gl.static_range(DEPTH):
            if PACED:
                await_loads((old_xs + xs)[i + 1], tile.depth)
            else:
                accs, squares = _step(
                    accs, squares, old_ws[i], old_xs[i], old_gains[i], old_scales[i], DTYPE, HELD, LOOP, T
                )
            fresh = load_weights(w_sources, k + i * STEP, None, W_DTYPE, ACC, LOOP, T)
            gains += (load_gain(gain_source, k + i * STEP, None, DTYPE, T),)
            xs += (load_step(x_source, k + i * STEP, None, DTYPE, T),)
            scales += (load_scales(tile, epilogue, k + i * STEP, accs[0], BLOCK_SCALES, DTYPE, T),)
            ws += (widen_weights(fresh, DTYPE) if EARLY else fresh,)
            keep_order(T)
            if PACED:
                due = (old_ws + ws)[i + 1], (old_xs + xs)[i + 1], (old_gains + gains)[i + 1]
                accs, squares = _paced_step(accs, squares, due, due_k, tile.depth, DTYPE, HELD, T)
                due_k = k + i * STEP
    if PACED:
        accs, squares = _paced_step(accs, squares, (ws[1], xs[1], gains[1]), due_k, tile.depth, DTYPE, HELD, T)
    else:
        for i in gl.static_range(DEPTH):
            accs, squares = _step(accs, squares, ws[i], xs[i], gains[i], scales[i], DTYPE, HELD, LOOP, T)

    acc = accs[0]
    for i in gl.static_range(1, len(accs)):
        acc += accs[i]
    if SPARSE:
        acc = sparse_result(acc)
    acc = gl.convert_layout(acc, SUM)
    if len(norm) > 0:
        squares = (gl.convert_layout(squares[0], SUM),)
    end_threads_from(16 * BLOCK_M, T)
    if PACKED:
        terms = _load_terms(tile, epilogue, up, row, column, SCALED, T)
    total = gl.sum(acc, 0)
    if len(norm) > 0:
        total *= row_factors(gl.sum(squares[0], 0), tile.depth, norm.eps)
    if len(up) > 0:
        first, second = gl.split(total.reshape(2, COLUMNS, BLOCK_M).permute(1, 2, 0))
        ys = (apply_terms(epilogue, gl.convert_layout(first, OUT, assert_trivial=True), terms[0]),)
        ys += (apply_terms(up[1], gl.convert_layout(second, OUT, assert_trivial=True), terms[1]),)
    else:
        ys = (apply_terms(epilogue, total, terms[0]),)
    return ys, row, column
