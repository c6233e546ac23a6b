"""4-bit float weights, MXFP4 and NVFP4. docs/low-bit.md specifies how they lie in memory.

A code's bits go to the sign, and to the low end of the exponent, of a 16-bit number. That number is the code's value
times a tiny power of two, subnormal for 0.5, and one multiplication makes it a normal one.

MXFP4's scales can leave fp16's range, so they multiply the sums of their 32 columns. NVFP4's groups of 16 are narrower
than a matrix instruction, so their scales multiply the codes, which is exact.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import abi
from ..layouts import axis, halve
from ..methods import JitMethod
from .dense import multiply_words
from .integer_words import GroupPointer, interleave, load_groups, load_unit, power_of_two
from .tiled import TiledCodec, runs_of, stack_tiles, units_to_dequantize


@gluon.constexpr_function
def _moves(pair: int, dtype: gl.dtype) -> tuple[int, int, int]:
    """The left shifts that put a pair's signs and its magnitudes in place, and the magnitudes' mask there."""
    sign, magnitude = ((15, 6), (12, 3), (14, 9), (13, 0))[pair]  # for bf16, two of them need only one shift
    place = dtype.fp_mantissa_width - 1
    return 15 - sign, place - magnitude, 0x70007 << place


@gluon.jit
def _tiny_pair(word: gl.tensor, PAIR: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """Two codes' values, times 2**(1 - exponent bias)."""
    MOVES: gl.constexpr = _moves(PAIR, DTYPE)
    if MOVES[0] == MOVES[1]:
        return (word << MOVES[0]) & (0x80008000 | MOVES[2])
    else:
        magnitudes = word << MOVES[1] if MOVES[1] >= 0 else word >> -MOVES[1]
        return (word << MOVES[0]) & 0x80008000 | magnitudes & MOVES[2]


@gluon.jit
def _run_values(
    word: gl.tensor, scales: gl.tuple, RUN: gl.constexpr, DTYPE: gl.constexpr, ARCH: gl.constexpr
) -> gl.tensor:
    """32 columns of a unit, as (warps, 16, 16) words of two DTYPE numbers. `_run_factor` makes them the real values."""
    growth = gl.full_like(word, power_of_two(1 << (DTYPE.exponent_bias - 1), DTYPE))
    if len(scales) == 2:
        small = (scales[1] >> 8 * RUN & 0xFF) << 7  # as fp16, a 256th of the e4m3 scale
        if DTYPE.is_bf16():  # which has the range to take both factors at once
            wide = small.to(gl.uint16).to(gl.float16, bitcast=True).to(gl.float32) * 2.0**126
            growth = (wide.to(gl.uint32, bitcast=True) >> 16) * 0x10001
        else:
            scale = ARCH.weigh_fp16_pairs(small * 0x10001, gl.full_like(word, power_of_two(256, DTYPE)))
    pairs = ()
    for i in gl.static_range(4):
        if DTYPE.is_bf16():
            pair = ARCH.weigh_bf16_pairs(_tiny_pair(word, i, DTYPE), growth, ())
        else:
            pair = ARCH.weigh_fp16_pairs(_tiny_pair(word, i, DTYPE), growth)
            if len(scales) == 2:
                pair = ARCH.weigh_fp16_pairs(pair, scale)
        pairs += (pair,)
    return interleave(pairs)


@gluon.jit
def _run_factor(scales: gl.tuple, RUN: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """In fp32, for each row. NVFP4's is the same for all runs."""
    if len(scales) == 2:
        return scales[0].to(gl.float32, bitcast=True) * (256.0 if DTYPE.is_bf16() else 1.0)
    else:
        return gl.maximum((scales[0] >> 8 * RUN & 0xFF) << 23, 1 << 22).to(gl.float32, bitcast=True)  # 0 is 2**-127


@gluon.jit
def _load_scales(
    groups: gl.tuple, k: gl.tensor, end: gl.tensor, GROUP: gl.constexpr, LAYOUT: gl.constexpr, ARCH: gl.constexpr
) -> gl.tuple:
    """For each warp's unit. MXFP4: a row's four exponents. NVFP4: a row's factor, and then a lane's four scales."""
    if GROUP == 32:
        return load_groups(groups, k, end, 128, LAYOUT, ARCH)
    else:
        WARPS: gl.constexpr = gl.num_warps()
        LANES: gl.constexpr = ARCH.lane_layout(WARPS, 1)
        first, warp = groups.first.to(gl.pointer_type(gl.uint32)), axis(WARPS, 0, LANES)
        factors = ARCH.load_words(first, axis(16, 1, LAYOUT), axis(WARPS, 0, LAYOUT) * 0, 0, None, 0)
        word, inside = 32 * warp + 16 * (axis(4, 2, LANES) >> 1), None if end is None else warp * 128 < end - k
        return factors, ARCH.load_words(first, axis(16, 1, LANES), word, 16 + (k >> 2), inside, 1)


class Float4Codec(TiledCodec):
    """`group` is 32 for MXFP4, and 16 for NVFP4."""

    @property
    def bits(self) -> int:
        return 4

    @JitMethod
    def load(self, sources: gl.tuple, k: gl.tensor, end: gl.tensor, ACC: gl.constexpr) -> gl.tuple:
        ARCH: gl.constexpr = self.arch
        tiles = ()
        for i in gl.static_range(len(sources)):
            words = load_unit(sources[i][0], k, end, 4, ARCH)
            tiles += ((words, _load_scales(sources[i][1], k, end, self.group, ACC, ARCH)),)
        return tiles

    @JitMethod
    def multiply_add(self, tiles: gl.tuple, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
        ARCH: gl.constexpr = self.arch
        DTYPE: gl.constexpr = self.x_dtype
        ACC: gl.constexpr = acc.type.layout
        RUNS: gl.constexpr = 1 if self.group == 32 else 4  # that share a factor
        xs = runs_of(x, ACC, ARCH)
        for first in gl.static_range(0, 4, RUNS):
            terms = ()
            for i in gl.static_range(len(tiles)):
                words, scales = tiles[i]
                products = gl.zeros([x.shape[0], 16, x.shape[2]], gl.float32, ACC)
                for run in gl.static_range(first, first + RUNS):
                    w = ARCH.run_as_operand(_run_values(words[run], scales, run, DTYPE, ARCH), 0, ACC)
                    products = multiply_words(w, xs[run], products, DTYPE, ARCH)
                terms += (_run_factor(scales, first, DTYPE) * products,)
            acc += gl.convert_layout(stack_tiles(terms), ACC, assert_trivial=True)
        return acc


@gluon.jit
def dequantize_float4(
    weight: abi.Pointer16,
    groups: abi.Pointer16,
    out: abi.Pointer16,
    tile_stride: abi.Long16x,
    group_stride: abi.Long16x,
    first_row: abi.Int,
    rows: abi.Int,
    width: abi.Int8x,
    group_shift: abi.Int,
    ARCH: gl.constexpr,
    DTYPE: gl.constexpr,
    ROWS: gl.constexpr,
    BLOCK: gl.constexpr,
) -> None:
    """As `dequantize_packed`. `group_shift` tells the two formats apart."""
    ARCH.release_next_kernel()
    LAYOUT: gl.constexpr = ARCH.lane_layout(gl.num_warps(), 8)
    tile, k, row, column = units_to_dequantize(first_row, ROWS, BLOCK, LAYOUT)
    destination = out.to(gl.pointer_type(DTYPE)) + row * width + column
    own_groups = GroupPointer(groups + tile * group_stride, group_stride, group_shift)
    ARCH.wait_for_earlier_kernels()
    words = load_unit(weight + tile * tile_stride, k, width, 4, ARCH)
    for SHIFT in gl.static_range(4, 6):
        if group_shift == SHIFT:
            scales = _load_scales(own_groups, k, width, 1 << SHIFT, LAYOUT, ARCH)
            for run in gl.static_range(4):
                numbers = halve(_run_values(words[run], scales, run, gl.float16, ARCH), gl.uint16, 0)
                numbers = gl.convert_layout(numbers, LAYOUT, assert_trivial=True).to(gl.float16, bitcast=True)
                values = numbers.to(gl.float32) * _run_factor(scales, run, gl.float16)
                gl.store(destination + 32 * run, values.to(DTYPE), (row < rows) & (column + 32 * run < width))
