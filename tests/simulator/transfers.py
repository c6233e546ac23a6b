"""Loads and stores: scalar, global, buffer and LDS."""

import functools
from typing import NamedTuple

import numpy as np

from .faults import Fault, Unsupported
from .operands import reader, register_operand
from .waves import LANES

_CACHE_POLICY = ("glc", "slc", "nt", "sc0", "sc1")  # there are no caches here


class Shape(NamedTuple):
    size: int  # bytes a lane
    signed: bool = False
    high: bool = False  # a store from the register's upper half

    @property
    def registers(self):
        return max(1, self.size // 4)


_DWORDS = {"dword": Shape(4), "dwordx2": Shape(8), "dwordx3": Shape(12), "dwordx4": Shape(16)}
_LOADS = {"ubyte": Shape(1), "sbyte": Shape(1, True), "ushort": Shape(2), "sshort": Shape(2, True), **_DWORDS}
_STORES = {"byte": Shape(1), "short": Shape(2), **_DWORDS}
_STORES |= {f"{name}_d16_hi": _STORES[name]._replace(high=True) for name in ("byte", "short")}
_LDS_WORDS = {f"b{8 * size}": Shape(size) for size in (4, 8, 12, 16)}
_LDS_READS = {"u8": Shape(1), "i8": Shape(1, True), "u16": Shape(2), "i16": Shape(2, True), **_LDS_WORDS}
_LDS_WRITES = {"b8": Shape(1), "b16": Shape(2), **_LDS_WORDS}
_LDS_WRITES |= {f"{name}_d16_hi": _LDS_WRITES[name]._replace(high=True) for name in ("b8", "b16")}


def _words(lanes, shape, read):
    """(registers, waves, lanes) from `read()`, which gives the bytes of these lanes. The others get 0."""
    words = np.zeros((shape.registers, *lanes.shape), np.uint32)
    if lanes.any():
        data = read().view(f"{'i' if shape.signed else 'u'}{min(shape.size, 4)}").astype(np.uint32, copy=False)
        for register, column in zip(words, data.T, strict=True):
            register[lanes] = column
    return words


def _bytes(waves, lanes, shape, source):
    registers = waves.files[source.file][source.first : source.first + source.count]
    words = np.stack([register[lanes] for register in registers], axis=1)
    return words.view(np.uint8)[:, 2 * shape.high :][:, : shape.size]


def _global_address(line, vector, scalar):
    offset = np.uint64(line.number("offset") % 2**64)
    if scalar == "off":
        whole = reader(vector, "u64")
        return lambda waves: (whole(waves) + offset, waves.lanes)
    part, base = reader(vector, "u32"), reader(scalar, "u64")
    return lambda waves: (base(waves) + part(waves) + offset, waves.lanes)


def _buffer_address(line, size, vector, descriptor, scalar):
    """A raw buffer. Lanes past its end load 0 and store nothing, which is how compilers mask them."""
    first, offset, read_scalar = register_operand(descriptor, 4).first, line.number("offset"), reader(scalar, "u32")
    read_vector = reader(vector if line.flag("offen") else "0", "u32")

    def address(waves):
        low, high, length, _ = waves.files["s"][first : first + 4].astype(np.uint64)
        if (high >> 16)[waves.live].any():
            raise Unsupported("a buffer with a stride")
        at = np.broadcast_to(read_vector(waves) + np.uint32(offset), (waves.count, LANES)).astype(np.uint64)
        inside = at + read_scalar(waves) + size <= length
        if (waves.lanes & ~inside & (at < length)).any():
            raise Unsupported("an access at the very end of a buffer")
        return (high << 32 | low) + read_scalar(waves) + at, waves.lanes & inside

    return address


def _vector_memory(line, shape, load):
    operands = line.plain()
    for name in _CACHE_POLICY:
        line.take(name)
    if line.opcode.startswith("buffer"):
        data, address = operands[0], _buffer_address(line, shape.size, *operands[1:])
    else:
        data, vector = operands[:2] if load else operands[1::-1]
        address = _global_address(line, vector, operands[2])
    data = register_operand(data, shape.registers)

    def load_step(waves):
        at, lanes = address(waves)
        waves.write(data, _words(lanes, shape, lambda: waves.memory.read(at, lanes, shape.size)))
        waves.issue("global", data.names())

    def store_step(waves):
        at, lanes = address(waves)
        if lanes.any():
            waves.memory.write(at, lanes, _bytes(waves, lanes, shape, data))
        waves.issue("global")

    return load_step if load else store_step


def _scalar_load(line, count):
    destination, base, offset = line.plain()
    to, base, offset = register_operand(destination, count), reader(base, "u64"), reader(offset, "u32")
    more, shape = np.uint64(line.number("offset")), Shape(4 * count)

    def step(waves):
        at, live = base(waves) + offset(waves) + more, waves.live[:, None]
        if (at[live] & 3).any():
            raise Fault("a scalar load from an address that is not a multiple of 4")
        waves.write(to, _words(live, shape, lambda: waves.memory.read(at, live, shape.size)))
        waves.issue("scalar", to.names())

    return step


def _lds_offsets(line, shape, stride):
    """One offset in bytes, or two that count elements of `stride` times their size."""
    if not stride:
        return [line.number("offset")]
    return [line.number(name) * shape.size * stride for name in ("offset0", "offset1")]


def _lds_read(line, shape, stride=0):
    destination, address = line.plain()
    offsets, address = _lds_offsets(line, shape, stride), reader(address, "u32")
    to = register_operand(destination, shape.registers * len(offsets))

    def step(waves):
        lanes, words = waves.lanes, []
        wave, at = np.nonzero(lanes)[0], address(waves)[lanes]
        for offset in offsets:
            words.extend(_words(lanes, shape, functools.partial(waves.lds.read, wave, at + offset, shape.size)))
        waves.write(to, words)
        waves.issue("lds", to.names())

    return step


def _lds_write(line, shape, stride=0):
    address, *sources = line.plain()
    offsets, address = _lds_offsets(line, shape, stride), reader(address, "u32")
    sources = [register_operand(source, shape.registers) for source in sources]

    def step(waves):
        lanes = waves.lanes
        if lanes.any():
            wave, at = np.nonzero(lanes)[0], address(waves)[lanes]
            for source, offset in zip(sources, offsets, strict=True):
                waves.lds.write(wave, at + offset, _bytes(waves, lanes, shape, source))
        waves.issue("lds")
        np.copyto(waves.last_lds_write, waves.queues["lds"].issued, where=lanes.any(axis=1))

    return step


DECODERS = {
    **{f"s_load_dword{f'x{n}' if n > 1 else ''}": functools.partial(_scalar_load, count=n) for n in (1, 2, 4, 8, 16)},
    **{
        f"{space}_{verb}_{name}": functools.partial(_vector_memory, shape=shape, load=verb == "load")
        for space in ("global", "buffer")
        for verb, shapes in (("load", _LOADS), ("store", _STORES))
        for name, shape in shapes.items()
    },
}
for verb, decoder, shapes in (("read", _lds_read, _LDS_READS), ("write", _lds_write, _LDS_WRITES)):
    DECODERS |= {f"ds_{verb}_{name}": functools.partial(decoder, shape=shape) for name, shape in shapes.items()}
    DECODERS |= {
        f"ds_{verb}{form}_{name}": functools.partial(decoder, shape=shapes[name], stride=stride)
        for form, stride in (("2", 1), ("2st64", 64))
        for name in ("b32", "b64")
    }
