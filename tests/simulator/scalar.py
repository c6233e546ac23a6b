"""Scalar arithmetic, waits and mode changes. Branches and barriers belong to the scheduler."""

import operator
import re

import numpy as np

from . import integers
from .faults import Unsupported
from .integers import RELATIONS, long, shift_left, shift_right
from .operands import Op, assemble, reader, writer


def _flagged(signature, function):
    """SCC says whether the result is not zero."""

    def with_flag(*inputs):
        result = function(*inputs)
        return result, result != 0

    return Op(signature.replace("<-", "scc <-"), with_flag)


def _signed(function):
    """SCC says whether the result overflowed."""

    def with_overflow(a, b):
        exact = function(long(a), long(b))
        return exact, exact != exact.astype(np.int32)

    return with_overflow


def _save_exec(function):
    def save(a, old):
        new = function(a, old)
        return old, new, new != 0

    return Op("u64 exec scc <- u64 exec", save)


def _shift_add(count):
    return Op("u32 scc <- u32 u32", lambda a, b: integers.add_with_carry(long(a) << count, b))


_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}

TABLE = {
    "s_add_u32": Op("u32 scc <- u32 u32", integers.add_with_carry),
    "s_addc_u32": Op("u32 scc <- u32 u32 scc", integers.add_with_carry),
    "s_sub_u32": Op("u32 scc <- u32 u32", integers.subtract_with_borrow),
    "s_subb_u32": Op("u32 scc <- u32 u32 scc", integers.subtract_with_borrow),
    "s_add_i32": Op("i32 scc <- i32 i32", _signed(operator.add)),
    "s_sub_i32": Op("i32 scc <- i32 i32", _signed(operator.sub)),
    "s_mul_i32": Op("i32 <- i32 i32", operator.mul),
    "s_abs_i32": _flagged("i32 <- i32", np.abs),
    "s_brev_b32": Op("u32 <- u32", integers.reverse_bits),
    "s_bfm_b32": Op("u32 <- u32 u32", lambda width, at: shift_left((1 << (width & 31)) - 1, at)),
    "s_bitset0_b32": Op("u32 <- u32 old:u32", lambda bit, old: old & ~(1 << (bit & 31))),
    "s_bitset1_b32": Op("u32 <- u32 old:u32", lambda bit, old: old | 1 << (bit & 31)),
    "s_flbit_i32_b32": Op("i32 <- u32", integers.leading_zeros),
    "s_sext_i32_i8": Op("i32 <- u32", lambda a: a.astype(np.int8)),
    "s_sext_i32_i16": Op("i32 <- i16", lambda a: a),
    "s_pack_ll_b32_b16": Op("u32 <- u32 u32", lambda a, b: a & 0xFFFF | b << 16),
    "s_pack_lh_b32_b16": Op("u32 <- u32 u32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000),
    "s_pack_hh_b32_b16": Op("u32 <- u32 u32", lambda a, b: a >> 16 | b & 0xFFFF0000),
    # The `k` forms hold a 16-bit constant.
    "s_movk_i32": Op("i32 <- i16", lambda k: k),
    "s_addk_i32": Op("i32 scc <- old:i32 i16", _signed(operator.add)),
    "s_mulk_i32": Op("i32 <- old:i32 i16", operator.mul),
    "s_cmp_eq_u64": Op("scc <- u64 u64", operator.eq),
    "s_cmp_lg_u64": Op("scc <- u64 u64", operator.ne),
    **{f"s_lshl{count}_add_u32": _shift_add(count) for count in (1, 2, 3, 4)},
    **{f"s_{name}_saveexec_b64": _save_exec(function) for name, function in _LOGIC.items()},
}
for bits in (32, 64):
    u, i = f"u{bits}", f"i{bits}"
    TABLE |= {
        f"s_mov_b{bits}": Op(f"{u} <- {u}", lambda a: a),
        f"s_cselect_b{bits}": Op(f"{u} <- {u} {u} scc", lambda a, b, scc: np.where(scc, a, b)),
        f"s_not_b{bits}": _flagged(f"{u} <- {u}", operator.invert),
        f"s_lshl_b{bits}": _flagged(f"{u} <- {u} u32", shift_left),
        f"s_lshr_b{bits}": _flagged(f"{u} <- {u} u32", shift_right),
        f"s_ashr_i{bits}": _flagged(f"{i} <- {i} u32", shift_right),
        f"s_bcnt1_i32_b{bits}": _flagged(f"i32 <- {u}", np.bitwise_count),
        f"s_ff1_i32_b{bits}": Op(f"i32 <- {u}", integers.trailing_zeros),
        f"s_bitcmp0_b{bits}": Op(f"scc <- {u} u32", lambda a, bit: shift_right(a, bit) & 1 == 0),
        f"s_bitcmp1_b{bits}": Op(f"scc <- {u} u32", lambda a, bit: shift_right(a, bit) & 1 == 1),
        **{f"s_{name}_b{bits}": _flagged(f"{u} <- {u} {u}", function) for name, function in _LOGIC.items()},
    }
    for t in (u, i):
        TABLE[f"s_bfe_{t}"] = _flagged(f"{t} <- {t} u32", lambda a, b: integers.bit_field(a, b, b >> 16 & 0x7F))
for t in ("i32", "u32"):
    TABLE[f"s_mul_hi_{t}"] = Op(f"{t} <- {t} {t}", integers.multiply_high)
    TABLE[f"s_min_{t}"] = Op(f"{t} scc <- {t} {t}", lambda a, b: (np.minimum(a, b), a < b))
    TABLE[f"s_max_{t}"] = Op(f"{t} scc <- {t} {t}", lambda a, b: (np.maximum(a, b), a >= b))
    for name, relation in RELATIONS.items():
        name = name.replace("ne", "lg")
        TABLE[f"s_cmp_{name}_{t}"] = Op(f"scc <- {t} {t}", relation)
        TABLE[f"s_cmpk_{name}_{t}"] = Op(f"scc <- {t} {t[0]}16", relation)


def _arithmetic(line):
    op = TABLE[line.opcode]
    outputs, inputs = op.bind(line.plain())
    return assemble(op.function, [reader(*pair) for pair in inputs], [writer(*pair) for pair in outputs])


def _wait(line):
    vector, other = line.number("vmcnt", None), line.number("lgkmcnt", None)
    line.take("expcnt")  # counts nothing that a compute kernel does

    def step(waves):
        if vector is not None:
            waves.wait("global", vector)
        if other is not None:
            waves.wait("lds", other)
        if other == 0:  # scalar loads return in any order, so no other count says which have
            waves.wait("scalar", 0)

    return step


def _set_mode(line):
    field, value = line.operands[0], line.operands[-1]
    if not re.fullmatch(r"hwreg\(HW_REG_MODE, 23, 1\)", field):
        raise Unsupported(f"a write to {field}")
    return lambda waves: np.copyto(waves.fp16_overflow, bool(int(value, 0) & 1), where=waves.scalar_where)


DECODERS = {
    **dict.fromkeys(TABLE, _arithmetic),
    **dict.fromkeys(("s_nop", "s_setprio", "s_sleep"), lambda line: lambda waves: None),  # they change only timing
    "s_waitcnt": _wait,
    "s_setreg_imm32_b32": _set_mode,
}
