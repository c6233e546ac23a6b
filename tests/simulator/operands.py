"""Typed access to operands, and the row of an instruction table.

A row's signature reads "outputs <- inputs". Most entries are types, and each takes the next operand. The rest are
implicit: `scc`, `exec`, `vcc`, `ovfl` (the FP16_OVFL mode bit), and `old:<type>`, the destination before the write.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import floats
from .assembly import registers
from .faults import Unsupported
from .waves import LANES, unpack_mask

TYPES = {f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "uif" for size in (2, 4, 8)}
_IMPLICIT = {"exec": ("exec", "u64"), "vcc": ("vcc", "mask"), "scc": ("scc", "scc"), "ovfl": ("", "ovfl")}


class Op(NamedTuple):
    signature: str
    function: Callable
    op_sel: bool = False  # picks halves of 16-bit operands, and keeps the other half of a 16-bit destination

    def bind(self, operands):
        """The (operand, type) pairs of the outputs and of the inputs."""
        left, sides = list(operands), []
        for side in self.signature.split("<-"):
            sides.append([])
            for entry in side.split():
                if entry.startswith("old:"):
                    sides[-1].append((operands[0], entry[4:]))
                elif entry in _IMPLICIT:
                    sides[-1].append(_IMPLICIT[entry])
                elif left:
                    sides[-1].append((left.pop(0), entry))
                else:
                    raise Unsupported(f"too few operands for {self.signature}")
        if left:
            raise Unsupported(f"too many operands for {self.signature}")
        return sides


def register_operand(operand, count):
    found = registers(operand)
    if found is None or found.count != count:
        raise Unsupported(f"{operand} where {count} registers belong")
    return found


def _constant(text, dtype):
    if re.fullmatch(r"-?\d+\.\d+", text):
        value = int(np.array(float(text), f"f{dtype.itemsize}").view(f"u{dtype.itemsize}"))
    elif re.fullmatch(r"-?\d+|0x[0-9a-f]+", text):
        value = int(text, 0)
        if dtype == np.int64 and value >> 31 == 1:
            value -= 1 << 32  # a literal has 32 bits, and a signed operand extends its sign
    else:
        raise Unsupported(f"the operand {text}")
    size = max(dtype.itemsize, 4)
    return np.full((1, 1), value % 256**size, f"u{size}")


def raw_reader(operand, dtype):
    """waves -> the operand's 32 or 64 bits."""
    if registers(operand) is None:
        value = _constant(operand, dtype)
        return lambda waves: value
    file, first, count = register_operand(operand, 2 if dtype.itemsize == 8 else 1)
    if count == 1:
        return lambda waves: waves.files[file][first]
    return lambda waves: waves.files[file][first] | waves.files[file][first + 1].astype(np.uint64) << 32


def reader(operand, kind, select=None):
    """waves -> the operand's value. `select(waves, bits)` comes between the register and the modifiers."""
    if kind == "scc":
        return lambda waves: waves.scc
    if kind == "ovfl":
        return lambda waves: waves.fp16_overflow
    if kind == "mask":
        first = register_operand(operand, 2).first
        return lambda waves: unpack_mask(*waves.files["s"][first : first + 2])
    dtype = TYPES[kind]
    negate = bool(re.match(r"-[^\d]|neg\(", operand))
    operand = re.sub(r"^-|^neg\(|\)$", "", operand) if negate else operand
    absolute = operand.startswith("|")
    if (negate or absolute) and dtype.kind != "f":
        raise Unsupported("a float modifier on an integer operand")
    raw, sign = raw_reader(operand.strip("|"), dtype), 1 << (8 * dtype.itemsize - 1)

    def read(waves):
        bits = raw(waves)
        if select:
            bits = select(waves, bits)
        if dtype.itemsize == 2:
            bits = bits.astype(np.uint16)
        if absolute:
            bits = bits & (sign - 1)
        if negate:
            bits = bits ^ sign
        return bits.view(dtype)

    return read


def to_bits(waves, value, kind):
    """A result rounded or wrapped to its type, as 32 or 64 bits."""
    dtype = TYPES[kind]
    value = floats.round_to_half(value, waves.fp16_overflow) if kind == "f16" else value.astype(dtype, copy=False)
    bits = value.view(f"u{dtype.itemsize}")
    return bits.astype(np.uint32) if dtype.itemsize == 2 else bits


def writer(operand, kind, merge=None):
    """(waves, value, where) -> None. `merge(old, bits)` places a narrow result in the register."""
    if kind == "scc":
        return lambda waves, value, where: np.copyto(waves.scc, value, where=waves.scalar_where)
    to = register_operand(operand, 2 if kind == "mask" or TYPES[kind].itemsize == 8 else 1)

    def write_mask(waves, value, where):
        enabled = np.broadcast_to(value, (waves.count, LANES)) & waves.lanes  # the other lanes' bits become 0
        words = np.packbits(enabled, axis=1, bitorder="little").view(np.uint32)
        waves.write(to, (words[:, :1], words[:, 1:]))

    def write(waves, value, where):
        bits = to_bits(waves, value, kind)
        if merge:
            bits = merge(waves.files[to.file][to.first], bits)
        words = (bits,) if to.count == 1 else (bits.astype(np.uint32), (bits >> 32).astype(np.uint32))
        waves.write(to, words, where)

    return write_mask if kind == "mask" else write


def assemble(function, readers, writers, enabled=None):
    """The step that an instruction takes. `enabled(waves)` narrows the lanes that it writes."""

    def step(waves):
        results = function(*[read(waves) for read in readers])
        where = enabled and enabled(waves)
        if len(writers) == 1:
            writers[0](waves, results, where)
        else:
            # Copied, since one result may be a view of the register that another goes to.
            for write, result in zip(writers, [result.copy() for result in results], strict=True):
                write(waves, result, where)

    return step
