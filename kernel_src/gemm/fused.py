"""The GEMMs for up to three weights that share x, with an RMSNorm before them and SwiGLU or GeGLU after them.

The weights stay where they are: a block picks its own by its index. With a gate, a block holds rows of the gate and the
same rows of the up projection.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import abi
from ..activation import silu_or_gelu
from ..formats import codec_for
from ..formats.scales import ScalePointer
from .direct import direct_loop
from .epilogue import Epilogue, store_result
from .norm import FoldedNorm
from .work import BlockWork, Operand, SecondWeight, tiles_from


@gluon.jit
def _either(second: gl.tensor, a: gl.tuple, b: gl.tuple) -> gl.tuple:
    chosen = ()
    for i in gl.static_range(len(a)):
        chosen += (gl.where(second, b[i], a[i]),)
    return chosen


@gluon.jit
def _pick_weight(index: gl.tensor, parts: gl.tuple, first_tiles: gl.tuple) -> gl.tuple:
    """The arguments, among `parts`, of block `index`'s weight; and last, its index among that weight's blocks."""
    part = parts[0] + (index,)
    for i in gl.static_range(1, len(parts)):
        part = _either(index >= first_tiles[i - 1], part, parts[i] + (index - first_tiles[i - 1],))
    return part


@gluon.jit
def gemm_fused(
    x: abi.Pointer16,
    norm_weight: abi.Pointer16,
    weight_0: abi.Pointer16,
    weight_1: abi.Pointer16,
    weight_2: abi.Pointer16,
    bias_0: abi.Pointer,
    bias_1: abi.Pointer,
    bias_2: abi.Pointer,
    scale_0: abi.Pointer,
    scale_1: abi.Pointer,
    scale_2: abi.Pointer,
    out_0: abi.Pointer16,
    out_1: abi.Pointer16,
    out_2: abi.Pointer16,
    x_stride: abi.Long16x,
    weight_stride: abi.Long16x,
    m: abi.Int,
    n_0: abi.Int,
    n_1: abi.Int,
    n_2: abi.Int,
    first_tile_1: abi.Int,
    first_tile_2: abi.Int,
    k: abi.Int16x,
    block_rows: abi.Int,
    first_wave: abi.Int,
    scale_stride: abi.Int,
    bias_kind: abi.Int,
    gelu: abi.Int,
    static_weight: abi.Int,
    offset: abi.Int,
    eps: abi.Float,
    ARCH: gl.constexpr,
    LOOP: gl.constexpr,
    DTYPE: gl.constexpr,
    WEIGHT: gl.constexpr,
    NORM: gl.constexpr,
    SWIGLU: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SLICE_BYTES: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    """out_i = h @ weight_i.T, scaled and biased, for m <= BLOCK_M. h is x, or with NORM its RMSNorm.

    The norm adds `offset`, 0 or 1, to its weight. With `gelu`, GELU takes the place of SiLU.

    A block takes `block_rows` rows of one weight; weight i's blocks start at `first_tile_i`. With SWIGLU it takes
    that many of weight 0, the gate, and of weight 1, and out_0 = silu(gate) * up. Outputs are dense and of DTYPE.
    """
    ARCH.release_next_kernel()
    index = gl.program_id(0)
    parts = ((weight_0, bias_0, scale_0, out_0, n_0),)
    if not SWIGLU:
        parts += ((weight_1, bias_1, scale_1, out_1, n_1), (weight_2, bias_2, scale_2, out_2, n_2))
    weight, bias, scale, out, n, own_index = _pick_weight(index, parts, (first_tile_1, first_tile_2))
    first_n = own_index * block_rows
    end_n = gl.minimum(first_n + block_rows, n)
    rows = Operand(weight + first_n * weight_stride, weight_stride, first_n, end_n - first_n)
    work = BlockWork(Operand(x, x_stride, 0, m), rows, 0, k, static_weight, index < first_wave, (), ())
    epilogue = Epilogue(out, n, (), (), bias, bias_kind, (), ScalePointer(scale, scale_stride, 0, 0), m, end_n, ())
    norm, up = (), ()
    if NORM:
        norm = FoldedNorm(Operand(norm_weight, 0, 0, 1), eps, (offset,))
    if SWIGLU:
        up = SecondWeight(
            Operand(weight_1 + first_n * weight_stride, weight_stride, first_n, rows.rows),
            (),
            Epilogue(out, n, (), (), bias_1, bias_kind, (), ScalePointer(scale_1, scale_stride, 0, 0), m, end_n, ()),
        )
    CODEC: gl.constexpr = codec_for(ARCH, WEIGHT, DTYPE, 0)
    SLICE: gl.constexpr = SLICE_BYTES * 8 // CODEC.bits
    ys, row, column = direct_loop(work, epilogue, norm, up, CODEC, BLOCK_M, BLOCK_N, SLICE, DEPTH, LOOP)
    y = silu_or_gelu(ys[0], gelu, ARCH) * ys[1] if SWIGLU else ys[0]
    gl.store(out.to(gl.pointer_type(DTYPE)) + row * n + column, y.to(DTYPE), (row < m) & (column < end_n))


@gluon.jit
def gemm_packed(
    x: abi.Pointer16,
    norm_weight: abi.Pointer16,
    weight_0: abi.Pointer16,
    weight_1: abi.Pointer16,
    weight_2: abi.Pointer16,
    groups_0: abi.Pointer16,
    groups_1: abi.Pointer16,
    groups_2: abi.Pointer16,
    bias_0: abi.Pointer,
    bias_1: abi.Pointer,
    bias_2: abi.Pointer,
    out_0: abi.Pointer,
    out_1: abi.Pointer,
    out_2: abi.Pointer,
    x_stride: abi.Long16x,
    m: abi.Int,
    n_0: abi.Int,
    n_1: abi.Int,
    n_2: abi.Int,
    first_tile_1: abi.Int,
    first_tile_2: abi.Int,
    k: abi.Int8x,
    tile_stride: abi.Int16x,
    group_stride: abi.Int16x,
    group_shift: abi.Int,
    first_wave: abi.Int,
    bias_kind: abi.Int,
    out_kind: abi.Int,
    accumulate: abi.Int,
    swiglu: abi.Int,
    gelu: abi.Int,
    static_weight: abi.Int,
    eps: abi.Float,
    multiplier: abi.Float,
    ARCH: gl.constexpr,
    DTYPE: gl.constexpr,
    WEIGHT: gl.constexpr,
    GROUP: gl.constexpr,
    NORM: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    """For weights in tiles: out_i = h @ weight_i.T + bias_i, or out_i += that, on a grid of (N tiles, M tiles).

    h is x, or with NORM its RMSNorm, which has no offset: unpacking leaves no time for one. Weight i's blocks start at
    `first_tile_i`. The strides of the weights' values and groups are in bytes, from one tile of 16 rows to the next.
    Outputs are dense.

    A block of more than 16 rows has two halves. With `swiglu` they are the same rows of weight 0, the gate, and of
    weight 1, and out_0 = silu(gate) * up. Without it the second follows the first, so one binary serves both.
    """
    ARCH.release_next_kernel()
    CODEC: gl.constexpr = codec_for(ARCH, WEIGHT, DTYPE, GROUP)
    strides = tile_stride.to(gl.int64), group_stride.to(gl.int64), group_shift
    index, first_m = gl.program_id(0), gl.program_id(1) * BLOCK_M
    parts = (
        (weight_0, groups_0, bias_0, out_0, n_0),
        (weight_1, groups_1, bias_1, out_1, n_1),
        (weight_2, groups_2, bias_2, out_2, n_2),
    )
    part = _pick_weight(index, parts, (first_tile_1, first_tile_2))
    _, _, bias, out, n, own_index = part
    first_n = own_index * (BLOCK_N >> swiglu)
    rows, groups = tiles_from(part[0], part[1], n, first_n, strides, max(16, BLOCK_N // 2))
    x_rows = Operand(x + first_m * x_stride, x_stride, first_m, m - first_m)
    work = BlockWork(x_rows, rows, 0, k, static_weight, index < first_wave, (), groups)
    epilogue = Epilogue(out, n.to(gl.int64), out_kind, (accumulate, multiplier), bias, bias_kind, (), (), m, n, ())
    norm, second = (), ()
    if NORM:
        norm = FoldedNorm(Operand(norm_weight, 0, 0, 1), eps, ())
    if BLOCK_N > 16:
        part = _either(swiglu != 0, part, (weight_1, groups_1, bias_1, out, n, own_index))
        rows, groups = tiles_from(
            part[0], part[1], part[4], first_n + (1 - swiglu) * (BLOCK_N // 2), strides, BLOCK_N // 2
        )
        second_epilogue = Epilogue(out, n, (), (), part[2], bias_kind, (), (), m, n, ())
        second = SecondWeight(rows, groups, second_epilogue)
    ys, row, column = direct_loop(work, epilogue, norm, second, CODEC, BLOCK_M, BLOCK_N, 128, DEPTH, "direct")
    y = ys[0]
    if BLOCK_N > 16:
        row, column = row.broadcast_to(y.shape), column.broadcast_to(y.shape)
        second_column = column + BLOCK_N // 2
        if swiglu != 0:
            y, second_column = silu_or_gelu(y, gelu, ARCH) * ys[1], gl.full_like(column, 0) + n
        # One store, because ptxas miscompiles two in a row (see test_divergence.py).
        y, row, column = gl.join(y, ys[1]), gl.join(row, row), gl.join(column, second_column)
    store_result(epilogue, y, row, column)
