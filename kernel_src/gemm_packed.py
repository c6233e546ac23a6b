"""The GEMM for up to three integer weights that share x, with an RMSNorm before it and SwiGLU after it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import abi
from .activation import silu
from .epilogue import Epilogue, store_result
from .folded_norm import Norm
from .gemm import Operand, Tile
from .gemm_direct import direct_loop
from .gemm_fused import either
from .hopper import release_next_kernel
from .packed import Groups, packing


@gluon.jit
def _share(part: gl.tuple, first_n: gl.tensor, form: gl.tuple, ROWS: gl.constexpr) -> gl.tuple:
    """A weight's Operand and Groups from row `first_n` on. Past its end they repeat its last tile."""
    weight, groups, n = part[0], part[1], part[4]
    stride, group_stride, group_shift = form
    last = (n - 1) >> 4
    tile = gl.minimum(first_n >> 4, last)
    rows = Operand(weight + tile * stride, stride, first_n, gl.minimum(last - tile + 1, ROWS // 16))
    return rows, Groups(groups + tile * group_stride, group_stride, group_shift)


@gluon.jit
def gemm_packed(
    x: abi.Pointer16,
    gain: abi.Pointer16,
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
    static_weight: abi.Int,
    eps: abi.Float,
    T: gl.constexpr,
    DTYPE: gl.constexpr,
    WEIGHT: gl.constexpr,
    GROUP: gl.constexpr,
    NORM: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    """out_i = h @ weight_i.T + bias_i, or out_i += that, on a grid of (N tiles, M tiles). Outputs are dense.

    h is x, or with NORM its RMSNorm by `gain`. Weight i's blocks start at `first_tile_i`. The strides of
    the weights' values and groups are in bytes, from one tile of 16 rows to the next.

    A block of more than 16 rows has two halves. With `swiglu` they are the same rows of weight 0, the gate, and of
    weight 1, and out_0 = silu(gate) * up. Without it the second follows the first, so one binary serves both.
    """
    release_next_kernel(T)
    PACKING: gl.constexpr = packing(WEIGHT, GROUP)
    form = tile_stride.to(gl.int64), group_stride.to(gl.int64), group_shift
    index, first_m = gl.program_id(0), gl.program_id(1) * BLOCK_M
    part = weight_0, groups_0, bias_0, out_0, n_0, index
    part = either(index >= first_tile_1, part, (weight_1, groups_1, bias_1, out_1, n_1, index - first_tile_1))
    part = either(index >= first_tile_2, part, (weight_2, groups_2, bias_2, out_2, n_2, index - first_tile_2))
    _, _, bias, out, n, own_index = part
    first_n = own_index * (BLOCK_N >> swiglu)
    rows, groups = _share(part, first_n, form, max(16, BLOCK_N // 2))
    x_rows = Operand(x + first_m * x_stride, x_stride, first_m, m - first_m)
    tile = Tile(x_rows, rows, 0, k, static_weight, index < first_wave)
    epilogue = Epilogue(out, n.to(gl.int64), out_kind, accumulate, bias, bias_kind, (), groups, m, n, ())
    norm, second = (), ()
    if NORM:
        norm = Norm(Operand(gain, 0, 0, 1), eps)
    if BLOCK_N > 16:
        part = either(swiglu != 0, part, (weight_1, groups_1, bias_1, out, n, own_index))
        rows, groups = _share(part, first_n + (1 - swiglu) * (BLOCK_N // 2), form, BLOCK_N // 2)
        second = rows, Epilogue(out, n, out_kind, accumulate, part[2], bias_kind, (), groups, m, n, ())
    ys, row, column = direct_loop(
        tile, epilogue, norm, second, T, DTYPE, PACKING, False, BLOCK_M, BLOCK_N, 128, DEPTH, "packed"
    )
    y = ys[0]
    if BLOCK_N > 16:
        row, column = row.broadcast_to(y.shape), column.broadcast_to(y.shape)
        second_column = column + BLOCK_N // 2
        if swiglu != 0:
            y, second_column = silu(y, T) * ys[1], gl.full_like(column, 0) + n
        # One store, because ptxas miscompiles two in a row (see test_divergence.py).
        y, row, column = gl.join(y, ys[1]), gl.join(row, row), gl.join(column, second_column)
    store_result(epilogue, y, row, column)
