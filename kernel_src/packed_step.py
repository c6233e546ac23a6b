"""A step of the direct loop on integer weights.

Scales and zero points are applied to sums, not to weights: for a group, scale * (sum(value * x) - zero * sum(x)).
That takes a few fp32 instructions a group in place of two 16-bit ones a pair, which AMD lacks for bf16.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .mma import axis, multiply_add, stack_rows
from .packed import (
    Groups,
    digits,
    interleave,
    lane_layout,
    load_groups,
    load_unit,
    offset,
    power_of_two,
    scale_and_shift,
    unpack_run,
    unzip,
)


@gluon.jit
def packed_sources(weight: gl.tuple, groups: gl.tuple, ROWS: gl.constexpr) -> gl.tuple:
    """The words and the Groups of each tile. The Operand's `rows` and `stride` count tiles; the last is repeated."""
    tiles = ((weight.first, groups),)
    for i in gl.static_range(1, ROWS // 16):
        tile = gl.minimum(i, weight.rows - 1)
        own = Groups(groups.first + tile * groups.stride, groups.stride, groups.shift)
        tiles += ((weight.first + tile * weight.stride, own),)
    return tiles


@gluon.jit
def load_packed(
    sources: gl.tuple, k: gl.tensor, end: gl.tensor, PACKING: gl.constexpr, ACC: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    tiles = ()
    for i in gl.static_range(len(sources)):
        words = load_unit(sources[i][0], k, end, PACKING.primitive_bitwidth, T)
        tiles += ((words, load_groups(sources[i][1], k, end, PACKING.group, ACC, T)),)
    return tiles


@gluon.jit
def _as_operand(run: gl.tensor, OPERAND: gl.constexpr, ACC: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """From (warps, rows, 4 lanes x 4 words). This only renames registers."""
    WARPS: gl.constexpr = run.shape[0]
    ROWS: gl.constexpr = run.shape[1]
    if T.backend == "cuda":
        # The instruction's own order, in which a thread's neighbouring words stay in neighbouring registers.
        # Both operands are reordered alike, so K stays paired.
        run = run.reshape(WARPS, ROWS, 4, 4).permute(0, 1, 3, 2).reshape(WARPS, ROWS, 16)
    if OPERAND == 1:
        run = run.permute(0, 2, 1)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(OPERAND, ACC, 1 if T.backend == "cuda" else 4)
    return gl.convert_layout(run, LAYOUT, assert_trivial=True)


@gluon.jit
def _stack(tiles: gl.tuple) -> gl.tensor:
    if len(tiles) == 1:
        return tiles[0]
    else:
        return stack_rows(_stack(tiles[: len(tiles) // 2]), _stack(tiles[len(tiles) // 2 :]))


@gluon.jit
def _sum_factors(BITS: gl.constexpr, DTYPE: gl.constexpr, TOGETHER: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """A run of ones, whose product with x is its sum. Where offsets differ, the lower 8 rows hold those instead."""
    LAYOUT: gl.constexpr = lane_layout(T, gl.num_warps(), 1)
    ones = gl.full([gl.num_warps(), 16, 4], power_of_two(1, DTYPE), gl.uint32, LAYOUT)
    pairs = ()
    for i in gl.static_range(4):
        if TOGETHER > 1:
            offsets = gl.full_like(ones, power_of_two(offset(BITS, DTYPE, TOGETHER, i % TOGETHER), DTYPE))
            pairs += (gl.where(axis(16, 1, LAYOUT) < 8, ones, offsets),)
        else:
            pairs += (ones,)
    return interleave(pairs)


@gluon.jit
def packed_multiply_add(
    tiles: gl.tuple, x: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr, PACKING: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """acc + w @ x, for what `load_packed` gave and (warps, 64 words, rows) of x."""
    ACC: gl.constexpr = acc.type.layout
    WARPS: gl.constexpr = x.shape[0]
    ROWS: gl.constexpr = x.shape[2]
    BITS: gl.constexpr = PACKING.primitive_bitwidth
    RUNS: gl.constexpr = PACKING.group // 32
    runs = unzip(x.reshape(WARPS, 4, 16, ROWS).permute(0, 3, 2, 1).reshape(WARPS, ROWS, 64), 4)
    xs = ()
    for run in gl.static_range(4):
        xs += (_as_operand(runs[run], 1, ACC, T),)
    # Only NVIDIA's layout gives a thread two rows of the sums, and so both kinds.
    TOGETHER: gl.constexpr = 2 if BITS <= 3 and T.backend == "cuda" else 1
    factors = _as_operand(_sum_factors(BITS, DTYPE, TOGETHER, T), 0, ACC, T)
    for group in gl.static_range(4 // RUNS):
        sums = gl.zeros([WARPS, 16, ROWS], gl.float32, ACC)
        for run in gl.static_range(group * RUNS, (group + 1) * RUNS):
            sums = multiply_add(factors, xs[run], sums, DTYPE, DTYPE, T)
        if TOGETHER > 1:
            top, bottom = gl.split(sums.reshape(WARPS, 2, 8, ROWS).permute(0, 2, 3, 1))
            sums = gl.convert_layout(stack_rows(top, top), ACC, assert_trivial=True)
            offsets = gl.convert_layout(stack_rows(bottom, bottom), ACC, assert_trivial=True)
        terms = ()
        for i in gl.static_range(len(tiles)):
            products = gl.zeros_like(sums)
            for run in gl.static_range(group * RUNS, (group + 1) * RUNS):
                for digit in gl.static_range(digits(BITS, DTYPE)):
                    w = _as_operand(unpack_run(tiles[i][0], run, digit, DTYPE, TOGETHER, T), 0, ACC, T)
                    products = multiply_add(w, xs[run], products, DTYPE, DTYPE, T)
            if TOGETHER > 1:
                products -= offsets
            scale, shift = scale_and_shift(tiles[i][1][group], offset(BITS, DTYPE) * (TOGETHER == 1), T)
            terms += (scale * (products + shift * sums),)
        acc += gl.convert_layout(_stack(terms), ACC, assert_trivial=True)
    return acc
