"""AMD's Instinct GPUs: waves of 64 lanes, and the MFMA matrix instructions."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout
from triton.experimental.gluon.language.amd.cdna3 import buffer_load, mfma
from triton.language import core

from ..abi import BF16, FP16, FP32
from ..layouts import halve, operand, steps
from ..methods import JitMethod
from .base import Arch


@core.extern
def _schedule_fence(_semantic: Any = None) -> None:
    symbol = "schedule_fence"  # in schedule.ll
    core.extern_elementwise("", "", [0], {(gl.int32,): (symbol, gl.int32)}, False, _semantic=_semantic)


@core.extern
def _ones_in(words: gl.tensor, _semantic: Any = None) -> Any:
    return core.extern_elementwise(
        "", "", [words], {(gl.uint32,): ("llvm.ctpop.i32", gl.int32)}, True, _semantic=_semantic
    )


@gluon.jit
def _bytes(words: gl.tensor) -> gl.tensor:
    SIDE: gl.constexpr = words.type.layout.operand_index
    values = halve(halve(words, gl.uint16, SIDE), gl.uint8, SIDE).to(gl.int8, bitcast=True)
    return gl.convert_layout(values, gl.DotOperandLayout(SIDE, words.type.layout.parent, 16), assert_trivial=True)


@gluon.jit
def _weighed(x: gl.tensor, weight: gl.tensor, offset: gl.tuple) -> gl.tensor:
    """x * (weight + offset) for fp32 words, with bf16's nearest value in the high half."""
    factor = weight.to(gl.float32, bitcast=True)
    if len(offset) > 0:
        factor += offset[0].to(gl.float32)
    return (x.to(gl.float32, bitcast=True) * factor).to(gl.uint32, bitcast=True) + 0x8000


class Cdna(Arch):
    least_k_width = 4
    value_lanes = 16

    def _mfma_layout(self, depth: int, warps: int, transposed: bool = False) -> AMDMFMALayout:
        return AMDMFMALayout(self.target.mma_version, [16, 16, depth], transposed, [warps, 1, 1])

    @gluon.constexpr_function
    def accumulator_layout(self, dtype: gl.dtype, widens: bool, warps: int) -> AMDMFMALayout:
        depth = 32 if dtype.is_fp8() or self.target.mma_version >= 4 else 16
        # Transposed, a lane has one weight row, not four, and so loads one scale where only the weight has them.
        return self._mfma_layout(depth, warps, transposed=widens)

    @gluon.constexpr_function
    def lane_layout(self, warps: int, words: int) -> gl.DistributedLinearLayout:
        registers, lanes = steps(2, 1, words), steps(1, 1, 16) + steps(2, words, 4 * words)
        return gl.DistributedLinearLayout(registers, lanes, steps(0, 1, warps), [], [warps, 16, 4 * words])

    @gluon.constexpr_function
    def scores_layout(self, warps: int) -> AMDMFMALayout:
        return self._mfma_layout(16, warps)

    @gluon.constexpr_function
    def values_layout(self, warps: int, slots: int, words: int) -> gl.DistributedLinearLayout:
        lanes = steps(2, 4, 64) + steps(1, 4, 16)
        registers = steps(2, 1, 4) + steps(1, 1, 4) + steps(1, 16, slots) + steps(2, 64, words)
        return gl.DistributedLinearLayout(registers, lanes, steps(0, 1, warps), [], [warps, slots, words])

    @gluon.constexpr_function
    def bitserial_layouts(self, design: str, warps: int) -> tuple[Any, Any, Any, int]:
        if design == "unpack":
            sums = self._mfma_layout(4 << self.target.mma_version, warps)
            return gl.DotOperandLayout(0, sums, 4), gl.DotOperandLayout(1, sums, 4), sums, warps
        # No one-bit instruction sums across lanes, so each lane's four words are a slice of their own.
        terms = gl.BlockedLayout([1, 1, 4, 1], [4, 16, 1, 1], [warps, 1, 1, 1], [2, 0, 1, 3])
        return gl.SliceLayout(3, terms), gl.SliceLayout(1, terms), gl.SliceLayout(2, terms), 4 * warps

    @JitMethod
    def run_as_operand(self, run: gl.tensor, OPERAND: gl.constexpr, ACC: gl.constexpr) -> gl.tensor:
        if OPERAND == 1:
            run = run.permute(0, 2, 1)
        return gl.convert_layout(run, gl.DotOperandLayout(OPERAND, ACC, 4), assert_trivial=True)

    @JitMethod
    def mma(self, left: gl.tensor, right: gl.tensor, acc: gl.tensor) -> gl.tensor:
        return mfma(left, right, acc)

    @JitMethod
    def mma_fp8(self, w: gl.tensor, x: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
        ACC: gl.constexpr = acc.type.layout
        left = operand(w, self.fp8_type, ACC)
        if DTYPE.is_fp16() and self.target.quirks.no_fp8_to_fp16_cast:
            left = left.to(gl.float32).to(DTYPE, fp_downcast_rounding="rtz")  # exact, and two values an instruction
        return mfma(left.to(DTYPE), operand(x, DTYPE, ACC), acc)

    @JitMethod
    def mma_bits(self, w: gl.tensor, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
        return acc + gl.sum(_ones_in(gl.expand_dims(w, 3) & gl.expand_dims(x, 1)), 2)

    @JitMethod
    def mma_bytes(self, w: gl.tensor, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
        return mfma(_bytes(w), _bytes(x), acc)

    # A buffer load is masked without a branch, and gives zero outside the mask. That matters because after a branch,
    # LLVM waits for every load in flight at once. Its offsets have 32 bits, hence `Target.tile_reach`.

    @JitMethod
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
        # ".cg" makes a load non-temporal.
        if self.target.quirks.buffer_loads_stay_temporal and STREAM > 0 and inside is None:
            return gl.load(first + row + word + step, cache_modifier=".cg")
        else:
            return buffer_load(first + step, row.to(gl.int32) + word, inside, cache=".cg" if STREAM > 0 else None)

    @JitMethod
    def load_cache(self, first: gl.tensor, row: gl.tensor, word: gl.tensor, inside: gl.tensor) -> gl.tensor:
        return buffer_load(first, row + word, inside)

    @JitMethod
    def load_block_scale(self, scale: gl.tensor, index: gl.tensor, inside: gl.tensor) -> gl.tensor:
        return buffer_load(scale.to(gl.pointer_type(gl.float32)), index, inside)

    @JitMethod
    def load_bias(
        self, as16: gl.tensor, as32: gl.tensor, kind: gl.tensor, column: gl.tensor, inside: gl.tensor
    ) -> gl.tuple:
        # Masks in place of an `if`, after which LLVM would wait for all the weights in flight.
        bias32 = gl.load(as32, inside & (kind == FP32), 0.0)
        return gl.load(as16, inside & ((kind == FP16) | (kind == BF16)), 0), bias32

    @JitMethod
    def reciprocal(self, value: gl.tensor) -> gl.tensor:
        root = gl.rsqrt(value)  # the only approximate reciprocal that Triton reaches on AMD
        return root * root

    @JitMethod
    def and_or(self, word: gl.tensor, MASK: gl.constexpr, into: gl.tensor) -> gl.tensor:
        # The assembly is empty, and only hides the constant from LLVM.
        return (word & MASK) | gl.inline_asm_elementwise("", "=v,0", [into], gl.uint32, True, 1)

    @JitMethod
    def weigh_bf16_pairs(self, x: gl.tensor, weight: gl.tensor, offset: gl.tuple) -> gl.tensor:
        HIGH: gl.constexpr = 0xFFFF0000
        return (_weighed(x << 16, weight << 16, offset) >> 16) | (_weighed(x & HIGH, weight & HIGH, offset) & HIGH)

    @JitMethod
    def add_rounded(self, a: gl.tensor, b: gl.tensor, CASTS_TO_FP8: gl.constexpr) -> gl.tensor:
        total = a.to(gl.float32) + b.to(gl.float32)
        rounded = total.to(a.dtype)
        if CASTS_TO_FP8 and a.dtype.is_fp16():
            # A kernel with gfx942's FP8 cast runs in a mode where fp16 overflow saturates. Put infinity back.
            infinity = (rounded.to(gl.uint16, bitcast=True) & 0x8000 | 0x7C00).to(gl.float16, bitcast=True)
            rounded = gl.where(gl.abs(total) >= 65520.0, infinity, rounded)
        return rounded

    @JitMethod
    def keep_order(self) -> None:
        """Loads return in order, so a step can be waited for alone only if its loads stay together."""
        _schedule_fence()
