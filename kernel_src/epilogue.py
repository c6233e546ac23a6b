"""The end of every GEMM: out = acc * x_scale * weight_scale + bias, or out += that.

Loading and storing are apart, so that a kernel can hide the loads behind its main loop.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .abi import BF16, FP16, FP32
from .scales import load_scale


class Epilogue(NamedTuple):
    out: tl.tensor
    out_stride: tl.tensor
    out_kind: tl.tensor
    accumulate: tl.tensor
    bias: tl.tensor
    bias_kind: tl.tensor  # 0 for none
    x_scales: tl.tuple  # Scales, or () where there are none to apply
    weight_scales: tl.tuple
    end_m: tl.tensor  # where this block's rows and columns end
    end_n: tl.tensor
    bias_stride: tl.tuple  # one number, from row to row; or () where all rows have the same bias


@triton.jit
def load_terms(e: tl.tuple, row: tl.tensor, column: tl.tensor, SCALED: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """Start loading the scales and the bias of the outputs at (`row`, `column`); nothing here waits for them."""
    inside = column < e.end_n
    x_scale, weight_scale = 1.0, 1.0
    if SCALED:
        if len(e.x_scales) > 0:
            x_scale = load_scale(e.x_scales.pointer, row * e.x_scales.stride, row < e.end_m, T)
        weight_scale = load_scale(e.weight_scales.pointer, column * e.weight_scales.stride, inside, T)
    if len(e.bias_stride) > 0:
        column, inside = column + row * e.bias_stride[0], inside & (row < e.end_m)
    as16, as32 = e.bias.to(tl.pointer_type(tl.uint16)) + column, e.bias.to(tl.pointer_type(tl.float32)) + column
    if T.backend == "hip":
        # After an `if`, LLVM would wait for all the weights in flight.
        bias32 = tl.load(as32, inside & (e.bias_kind == FP32), 0.0)
        bias16 = tl.load(as16, inside & ((e.bias_kind == FP16) | (e.bias_kind == BF16)), 0)
    else:
        # Without an `if`, ptxas would move the loads down to their use.
        bias16, bias32 = (column * 0).to(tl.uint16), (column * 0).to(tl.float32)
        if e.bias_kind == FP32:
            bias32 = tl.load(as32, inside)
        elif e.bias_kind != 0:
            bias16 = tl.load(as16, inside)
    return x_scale, weight_scale, bias16, bias32


@triton.jit
def _store(e: tl.tuple, y: tl.tensor, row: tl.tensor, column: tl.tensor, DTYPE: tl.constexpr) -> None:
    at = e.out.to(tl.pointer_type(DTYPE)) + column + row * e.out_stride
    inside = (row < e.end_m) & (column < e.end_n)
    if e.accumulate != 0:
        y += tl.load(at, inside).to(tl.float32)
    tl.store(at, y.to(DTYPE), inside)


@triton.jit
def apply_terms(e: tl.tuple, acc: tl.tensor, terms: tl.tuple) -> tl.tensor:
    x_scale, weight_scale, bias16, bias32 = terms
    as_fp16 = bias16.to(tl.float16, bitcast=True).to(tl.float32)
    as_bf16 = bias16.to(tl.bfloat16, bitcast=True).to(tl.float32)
    return acc * x_scale * weight_scale + (tl.where(e.bias_kind == FP16, as_fp16, as_bf16) + bias32)


@triton.jit
def store_result(e: tl.tuple, y: tl.tensor, row: tl.tensor, column: tl.tensor) -> None:
    if e.out_kind == BF16:
        _store(e, y, row, column, tl.bfloat16)
    elif e.out_kind == FP16:
        _store(e, y, row, column, tl.float16)
    else:
        _store(e, y, row, column, tl.float32)
