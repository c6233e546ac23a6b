"""MFMA and sparse MFMA, D = A @ B + C, on one square block.

With `size` rows, lane l holds row (of A) or column (of B) l % size, and run l // size of adjacent values along K.
It holds column l % size of D, whose rows go four to a lane, then across the runs of lanes, then to later registers.
Products are summed in fp64 and rounded once; hardware rounds on the way, in an order that AMD does not document.
"""

import functools

import ml_dtypes
import numpy as np

from . import floats
from .assembly import registers
from .faults import Fault, Unsupported
from .operands import reader, register_operand
from .waves import LANES

_CDNA3 = ("gfx942", "gfx950")
_SMALL_PAIRS = [(a, b) for a in ("fp8", "bf8") for b in ("fp8", "bf8")]
# The opcode with {} for its shape, the types of A and B, the depth at 16 rows (32 rows have half), and the targets.
_FAMILIES = [
    ("v_mfma_f32_{}f16", "f16", "f16", 16, ("gfx90a",)),
    ("v_mfma_f32_{}bf16_1k", "bf16", "bf16", 16, ("gfx90a",)),
    ("v_mfma_i32_{}i8", "i8", "i8", 16, ("gfx90a",)),
    ("v_mfma_i32_{}_i8", "i8", "i8", 32, _CDNA3),
    ("v_mfma_i32_{}_i8", "i8", "i8", 64, ("gfx950",)),
    *((f"v_mfma_f32_{{}}_{t}", t, t, 16, _CDNA3) for t in ("f16", "bf16")),
    *((f"v_mfma_f32_{{}}_{t}", t, t, 32, ("gfx950",)) for t in ("f16", "bf16")),
    *((f"v_mfma_f32_{{}}_{a}_{b}", a, b, 32, _CDNA3) for a, b in _SMALL_PAIRS),
    *((f"v_smfmac_f32_{{}}_{a}_{b}", a, b, 64, _CDNA3) for a, b in _SMALL_PAIRS),
]
_TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "i8": np.int8}


def _words(waves, operand):
    """(waves, lanes, registers)"""
    return waves.files[operand.file][operand.first : operand.first + operand.count].transpose(1, 2, 0)


def _input(operand, dtype, size, depth):
    """waves -> (waves, lanes, the lane's values along K)"""
    width = np.dtype(dtype).itemsize
    held, values = register_operand(operand, size * depth * width // (4 * LANES)), floats.values_of(dtype)
    return lambda waves: values.take(np.ascontiguousarray(_words(waves, held)).view(f"u{width}"))


def _places(values, indices, waves):
    """Where in its lane's run along K each value of a sparse A stands: two-bit indices put a pair among four places."""
    places = (indices[:, :, None] >> 2 * np.arange(values.shape[2], dtype=np.uint32) & 3).astype(np.intp)
    if (places[:, :, 0::2] >= places[:, :, 1::2])[waves.live].any():
        raise Fault("the two sparse indices of a group must ascend")
    return places + 4 * (np.arange(values.shape[2]) // 2)


def _rows(values, size):
    """(waves, lanes, k) -> (waves, size, K)"""
    return values.reshape(len(values), LANES // size, size, -1).transpose(0, 2, 1, 3).reshape(len(values), size, -1)


def _sparse_product(a, places, b, size):
    """Only the chosen values of B are multiplied, so a NaN among the others does not spread."""
    run = np.arange(LANES)[:, None] // size * b.shape[2]
    a, places, b = _rows(a, size), _rows(places + run, size), _rows(b, size).transpose(0, 2, 1)
    chosen = b[np.arange(len(b))[:, None, None], places]  # (waves, rows, K / 2, columns)
    return (a[:, :, None, :] @ chosen)[:, :, 0]


def _decode(line, a_type, b_type, size, depth, targets):
    if line.target not in targets:
        raise Unsupported(f"{line.target} has no {line.opcode}")
    destination, a, b, c = line.plain()
    sparse, result = "smfmac" in line.opcode, np.int32 if a_type == "i8" else np.float32
    a_dtype, b_dtype = (_TYPES.get(t) or floats.small_format(line.target, t) for t in (a_type, b_type))
    read_a, read_b = _input(a, a_dtype, size, depth // 2 if sparse else depth), _input(b, b_dtype, size, depth)
    to = register_operand(destination, size * size // LANES)
    if sparse:  # D accumulates in place, and the last operand holds the indices
        read_indices, index_shift, c = reader(c, "u32"), 16 * (line.number("abid") & 1), destination
    addend = register_operand(c, to.count) if registers(c) else None
    constant = None if addend else reader(c, "u32")

    def step(waves):
        if not waves.lanes[waves.live].all():
            raise Unsupported("a matrix instruction while some lanes are disabled")
        a, b = read_a(waves), read_b(waves)
        if sparse:
            product = _sparse_product(a, _places(a, read_indices(waves) >> index_shift, waves), b, size)
        else:
            product = _rows(a, size) @ _rows(b, size).transpose(0, 2, 1)
        held = product.reshape(waves.count, -1, LANES // size, 4, size).transpose(1, 3, 0, 2, 4)
        old = _words(waves, addend).transpose(2, 0, 1) if addend else constant(waves)
        total = held.reshape(to.count, waves.count, LANES) + old.view(result)
        total = (total.astype(np.int64) if result is np.int32 else total).astype(result)
        if waves.fp16_overflow.any() and (waves.fp16_overflow & waves.lanes & ~np.isfinite(total)).any():
            raise Unsupported("infinity or NaN from a matrix instruction under FP16_OVFL")
        waves.write(to, total.view(np.uint32))

    return step


DECODERS = {
    opcode.format(f"{size}x{size}x{depth * 16 // size}"): functools.partial(
        _decode, a_type=a, b_type=b, size=size, depth=depth * 16 // size, targets=targets
    )
    for opcode, a, b, depth, targets in _FAMILIES
    for size in (16, 32)
}
