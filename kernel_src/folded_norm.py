"""An RMSNorm folded into the direct loop: x is multiplied by the norm's weight as it is used, and rows are scaled last.

bf16 only. In fp16, x times the weight can overflow before its row is scaled.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .mma import multiply_add, stack_rows


class Norm(NamedTuple):
    gain: gl.tuple  # an Operand whose rows are all the norm's weight
    eps: gl.tensor


@gluon.jit
def _rounded_product(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Of two fp32 words, with bf16's nearest value in the high half."""
    return (a.to(gl.float32, bitcast=True) * b.to(gl.float32, bitcast=True)).to(gl.uint32, bitcast=True) + 0x8000


@gluon.jit
def apply_gain(x: gl.tensor, gain: gl.tensor, T: gl.constexpr) -> gl.tensor:
    """The products of two tensors of words, each of which holds two bf16 values."""
    if T.name == "sm_80":
        # It has no bf16 multiplication. Adding -0.0 changes no product, not even the sign of a zero.
        ASM: gl.constexpr = "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
        return gl.inline_asm_elementwise(ASM, "=r,r,r", [x, gain], gl.uint32, True, 1)
    elif T.backend == "cuda":
        return gl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [x, gain], gl.uint32, True, 1)
    else:
        HIGH: gl.constexpr = 0xFFFF0000
        return (_rounded_product(x << 16, gain << 16) >> 16) | (_rounded_product(x & HIGH, gain & HIGH) & HIGH)


@gluon.jit
def add_squares(x: gl.tensor, squares: gl.tensor, T: gl.constexpr) -> gl.tensor:
    """squares + x.T @ x, whose diagonal is wanted. The matrix unit is idle, and both its operands are x's registers."""
    rows = x.permute(0, 2, 1)
    if x.shape[2] == 8:
        rows = stack_rows(rows, rows)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, squares.type.layout, x.type.layout.k_width)
    return multiply_add(gl.convert_layout(rows, LEFT, assert_trivial=True), x, squares, gl.bfloat16, gl.bfloat16, T)


@gluon.jit
def row_factors(squares: gl.tensor, width: gl.tensor, eps: gl.tensor) -> gl.tensor:
    """From the block's sum of `add_squares`, (16, rows), what to multiply each row's results by, (1, rows)."""
    LAYOUT: gl.constexpr = squares.type.layout
    left = gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))[:, None]
    right = gl.arange(0, squares.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.rsqrt(gl.sum(gl.where(left == right, squares, 0.0), 0) / width + eps)[None, :]
