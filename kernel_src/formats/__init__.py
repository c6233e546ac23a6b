"""The weight formats. Each has a codec, which tells the GEMM's loops how to load and multiply a step of weights.

`base.WeightCodec` lists what a codec supplies. A new format is a subclass in a file of its own, and a row below.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arch import Arch
from .base import WeightCodec
from .dense import DenseCodec
from .float4 import Float4Codec
from .fp8 import Fp8Codec
from .integer import IntegerCodec

# By a variant's WEIGHT.
_CODECS: dict[str, type[WeightCodec]] = {
    "bf16": DenseCodec,
    "fp16": DenseCodec,
    "fp8": Fp8Codec,
    "mxfp4": Float4Codec,
    "nvfp4": Float4Codec,
    **{f"int{bits}": IntegerCodec for bits in range(1, 9)},
}


@gluon.constexpr_function
def codec_for(arch: Arch, weight: str, x_dtype: gl.dtype, group: int) -> WeightCodec:
    return _CODECS[weight](arch, weight, x_dtype, group)
