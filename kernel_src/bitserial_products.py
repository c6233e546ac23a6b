"""Products of bit planes that are held as 32-bit words, in the two designs of `bitserial_dense`.

popcount  AND and a count of the ones: Hopper's one-bit matrix instruction, or two vector instructions on AMD
unpack    the weight's planes spread into bytes, for the 8-bit matrix instruction

Weights are (slices of K, rows, words), the data is (slices, words, columns), and sums are (slices, rows, columns).
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout
from triton.experimental.gluon.language.amd.cdna3 import mfma
from triton.language import core

from .bitserial_pack import LOWEST_BITS
from .mma import halve
from .targets import Target

WORDS = gl.constexpr(16)  # of each row, that a warp takes in a step: four to a thread, in one load


@gluon.constexpr_function
def layouts(target: Target, design: str, warps: int) -> tuple[Any, Any, Any, int]:
    """Those of the weight, the data and the sums, and the number of slices."""
    if target.backend == "cuda":
        sums = gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])
    elif design == "unpack":
        sums = AMDMFMALayout(target.mfma_version, [16, 16, 4 << target.mfma_version], False, [warps, 1, 1])
    else:
        # No instruction sums across lanes here, so each lane's four words are a slice of their own.
        terms = gl.BlockedLayout([1, 1, 4, 1], [4, 16, 1, 1], [warps, 1, 1, 1], [2, 0, 1, 3])
        return gl.SliceLayout(3, terms), gl.SliceLayout(1, terms), gl.SliceLayout(2, terms), 4 * warps
    return gl.DotOperandLayout(0, sums, 4), gl.DotOperandLayout(1, sums, 4), sums, warps


@core.extern
def _ones_in(words: gl.tensor, _semantic: Any = None) -> Any:
    return core.extern_elementwise(
        "", "", [words], {(gl.uint32,): ("llvm.ctpop.i32", gl.int32)}, True, _semantic=_semantic
    )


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
def _hopper_mma(w: gl.tensor, x: gl.tensor, acc: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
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


@gluon.jit
def _bytes(words: gl.tensor) -> gl.tensor:
    SIDE: gl.constexpr = words.type.layout.operand_index
    values = halve(halve(words, gl.uint16, SIDE), gl.uint8, SIDE).to(gl.int8, bitcast=True)
    return gl.convert_layout(values, gl.DotOperandLayout(SIDE, words.type.layout.parent, 16), assert_trivial=True)


@gluon.jit
def spread(planes: gl.tuple, levels: gl.tensor) -> gl.tuple:
    """One, two or four planes as eight tensors: byte i of the j-th is the value at bit 8 i + j, ANDed with `levels`."""
    COUNT: gl.constexpr = len(planes)
    # A transposition of bits, after which the j-th holds the values at j, j + COUNT and so on, COUNT bits each.
    for stage in gl.static_range(COUNT // 2):
        old, planes = planes, ()
        for j in gl.static_range(COUNT):
            lower = 0x33333333 if stage else 0x55555555
            if j >> stage & 1:
                kept, moved = old[j - (1 << stage)] >> (1 << stage), old[j]
            else:
                kept, moved = old[j], old[j + (1 << stage)] << (1 << stage)
            planes += (moved ^ (moved ^ kept) & lower,)
    values = ()
    for j in gl.static_range(8):
        values += (planes[j % COUNT] >> (j - j % COUNT) & levels * LOWEST_BITS,)
    return values


@gluon.jit
def multiply_add(ws: gl.tuple, xs: gl.tuple, acc: gl.tensor, DESIGN: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """acc + the sum of ws[j] @ xs[j], whose words hold bits for popcount, and bytes below 128 for unpack."""
    for j in gl.static_range(len(xs)):
        if T.backend == "cuda" and DESIGN == "popcount":
            acc = _hopper_mma(ws[j], xs[j], acc, "m16n8k256.row.col.s32.b1.b1.s32.and.popc")
        elif T.backend == "cuda":
            acc = _hopper_mma(ws[j], xs[j], acc, "m16n8k32.row.col.s32.s8.s8.s32")
        elif DESIGN == "popcount":
            acc += gl.sum(_ones_in(gl.expand_dims(ws[j], 3) & gl.expand_dims(xs[j], 1)), 2)
        else:
            acc = mfma(_bytes(ws[j]), _bytes(xs[j]), acc)
    return acc
