"""GEMM for few rows: weights go from memory straight into the matrix instruction's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import abi
from .epilogue import load_terms, store_result
from .hopper import keep_rolled, prefetch_rows, release_next_kernel, wait_for_earlier_kernels
from .mma import accumulator_layout, multiply_add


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
def _tile(
    first: gl.tensor,
    stride: gl.tensor,
    rows: gl.tensor,
    ROWS: gl.constexpr,
    WORDS: gl.constexpr,
    OPERAND: gl.constexpr,
    ACC: gl.constexpr,
) -> gl.tuple:
    """Pointers to an operand's first step, 16 bytes a thread, and their positions along K in words."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(OPERAND, ACC, 4)
    # Rows past the end repeat the last one, which is cheaper than a mask. Their results are never stored.
    row = gl.minimum(_axis(ROWS, 1 + OPERAND, LAYOUT), rows - 1)
    word = _axis(gl.num_warps(), 0, LAYOUT) * WORDS + _axis(WORDS, 2 - OPERAND, LAYOUT)
    return first.to(gl.pointer_type(gl.uint32)) + row * (stride >> 2) + word, word


@gluon.jit
def gemm_direct(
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
    WARP_BYTES: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    """out[split] = x[:, part] @ weight[:, part].T, scaled and biased, on a grid of (N tiles, M tiles, splits).

    Each warp takes WARP_BYTES of every row per step and keeps DEPTH steps in flight; one sum across the
    warps ends the block. The strides of x and weight are in bytes, those of out and bias in elements.
    """
    release_next_kernel(T)
    WARPS: gl.constexpr = gl.num_warps()
    ACC: gl.constexpr = accumulator_layout(T, DTYPE, WARPS)
    STEP: gl.constexpr = WARPS * WARP_BYTES // 4
    ROUND: gl.constexpr = DEPTH * STEP
    first_n = gl.program_id(0) * BLOCK_N
    first_m = gl.program_id(1) * BLOCK_M
    start = gl.program_id(2) * split_bytes
    size = gl.minimum(split_bytes, k_bytes - start)
    # The ragged part of K goes first, so that the main loop needs no masks.
    rounds = (size - 1) // (4 * ROUND)
    head_bytes = size - rounds * (4 * ROUND)
    head = head_bytes >> 2

    weight += first_n * weight_stride + start
    w_at, w_word = _tile(weight, weight_stride, n - first_n, BLOCK_N, WARP_BYTES // 4, 0, ACC)
    x_at, x_word = _tile(x + first_m * x_stride + start, x_stride, m - first_m, BLOCK_M, WARP_BYTES // 4, 1, ACC)

    skip = gl.where(static_weight != 0, head_bytes, 0)
    ahead = gl.minimum(size, head_bytes + prefetch_bytes) - skip
    prefetch_rows(weight + skip, weight_stride, gl.minimum(BLOCK_N, n - first_n), ahead, T)
    if static_weight == 0:
        wait_for_earlier_kernels(T)
    ws, xs, accs = (), (), ()
    for i in gl.static_range(DEPTH):
        ws += (gl.load(w_at + i * STEP, w_word < head - i * STEP, 0, cache_modifier=".cg"),)
    wait_for_earlier_kernels(T)
    for i in gl.static_range(DEPTH):
        xs += (gl.load(x_at + i * STEP, x_word < head - i * STEP, 0),)
    # A small tile is one chain of dependent instructions; an accumulator per step lets them overlap.
    CHAINS: gl.constexpr = DEPTH if BLOCK_M * BLOCK_N <= 256 else 1
    for _ in gl.static_range(CHAINS):
        accs += (gl.zeros([WARPS, BLOCK_N, BLOCK_M], gl.float32, ACC),)

    SUM: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, T.warp_size // 16], [1, 1, WARPS], [1, 2, 0])
    OUT: gl.constexpr = gl.SliceLayout(0, SUM)
    column = first_n + gl.arange(0, BLOCK_N, gl.SliceLayout(1, OUT))[:, None]
    row = first_m + gl.arange(0, BLOCK_M, gl.SliceLayout(0, OUT))[None, :]
    inside = (row < m) & (column < n)
    terms = load_terms(
        row, column, m, n, x_scale, x_scale_stride, weight_scale, weight_scale_stride, bias, bias_stride, bias_kind, T
    )

    at = head
    for _ in range(rounds):
        keep_rolled(T)
        next_ws, next_xs = (), ()
        for i in gl.static_range(DEPTH):
            # The accumulators take turns: the first is used and goes to the back.
            accs = accs[1:] + (multiply_add(ws[i], xs[i], accs[0], DTYPE, T),)
            next_ws += (gl.load(w_at + at + i * STEP, cache_modifier=".cg"),)
            next_xs += (gl.load(x_at + at + i * STEP),)
        ws, xs = next_ws, next_xs
        at += ROUND
    for i in gl.static_range(DEPTH):
        accs = accs[1:] + (multiply_add(ws[i], xs[i], accs[0], DTYPE, T),)

    acc = accs[0]
    for i in gl.static_range(1, CHAINS):
        acc += accs[i]
    total = gl.sum(gl.convert_layout(acc, SUM), 0)
    store_result(total, terms, bias_kind, out, (gl.program_id(2) * m + row) * out_stride + column, inside, out_kind)
