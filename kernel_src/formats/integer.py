"""Integer weights of 1 to 8 bits, with a scale and a zero point for each group of columns.

`integer_words.py` makes each value the 16-bit number `offset + value`, with no conversion. Scales and zero points are
then applied to sums, not to weights: one more matrix instruction sums x, and each group adds, in fp32,

    scale * (products - (offset + zero) * sum(x))

That takes a few fp32 instructions a group in place of two 16-bit ones a pair, which AMD lacks for bf16.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import abi
from ..layouts import axis, halve, stack_rows
from ..methods import JitMethod
from .dense import multiply_words
from .integer_staged import shrinking, unpack_unit
from .integer_words import (
    GroupPointer,
    digits,
    group_scale,
    interleave,
    load_groups,
    load_unit,
    offset,
    power_of_two,
    scale_and_shift,
    tile_strides,
    unpack_run,
)
from .tiled import TiledCodec, runs_of, stack_tiles, units_to_dequantize


@gluon.jit
def _sum_factors(BITS: gl.constexpr, DTYPE: gl.constexpr, TOGETHER: gl.constexpr, ARCH: gl.constexpr) -> gl.tensor:
    """A run of ones, whose product with x is its sum. Where offsets differ, the lower 8 rows hold those instead."""
    LAYOUT: gl.constexpr = ARCH.lane_layout(gl.num_warps(), 1)
    ones = gl.full([gl.num_warps(), 16, 4], power_of_two(1, DTYPE), gl.uint32, LAYOUT)
    pairs = ()
    for i in gl.static_range(4):
        if TOGETHER > 1:
            offsets = gl.full_like(ones, power_of_two(offset(BITS, DTYPE, TOGETHER, i % TOGETHER), DTYPE))
            pairs += (gl.where(axis(16, 1, LAYOUT) < 8, ones, offsets),)
        else:
            pairs += (ones,)
    return interleave(pairs)


class IntegerCodec(TiledCodec):
    """`group` is 128; or 32, which serves every size of group."""

    @property
    def bits(self) -> int:
        return int(self.weight.removeprefix("int"))

    @JitMethod
    def load(self, sources: gl.tuple, k: gl.tensor, end: gl.tensor, ACC: gl.constexpr) -> gl.tuple:
        ARCH: gl.constexpr = self.arch
        tiles = ()
        for i in gl.static_range(len(sources)):
            words = load_unit(sources[i][0], k, end, self.bits, ARCH)
            tiles += ((words, load_groups(sources[i][1], k, end, self.group, ACC, ARCH)),)
        return tiles

    @JitMethod
    def multiply_add(self, tiles: gl.tuple, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
        ARCH: gl.constexpr = self.arch
        DTYPE: gl.constexpr = self.x_dtype
        ACC: gl.constexpr = acc.type.layout
        WARPS: gl.constexpr = x.shape[0]
        ROWS: gl.constexpr = x.shape[2]
        BITS: gl.constexpr = self.bits
        RUNS: gl.constexpr = self.group // 32
        xs = runs_of(x, ACC, ARCH)
        # Below 4 bits the loop is bound by its instructions, so two pairs of values share one shift. Their offsets then
        # differ, and x must also be summed with those. That is free only where a lane holds two rows of the sums.
        TOGETHER: gl.constexpr = 2 if BITS <= 3 and ARCH.pairs_sum_rows else 1
        factors = ARCH.run_as_operand(_sum_factors(BITS, DTYPE, TOGETHER, ARCH), 0, ACC)
        for group in gl.static_range(4 // RUNS):
            sums = gl.zeros([WARPS, 16, ROWS], gl.float32, ACC)
            for run in gl.static_range(group * RUNS, (group + 1) * RUNS):
                sums = multiply_words(factors, xs[run], sums, DTYPE, ARCH)
            if TOGETHER > 1:
                top, bottom = gl.split(sums.reshape(WARPS, 2, 8, ROWS).permute(0, 2, 3, 1))
                sums = gl.convert_layout(stack_rows(top, top), ACC, assert_trivial=True)
                offsets = gl.convert_layout(stack_rows(bottom, bottom), ACC, assert_trivial=True)
            terms = ()
            for i in gl.static_range(len(tiles)):
                products = gl.zeros_like(sums)
                for run in gl.static_range(group * RUNS, (group + 1) * RUNS):
                    for digit in gl.static_range(digits(BITS, DTYPE)):
                        w = ARCH.run_as_operand(unpack_run(tiles[i][0], run, digit, DTYPE, TOGETHER, ARCH), 0, ACC)
                        products = multiply_words(w, xs[run], products, DTYPE, ARCH)
                if TOGETHER > 1:
                    products -= offsets
                scale, shift = scale_and_shift(tiles[i][1][group], offset(BITS, DTYPE) * (TOGETHER == 1), ARCH)
                terms += (scale * (products + shift * sums),)
            acc += gl.convert_layout(stack_tiles(terms), ACC, assert_trivial=True)
        return acc

    @JitMethod
    def allocate_ring(
        self, DEPTH: gl.constexpr, LINES: gl.constexpr, SLICE: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        gl.static_assert(self.bits == 4)
        LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 8, [1, 0])
        return gl.allocate_shared_memory(gl.uint32, [DEPTH, LINES, SLICE // 8], LAYOUT)

    @JitMethod
    def ring_source(self, first: gl.tensor, stride: gl.tensor, row: gl.tensor, index: gl.tensor) -> gl.tuple:
        """A unit is 16 rows by 16 words, and `stride` is a sixteenth of a tile."""
        return first + row // 16 * (16 * stride) + (index // 16 * 256 + row % 16 * 16 + index % 16), index // 16 * 128

    @JitMethod
    def staged_operand(self, part: gl.shared_memory_descriptor, scales: gl.tuple, LEFT: gl.constexpr) -> gl.tensor:
        return gl.convert_layout(unpack_unit(part, scales, self.x_dtype), LEFT, assert_trivial=True)

    @JitMethod
    def staged_factor(self, scale: gl.tensor) -> gl.tensor:
        return group_scale(scale.to(gl.uint32, bitcast=True)) * shrinking(self.x_dtype)


@gluon.jit
def dequantize_packed(
    weight: abi.Pointer16,
    groups: abi.Pointer16,
    out: abi.Pointer16,
    first_row: abi.Int,
    rows: abi.Int,
    width: abi.Int8x,
    bits: abi.Int,
    group_shift: abi.Int,
    ARCH: gl.constexpr,
    DTYPE: gl.constexpr,
    ROWS: gl.constexpr,
    BLOCK: gl.constexpr,
) -> None:
    """Rows of the weight in 16 bits, for torch's GEMM. `first_row` starts a tile, and each warp takes a unit."""
    ARCH.release_next_kernel()
    LAYOUT: gl.constexpr = ARCH.lane_layout(gl.num_warps(), 8)
    tile, k, row, column = units_to_dequantize(first_row, ROWS, BLOCK, LAYOUT)
    destination = out.to(gl.pointer_type(DTYPE)) + row * width + column
    stride, group_stride = tile_strides(width, group_shift, bits)
    ARCH.wait_for_earlier_kernels()
    own_groups = GroupPointer(groups + tile * group_stride, group_stride, group_shift)
    scales = load_groups(own_groups, k, width, 32, LAYOUT, ARCH)
    for BITS in gl.static_range(1, 9):  # the stores bound its speed, so one binary has every width
        if bits == BITS:
            words = load_unit(weight + tile * stride, k, width, BITS, ARCH)
            for run in gl.static_range(4):
                numbers = halve(unpack_run(words, run, 0, gl.float16, 1, ARCH), gl.uint16, 0)
                numbers = gl.convert_layout(numbers, LAYOUT, assert_trivial=True).to(gl.float16, bitcast=True)
                scale, shift = scale_and_shift(scales[run], offset(BITS, gl.float16), ARCH)
                values = (numbers.to(gl.float32) + shift) * scale
                gl.store(destination + 32 * run, values.to(DTYPE), (row < rows) & (column + 32 * run < width))
