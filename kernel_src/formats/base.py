"""What a weight format supplies to the GEMM's main loops."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from triton.experimental.gluon import language as gl

from ..arch import Arch
from ..methods import JitMethod


@dataclass(frozen=True, repr=False)
class WeightCodec(ABC):
    arch: Arch
    weight: str  # the format's name
    x_dtype: gl.dtype
    group: int  # how many columns share a scale; 0 if a whole row does, or there are no scales

    tile_rows: ClassVar[int] = 1  # how many rows lie interleaved in one run of memory
    unpacks: ClassVar[bool] = False  # whether a step is heavy on instructions, and leaves no registers to spare

    def __repr__(self) -> str:
        return f"{self.weight}g{self.group}_{self.x_dtype}_{self.arch}"

    @property
    @abstractmethod
    def bits(self) -> int:
        """The bits of one weight."""

    @property
    def x_bits(self) -> int:
        return self.x_dtype.primitive_bitwidth

    @property
    def widens(self) -> bool:
        """Whether the weights are narrower than x, and are converted on their way to the matrix instruction."""
        return self.bits < self.x_bits

    @property
    def column_bytes(self) -> int:
        """The bytes of one column of `tile_rows` rows."""
        return self.bits * self.tile_rows // 8

    @property
    def has_row_scales(self) -> bool:
        """Whether the epilogue applies a scale to each row of the weight, and of an FP8 x."""
        return False

    # For the direct loop.

    @property
    @abstractmethod
    def x_k_width(self) -> int:
        """How many neighbouring words of x a lane needs, to match its weights."""

    @abstractmethod
    def sources(
        self, weight: gl.tuple, scales: gl.tuple, ROWS: gl.constexpr, SLICE: gl.constexpr, ACC: gl.constexpr
    ) -> gl.tuple:
        """Where `load` finds ROWS rows of an Operand. Two weights' tuples, joined, stand one above the other."""

    @abstractmethod
    def load(self, sources: gl.tuple, k: gl.tensor, end: gl.tensor, ACC: gl.constexpr) -> gl.tensor | gl.tuple:
        """Start loading the step at column `k`, with zeros from `end` on, if that is given."""

    @abstractmethod
    def multiply_add(self, w: gl.tensor | gl.tuple, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
        """acc + w @ x, for what `load` gave, and (warps, words, rows) of x."""

    @JitMethod
    def load_factors(self, work: gl.tuple, second: gl.tuple, k: gl.tensor, acc: gl.tensor) -> gl.tuple:
        """Start loading any scales by which the loop must multiply the products of the step at column `k`."""
        return ()

    # For the staged loop. A format that has no staged tiles need not define these.

    def allocate_ring(
        self, DEPTH: gl.constexpr, LINES: gl.constexpr, SLICE: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        """Shared memory for DEPTH steps, each of LINES lines of SLICE columns."""
        raise NotImplementedError

    def ring_source(self, first: gl.tensor, stride: gl.tensor, row: gl.tensor, index: gl.tensor) -> gl.tuple:
        """Pointers to the ring's elements at `index` along each row, and the columns at which those start."""
        raise NotImplementedError

    def staged_operand(self, part: gl.shared_memory_descriptor, scales: gl.tuple, LEFT: gl.constexpr) -> gl.tensor:
        """Part of a slot of the ring, as the warpgroup instruction's left operand. `scales` are that part's, or ()."""
        raise NotImplementedError

    @JitMethod
    def staged_factor(self, scale: gl.tensor) -> gl.tensor:
        """From a word of the ring of scales, what to multiply the products of `staged_operand` by."""
        return scale
