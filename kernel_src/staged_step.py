"""A step of the staged loop: the product of one slot of the queue, with the weights widened on the way if need be."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .hopper import widen
from .mma import axis, halve, steps
from .packed import ZERO_BITS, group_scale


@gluon.constexpr_function
def _pair_layout(warps: int) -> gl.DistributedLinearLayout:
    """(rows, 16 words, 4 pairs in a word). A thread has all of a row's words, and takes one pair from each."""
    registers, lanes = steps(1, 1, 16) + steps(0, 8, 16), steps(2, 1, 4) + steps(0, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, steps(0, 16, 16 * warps), [], [16 * warps, 16, 4])


@gluon.constexpr_function
def _unpack_pair(dtype: gl.dtype) -> str:
    """Two values, masked out, are subnormal numbers. One multiply-add makes (value - zero) / `_shrinking` of them."""
    kind, largest = ("bf16x2", 0x7F007F00) if dtype.is_bf16() else ("f16x2", 0x78007800)
    return f"""{{ .reg .b32 t, c; shf.r.wrap.b32 t, $1, $1, $2; and.b32 t, t, 0x00780078;
    mov.b32 c, {largest}; fma.rn.{kind} $0, t, c, $3; }}"""


@gluon.constexpr_function
def _shrinking(dtype: gl.dtype) -> float:
    return 8.0 if dtype.is_bf16() else 64.0


@gluon.jit
def _unpack(unit: gl.shared_memory_descriptor, groups: gl.shared_memory_descriptor, DTYPE: gl.constexpr) -> gl.tensor:
    """128 columns of 4-bit values, less their zero point. Exact for a zero point up to 16, and else rounded."""
    PAIRS: gl.constexpr = _pair_layout(gl.num_warps())
    ROWS: gl.constexpr = unit.shape[0]
    words = unit.load(gl.SliceLayout(2, PAIRS))[:, :, None]
    group = groups.load(gl.SliceLayout(1, gl.SliceLayout(2, PAIRS))).to(gl.uint32, bitcast=True)[:, None][:, :, None]
    zero = ((group & ZERO_BITS).to(gl.float32) * (-1 / (16 * _shrinking(DTYPE)))).to(DTYPE)
    operands = [words, (4 * axis(4, 2, PAIRS) - 3) & 31, zero.to(gl.uint16, bitcast=True).to(gl.uint32) * 0x10001]
    pairs = gl.inline_asm_elementwise(_unpack_pair(DTYPE), "=r,r,r,r", operands, gl.uint32, True, 1)
    # A row's words are in the order (lane, run), and its columns in the order (run, lane, pair).
    pairs = pairs.reshape(ROWS, 4, 4, 4).permute(0, 2, 1, 3).reshape(1, ROWS, 64)
    return halve(pairs, gl.uint16, 0).reshape(ROWS, 128).to(DTYPE, bitcast=True)


@gluon.jit
def _scales(
    ring: gl.shared_memory_descriptor, slot: gl.tensor, PART: gl.constexpr, PARTS: gl.constexpr
) -> gl.shared_memory_descriptor:
    LINES: gl.constexpr = ring.shape[1] // PARTS
    return ring.index(slot).slice(PART * LINES, LINES)


@gluon.jit
def multiply_add(queue: gl.tuple, slot: gl.tensor, acc: gl.tensor, BLOCK_SCALES: gl.constexpr) -> gl.tensor:
    ACC: gl.constexpr = acc.type.layout
    LEFT: gl.constexpr = gl.DotOperandLayout(0, ACC, 2)
    DTYPE: gl.constexpr = queue.x.dtype
    SLICE: gl.constexpr = queue.x.shape[2]
    PACKED: gl.constexpr = queue.weight.dtype.is_int()
    WIDENS: gl.constexpr = queue.weight.dtype != DTYPE
    PART: gl.constexpr = 128 if BLOCK_SCALES or WIDENS else SLICE
    PARTS: gl.constexpr = SLICE // PART
    # With FP8 the instruction keeps only some 14 bits of a sum, so each part's is added up outside it.
    APART: gl.constexpr = BLOCK_SCALES or DTYPE.is_fp8()
    w, x = queue.weight.index(slot), queue.x.index(slot)
    products, lefts = (), ()
    # Nothing waits between the parts, so one is widened while the one before it is multiplied.
    for i in gl.static_range(PARTS):
        if PACKED:
            left = _unpack(w.slice(16 * i, 16, 1), _scales(queue.weight_scales, slot, i, PARTS), DTYPE)
            left = gl.convert_layout(left, LEFT, assert_trivial=True)
        elif WIDENS:
            left = widen(w.slice(i * PART, PART, 1).load(LEFT), DTYPE)
        else:
            left = w.slice(i * PART, PART, 1)
        right = x.slice(i * PART, PART, 1).permute((1, 0))
        product = warpgroup_mma(left, right, gl.zeros_like(acc) if APART else acc, use_acc=not APART, is_async=True)
        lefts += (left,)
        if APART:
            products += (product,)
        else:
            products, acc = (product,), product
    products = warpgroup_mma_wait(0, deps=products + lefts)
    if APART:
        for i in gl.static_range(PARTS):
            product = products[i]
            if BLOCK_SCALES:
                if DTYPE.is_fp8():
                    product *= _scales(queue.x_scales, slot, i, PARTS).load(gl.SliceLayout(0, ACC))[None, :]
                scale = _scales(queue.weight_scales, slot, i, PARTS).load(gl.SliceLayout(1, ACC))
                if PACKED:
                    scale = group_scale(scale.to(gl.uint32, bitcast=True)) * _shrinking(DTYPE)
                product *= scale[:, None]
            acc += product
    else:
        acc = products[0]
    return acc
