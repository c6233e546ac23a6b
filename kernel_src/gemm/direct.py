"""The GEMM main loop for every target: weights go from memory straight into the matrix instruction's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arch.hopper import finish_before_wait
from ..formats.base import WeightCodec
from ..formats.dense import load_step, multiply_words, source_of
from .epilogue import apply_terms, load_terms
from .norm import add_squares, row_factors
from .sparse import sparse_multiply_add, sparse_result, sparse_zeros


@gluon.constexpr_function
def x_layout(codec: WeightCodec, warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(1, codec.arch.accumulator_layout(codec.x_dtype, codec.widens, warps), codec.x_k_width)


@gluon.jit
def _load_terms(
    work: gl.tuple, epilogue: gl.tuple, second: gl.tuple, row: gl.tensor, column: gl.tensor, CODEC: gl.constexpr
) -> gl.tuple:
    """What the epilogue needs, for each weight."""
    ARCH: gl.constexpr = CODEC.arch
    terms = (load_terms(epilogue, row, column, CODEC.has_row_scales, ARCH),)
    if len(second) > 0:
        column += second.weight.first_row - work.weight.first_row
        terms += (load_terms(second.epilogue, row, column, CODEC.has_row_scales, ARCH),)
    return terms


@gluon.jit
def _prefetch(weight: gl.tuple, k: gl.tensor, size: gl.tensor, CODEC: gl.constexpr) -> None:
    CODEC.arch.prefetch_rows(weight.first + k * CODEC.column_bytes, weight.stride, weight.rows, size)


@gluon.jit
def _load_norm_weight(source: gl.tuple, k: gl.tensor, end: gl.tensor, ARCH: gl.constexpr) -> gl.tuple:
    """A step of the norm's weight, and its offset, if there is a norm."""
    return () if len(source) == 0 else (load_step(source[0], k, end, 16, ARCH), source[1])


@gluon.jit
def _step(
    accs: gl.tuple,
    squares: gl.tuple,
    w: gl.tensor,
    x: gl.tensor,
    norm_weight: gl.tuple,
    factors: gl.tuple,
    CODEC: gl.constexpr,
    LOOP: gl.constexpr,
) -> gl.tuple:
    """Add one step's products. The accumulators take turns: the first is used, and goes to the back."""
    ARCH: gl.constexpr = CODEC.arch
    if len(norm_weight) > 0:
        squares = (add_squares(x, squares[0], ARCH),)
        x = ARCH.weigh_bf16_pairs(x, norm_weight[0], norm_weight[1])
    if LOOP == "sparse":
        acc = sparse_multiply_add(w, x, accs[0])
    elif LOOP == "early":
        acc = multiply_words(w, x, accs[0], CODEC.x_dtype, ARCH)
    elif len(factors) == 0:
        acc = CODEC.multiply_add(w, x, accs[0])
    else:
        product = CODEC.multiply_add(w, x, gl.zeros_like(accs[0]))
        for i in gl.static_range(len(factors)):
            product *= factors[i]
        acc = accs[0] + product
    return accs[1:] + (acc,), squares


@gluon.jit
def _paced_step(
    accs: gl.tuple, squares: gl.tuple, loaded: gl.tuple, k: gl.tensor, end: gl.tensor, CODEC: gl.constexpr
) -> gl.tuple:
    """`_step`, unless it starts past the end. ptxas moves no load past the branch and the wait in it."""
    if k < end:
        CODEC.arch.await_loads(loaded[1], end)
        accs, squares = _step(accs, squares, loaded[0], loaded[1], loaded[2], (), CODEC, "direct")
    return accs, squares


@gluon.jit
def direct_loop(
    work: gl.tuple,
    epilogue: gl.tuple,
    norm: gl.tuple,
    second: gl.tuple,
    CODEC: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SLICE: gl.constexpr,
    DEPTH: gl.constexpr,
    LOOP: gl.constexpr,
) -> gl.tuple:
    """The block's results for each weight, with their rows and the first weight's columns.

    Each warp takes SLICE elements of every row per step, and keeps DEPTH steps in flight.
    One sum across the warps ends the block: split-K with no workspace. LOOP is "direct", or one of its forms:

    early   widens FP8 weights as they arrive, and so before the wait for earlier kernels; it pays when K is short
    sparse  multiplies with gfx942's sparse instruction

    `norm` is a FoldedNorm to apply to x, or (). `second` is a SecondWeight, or ().
    """
    ARCH: gl.constexpr = CODEC.arch
    WARPS: gl.constexpr = gl.num_warps()
    ACC: gl.constexpr = ARCH.accumulator_layout(CODEC.x_dtype, CODEC.widens, WARPS)
    STEP: gl.constexpr = WARPS * SLICE
    ROUND: gl.constexpr = DEPTH * STEP
    X_BITS: gl.constexpr = CODEC.x_bits
    X_LAYOUT: gl.constexpr = x_layout(CODEC, WARPS)
    EARLY: gl.constexpr = LOOP == "early"
    SPARSE: gl.constexpr = LOOP == "sparse"
    # Where a wait covers every load in flight, a long step would overlap none of them. So a paced loop waits for one
    # step's loads, starts the next step's, and only then multiplies.
    PACED: gl.constexpr = CODEC.unpacks and ARCH.loads_share_counter and DEPTH == 2
    ROWS: gl.constexpr = BLOCK_N // 2 if len(second) > 0 else BLOCK_N  # of each weight
    w_sources = CODEC.sources(work.weight, work.weight_scales, ROWS, SLICE, ACC)
    x_source = source_of(work.x, BLOCK_M, SLICE * X_BITS // 32, X_LAYOUT)
    norm_source, squares = (), ()
    if len(second) > 0:
        w_sources += CODEC.sources(second.weight, second.weight_scales, ROWS, SLICE, ACC)
    if len(norm) > 0:
        norm_source = source_of(norm.weight, BLOCK_M, SLICE * X_BITS // 32, X_LAYOUT), norm.offset
        squares = (gl.zeros([WARPS, 16, BLOCK_M], gl.float32, ACC),)
    # The last, ragged round of K goes first, so that the main loop needs no masks.
    end = work.columns
    last = (end - 1) // ROUND * ROUND
    ws, xs, norm_ws, factors, accs = (), (), (), (), ()
    # A small tile is one chain of dependent instructions; an accumulator per step lets them overlap. With groups,
    # each step has sums of its own already.
    for _ in gl.static_range(DEPTH if BLOCK_M * BLOCK_N <= 256 and CODEC.group == 0 else 1):
        accs += (sparse_zeros(BLOCK_N) if SPARSE else gl.zeros([WARPS, BLOCK_N, BLOCK_M], gl.float32, ACC),)

    if ARCH.pdl:
        if work.static_weight == 0:
            size = (end - last) * CODEC.column_bytes * work.starts_early
            _prefetch(work.weight, last, size, CODEC)
            if len(second) > 0:
                _prefetch(second.weight, last, size, CODEC)
            ARCH.wait_for_earlier_kernels()
        for i in gl.static_range(DEPTH):
            w = CODEC.load(w_sources, last + i * STEP, end, ACC)
            norm_ws += (_load_norm_weight(norm_source, last + i * STEP, end, ARCH),)
            if EARLY:
                w = ARCH.widen_weights(w, CODEC.x_dtype)
                finish_before_wait(w)
            ws += (w,)
        ARCH.wait_for_earlier_kernels()
    for i in gl.static_range(DEPTH):
        if not ARCH.pdl:
            ws += (CODEC.load(w_sources, last + i * STEP, end, ACC),)
            norm_ws += (_load_norm_weight(norm_source, last + i * STEP, end, ARCH),)
        xs += (load_step(x_source, last + i * STEP, end, X_BITS, ARCH),)
        factors += (CODEC.load_factors(work, second, last + i * STEP, accs[0]),)
        ARCH.keep_order()

    SUM: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, ARCH.warp_size // 16], [1, 1, WARPS], [1, 2, 0])
    OUT: gl.constexpr = gl.SliceLayout(0, SUM)
    column = work.weight.first_row + gl.arange(0, ROWS, gl.SliceLayout(1, OUT))[:, None]
    row = work.x.first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(0, OUT))[None, :]
    if not CODEC.unpacks:  # which leaves no registers to hold a bias through the loop
        terms = _load_terms(work, epilogue, second, row, column, CODEC)

    if PACED:
        accs, squares = _step(accs, squares, ws[0], xs[0], norm_ws[0], (), CODEC, LOOP)
        due_k = last + STEP
    for k in range(0, last, ROUND):
        ARCH.keep_rolled()
        old_ws, old_xs, old_norm_ws, old_factors = ws, xs, norm_ws, factors
        ws, xs, norm_ws, factors = (), (), (), ()
        for i in gl.static_range(DEPTH):
            if PACED:
                ARCH.await_loads((old_xs + xs)[i + 1], end)
            else:
                accs, squares = _step(accs, squares, old_ws[i], old_xs[i], old_norm_ws[i], old_factors[i], CODEC, LOOP)
            fresh = CODEC.load(w_sources, k + i * STEP, None, ACC)
            norm_ws += (_load_norm_weight(norm_source, k + i * STEP, None, ARCH),)
            xs += (load_step(x_source, k + i * STEP, None, X_BITS, ARCH),)
            factors += (CODEC.load_factors(work, second, k + i * STEP, accs[0]),)
            ws += (ARCH.widen_weights(fresh, CODEC.x_dtype) if EARLY else fresh,)
            ARCH.keep_order()
            if PACED:
                due = (old_ws + ws)[i + 1], (old_xs + xs)[i + 1], (old_norm_ws + norm_ws)[i + 1]
                accs, squares = _paced_step(accs, squares, due, due_k, end, CODEC)
                due_k = k + i * STEP
    if PACED:
        accs, squares = _paced_step(accs, squares, (ws[1], xs[1], norm_ws[1]), due_k, end, CODEC)
    else:
        for i in gl.static_range(DEPTH):
            accs, squares = _step(accs, squares, ws[i], xs[i], norm_ws[i], factors[i], CODEC, LOOP)

    acc = accs[0]
    for i in gl.static_range(1, len(accs)):
        acc += accs[i]
    if SPARSE:
        acc = sparse_result(acc)
    acc = gl.convert_layout(acc, SUM)
    if len(norm) > 0:
        squares = (gl.convert_layout(squares[0], SUM),)
    ARCH.end_threads_from(16 * BLOCK_M)
    if CODEC.unpacks:
        terms = _load_terms(work, epilogue, second, row, column, CODEC)
    total = gl.sum(acc, 0)
    if len(norm) > 0:
        total *= row_factors(gl.sum(squares[0], 0), end, norm.eps)
    if len(second) > 0:
        upper, lower = gl.split(total.reshape(2, ROWS, BLOCK_M).permute(1, 2, 0))
        ys = (apply_terms(epilogue, gl.convert_layout(upper, OUT, assert_trivial=True), terms[0]),)
        ys += (apply_terms(second.epilogue, gl.convert_layout(lower, OUT, assert_trivial=True), terms[1]),)
    else:
        ys = (apply_terms(epilogue, total, terms[0]),)
    return ys, row, column
