"""Matrix instructions on operands that are held as raw 32-bit words.

The batch dimension is the warp: weights are (warps, rows, words), x is (warps, words, rows). A narrow type
that is carried round a loop gets unpacked and repacked at every turn, so words are reinterpreted only here.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout
from triton.experimental.gluon.language.amd.cdna3 import mfma
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from .targets import Target


@gluon.constexpr_function
def accumulator_layout(target: Target, dtype: gl.dtype, warps: int) -> AMDMFMALayout | gl.NVMMADistributedLayout:
    if target.backend == "cuda":
        return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])
    depth = 32 if dtype.is_fp8() or target.mfma_version >= 4 else 16
    return AMDMFMALayout(target.mfma_version, [16, 16, depth], False, [warps, 1, 1])


@gluon.jit
def _halve(words: gl.tensor, HALF: gl.constexpr, OPERAND: gl.constexpr) -> gl.tensor:
    """Split each element along K into its two halves. This only renames registers."""
    pairs = gl.join(words.to(HALF), (words >> HALF.primitive_bitwidth).to(HALF))
    if OPERAND == 0:
        return pairs.reshape(words.shape[0], words.shape[1], 2 * words.shape[2])
    else:
        return pairs.permute(0, 1, 3, 2).reshape(words.shape[0], 2 * words.shape[1], words.shape[2])


@gluon.jit
def _operand(words: gl.tensor, DTYPE: gl.constexpr, OPERAND: gl.constexpr, ACC: gl.constexpr) -> gl.tensor:
    elements = _halve(words, gl.uint16, OPERAND)
    if DTYPE.is_fp8():
        elements = _halve(elements, gl.uint8, OPERAND)
    layout: gl.constexpr = gl.DotOperandLayout(OPERAND, ACC, 128 // DTYPE.primitive_bitwidth)
    return gl.convert_layout(elements, layout, assert_trivial=True).to(DTYPE, bitcast=True)


@gluon.jit
def _widen_fp8(words: gl.tensor) -> gl.tuple:
    """Four FP8 values a word become two words of fp16 pairs, exactly."""
    return gl.inline_asm_elementwise(
        "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
        "=r,=r,r",
        [words],
        dtype=(gl.uint32, gl.uint32),
        is_pure=True,
        pack=1,
    )


@gluon.jit
def multiply_add(w: gl.tensor, x: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """acc + w @ x, where the words hold elements of type DTYPE."""
    ACC: gl.constexpr = acc.type.layout
    if T.backend == "hip":
        acc = mfma(_operand(w, DTYPE, 0, ACC), _operand(x, DTYPE, 1, ACC), acc)
    elif DTYPE.is_fp8():
        # Hopper's per-warp matrix instruction has no FP8 form. Both operands are split alike, so K stays paired.
        w_halves, x_halves = _widen_fp8(w), _widen_fp8(x)
        for i in gl.static_range(2):
            acc = mma_v2(_operand(w_halves[i], gl.float16, 0, ACC), _operand(x_halves[i], gl.float16, 1, ACC), acc)
    else:
        acc = mma_v2(_operand(w, DTYPE, 0, ACC), _operand(x, DTYPE, 1, ACC), acc)
    return acc
