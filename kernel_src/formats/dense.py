"""16-bit weights. x and the norm's weight lie in memory as they do, and so share these loads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..layouts import axis, operand, stack_rows
from ..methods import JitMethod
from .base import WeightCodec


@gluon.jit
def source_of(rows: gl.tuple, ROWS: gl.constexpr, WORDS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """An Operand or PickedRows as 32-bit words: the first, the rows' offsets, and the first step's along K."""
    # Rows past the end repeat the last one, which is cheaper than a mask. Their results are never stored.
    row = gl.minimum(axis(ROWS, 1 + LAYOUT.operand_index, LAYOUT), rows.rows - 1) if len(rows) == 4 else rows.picks
    word = axis(gl.num_warps(), 0, LAYOUT) * WORDS + axis(WORDS, 2 - LAYOUT.operand_index, LAYOUT)
    return rows.first.to(gl.pointer_type(gl.uint32)), row * (rows.stride >> 2), word


@gluon.jit
def load_step(source: gl.tuple, k: gl.tensor, end: gl.tensor, BITS: gl.constexpr, ARCH: gl.constexpr) -> gl.tensor:
    """The step that starts at column `k`, with zeros from `end` on, if that is given. Elements have 8 or 16 BITS."""
    first, row, word = source
    SHIFT: gl.constexpr = 2 if BITS == 8 else 1
    IS_WEIGHT: gl.constexpr = word.type.layout.operand_index == 0
    inside = None if end is None else word < (end - k) >> SHIFT
    return ARCH.load_words(first, row, word, k >> SHIFT, inside, 4 if IS_WEIGHT else 0)


@gluon.jit
def multiply_words(w: gl.tensor, x: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr, ARCH: gl.constexpr) -> gl.tensor:
    """acc + w @ x, on words that hold two elements of DTYPE."""
    ACC: gl.constexpr = acc.type.layout
    return ARCH.mma(operand(w, DTYPE, ACC), operand(x, DTYPE, ACC), acc)


class DenseCodec(WeightCodec):
    @property
    def dtype(self) -> gl.dtype:
        return self.x_dtype

    @property
    def bits(self) -> int:
        return self.dtype.primitive_bitwidth

    @property
    def x_k_width(self) -> int:
        return self.arch.k_width * self.x_bits // self.bits

    @JitMethod
    def sources(
        self, weight: gl.tuple, scales: gl.tuple, ROWS: gl.constexpr, SLICE: gl.constexpr, ACC: gl.constexpr
    ) -> gl.tuple:
        return (source_of(weight, ROWS, SLICE * self.bits // 32, gl.DotOperandLayout(0, ACC, self.arch.k_width)),)

    @JitMethod
    def load(self, sources: gl.tuple, k: gl.tensor, end: gl.tensor, ACC: gl.constexpr) -> gl.tensor:
        ARCH: gl.constexpr = self.arch
        w = load_step(sources[0], k, end, self.bits, ARCH)
        if len(sources) == 2:
            both = stack_rows(w, load_step(sources[1], k, end, self.bits, ARCH))
            w = gl.convert_layout(both, w.type.layout, assert_trivial=True)
        return w

    @JitMethod
    def multiply_add(self, w: gl.tensor, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
        ARCH: gl.constexpr = self.arch
        return multiply_words(w, x, acc, self.x_dtype, ARCH)

    @JitMethod
    def allocate_ring(
        self, DEPTH: gl.constexpr, LINES: gl.constexpr, SLICE: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        return gl.allocate_shared_memory(self.dtype, [DEPTH, LINES, SLICE], gl.NVMMASharedLayout(128, self.bits))

    @JitMethod
    def ring_source(self, first: gl.tensor, stride: gl.tensor, row: gl.tensor, index: gl.tensor) -> gl.tuple:
        return first + row * stride + index, index

    @JitMethod
    def staged_operand(
        self, part: gl.shared_memory_descriptor, scales: gl.tuple, LEFT: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        return part  # the instruction reads shared memory itself
