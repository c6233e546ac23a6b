"""What the formats that lie in tiles of 16 rows share: integers and 4-bit floats."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..layouts import axis, stack_rows, unzip
from ..methods import JitMethod
from .base import WeightCodec
from .integer_words import GroupPointer


class TiledCodec(WeightCodec):
    """An Operand's `rows` and `stride` count tiles."""

    tile_rows = 16
    unpacks = True

    @property
    def x_k_width(self) -> int:
        return self.arch.k_width

    @JitMethod
    def sources(
        self, weight: gl.tuple, scales: gl.tuple, ROWS: gl.constexpr, SLICE: gl.constexpr, ACC: gl.constexpr
    ) -> gl.tuple:
        """The first word and the GroupPointer of each tile. Tiles past the end repeat the last one."""
        tiles = ((weight.first, scales),)
        for i in gl.static_range(1, ROWS // 16):
            tile = gl.minimum(i, weight.rows - 1)
            own = GroupPointer(scales.first + tile * scales.stride, scales.stride, scales.shift)
            tiles += ((weight.first + tile * weight.stride, own),)
        return tiles


@gluon.jit
def stack_tiles(tiles: gl.tuple) -> gl.tensor:
    if len(tiles) == 1:
        return tiles[0]
    else:
        return stack_rows(stack_tiles(tiles[: len(tiles) // 2]), stack_tiles(tiles[len(tiles) // 2 :]))


@gluon.jit
def runs_of(x: gl.tensor, ACC: gl.constexpr, ARCH: gl.constexpr) -> gl.tuple:
    """A unit's words of x, as a right operand for each of its four runs."""
    WARPS: gl.constexpr = x.shape[0]
    ROWS: gl.constexpr = x.shape[2]
    runs = unzip(x.reshape(WARPS, 4, 16, ROWS).permute(0, 3, 2, 1).reshape(WARPS, ROWS, 64), 4)
    xs = ()
    for run in gl.static_range(4):
        xs += (ARCH.run_as_operand(runs[run], 1, ACC),)
    return xs


@gluon.jit
def units_to_dequantize(
    first_row: gl.tensor, ROWS: gl.constexpr, BLOCK: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """The block's tile and first column, and the rows and columns of each warp's first run in the result."""
    gl.static_assert(ROWS == 16 and 128 * gl.num_warps() == BLOCK)
    tile, k = (first_row >> 4) + gl.program_id(0), gl.program_id(1) * BLOCK
    row = gl.program_id(0) * ROWS + axis(ROWS, 1, LAYOUT)
    return tile, k, row, k + axis(gl.num_warps(), 0, LAYOUT) * 128 + axis(32, 2, LAYOUT)
