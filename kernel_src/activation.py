"""The activations of gated MLPs, for the row kernel and the GEMM's epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

LOG2_E = gl.constexpr(1.4426950408889634)


@gluon.jit
def sigmoid(x: gl.tensor, ARCH: gl.constexpr) -> gl.tensor:
    return ARCH.reciprocal(1.0 + gl.exp2(x * -LOG2_E))


@gluon.jit
def silu(gate: gl.tensor, ARCH: gl.constexpr) -> gl.tensor:
    return gate * sigmoid(gate, ARCH)


@gluon.jit
def silu_or_gelu(gate: gl.tensor, gelu: gl.tensor, ARCH: gl.constexpr, slope: gl.tensor = 1.0) -> gl.tensor:
    """GELU is the form with tanh, which is a sigmoid of twice the argument. `slope` is that of SiLU's sigmoid."""
    cubic = gate * (1.5957691216057308 + 0.07135481627260025 * gate * gate)
    return gate * sigmoid(gl.where(gelu != 0, cubic, gate * slope), ARCH)
