"""SwiGLU's activation, for the row kernel and the GEMM's epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def _reciprocal(value: gl.tensor, T: gl.constexpr) -> gl.tensor:
    """1 / value to a few ulps, for a tenth of the instructions of a division."""
    if T.backend == "cuda":
        return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [value], gl.float32, True, 1)
    else:
        root = gl.rsqrt(value)  # the only approximate reciprocal that Triton reaches on AMD; value is positive
        return root * root


@gluon.jit
def silu(gate: gl.tensor, T: gl.constexpr) -> gl.tensor:
    return gate * _reciprocal(1.0 + gl.exp2(gate * -1.4426950408889634), T)
