"""The end of every GEMM: out = acc * x_scale * weight_scale + bias, or out += multiplier * that.

Loading and storing are separate steps, so that a kernel can hide the loads behind its main loop.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..abi import BF16, FP16


class Epilogue(NamedTuple):
    out: gl.tensor
    out_stride: gl.tensor
    out_kind: gl.tensor
    accumulate: gl.tuple  # whether to, and the multiplier
    bias: gl.tensor
    bias_kind: gl.tensor  # 0 for none
    x_scales: gl.tuple  # a ScalePointer, or () where there are none to apply
    weight_scales: gl.tuple
    end_m: gl.tensor  # where this block's rows and columns end
    end_n: gl.tensor
    bias_stride: gl.tuple  # one number, from row to row; or () where all rows have the same bias


@gluon.jit
def load_terms(e: gl.tuple, row: gl.tensor, column: gl.tensor, SCALED: gl.constexpr, ARCH: gl.constexpr) -> gl.tuple:
    """Start loading the scales and the bias of the outputs at (`row`, `column`); nothing here waits for them."""
    inside = column < e.end_n
    x_scale, weight_scale = 1.0, 1.0
    if SCALED:
        if len(e.x_scales) > 0:
            x_scale = ARCH.load_scale(e.x_scales.pointer, row * e.x_scales.stride, row < e.end_m)
        weight_scale = ARCH.load_scale(e.weight_scales.pointer, column * e.weight_scales.stride, inside)
    if len(e.bias_stride) > 0:
        column, inside = column + row * e.bias_stride[0], inside & (row < e.end_m)
    as16, as32 = e.bias.to(gl.pointer_type(gl.uint16)) + column, e.bias.to(gl.pointer_type(gl.float32)) + column
    bias16, bias32 = ARCH.load_bias(as16, as32, e.bias_kind, column, inside)
    return x_scale, weight_scale, bias16, bias32


@gluon.jit
def _store(e: gl.tuple, y: gl.tensor, row: gl.tensor, column: gl.tensor, DTYPE: gl.constexpr) -> None:
    at = e.out.to(gl.pointer_type(DTYPE)) + column + row * e.out_stride
    inside = (row < e.end_m) & (column < e.end_n)
    if e.accumulate[0] != 0:
        y = y * e.accumulate[1] + gl.load(at, inside).to(gl.float32)
    gl.store(at, y.to(DTYPE), inside)


@gluon.jit
def apply_terms(e: gl.tuple, acc: gl.tensor, terms: gl.tuple) -> gl.tensor:
    x_scale, weight_scale, bias16, bias32 = terms
    as_fp16 = bias16.to(gl.float16, bitcast=True).to(gl.float32)
    as_bf16 = bias16.to(gl.bfloat16, bitcast=True).to(gl.float32)
    return acc * x_scale * weight_scale + (gl.where(e.bias_kind == FP16, as_fp16, as_bf16) + bias32)


@gluon.jit
def store_result(e: gl.tuple, y: gl.tensor, row: gl.tensor, column: gl.tensor) -> None:
    if e.out_kind == BF16:
        _store(e, y, row, column, gl.bfloat16)
    elif e.out_kind == FP16:
        _store(e, y, row, column, gl.float16)
    else:
        _store(e, y, row, column, gl.float32)
