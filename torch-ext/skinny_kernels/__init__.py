"""Prebuilt GPU kernels for LLM decoding. Needs torch alone: nothing is compiled or tuned at run time."""

from . import layers
from ._version import __version__
from .formats import QuantizedWeight
from .models.accelerate import accelerate, restore
from .models.checkpoints.load import load
from .models.matching import tag_layers
from .ops.attention.op import decode_attention
from .ops.bitserial.dense import bitserial_dense
from .ops.bitserial.pack import bitpack
from .ops.compat import residual_rms, skinny_gemm, swiglu
from .ops.delta import gated_delta_step
from .ops.experts.op import experts
from .ops.experts.route import route
from .ops.linear import linear
from .ops.quantize_weight import quantize_weight
from .ops.rows.activation import silu_mul, silu_mul_fp8
from .ops.rows.norm import rms_norm, rms_norm_fp8
from .ops.rows.quantize import quantize_fp8
from .runtime.devices import fp8_dtype
from .runtime.paths import record_paths
from .tools.checking import check
from .tools.tuning import tune

__all__ = [
    "QuantizedWeight",
    "__version__",
    "accelerate",
    "bitpack",
    "bitserial_dense",
    "check",
    "decode_attention",
    "experts",
    "fp8_dtype",
    "gated_delta_step",
    "layers",
    "linear",
    "load",
    "quantize_fp8",
    "quantize_weight",
    "record_paths",
    "residual_rms",
    "restore",
    "rms_norm",
    "rms_norm_fp8",
    "route",
    "silu_mul",
    "silu_mul_fp8",
    "skinny_gemm",
    "swiglu",
    "tag_layers",
    "tune",
]
