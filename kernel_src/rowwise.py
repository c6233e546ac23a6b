"""RMSNorm, SwiGLU and plain quantisation: one kernel that maps rows to 16-bit or FP8 rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import abi
from .activation import silu_or_gelu
from .arch.hopper import exchange, open_mailbox

# The least dynamic scale: a row of zeros gets it, and its reciprocal is finite.
MIN_SCALE = gl.constexpr(2.0**-126)


@gluon.jit
def _load_weight(weight: gl.tensor, column: gl.tensor, width: gl.tensor, OP: gl.constexpr) -> gl.tensor:
    if OP == "norm":
        return gl.load(weight + column, column < width, 0.0)
    else:
        return column  # unused


@gluon.jit
def _load_values(
    x: gl.tensor,
    other: gl.tensor,
    has_other: gl.tensor,
    inside: gl.tensor,
    gelu: gl.tensor,
    OP: gl.constexpr,
    FP8: gl.constexpr,
    ARCH: gl.constexpr,
) -> gl.tensor:
    """The op's result before any factor is applied; zero outside the row."""
    values = gl.load(x, inside, 0.0)
    if OP == "norm":
        return ARCH.add_rounded(values, gl.load(other, inside & has_other, 0.0), FP8)
    elif OP == "silu_mul":
        up = gl.load(other, inside, 0.0).to(gl.float32)
        return silu_or_gelu(values.to(gl.float32), gelu, ARCH) * up
    else:
        return values


@gluon.jit
def _weighted(values: gl.tensor, norm_weight: gl.tensor, offset: gl.tensor, OP: gl.constexpr) -> gl.tensor:
    if OP == "norm":
        return values.to(gl.float32) * (norm_weight.to(gl.float32) + offset)
    else:
        return values.to(gl.float32)


@gluon.jit
def _sum_and_max(sum_a: gl.tensor, max_a: gl.tensor, sum_b: gl.tensor, max_b: gl.tensor) -> gl.tuple:
    return sum_a + sum_b, gl.maximum(max_a, max_b)


@gluon.jit
def _statistics(values: gl.tensor, weighted: gl.tensor, OP: gl.constexpr, FP8: gl.constexpr) -> gl.tuple:
    """Each row's sum of squares and largest magnitude, where the op needs them."""
    wide = values.to(gl.float32)
    if OP != "norm":
        peak = gl.max(gl.abs(weighted), 1)
        return gl.zeros_like(peak), peak
    elif not FP8:
        squares = gl.sum(wide * wide, 1)
        return squares, gl.zeros_like(squares)
    else:
        return gl.reduce((wide * wide, gl.abs(weighted)), 1, _sum_and_max)


@gluon.jit
def _store(
    out: gl.tensor,
    weighted: gl.tensor,
    factor: gl.tensor,
    scale: gl.tensor,
    after: gl.tuple,
    inside: gl.tensor,
    OP: gl.constexpr,
    ARCH: gl.constexpr,
) -> None:
    OUT: gl.constexpr = out.dtype.element_ty
    if OP == "quantize":
        y = gl.div_rn(weighted, scale[:, None])  # a true division gives torch's bits, ties included
    else:
        y = weighted * factor[:, None]
    if len(after) > 0:
        y = (y + after[0].to(gl.float32)) * after[1].to(gl.float32)
    if OUT.is_fp8():
        y = ARCH.clamp_for_fp8(y)
    gl.store(out, y.to(OUT), inside)


@gluon.jit
def rowwise(
    x: abi.Pointer16,
    other: abi.Pointer16,
    weight: abi.Pointer16,
    out: abi.Pointer16,
    scale: abi.Pointer,
    x_stride: abi.Long8x,
    other_stride: abi.Long8x,
    rows: abi.Int,
    width: abi.Int8x,
    scale_stride: abi.Int,
    dynamic: abi.Int,
    static_weight: abi.Int,
    prefetch: abi.Int,
    gelu: abi.Int,
    eps: abi.Float,
    offset: abi.Float,
    ARCH: gl.constexpr,
    OP: gl.constexpr,
    DTYPE: gl.constexpr,
    FP8: gl.constexpr,
    ROWS: gl.constexpr,
    BLOCK: gl.constexpr,
    SPAN: gl.constexpr,
    CLUSTER: gl.constexpr,
    ALIGNED: gl.constexpr,
    FP32_WEIGHT: gl.constexpr = False,
    ADDS: gl.constexpr = False,
) -> None:
    """out = f(x) / scale, in fp32 with one rounding, where f is, by OP:

    norm      h * rsqrt(mean(h * h) + eps) * (weight + offset); h is x, or with `other` their sum, stored there
    silu_mul  silu(x) * other; or with `gelu`, gelu(x) * other
    quantize  x

    A norm with ADDS only reads `other`: out = (f(x) + other) * scale, and that scale is one DTYPE value, or null.
    Otherwise only FP8 outputs have a scale. With `dynamic` it is written, one per row, and otherwise read.
    A block holds ROWS x BLOCK elements in registers. The grid's first axis runs along a row, the other two
    down the rows. SPAN says how blocks share a row:

    piece     independent blocks, for ops that need nothing of the rest of the row
    row       one block, or one cluster of CLUSTER blocks, holds the whole row
    loop      one block takes a row of any width, and reads what it cannot hold twice
    """
    ARCH.release_next_kernel()
    WARPS: gl.constexpr = gl.num_warps()
    # A thread's elements are 16 bytes apiece, or fewer if the block has threads to spare. No two threads
    # share an element, so the in-place residual needs no barrier.
    VECTOR: gl.constexpr = min(8, ROWS * BLOCK // (WARPS * ARCH.warp_size)) if ALIGNED else 1
    LANES: gl.constexpr = min(ARCH.warp_size, BLOCK // VECTOR)
    ACROSS: gl.constexpr = min(WARPS, BLOCK // (VECTOR * LANES))
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, VECTOR], [ARCH.warp_size // LANES, LANES], [WARPS // ACROSS, ACROSS], [1, 0]
    )
    part = gl.program_id(0)
    tile = gl.program_id(2) * gl.num_programs(1) + gl.program_id(1)
    row = tile * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    column = part * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]
    live = (row < rows)[:, None]
    inside = live & (column < width)
    has_other = (other.to(gl.int64) != 0) & (not ADDS)
    if ALIGNED and ROWS == 1:
        if prefetch != 0:
            size = 2 * gl.minimum(BLOCK, width - part * BLOCK) * (tile < rows)
            ARCH.prefetch_rows(x + 2 * (tile * x_stride + part * BLOCK), x_stride, 1, size)
            if OP != "quantize":
                ARCH.prefetch_rows(other + 2 * (tile * other_stride + part * BLOCK), other_stride, 1, size * has_other)
    x = x.to(gl.pointer_type(DTYPE)) + row[:, None] * x_stride + column
    other = other.to(gl.pointer_type(DTYPE)) + row[:, None] * other_stride + column
    weight = weight.to(gl.pointer_type(gl.float32 if FP32_WEIGHT else DTYPE))
    out = out.to(gl.pointer_type(ARCH.fp8_type if FP8 else DTYPE)) + row[:, None].to(gl.int64) * width + column
    if CLUSTER > 1:
        mailbox = open_mailbox(CLUSTER)

    if OP == "norm":
        if static_weight == 0:
            ARCH.wait_for_earlier_kernels()
    norm_weight = _load_weight(weight, column, width, OP)
    ARCH.wait_for_earlier_kernels()
    values = _load_values(x, other, has_other, inside, gelu, OP, FP8, ARCH)
    after = ()
    if ADDS:
        after = gl.load(other, inside), gl.load(scale.to(gl.pointer_type(DTYPE)), scale.to(gl.int64) != 0, 1.0)
    factor = gl.full([ROWS], 1.0, gl.float32, gl.SliceLayout(1, LAYOUT))
    divisor = factor
    if FP8 and (OP == "norm" or SPAN == "piece"):
        divisor = ARCH.load_scale(scale, row * scale_stride, (row < rows) & (dynamic == 0))
    if OP == "norm":
        gl.store(other, values, inside & has_other)
    weighted = _weighted(values, norm_weight, offset, OP)

    if SPAN != "piece":
        squares, peak = _statistics(values, weighted, OP, FP8)
        if SPAN == "loop":
            for at in range(BLOCK, width, BLOCK):
                more = _load_values(x + at, other + at, has_other, live & (column < width - at), gelu, OP, FP8, ARCH)
                more_weighted = _weighted(more, _load_weight(weight, column + at, width, OP), offset, OP)
                more_squares, more_peak = _statistics(more, more_weighted, OP, FP8)
                squares, peak = _sum_and_max(squares, peak, more_squares, more_peak)
        if CLUSTER > 1:
            everyone = exchange(mailbox, gl.sum(squares, 0), gl.max(peak, 0), CLUSTER)
            all_squares, all_peak = gl.reduce(everyone, 0, _sum_and_max)
            squares, peak = gl.full_like(squares, all_squares), gl.full_like(peak, all_peak)
        if OP == "norm":
            factor = gl.rsqrt(squares / width + eps)
        if FP8:
            if dynamic != 0:
                divisor = gl.maximum(peak * factor * (1.0 / ARCH.fp8_limit), MIN_SCALE)
                gl.store(scale.to(gl.pointer_type(gl.float32)) + row, divisor, (row < rows) & (part == 0))
    if FP8:
        factor = factor / divisor
        factor = gl.where(factor > 3e38, 3e38, factor)  # a norm of zeros would give 0 * infinity

    _store(out, weighted, factor, divisor, after, inside, OP, ARCH)
    if SPAN == "loop":
        for at in range(BLOCK, width, BLOCK):
            rest = live & (column < width - at)
            more = _load_values(x + at, other + at, has_other, rest, gelu, OP, FP8, ARCH)
            more_weighted = _weighted(more, _load_weight(weight, column + at, width, OP), offset, OP)
            if OP == "norm":
                gl.store(other + at, more, rest & has_other)
            if ADDS:
                after = gl.load(other + at, rest), after[1]
            _store(out + at, more_weighted, factor, divisor, after, rest, OP, ARCH)
