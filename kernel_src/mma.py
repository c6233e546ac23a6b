"""Matrix instructions on operands that are held as raw 32-bit words.

The batch dimension is the warp: weights are (warps, rows, words), x is (warps, words, rows). A narrow type
that is carried round a loop gets unpacked and repacked at every turn, so words are reinterpreted only here.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout
from triton.experimental.gluon.language.amd.cdna3 import mfma
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from .hopper import widen_words
from .targets import Target


@gluon.constexpr_function
def accumulator_layout(
    target: Target, dtype: gl.dtype, weight: gl.dtype, warps: int
) -> AMDMFMALayout | gl.NVMMADistributedLayout:
    if target.backend == "cuda":
        return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])
    depth = 32 if dtype.is_fp8() or target.mfma_version >= 4 else 16
    # Transposed, a lane has one weight row, not four, and so loads one scale where only the weight has them.
    return AMDMFMALayout(target.mfma_version, [16, 16, depth], dtype != weight, [warps, 1, 1])


@gluon.constexpr_function
def steps(dimension: int, first: int, end: int) -> list[list[int]]:
    """Bases of a linear layout: the powers of two from `first` to below `end`, along one of three dimensions."""
    return [[(1 << i) * (d == dimension) for d in range(3)] for i in range(16) if first <= 1 << i < end]


@gluon.jit
def axis(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """0 ... SIZE-1 along one of three axes."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@gluon.jit
def stack_rows(top: gl.tensor, bottom: gl.tensor) -> gl.tensor:
    """Two left operands as one. This only renames registers."""
    return gl.join(top, bottom).permute(0, 3, 1, 2).reshape(top.shape[0], 2 * top.shape[1], top.shape[2])


@gluon.jit
def _interleave(even: gl.tensor, odd: gl.tensor, OPERAND: gl.constexpr) -> gl.tensor:
    """Merge two tensors along K. This only renames registers."""
    pairs = gl.join(even, odd)
    if OPERAND == 0:
        return pairs.reshape(even.shape[0], even.shape[1], 2 * even.shape[2])
    else:
        return pairs.permute(0, 1, 3, 2).reshape(even.shape[0], 2 * even.shape[1], even.shape[2])


@gluon.jit
def halve(words: gl.tensor, HALF: gl.constexpr, OPERAND: gl.constexpr) -> gl.tensor:
    return _interleave(words.to(HALF), (words >> HALF.primitive_bitwidth).to(HALF), OPERAND)


@gluon.jit
def operand(words: gl.tensor, DTYPE: gl.constexpr, ACC: gl.constexpr) -> gl.tensor:
    WORDS: gl.constexpr = words.type.layout
    elements = halve(words, gl.uint16, WORDS.operand_index)
    if DTYPE.is_fp8():
        elements = halve(elements, gl.uint8, WORDS.operand_index)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(WORDS.operand_index, ACC, WORDS.k_width * 32 // DTYPE.primitive_bitwidth)
    return gl.convert_layout(elements, LAYOUT, assert_trivial=True).to(DTYPE, bitcast=True)


@gluon.jit
def widen_weights(w: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """On NVIDIA, words of FP8 weights as twice as many words of 16-bit ones."""
    low, high = widen_words(w, DTYPE)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, w.type.layout.parent, 8)
    return gl.convert_layout(_interleave(low, high, 0), LAYOUT, assert_trivial=True)


@gluon.jit
def mma(left: gl.tensor, right: gl.tensor, acc: gl.tensor, T: gl.constexpr) -> gl.tensor:
    return mfma(left, right, acc) if T.backend == "hip" else mma_v2(left, right, acc)


@gluon.jit
def multiply_add(
    w: gl.tensor, x: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr, W_DTYPE: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """acc + w @ x, where the words of w hold elements of W_DTYPE, and those of x elements of DTYPE."""
    ACC: gl.constexpr = acc.type.layout
    if T.backend == "hip":
        left = operand(w, W_DTYPE, ACC)
        if W_DTYPE.is_fp8() and DTYPE.is_fp16() and T.mfma_version == 3:
            left = left.to(gl.float32).to(DTYPE, fp_downcast_rounding="rtz")  # exact, and two values an instruction
        acc = mfma(left.to(DTYPE), operand(x, DTYPE, ACC), acc)
    elif DTYPE.is_fp8():
        # Hopper's per-warp matrix instruction has no FP8 form. Both operands are split alike, so K stays paired.
        w_halves, x_halves = widen_words(w, gl.float16), widen_words(x, gl.float16)
        for i in gl.static_range(2):
            acc = mma_v2(operand(w_halves[i], gl.float16, ACC), operand(x_halves[i], gl.float16, ACC), acc)
    else:
        if W_DTYPE.is_fp8():
            w = widen_weights(w, DTYPE)
        acc = mma_v2(operand(w, DTYPE, ACC), operand(x, DTYPE, ACC), acc)
    return acc
