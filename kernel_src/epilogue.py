"""The end of every GEMM: out = acc * x_scale * weight_scale + bias.

Loading and storing are apart, so that a kernel can hide the loads behind its main loop. An absent scale
or bias is a null pointer. A bias with a row stride is a matrix to add, and may be `out` itself.
"""

import triton
import triton.language as tl

from .abi import BF16, FP16, FP32


@triton.jit
def load_scale(scale: tl.tensor, index: tl.tensor, inside: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """fp32 scales, or 1 for a null pointer."""
    at = scale.to(tl.pointer_type(tl.float32)) + index
    inside &= scale.to(tl.int64) != 0
    if T.backend == "cuda":
        # ptxas moves a plain load down to its use, where its latency adds to the kernel's. A relaxed one stays put.
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.f32 $0, 1.0; @p ld.relaxed.cta.global.f32 $0, [$1]; }",
            "=&f,l,r",
            [at, inside.to(tl.int32)],
            dtype=tl.float32,
            is_pure=False,
            pack=1,
        )
    else:
        return tl.load(at, inside, 1.0)


@triton.jit
def load_terms(
    row: tl.tensor,
    column: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    x_scale: tl.tensor,
    x_scale_stride: tl.tensor,
    weight_scale: tl.tensor,
    weight_scale_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    bias_kind: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    """Start loading the scales and the bias of the outputs at (`row`, `column`); nothing here waits for them."""
    x_scales = load_scale(x_scale, row * x_scale_stride, row < m, T)
    weight_scales = load_scale(weight_scale, column * weight_scale_stride, column < n, T)
    at = row * bias_stride + column
    inside = (row < m) & (column < n)
    bias16, bias32 = (at * 0).to(tl.uint16), (at * 0).to(tl.float32)
    if bias_kind == FP32:
        bias32 = tl.load(bias.to(tl.pointer_type(tl.float32)) + at, inside)
    elif bias_kind != 0:
        bias16 = tl.load(bias.to(tl.pointer_type(tl.uint16)) + at, inside)
    return x_scales, weight_scales, bias16, bias32


@triton.jit
def store_result(
    acc: tl.tensor,
    terms: tl.tuple,
    bias_kind: tl.tensor,
    out: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    out_kind: tl.tensor,
) -> None:
    x_scale, weight_scale, bias16, bias32 = terms
    as_fp16 = bias16.to(tl.float16, bitcast=True).to(tl.float32)
    as_bf16 = bias16.to(tl.bfloat16, bitcast=True).to(tl.float32)
    y = acc * x_scale * weight_scale + (tl.where(bias_kind == FP16, as_fp16, as_bf16) + bias32)
    if out_kind == BF16:
        tl.store(out.to(tl.pointer_type(tl.bfloat16)) + at, y.to(tl.bfloat16), inside)
    elif out_kind == FP16:
        tl.store(out.to(tl.pointer_type(tl.float16)) + at, y.to(tl.float16), inside)
    else:
        tl.store(out.to(tl.pointer_type(tl.float32)) + at, y, inside)
