"""Loading the fp32 scales of FP8 tensors."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon.language.amd.cdna3 import buffer_load


class Scales(NamedTuple):
    """Element (row, k) has the scale pointer[(row >> shift) * stride + k // 128 * k_stride]; 1 if that is null."""

    pointer: tl.tensor
    stride: tl.tensor
    k_stride: tl.tensor
    shift: tl.tensor


@triton.jit
def load_scale(scale: tl.tensor, index: tl.tensor, inside: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """scale[index], or 1 outside the tensor and for a null pointer."""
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
def _index(scales: tl.tuple, row: tl.tensor, k: tl.tensor) -> tl.tensor:
    return (row >> scales.shift) * scales.stride + (k >> 7) * scales.k_stride


@triton.jit
def scale_address(scales: tl.tuple, row: tl.tensor, k: tl.tensor) -> tl.tensor:
    return scales.pointer.to(tl.pointer_type(tl.float32)) + _index(scales, row, k)


@triton.jit
def load_block_scale(scales: tl.tuple, row: tl.tensor, k: tl.tensor, inside: tl.tensor, T: tl.constexpr) -> tl.tensor:
    if T.backend == "hip":
        # No branch, so the loads in flight stay so. Outside it gives 0, and the pointer must not be null.
        return buffer_load(scales.pointer.to(tl.pointer_type(tl.float32)), _index(scales, row, k), inside)
    else:
        return load_scale(scales.pointer, _index(scales, row, k), inside, T)
