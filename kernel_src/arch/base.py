"""What an arch supplies. It must define the abstract members, and may replace the others, which suit any GPU."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from triton.experimental.gluon import language as gl

from ..methods import JitMethod
from ..targets import Target


@dataclass(frozen=True, repr=False)
class Arch(ABC):
    target: Target

    # The matrix instruction's shape.
    k_width: ClassVar[int] = 4  # neighbouring words along K that a lane holds of an operand: one 16-byte load
    least_k_width: ClassVar[int]  # the fewest neighbouring 16-bit values along K that the instruction gives a lane
    value_lanes: ClassVar[int]  # lanes that lie along one slot in `values_layout`
    pairs_sum_rows: ClassVar[bool] = False  # whether a lane holds rows r and r + 8 of a tile of sums

    # Whether a wait for one of a loop's loads is a wait for all of them. If so, the arch defines `await_loads`.
    loads_share_counter: ClassVar[bool] = False

    def __repr__(self) -> str:
        return self.target.name

    @property
    def warp_size(self) -> int:
        return self.target.warp_size

    @property
    def pdl(self) -> bool:
        """Whether a kernel may start while earlier ones run (programmatic dependent launch)."""
        return self.target.pdl

    @property
    def fp8_type(self) -> gl.dtype:
        return gl.dtype(self.target.fp8)

    @property
    def fp8_limit(self) -> float:
        return self.target.fp8_limit

    # Layouts. The first axis is the warp, and each warp has tiles of 16 rows of its own.

    @abstractmethod
    def accumulator_layout(self, dtype: gl.dtype, widens: bool, warps: int) -> Any:
        """A GEMM's sums, for x of `dtype`. `widens` says that the weight is of a narrower type."""

    @abstractmethod
    def lane_layout(self, warps: int, words: int) -> gl.DistributedLinearLayout:
        """(warps, 16 rows, 4 lanes x words), with the threads where the matrix instruction's left operand has them."""

    @abstractmethod
    def scores_layout(self, warps: int) -> Any:
        """Attention's scores and sums."""

    @abstractmethod
    def values_layout(self, warps: int, slots: int, words: int) -> gl.DistributedLinearLayout:
        """(warps, slots, words): 16 bytes of a value to a load, with the slots where a left operand has its depth."""

    @abstractmethod
    def bitserial_layouts(self, design: str, warps: int) -> tuple[Any, Any, Any, int]:
        """The layouts of the weight, the data and the sums, and the number of slices of K."""

    @abstractmethod
    def run_as_operand(self, run: gl.tensor, OPERAND: gl.constexpr, ACC: gl.constexpr) -> gl.tensor:
        """(warps, rows, 4 lanes x 4 words) as the words of operand 0 or 1. This only renames registers."""

    # Matrix instructions.

    @abstractmethod
    def mma(self, left: gl.tensor, right: gl.tensor, acc: gl.tensor) -> gl.tensor:
        """acc + left @ right, on 16-bit elements."""

    @abstractmethod
    def mma_fp8(self, w: gl.tensor, x: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
        """acc + w @ x, on words that hold FP8 weights, and x of DTYPE. Only targets with FP8 call it."""

    @abstractmethod
    def mma_bits(self, w: gl.tensor, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
        """acc + w @ x, on words of 32 one-bit values."""

    @abstractmethod
    def mma_bytes(self, w: gl.tensor, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
        """acc + w @ x, on words of four bytes below 128."""

    # Loads.

    @abstractmethod
    def load_words(
        self,
        first: gl.tensor,
        row: gl.tensor,
        word: gl.tensor,
        step: gl.tensor,
        inside: gl.tensor,
        STREAM: gl.constexpr,
        APART: gl.constexpr = 0,
    ) -> gl.tensor:
        """first[row + word + step], or zero outside the mask, if there is one. `step` is the same for all threads.

        STREAM is 0 for words that other blocks read too. For a weight, which is read once, it is how many neighbouring
        words a thread has. APART, unless 0, promises that a thread with two such runs has them that many words apart.
        """

    @abstractmethod
    def load_cache(self, first: gl.tensor, row: gl.tensor, word: gl.tensor, inside: gl.tensor) -> gl.tensor:
        """Words of a KV cache: first[row + word], or zero outside the mask."""

    @JitMethod
    def load_scale(self, scale: gl.tensor, index: gl.tensor, inside: gl.tensor) -> gl.tensor:
        """The fp32 scale[index], or 1 outside the mask and for a null pointer."""
        at = scale.to(gl.pointer_type(gl.float32)) + index
        inside &= scale.to(gl.int64) != 0
        return self.load_or_one(at, inside)

    @JitMethod
    def load_or_one(self, at: gl.tensor, inside: gl.tensor) -> gl.tensor:
        return gl.load(at, inside, 1.0)

    @JitMethod
    def load_block_scale(self, scale: gl.tensor, index: gl.tensor, inside: gl.tensor) -> gl.tensor:
        """`load_scale` for a main loop. The pointer is never null, and outside the mask any finite number will do."""
        return self.load_scale(scale, index, inside)

    @abstractmethod
    def load_bias(
        self, as16: gl.tensor, as32: gl.tensor, kind: gl.tensor, column: gl.tensor, inside: gl.tensor
    ) -> gl.tuple:
        """The bias's bits if `kind` is a 16-bit type, and its value if that is fp32, each zero otherwise.

        The loads must start here, ahead of the main loop, and nothing may wait for them.
        """

    # Arithmetic.

    @abstractmethod
    def reciprocal(self, value: gl.tensor) -> gl.tensor:
        """1 / value to a few ulps, for a positive value, in a tenth of the instructions of a division."""

    @abstractmethod
    def and_or(self, word: gl.tensor, MASK: gl.constexpr, into: gl.tensor) -> gl.tensor:
        """(word & MASK) | into, in one instruction even where `into` is a constant."""

    @abstractmethod
    def weigh_bf16_pairs(self, x: gl.tensor, weight: gl.tensor, offset: gl.tuple) -> gl.tensor:
        """x * (weight + offset), rounded once, for words of two bf16 values. The offset is (0,), (1,) or ()."""

    @JitMethod
    def weigh_fp16_pairs(self, x: gl.tensor, weight: gl.tensor) -> gl.tensor:
        """x * weight, for words of two fp16 values."""
        result = gl.zeros_like(x)
        for shift in gl.static_range(0, 32, 16):
            product = (x >> shift).to(gl.uint16).to(gl.float16, bitcast=True)
            product *= (weight >> shift).to(gl.uint16).to(gl.float16, bitcast=True)
            result |= product.to(gl.uint16, bitcast=True).to(gl.uint32) << shift
        return result

    @JitMethod
    def add_rounded(self, a: gl.tensor, b: gl.tensor, CASTS_TO_FP8: gl.constexpr) -> gl.tensor:
        """a + b in 16 bits, rounded as torch rounds it. CASTS_TO_FP8 says whether the kernel has such a cast."""
        return a + b

    @JitMethod
    def clamp_for_fp8(self, y: gl.tensor) -> gl.tensor:
        """fp32 values whose cast to FP8 stops at `fp8_limit`. These comparisons let NaN through."""
        return gl.where(y > self.fp8_limit, self.fp8_limit, gl.where(y < -self.fp8_limit, -self.fp8_limit, y))

    # Waits, and hints to the compiler. They do nothing on a GPU that needs none.

    @JitMethod
    def release_next_kernel(self) -> None:
        """Let the stream's next kernel start, and run as far as its own wait."""

    @JitMethod
    def wait_for_earlier_kernels(self) -> None:
        """Every kernel calls this before it writes, and before it reads anything but a static weight."""

    @JitMethod
    def prefetch_rows(self, first: gl.tensor, stride: gl.tensor, rows: gl.tensor, size: gl.tensor) -> None:
        """Ask L2 for `size` bytes of each of `rows` rows. L2 is coherent, so this is safe before the wait."""

    @JitMethod
    def keep_rolled(self) -> None:
        """As the first line of a loop, stop the compiler from unrolling it, which would cost registers."""

    @JitMethod
    def keep_order(self) -> None:
        """Stop the compiler from moving instructions across this point."""

    @JitMethod
    def end_threads_from(self, FIRST: gl.constexpr) -> None:
        """End the warps that would only repeat the others' work. No barrier may follow."""
