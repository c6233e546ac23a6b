"""Floating-point rules: formats, rounding, NaN handling, and the steps of a division."""

import functools

import ml_dtypes
import numpy as np

from .faults import Unsupported

_SMALL = {
    ("gfx942", "fp8"): ml_dtypes.float8_e4m3fnuz,
    ("gfx942", "bf8"): ml_dtypes.float8_e5m2fnuz,
    ("gfx950", "fp8"): ml_dtypes.float8_e4m3fn,
    ("gfx950", "bf8"): ml_dtypes.float8_e5m2,
}
_TINY = 2.0**-126  # the least normal fp32


def small_format(target, name):
    """What the same opcode means by "fp8" or "bf8" depends on the target."""
    if (target, name) not in _SMALL:
        raise Unsupported(f"{target} has no {name}")
    return _SMALL[target, name]


@functools.cache
def values_of(dtype):
    """The value of every code of an 8-bit or 16-bit format."""
    size = np.dtype(dtype).itemsize
    with np.errstate(invalid="ignore"):
        return np.arange(256**size, dtype=f"u{size}").view(dtype).astype(np.float32).astype(np.float64)


def wide(a):
    return a.astype(np.float64)


def round_to_half(value, saturate):
    """To nearest even. Under FP16_OVFL a finite value stays finite, and an infinite one infinite."""
    rounded = value.astype(np.float16)
    if saturate.any():
        overflowed = saturate & np.isinf(rounded) & np.isfinite(value)
        rounded = np.where(overflowed, np.copysign(np.float16(65504), rounded), rounded)
    return rounded


def round_to_small(value, dtype, saturate):
    """FP8 codes, to nearest even. Under FP16_OVFL infinity saturates too; without it, overflow gives NaN."""
    most = np.float32(ml_dtypes.finfo(dtype).max)
    return np.where(saturate, np.clip(value, -most, most), value).astype(dtype).view(np.uint8).astype(np.uint32)


def fma(a, b, c):
    """a * b + c in fp64, rounded to odd, so that the later rounding to fp32 or fp16 is the only one that counts."""
    product, c = wide(a) * wide(b), wide(c)
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    inexact = np.abs(error) > 0
    if inexact.any():
        bits = total.view(np.int64)
        toward_zero = bits - (inexact & ((error < 0) != (total < 0)))
        total = (toward_zero | inexact).view(np.float64)
    return total


def _bits(a):
    return a.view(f"u{a.itemsize}")


def _pick(a, b, larger):
    """IEEE mode: a quiet NaN loses, a signalling one wins, and -0 is less than +0."""
    if a.itemsize == 2:
        x, y = (values_of(np.float16)[_bits(v)] for v in (a, b))  # numpy compares fp16 slowly
    else:
        x, y = a, b
    first = (x > y) if larger else (x < y)
    result = np.where(first | ((x == y) & (np.signbit(x) != larger)) | (y != y), a, b)
    quiet = 1 << (np.finfo(a.dtype).nmant - 1)
    for bits, value in ((_bits(b), y), (_bits(a), x)):
        if (nan := value != value).any():
            result = np.where(nan & (bits & quiet == 0), (bits | quiet).view(a.dtype), result)
    return result


maximum = functools.partial(_pick, larger=True)
minimum = functools.partial(_pick, larger=False)


def or_nan(function, a, b):
    return np.where(np.isnan(a) | np.isnan(b), np.float32("nan"), function(a, b))


def median(a, b, c):
    middle = maximum(minimum(a, b), minimum(maximum(a, b), c))
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(c), minimum(minimum(a, b), c), middle)


def _flush(a):
    return np.where(np.abs(a) < _TINY, np.copysign(0, a), a)


def transcendental(function):
    """These fp32 instructions flush denormals both ways. They are exact here, and good to one ulp on hardware."""
    return lambda a: _flush(function(wide(_flush(a))).astype(np.float32))


def to_integer(a, dtype):
    """Truncates and saturates; NaN gives 0."""
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(wide(a)), limits.min, limits.max).astype(dtype)


def in_class(a, classes):
    """Bits 0-9 of `classes`: signalling NaN, quiet NaN, then -inf, -normal, -denormal, -0, and those mirrored."""
    info, size = np.finfo(a.dtype), np.abs(a)
    rank = (size > 0).astype(np.uint32) + (size >= info.smallest_normal) + np.isinf(a)
    index = np.where(np.isnan(a), _bits(a) >> (info.nmant - 1) & 1, np.where(np.signbit(a), 5 - rank, 6 + rank))
    return classes >> index & 1 != 0


def exponent(a):
    return (a.view(np.uint32) >> 23 & 0xFF).astype(np.int32)


def div_scale(value, denominator, numerator):
    """`value`, which is one of the other two, moved away from the denormals; and whether the quotient moved."""
    d, n = wide(denominator), wide(numerator)
    up, down = value * np.float32(2.0**64), value * np.float32(2.0**-64)
    tiny_reciprocal, tiny_quotient = np.abs(1 / d) < _TINY, np.abs(n / d) < _TINY
    is_denominator = value == denominator
    cases = (
        ((d == 0) | (n == 0), np.float32("nan"), False),
        (exponent(numerator) - exponent(denominator) >= 96, np.where(is_denominator, up, value), True),
        (np.abs(d) < _TINY, up, False),
        # The manual scales this denominator up, which would overflow it. Only down gives IEEE's quotient.
        (tiny_reciprocal & tiny_quotient, np.where(is_denominator, down, value), True),
        (tiny_reciprocal, down, False),
        (tiny_quotient, np.where(value == numerator, up, value), True),
        (exponent(numerator) <= 23, up, False),
    )
    conditions, values, moved = zip(*cases, strict=True)
    return np.select(conditions, values, value), np.select(conditions, moved, False)


def div_fmas(a, b, c, moved):
    """The manual gives one factor, 2**32. What undoes `div_scale` is 2**64 for a large quotient, else 2**-64."""
    return fma(a, b, c) * np.where(moved, np.where(exponent(c) > 127, 2.0**64, 2.0**-64), 1.0)


def div_fixup(quotient, denominator, numerator):
    special = ~np.isfinite(denominator) | ~np.isfinite(numerator) | (denominator == 0) | (numerator == 0)
    gap = exponent(numerator) - exponent(denominator)
    # Where the steps before overflowed, they leave NaN, and the quotient is infinite.
    size = np.select([gap < -150, np.isnan(quotient)], [np.float32(0), np.float32("inf")], np.abs(quotient))
    signed = np.where(np.signbit(denominator) != np.signbit(numerator), -size, size)
    return np.where(special, numerator / denominator, signed)
