"""An entry is a value and its token in one int64. The greatest entry is `torch.argmax`: the first maximum, or NaN."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

NO_ENTRY = gl.constexpr(-(2**63))
_MAGNITUDE = gl.constexpr(0x7FFFFFFF)


@gluon.jit
def rank_of(value: gl.tensor) -> gl.tensor:
    """An int32 in the order of the fp32 values, with NaN above all."""
    bits = value.to(gl.int32, bitcast=True)
    rank = gl.where(bits < 0, -(bits & _MAGNITUDE), bits)  # both zeros get 0
    return gl.where(value != value, _MAGNITUDE, rank)


@gluon.jit
def entry_of(value: gl.tensor, token: gl.tensor) -> gl.tensor:
    return rank_of(value).to(gl.int64) << 32 | (~token).to(gl.uint32, bitcast=True).to(gl.int64)


@gluon.jit
def token_of(entry: gl.tensor) -> gl.tensor:
    return ~entry.to(gl.int32)


@gluon.jit
def value_of(entry: gl.tensor) -> gl.tensor:
    """Right only for a value that is not negative."""
    return (entry >> 32).to(gl.int32).to(gl.float32, bitcast=True)
