"""FP8 and integers back to 16 bits, for the GEMMs that torch has no quantised form of."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import abi
from .fp8 import fp8_type
from .hopper import release_next_kernel, wait_for_earlier_kernels
from .mma import axis, halve
from .packed import Groups, lane_layout, load_groups, load_unit, offset, scale_and_shift, tile_strides, unpack_run
from .scales import Scales, load_block_scale


@gluon.jit
def dequantize(
    q: abi.Pointer16,
    scale: abi.Pointer,
    out: abi.Pointer16,
    q_stride: abi.Long16x,
    first_row: abi.Int,
    rows: abi.Int,
    width: abi.Int16x,
    scale_stride: abi.Int,
    scale_k_stride: abi.Int,
    scale_shift: abi.Int,
    T: gl.constexpr,
    DTYPE: gl.constexpr,
    WEIGHT: gl.constexpr,
    ROWS: gl.constexpr,
    BLOCK: gl.constexpr,
) -> None:
    """out = (q * scale)[first_row : first_row + rows], dense. The grid is (row tiles, column tiles)."""
    release_next_kernel(T)
    # A thread takes runs of 16 elements, which share a scale.
    RUNS: gl.constexpr = gl.BlockedLayout([1, 1, 16], [1, T.warp_size, 1], [gl.num_warps(), 1, 1], [2, 1, 0])
    STARTS: gl.constexpr = gl.SliceLayout(2, RUNS)
    row = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, STARTS))[:, None]
    k = gl.program_id(1) * BLOCK + 16 * gl.arange(0, BLOCK // 16, gl.SliceLayout(0, STARTS))[None, :]
    run = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, RUNS)))[None, :][:, None, :]
    inside = (row < rows) & (k < width)
    source = q.to(gl.pointer_type(fp8_type(T))) + ((first_row + row) * q_stride + k)[:, :, None] + run
    target = out.to(gl.pointer_type(DTYPE)) + (row * width + k)[:, :, None] + run
    wait_for_earlier_kernels(T)
    factor = load_block_scale(Scales(scale, scale_stride, scale_k_stride, scale_shift), first_row + row, k, inside, T)
    values = gl.load(source, inside[:, :, None]).to(gl.float32) * factor[:, :, None]
    gl.store(target, values.to(DTYPE), inside[:, :, None])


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
    T: gl.constexpr,
    DTYPE: gl.constexpr,
    ROWS: gl.constexpr,
    BLOCK: gl.constexpr,
) -> None:
    """The same for an integer weight, where `first_row` starts a tile. A block takes a unit for each warp."""
    release_next_kernel(T)
    gl.static_assert(ROWS == 16 and 128 * gl.num_warps() == BLOCK)
    LAYOUT: gl.constexpr = lane_layout(T, gl.num_warps(), 8)
    tile, k = (first_row >> 4) + gl.program_id(0), gl.program_id(1) * BLOCK
    row = gl.program_id(0) * ROWS + axis(ROWS, 1, LAYOUT)
    column = k + axis(gl.num_warps(), 0, LAYOUT) * 128 + axis(32, 2, LAYOUT)
    target = out.to(gl.pointer_type(DTYPE)) + row * width + column
    stride, group_stride = tile_strides(width, group_shift, bits)
    wait_for_earlier_kernels(T)
    scales = load_groups(Groups(groups + tile * group_stride, group_stride, group_shift), k, width, 32, LAYOUT, T)
    for BITS in gl.static_range(1, 9):  # the stores bound its speed, so one binary has every width
        if bits == BITS:
            words = load_unit(weight + tile * stride, k, width, BITS, T)
            for run in gl.static_range(4):
                numbers = halve(unpack_run(words, run, 0, gl.float16, 1, T), gl.uint16, 0)
                numbers = gl.convert_layout(numbers, LAYOUT, assert_trivial=True).to(gl.float16, bitcast=True)
                scale, shift = scale_and_shift(scales[run], offset(BITS, gl.float16), T)
                values = (numbers.to(gl.float32) + shift) * scale
                gl.store(target + 32 * run, values.to(DTYPE), (row < rows) & (column + 32 * run < width))
