"""An RMSNorm folded into the direct loop.

x is multiplied by the norm's weight as it is used, a second matrix instruction sums its squares, and the rows of the
result are scaled last. Only bf16 folds: in fp16, x times the weight can overflow before its row is scaled.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..formats.dense import multiply_words
from ..layouts import stack_rows


class FoldedNorm(NamedTuple):
    weight: gl.tuple  # an Operand whose rows are all the norm's weight
    eps: gl.tensor
    offset: gl.tuple  # one integer, 0 or 1, to add to the weight; or ()


@gluon.jit
def add_squares(x: gl.tensor, squares: gl.tensor, ARCH: gl.constexpr) -> gl.tensor:
    """squares + x.T @ x, whose diagonal is wanted. The matrix unit is idle, and both its operands are x's registers."""
    rows = x.permute(0, 2, 1)
    if x.shape[2] == 8:
        rows = stack_rows(rows, rows)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, squares.type.layout, x.type.layout.k_width)
    return multiply_words(gl.convert_layout(rows, LEFT, assert_trivial=True), x, squares, gl.bfloat16, ARCH)


@gluon.jit
def row_factors(squares: gl.tensor, width: gl.tensor, eps: gl.tensor) -> gl.tensor:
    """From the block's sum of `add_squares`, (16, rows), what to multiply each row's results by, (1, rows)."""
    LAYOUT: gl.constexpr = squares.type.layout
    left = gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))[:, None]
    right = gl.arange(0, squares.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.rsqrt(gl.sum(gl.where(left == right, squares, 0.0), 0) / width + eps)[None, :]
