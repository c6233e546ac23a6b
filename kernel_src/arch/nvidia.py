"""NVIDIA's GPUs from Ampere on: warps of 32 lanes, `mma.sync`, and the PTX that Triton has no words for."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..abi import FP32
from ..layouts import operand, steps, zip_along_k
from ..methods import JitMethod
from .base import Arch
from .hopper import instruction, prefetch_to_l2, widen_words


@gluon.constexpr_function
def _exit_from(thread: int) -> str:
    return f"{{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.ge.u32 p, t, {thread}; @p exit; }}"


@gluon.constexpr_function
def _streaming_load(run: int, apart: int, masked: bool) -> tuple[str, str, int]:
    """The PTX for words that are read once, its constraints, and how many words it loads."""
    count, text = run * (2 if apart else 1), ""
    for first in range(0, count, run):
        results = ", ".join(f"${i}" for i in range(first, first + run))
        # A warp asks for half of each cache line at a time; this has L2 fetch both halves at once.
        text += f"{'@p ' * masked}ld.global.L1::no_allocate.L2::128B{f'.v{run}' * (run > 1)}.b32 {{{results}}}, "
        text += f"[${count}+{4 * apart * (first > 0)}];"
    if masked:
        zero = " ".join(f"mov.b32 ${i}, 0;" for i in range(count))
        text = f"{{ .reg .pred p; setp.ne.b32 p, ${2 * count}, 0; {zero} {text} }}"
    return text, ",".join(["=&r" if masked else "=r"] * count + ["l"] * count + ["r"] * count * masked), count


@gluon.constexpr_function
def _store_never(count: int) -> tuple[str, str]:
    text = f"""{{ .reg .pred p; .reg .b64 at; mov.b64 at, {{${count}, ${count + 1}}};
    setp.lt.s32 p, ${2 * count}, 0; @p st.global.b32 [at], ${count}; }}"""
    return text, ",".join(["=r"] * count + ["r"] * 2 * count)


@gluon.constexpr_function
def _lanes(rank: int, warps: int) -> gl.BlockedLayout:
    """For (warps, tiles down, tiles across, 8, 4), and then any axes of two registers."""
    more = rank - 5
    lanes = [1, 1, 1, 8, 4] + [1] * more
    return gl.BlockedLayout([1] * 5 + [2] * more, lanes, [warps] + [1] * (rank - 1), list(range(rank))[::-1])


@gluon.jit
def _fragments(t: gl.tensor) -> gl.tuple:
    """A tensor for each of a lane's registers, the last axis changing slowest. This only renames registers."""
    t = gl.convert_layout(t, _lanes(len(t.shape), gl.num_warps()), assert_trivial=True)
    if len(t.shape) == 5:
        return (t,)
    else:
        even, odd = gl.split(t)
        return _fragments(even) + _fragments(odd)


@gluon.jit
def _integer_mma(w: gl.tensor, x: gl.tensor, acc: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """Triton has no one-bit type. The one-bit and 8-bit instructions take their words alike, eight of a row each."""
    WARPS: gl.constexpr = acc.shape[0]
    DOWN: gl.constexpr = acc.shape[1] // 16
    ACROSS: gl.constexpr = acc.shape[2] // 8
    a = _fragments(w.reshape(WARPS, DOWN, 1, 2, 8, 4, 2, 2).permute(0, 1, 2, 4, 5, 3, 7, 6))
    b = _fragments(x.reshape(WARPS, 1, 4, 2, 2, ACROSS, 8).permute(0, 1, 5, 6, 2, 4, 3))
    c = _fragments(acc.reshape(WARPS, DOWN, 2, 8, ACROSS, 4, 2).permute(0, 1, 4, 3, 5, 6, 2))
    ASM: gl.constexpr = (
        "mma.sync.aligned." + FORM + " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    for i in gl.static_range(2):
        operands = a[4 * i : 4 * i + 4] + b[2 * i : 2 * i + 2] + c
        c = gl.inline_asm_elementwise(
            ASM, "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r", operands, (gl.int32, gl.int32, gl.int32, gl.int32), False, 1
        )
    sums = gl.join(gl.join(c[0], c[1]), gl.join(c[2], c[3])).permute(0, 1, 6, 3, 2, 4, 5)
    return gl.convert_layout(sums.reshape(acc.shape), acc.type.layout, assert_trivial=True)


class Nvidia(Arch):
    least_k_width = 2
    value_lanes = 8
    pairs_sum_rows = True
    loads_share_counter = True

    def _mma_layout(self, warps: int) -> gl.NVMMADistributedLayout:
        return gl.NVMMADistributedLayout([self.target.mma_version, 0], [warps, 1, 1], [1, 16, 8])

    @gluon.constexpr_function
    def accumulator_layout(self, dtype: gl.dtype, widens: bool, warps: int) -> gl.NVMMADistributedLayout:
        return self._mma_layout(warps)

    @gluon.constexpr_function
    def lane_layout(self, warps: int, words: int) -> gl.DistributedLinearLayout:
        registers, lanes = steps(2, 1, words) + steps(1, 8, 16), steps(2, words, 4 * words) + steps(1, 1, 8)
        return gl.DistributedLinearLayout(registers, lanes, steps(0, 1, warps), [], [warps, 16, 4 * words])

    @gluon.constexpr_function
    def scores_layout(self, warps: int) -> gl.NVMMADistributedLayout:
        return self._mma_layout(warps)

    @gluon.constexpr_function
    def values_layout(self, warps: int, slots: int, words: int) -> gl.DistributedLinearLayout:
        lanes = steps(1, 2, 8) + steps(2, 4, 32)
        registers = steps(2, 1, 4) + steps(1, 1, 2) + steps(1, 8, slots) + steps(2, 32, words)
        return gl.DistributedLinearLayout(registers, lanes, steps(0, 1, warps), [], [warps, slots, words])

    @gluon.constexpr_function
    def bitserial_layouts(self, design: str, warps: int) -> tuple[Any, Any, Any, int]:
        sums = self._mma_layout(warps)
        return gl.DotOperandLayout(0, sums, 4), gl.DotOperandLayout(1, sums, 4), sums, warps

    @JitMethod
    def run_as_operand(self, run: gl.tensor, OPERAND: gl.constexpr, ACC: gl.constexpr) -> gl.tensor:
        WARPS: gl.constexpr = run.shape[0]
        ROWS: gl.constexpr = run.shape[1]
        # This is the instruction's own order, in which a thread's neighbouring words stay in neighbouring registers.
        # Both operands are reordered alike, so K stays paired.
        run = run.reshape(WARPS, ROWS, 4, 4).permute(0, 1, 3, 2).reshape(WARPS, ROWS, 16)
        if OPERAND == 1:
            run = run.permute(0, 2, 1)
        return gl.convert_layout(run, gl.DotOperandLayout(OPERAND, ACC, 1), assert_trivial=True)

    @JitMethod
    def mma(self, left: gl.tensor, right: gl.tensor, acc: gl.tensor) -> gl.tensor:
        return mma_v2(left, right, acc)

    @JitMethod
    def mma_fp8(self, w: gl.tensor, x: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
        ACC: gl.constexpr = acc.type.layout
        if DTYPE.is_fp8():
            # Hopper's per-warp matrix instruction has no FP8 form. Both operands are split alike, so K stays paired.
            w_halves, x_halves = widen_words(w, gl.float16), widen_words(x, gl.float16)
            for i in gl.static_range(2):
                acc = mma_v2(operand(w_halves[i], gl.float16, ACC), operand(x_halves[i], gl.float16, ACC), acc)
        else:
            acc = mma_v2(operand(self.widen_weights(w, DTYPE), DTYPE, ACC), operand(x, DTYPE, ACC), acc)
        return acc

    @JitMethod
    def widen_weights(self, w: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
        """Words of FP8 weights as twice as many words of 16-bit ones."""
        low, high = widen_words(w, DTYPE)
        LAYOUT: gl.constexpr = gl.DotOperandLayout(0, w.type.layout.parent, 8)
        return gl.convert_layout(zip_along_k(low, high, 0), LAYOUT, assert_trivial=True)

    @JitMethod
    def mma_bits(self, w: gl.tensor, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
        return _integer_mma(w, x, acc, "m16n8k256.row.col.s32.b1.b1.s32.and.popc")

    @JitMethod
    def mma_bytes(self, w: gl.tensor, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
        return _integer_mma(w, x, acc, "m16n8k32.row.col.s32.s8.s8.s32")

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
        at = first + row + word + step
        if STREAM > 0:
            ASM: gl.constexpr = _streaming_load(STREAM, APART, inside is not None)
            operands = [at] if inside is None else [at, inside.to(gl.int32)]
            return gl.inline_asm_elementwise(ASM[0], ASM[1], operands, gl.uint32, False, ASM[2])
        else:
            return gl.load(at, inside, None if inside is None else 0)

    @JitMethod
    def load_cache(self, first: gl.tensor, row: gl.tensor, word: gl.tensor, inside: gl.tensor) -> gl.tensor:
        return gl.load(first + row + word, inside, 0)

    @JitMethod
    def load_or_one(self, at: gl.tensor, inside: gl.tensor) -> gl.tensor:
        # ptxas moves a plain load down to its use, where its latency adds to the kernel's. A relaxed one stays put.
        return gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.f32 $0, 1.0; @p ld.relaxed.cta.global.f32 $0, [$1]; }",
            "=&f,l,r",
            [at, inside.to(gl.int32)],
            dtype=gl.float32,
            is_pure=False,
            pack=1,
        )

    @JitMethod
    def load_bias(
        self, as16: gl.tensor, as32: gl.tensor, kind: gl.tensor, column: gl.tensor, inside: gl.tensor
    ) -> gl.tuple:
        # Without an `if`, ptxas would move the loads down to their use.
        bias16, bias32 = (column * 0).to(gl.uint16), (column * 0).to(gl.float32)
        if kind == FP32:
            bias32 = gl.load(as32, inside)
        elif kind != 0:
            bias16 = gl.load(as16, inside)
        return bias16, bias32

    @JitMethod
    def await_loads(self, words: gl.tensor, size: gl.tensor) -> None:
        """Wait here for the load of these words, with a store that never runs, since `size` is not negative.

        ptxas gives all of a loop's loads one counter, so a wait after the next loads would wait for those too.
        """
        COUNT: gl.constexpr = words.numel // (32 * gl.num_warps())
        ASM: gl.constexpr = _store_never(COUNT)
        gl.inline_asm_elementwise(ASM[0], ASM[1], [words, gl.full_like(words, 0) + size], gl.uint32, False, COUNT)

    @JitMethod
    def reciprocal(self, value: gl.tensor) -> gl.tensor:
        return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [value], gl.float32, True, 1)

    @JitMethod
    def and_or(self, word: gl.tensor, MASK: gl.constexpr, into: gl.tensor) -> gl.tensor:
        ASM: gl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        return gl.inline_asm_elementwise(ASM, "=r,r,r,r", [word, gl.full_like(word, MASK), into], gl.uint32, True, 1)

    @JitMethod
    def weigh_bf16_pairs(self, x: gl.tensor, weight: gl.tensor, offset: gl.tuple) -> gl.tensor:
        # Adding -0.0 is free, and changes no product, not even the sign of a zero.
        addend = gl.full_like(x, 0x80008000) if len(offset) == 0 else x & (-offset[0]).to(gl.uint32)
        ASM: gl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
        return gl.inline_asm_elementwise(ASM, "=r,r,r,r", [x, weight, addend], gl.uint32, True, 1)

    @JitMethod
    def weigh_fp16_pairs(self, x: gl.tensor, weight: gl.tensor) -> gl.tensor:
        return gl.inline_asm_elementwise("mul.rn.f16x2 $0, $1, $2;", "=r,r,r", [x, weight], gl.uint32, True, 1)

    @JitMethod
    def clamp_for_fp8(self, y: gl.tensor) -> gl.tensor:
        return y  # the cast saturates by itself

    @JitMethod
    def release_next_kernel(self) -> None:
        if self.pdl:
            instruction("griddepcontrol.launch_dependents;")

    @JitMethod
    def wait_for_earlier_kernels(self) -> None:
        if self.pdl:
            instruction("griddepcontrol.wait;")

    @JitMethod
    def prefetch_rows(self, first: gl.tensor, stride: gl.tensor, rows: gl.tensor, size: gl.tensor) -> None:
        if self.pdl:
            prefetch_to_l2(first, stride, rows, size)

    @JitMethod
    def keep_rolled(self) -> None:
        instruction('.pragma "nounroll";')

    @JitMethod
    def end_threads_from(self, FIRST: gl.constexpr) -> None:
        if 32 * gl.num_warps() > FIRST:
            instruction(_exit_from(FIRST))
