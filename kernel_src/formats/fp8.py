"""FP8 weights, in the target's own format, with a scale for each row or for each block of 128 columns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import abi
from ..arch.hopper import widen
from ..layouts import axis
from ..methods import JitMethod
from .dense import DenseCodec
from .scales import ScalePointer, load_block_scale


class Fp8Codec(DenseCodec):
    """x is FP8 too, or has 16 bits."""

    @property
    def dtype(self) -> gl.dtype:
        return self.arch.fp8_type

    @property
    def has_row_scales(self) -> bool:
        return self.group == 0

    @JitMethod
    def multiply_add(self, w: gl.tensor, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
        return self.arch.mma_fp8(w, x, acc, self.x_dtype)

    @JitMethod
    def load_factors(self, work: gl.tuple, second: gl.tuple, k: gl.tensor, acc: gl.tensor) -> gl.tuple:
        """With block scales, a warp's slice of a step is one block. A second weight has the first one's scales."""
        ARCH: gl.constexpr = self.arch
        ACC: gl.constexpr = acc.type.layout
        factors = ()
        if self.group > 0:
            k += axis(gl.num_warps(), 0, ACC) * 128
            if self.x_dtype.is_fp8():
                row = work.x.first_row + gl.minimum(axis(acc.shape[2], 2, ACC), work.x.rows - 1)
                factors += (load_block_scale(work.x_scales, row, work.first_k + k, k < work.columns, ARCH),)
            row = work.weight.first_row + gl.minimum(axis(acc.shape[1], 1, ACC), work.weight.rows - 1)
            if len(second) > 0:
                below = axis(acc.shape[1], 1, ACC) - acc.shape[1] // 2
                row = gl.where(below < 0, row, second.weight.first_row + gl.minimum(below, second.weight.rows - 1))
            factors += (load_block_scale(work.weight_scales, row, work.first_k + k, k < work.columns, ARCH),)
        return factors

    @JitMethod
    def staged_operand(self, part: gl.shared_memory_descriptor, scales: gl.tuple, LEFT: gl.constexpr) -> gl.tensor:
        return widen(part.load(LEFT), self.x_dtype) if self.widens else part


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
    ARCH: gl.constexpr,
    DTYPE: gl.constexpr,
    WEIGHT: gl.constexpr,
    ROWS: gl.constexpr,
    BLOCK: gl.constexpr,
) -> None:
    """out = (q * scale)[first_row : first_row + rows], for torch's GEMM. The grid is (row tiles, column tiles)."""
    ARCH.release_next_kernel()
    # A thread takes runs of 16 elements, which share a scale.
    RUNS: gl.constexpr = gl.BlockedLayout([1, 1, 16], [1, ARCH.warp_size, 1], [gl.num_warps(), 1, 1], [2, 1, 0])
    STARTS: gl.constexpr = gl.SliceLayout(2, RUNS)
    row = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, STARTS))[:, None]
    k = gl.program_id(1) * BLOCK + 16 * gl.arange(0, BLOCK // 16, gl.SliceLayout(0, STARTS))[None, :]
    run = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, RUNS)))[None, :][:, None, :]
    inside = (row < rows) & (k < width)
    source = q.to(gl.pointer_type(ARCH.fp8_type)) + ((first_row + row) * q_stride + k)[:, :, None] + run
    destination = out.to(gl.pointer_type(DTYPE)) + (row * width + k)[:, :, None] + run
    ARCH.wait_for_earlier_kernels()
    factor = load_block_scale(
        ScalePointer(scale, scale_stride, scale_k_stride, scale_shift), first_row + row, k, inside, ARCH
    )
    values = gl.load(source, inside[:, :, None]).to(gl.float32) * factor[:, :, None]
    gl.store(destination, values.to(DTYPE), inside[:, :, None])
