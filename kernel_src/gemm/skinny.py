"""The GEMM for one weight, and the kernel that adds up its splits of K."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import abi
from ..formats import codec_for
from ..formats.scales import ScalePointer
from .direct import direct_loop
from .epilogue import Epilogue, apply_terms, load_terms, store_result
from .staged import staged_loop
from .work import BlockWork, Operand


@gluon.jit
def _elements(size: gl.tensor, BITS: gl.constexpr) -> gl.tensor:
    """How many elements `size` bytes hold."""
    return size >> 1 if BITS == 16 else size * (8 // BITS)


@gluon.jit
def gemm_skinny(
    x: abi.Pointer16,
    weight: abi.Pointer16,
    out: abi.Pointer16,
    bias: abi.Pointer,
    x_scale: abi.Pointer,
    weight_scale: abi.Pointer,
    x_stride: abi.Long16x,
    weight_stride: abi.Long16x,
    out_stride: abi.Long,
    m: abi.Int,
    n: abi.Int,
    k_bytes: abi.Int16x,
    split_bytes: abi.Int16x,
    block_rows: abi.Int,
    first_wave: abi.Int,
    x_scale_stride: abi.Int,
    x_scale_k_stride: abi.Int,
    weight_scale_stride: abi.Int,
    weight_scale_k_stride: abi.Int,
    weight_scale_shift: abi.Int,
    bias_stride: abi.Int8x,
    bias_kind: abi.Int,
    out_kind: abi.Int,
    accumulate: abi.Int,
    static_weight: abi.Int,
    multiplier: abi.Float,
    ARCH: gl.constexpr,
    LOOP: gl.constexpr,
    DTYPE: gl.constexpr,
    WEIGHT: gl.constexpr,
    SCALES: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SLICE_BYTES: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    """out[split] = x[:, part] @ weight[:, part].T, scaled and biased, on a grid of (N tiles, M tiles, splits).

    A block takes `block_rows` rows of the weight, at most BLOCK_N: any number, so that the blocks can fill the
    GPU evenly. Sizes along K are in bytes of the weight, and the strides of x and the weight are in bytes.
    `first_wave` is how many N tiles the GPU holds at once. With several splits, `out` is fp32 (splits, m, n).
    Tiles of up to 16 rows have the registers for a bias that differs by row; taller ones ignore `bias_stride`.

    x is of DTYPE, and so is the weight, unless WEIGHT is "fp8". The staged loop also takes "int4" in whole tiles of 16
    rows, with a sixteenth of a tile as the stride, and with groups of 128 as block scales.

    SCALES says where scales are applied:

    outer   once, to the sums: one per row of x and of the weight
    blocks  to each 128 elements along K, which must be one slice of the direct loop
    """
    ARCH.release_next_kernel()
    CODEC: gl.constexpr = codec_for(ARCH, WEIGHT, DTYPE, 128 if SCALES == "blocks" else 0)
    if LOOP == "staged":
        # That loop's large tiles need wide stores. The runtime promises multiples of 8; this tells the compiler.
        n, block_rows, out_stride = (n >> 3) * 8, (block_rows >> 3) * 8, (out_stride >> 3) * 8
    first_n, first_m = gl.program_id(0) * block_rows, gl.program_id(1) * BLOCK_M
    end_n = gl.minimum(first_n + block_rows, n)
    start = gl.program_id(2) * split_bytes
    first_k = _elements(start, CODEC.bits)
    x_start, w_start = first_k * (CODEC.x_bits // 8), start * CODEC.tile_rows
    x_scales = ScalePointer(x_scale, x_scale_stride, x_scale_k_stride, 0)
    weight_scales = ScalePointer(weight_scale, weight_scale_stride, weight_scale_k_stride, weight_scale_shift)
    work = BlockWork(
        Operand(x + first_m * x_stride + x_start, x_stride, first_m, m - first_m),
        Operand(weight + first_n * weight_stride + w_start, weight_stride, first_n, end_n - first_n),
        first_k,
        _elements(gl.minimum(split_bytes, k_bytes - start), CODEC.bits),
        static_weight,
        gl.program_id(0) < first_wave,
        x_scales,
        weight_scales,
    )
    out += gl.program_id(2) * m * n * 4
    terms = bias, bias_kind, x_scales, weight_scales
    epilogue = Epilogue(
        out, out_stride, out_kind, (accumulate, multiplier), *terms, m, end_n, (bias_stride,) if BLOCK_M <= 16 else ()
    )
    SLICE: gl.constexpr = SLICE_BYTES * 8 // CODEC.bits
    if LOOP == "staged":
        staged_loop(work, epilogue, CODEC, BLOCK_M, BLOCK_N, SLICE, DEPTH)
    else:
        ys, row, column = direct_loop(work, epilogue, (), (), CODEC, BLOCK_M, BLOCK_N, SLICE, DEPTH, LOOP)
        store_result(epilogue, ys[0], row, column)


@gluon.jit
def sum_splits(
    partials: abi.Pointer16,
    out: abi.Pointer,
    bias: abi.Pointer,
    out_stride: abi.Long,
    m: abi.Int,
    n: abi.Int,
    splits: abi.Int,
    bias_kind: abi.Int,
    out_kind: abi.Int,
    accumulate: abi.Int,
    multiplier: abi.Float,
    ARCH: gl.constexpr,
    BLOCK_N: gl.constexpr,
) -> None:
    """out = the sum of scaled fp32 partials (splits, m, n), in that order, plus the bias. The grid is (N tiles, m)."""
    ARCH.release_next_kernel()
    row = gl.program_id(1)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [ARCH.warp_size], [gl.num_warps()], [0])
    column = gl.program_id(0) * BLOCK_N + gl.arange(0, BLOCK_N, LAYOUT)
    at = partials.to(gl.pointer_type(gl.float32)) + row * n + column
    epilogue = Epilogue(out, out_stride, out_kind, (accumulate, multiplier), bias, bias_kind, (), (), m, n, ())
    ARCH.wait_for_earlier_kernels()
    terms = load_terms(epilogue, row, column, False, ARCH)
    acc = gl.zeros([BLOCK_N], gl.float32, LAYOUT)
    for first in range(0, splits, 8):
        for i in gl.static_range(8):  # unrolled, so that the loads overlap
            acc += gl.load(at + (first + i) * (m * n), (column < n) & (first + i < splits), 0.0)
    store_result(epilogue, apply_terms(epilogue, acc, terms), row, column)
