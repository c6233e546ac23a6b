"""Instructions on parts of a register: packed pairs, mixed precision, and the FP8 conversions."""

import numpy as np
from ml_dtypes import bfloat16

from . import floats, vector
from .assembly import registers
from .faults import Unsupported
from .operands import TYPES, assemble, raw_reader, reader, register_operand, to_bits, writer
from .vector import extract, insert

# Each does to both halves what its namesake without `pk_` does to one value.
_PAIRED = """add_f16 mul_f16 fma_f16 min_f16 max_f16 add_f32 mul_f32 fma_f32 add_u16 sub_u16 add_i16 sub_i16 mul_lo_u16
    mad_u16 mad_i16 min_u16 max_u16 min_i16 max_i16 lshlrev_b16 lshrrev_b16 ashrrev_i16"""


def _half_reader(operand, kind, high, negate):
    if TYPES[kind].itemsize == 2:
        read = reader(operand, kind, extract("WORD_1") if high else None)
    elif registers(operand):
        file, first, _ = register_operand(operand, 2)
        read = reader(f"{file}{first + high}", kind)
    elif high and operand != "0":
        raise Unsupported("the high half of a constant")
    else:
        read = reader(operand, kind)
    if negate and kind[0] != "f":
        raise Unsupported("negation of a packed integer")
    return (lambda waves: -read(waves)) if negate else read


def _paired(line):
    op = vector.TABLE[line.opcode.replace("pk_", "")]
    ((destination, kind),), inputs = op.bind(line.plain())
    zeros, ones = [0] * len(inputs), [1] * len(inputs)
    halves = [
        [_half_reader(*pair, high, negate) for pair, high, negate in zip(inputs, highs, negations, strict=True)]
        for highs, negations in (
            (line.numbers("op_sel", zeros), line.numbers("neg_lo", zeros)),
            (line.numbers("op_sel_hi", ones), line.numbers("neg_hi", zeros)),
        )
    ]
    to = register_operand(destination, TYPES[kind].itemsize // 2)

    def step(waves):
        low, high = (to_bits(waves, op.function(*[read(waves) for read in half]), kind) for half in halves)
        waves.write(to, (low, high) if to.count == 2 else (low | high << 16,))

    return step


def _move_pair(line):
    destination, *sources = line.plain()
    line.take("op_sel_hi")  # has no effect here
    readers = [_half_reader(s, "u32", h, False) for s, h in zip(sources, line.numbers("op_sel", [0, 0]), strict=True)]
    to = register_operand(destination, 2)
    return lambda waves: waves.write(to, [read(waves).copy() for read in readers])


def _mixed(line):
    """An fp32 FMA. op_sel_hi says which inputs are fp16, and op_sel then picks their halves."""
    destination, *sources = line.plain()
    choices = zip(sources, line.numbers("op_sel_hi", [0] * 3), line.numbers("op_sel", [0] * 3), strict=True)
    readers = [_half_reader(s, "f16", high, False) if half else reader(s, "f32") for s, half, high in choices]
    if line.opcode == "v_fma_mix_f32":
        write = writer(destination, "f32")
    else:
        write = writer(destination, "f16", insert("WORD_1" if "mixhi" in line.opcode else "WORD_0"))
    return assemble(lambda a, b, c: floats.fma(a, b, c).astype(np.float32), readers, [write])


def _scale_reader(operand):
    """Only the exponent of a scale counts."""
    read = reader(operand, "f32")
    return lambda waves: np.ldexp(1.0, floats.exponent(read(waves)) - 127)


def _narrow(line):
    """Two fp32 values, divided by a scale if there is one, into one half of the destination."""
    destination, a, b, *scale = line.plain()
    dtype = floats.small_format(line.target, line.opcode.split("_")[-2])
    *halves, high = line.numbers("op_sel", [0] * (3 + len(scale)))
    if any(halves):
        raise Unsupported("op_sel on an fp32 input")

    def convert(saturate, a, b, scale=1):
        first, second = (floats.round_to_small((x / scale).astype(np.float32), dtype, saturate) for x in (a, b))
        return first | second << 8

    readers = [reader("", "ovfl"), reader(a, "f32"), reader(b, "f32"), *map(_scale_reader, scale)]
    return assemble(convert, readers, [writer(destination, "u16", insert(f"WORD_{high}"))])


def _widen(line):
    """One FP8 value or a pair, times a scale if there is one. SDWA or op_sel says which bytes."""
    *_, to, source = line.opcode.split("_")
    values, pair = floats.values_of(floats.small_format(line.target, source)), "_pk_" in line.opcode
    if line.encoding == "sdwa":
        (destination, codes, *scale), field = line.operands, line.take("src0_sel")
    else:
        destination, codes, *scale = line.plain()
        low, high, *rest = line.numbers("op_sel", [0, 0, 0]) if scale else (0, 0)
        if any(rest) or (pair and high):
            raise Unsupported("this op_sel")
        field = f"WORD_{low}" if pair else f"BYTE_{low + 2 * high}"
    read, select, scales = raw_reader(codes, TYPES["u32"]), extract(field), [_scale_reader(s) for s in scale]
    registers_out = register_operand(destination, 2 if pair and to == "f32" else 1)

    def step(waves):
        bits, factor = select(waves, read(waves)), scales[0](waves) if scales else 1
        exact = [values[bits >> at & 0xFF] * factor for at in ((0, 8) if pair else (0,))]
        if to == "bf16":
            words = [value.astype(np.float32).astype(bfloat16).view(np.uint16).astype(np.uint32) for value in exact]
        else:
            words = [to_bits(waves, value, to) for value in exact]
        waves.write(registers_out, words if to == "f32" else (words[0] | words[1] << 16,))

    return step


DECODERS = {
    **{f"v_pk_{name}": _paired for name in _PAIRED.split()},
    "v_pk_mov_b32": _move_pair,
    **dict.fromkeys(("v_fma_mix_f32", "v_fma_mixlo_f16", "v_fma_mixhi_f16"), _mixed),
}
for small in ("fp8", "bf8"):
    DECODERS |= {f"v_cvt_{form}_{small}_f32": _narrow for form in ("pk", "scalef32_pk")}
    forms = ("f32", "pk_f32", "scalef32_f32", "scalef32_pk_f32", "scalef32_pk_f16", "scalef32_pk_bf16")
    DECODERS |= {f"v_cvt_{form}_{small}": _widen for form in forms}
