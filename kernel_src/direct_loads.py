"""What the direct loop loads for a step: x, the weights, the norm's weight, and block scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .loads import load_words
from .mma import axis, stack_rows
from .packed_step import load_packed, packed_sources
from .scales import load_block_scale


@gluon.jit
def source_of(operand: gl.tuple, ROWS: gl.constexpr, WORDS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """An operand as 32-bit words: its first, the offsets of its rows, and the first step's offsets along K."""
    # Rows past the end repeat the last one, which is cheaper than a mask. Their results are never stored.
    row = gl.minimum(axis(ROWS, 1 + LAYOUT.operand_index, LAYOUT), operand.rows - 1)
    word = axis(gl.num_warps(), 0, LAYOUT) * WORDS + axis(WORDS, 2 - LAYOUT.operand_index, LAYOUT)
    return operand.first.to(gl.pointer_type(gl.uint32)), row * (operand.stride >> 2), word


@gluon.jit
def load_step(source: gl.tuple, k: gl.tensor, end: gl.tensor, DTYPE: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """The step that starts at element `k`, with zeros from `end` on, if that is given."""
    first, row, word = source
    SHIFT: gl.constexpr = 2 if DTYPE.is_fp8() else 1
    IS_WEIGHT: gl.constexpr = word.type.layout.operand_index == 0
    inside = None if end is None else word < (end - k) >> SHIFT
    return load_words(first, row, word, k >> SHIFT, inside, 4 if IS_WEIGHT else 0, T)


@gluon.jit
def weight_sources(
    weight: gl.tuple, e: gl.tuple, ROWS: gl.constexpr, WORDS: gl.constexpr, ACC: gl.constexpr, LOOP: gl.constexpr
) -> gl.tuple:
    if LOOP == "packed":
        return packed_sources(weight, e.weight_scales, ROWS)
    else:
        return (source_of(weight, ROWS, WORDS, gl.DotOperandLayout(0, ACC, 4)),)


@gluon.jit
def load_weights(
    sources: gl.tuple,
    k: gl.tensor,
    end: gl.tensor,
    DTYPE: gl.constexpr,
    ACC: gl.constexpr,
    LOOP: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:
    """A step of one weight, or of two, one above the other."""
    if LOOP == "packed":
        w = load_packed(sources, k, end, DTYPE, ACC, T)
    else:
        w = load_step(sources[0], k, end, DTYPE, T)
        if len(sources) == 2:
            both = stack_rows(w, load_step(sources[1], k, end, DTYPE, T))
            w = gl.convert_layout(both, w.type.layout, assert_trivial=True)
    return w


@gluon.jit
def load_gain(source: gl.tuple, k: gl.tensor, end: gl.tensor, DTYPE: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """A step of the norm's weight, if there is a norm."""
    return () if len(source) == 0 else (load_step(source, k, end, DTYPE, T),)


@gluon.jit
def load_scales(
    tile: gl.tuple,
    e: gl.tuple,
    k: gl.tensor,
    acc: gl.tensor,
    BLOCK_SCALES: gl.constexpr,
    DTYPE: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    """The block scales of the step that starts at element `k`, if there are any, shaped to multiply its products."""
    ACC: gl.constexpr = acc.type.layout
    scales = ()
    if BLOCK_SCALES:
        k += axis(gl.num_warps(), 0, ACC) * 128
        if DTYPE.is_fp8():
            row = tile.x.first_row + gl.minimum(axis(acc.shape[2], 2, ACC), tile.x.rows - 1)
            scales += (load_block_scale(e.x_scales, row, tile.first_k + k, k < tile.depth, T),)
        column = tile.weight.first_row + gl.minimum(axis(acc.shape[1], 1, ACC), tile.weight.rows - 1)
        scales += (load_block_scale(e.weight_scales, column, tile.first_k + k, k < tile.depth, T),)
    return scales
