"""FP8 back to 16 bits, for the GEMMs that torch has no FP8 form of."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import abi
from .fp8 import fp8_type
from .hopper import release_next_kernel, wait_for_earlier_kernels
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
