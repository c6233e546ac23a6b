"""A block's share of a GEMM."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..formats.integer_words import GroupPointer


class Operand(NamedTuple):
    """A block's rows of x or of a weight."""

    first: gl.tensor  # their first byte
    stride: gl.tensor  # in bytes
    first_row: gl.tensor
    rows: gl.tensor


class PickedRows(NamedTuple):
    """Rows of x that lie anywhere."""

    first: gl.tensor
    stride: gl.tensor
    first_row: gl.tensor  # by which the results are numbered
    rows: gl.tensor
    picks: gl.tensor  # the index of each, along the last axis of `x_layout`


class BlockWork(NamedTuple):
    x: Operand | PickedRows
    weight: Operand
    first_k: gl.tensor
    columns: gl.tensor  # how many along K, from `first_k` on
    static_weight: gl.tensor
    starts_early: gl.tensor  # whether the block may be running before earlier kernels end
    x_scales: gl.tuple  # for the codec, where scales change along K; else they may be ()
    weight_scales: gl.tuple


class SecondWeight(NamedTuple):
    """A weight that takes the lower half of the block's tile, as SwiGLU's up projection does."""

    weight: Operand
    weight_scales: gl.tuple
    epilogue: gl.tuple


@gluon.jit
def tiles_from(
    weight: gl.tensor, groups: gl.tensor, n: gl.tensor, first_n: gl.tensor, strides: gl.tuple, ROWS: gl.constexpr
) -> gl.tuple:
    """The Operand and GroupPointer of a weight in tiles, from row `first_n` on. Past `n` they repeat its last tile."""
    stride, group_stride, group_shift = strides
    last = (n - 1) >> 4
    tile = gl.minimum(first_n >> 4, last)
    rows = Operand(weight + tile * stride, stride, first_n, gl.minimum(last - tile + 1, ROWS // 16))
    return rows, GroupPointer(groups + tile * group_stride, group_stride, group_shift)
