"""The GEMM for several weights that share x, with an RMSNorm before it and SwiGLU after it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import abi
from .activation import silu
from .epilogue import Epilogue
from .folded_norm import Norm
from .fp8 import fp8_type
from .gemm import Operand, Tile
from .gemm_direct import direct_loop
from .hopper import release_next_kernel
from .scales import Scales


@gluon.jit
def either(second: gl.tensor, a: gl.tuple, b: gl.tuple) -> gl.tuple:
    chosen = ()
    for i in gl.static_range(len(a)):
        chosen += (gl.where(second, b[i], a[i]),)
    return chosen


@gluon.jit
def gemm_fused(
    x: abi.Pointer16,
    gain: abi.Pointer16,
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
    static_weight: abi.Int,
    eps: abi.Float,
    T: gl.constexpr,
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
    """out_i = h @ weight_i.T, scaled and biased, for m <= BLOCK_M. h is x, or with NORM its RMSNorm by `gain`.

    A block takes `block_rows` rows of one weight; weight i's blocks start at `first_tile_i`. With SWIGLU it takes
    that many of weight 0, the gate, and of weight 1, and out_0 = silu(gate) * up. Outputs are dense and of DTYPE.
    """
    release_next_kernel(T)
    index = gl.program_id(0)
    part = weight_0, bias_0, scale_0, out_0, n_0, index
    if not SWIGLU:
        part = either(index >= first_tile_1, part, (weight_1, bias_1, scale_1, out_1, n_1, index - first_tile_1))
        part = either(index >= first_tile_2, part, (weight_2, bias_2, scale_2, out_2, n_2, index - first_tile_2))
    weight, bias, scale, out, n, own_index = part
    first_n = own_index * block_rows
    end_n = gl.minimum(first_n + block_rows, n)
    rows = Operand(weight + first_n * weight_stride, weight_stride, first_n, end_n - first_n)
    tile = Tile(Operand(x, x_stride, 0, m), rows, 0, k, static_weight, index < first_wave)
    epilogue = Epilogue(out, n, (), (), bias, bias_kind, (), Scales(scale, scale_stride, 0, 0), m, end_n, ())
    norm, up = (), ()
    if NORM:
        norm = Norm(Operand(gain, 0, 0, 1), eps)
    if SWIGLU:
        up = (
            Operand(weight_1 + first_n * weight_stride, weight_stride, first_n, rows.rows),
            Epilogue(out, n, (), (), bias_1, bias_kind, (), Scales(scale_1, scale_stride, 0, 0), m, end_n, ()),
        )
    W_DTYPE: gl.constexpr = fp8_type(T) if WEIGHT == "fp8" else DTYPE
    SLICE: gl.constexpr = SLICE_BYTES * 8 // W_DTYPE.primitive_bitwidth
    ys, row, column = direct_loop(
        tile, epilogue, norm, up, T, DTYPE, W_DTYPE, False, BLOCK_M, BLOCK_N, SLICE, DEPTH, LOOP
    )
    y = silu(ys[0], T) * ys[1] if SWIGLU else ys[0]
    gl.store(out.to(gl.pointer_type(DTYPE)) + row * n + column, y.to(DTYPE), (row < m) & (column < end_n))
