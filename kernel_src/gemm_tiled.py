"""GEMM for more rows, through shared memory, and the kernel that ends a split-K GEMM."""

import triton
import triton.language as tl

from . import abi
from .epilogue import load_terms, store_result
from .hopper import prefetch_rows, release_next_kernel, wait_for_earlier_kernels


@triton.jit
def gemm_tiled(
    x: abi.Pointer16,
    weight: abi.Pointer16,
    out: abi.Pointer,
    bias: abi.Pointer,
    x_scale: abi.Pointer,
    weight_scale: abi.Pointer,
    x_stride: abi.Long16x,
    weight_stride: abi.Long16x,
    out_stride: abi.Long,
    bias_stride: abi.Long,
    m: abi.Int,
    n: abi.Int,
    k_bytes: abi.Int16x,
    split_bytes: abi.Int16x,
    prefetch_bytes: abi.Int16x,
    x_scale_stride: abi.Int,
    weight_scale_stride: abi.Int,
    bias_kind: abi.Int,
    out_kind: abi.Int,
    static_weight: abi.Int,
    T: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP_BYTES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Computes what `gemm_direct` does, from the same arguments. Before the wait it only prefetches."""
    release_next_kernel(T)
    SHIFT: tl.constexpr = 0 if DTYPE.is_fp8() else 1
    STEP: tl.constexpr = STEP_BYTES >> SHIFT
    first_n = tl.program_id(0) * BLOCK_N
    start = tl.program_id(2) * split_bytes
    size = tl.minimum(split_bytes, k_bytes - start)
    weight += start
    rows = tl.minimum(BLOCK_N, n - first_n)
    prefetch_rows(weight + first_n * weight_stride, weight_stride, rows, tl.minimum(size, prefetch_bytes), T)

    column = first_n + tl.arange(0, BLOCK_N)[:, None]
    row = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    k = tl.arange(0, STEP)
    w_at = weight.to(tl.pointer_type(DTYPE)) + tl.minimum(column, n - 1) * (weight_stride >> SHIFT) + k[None, :]
    x_at = (x + start).to(tl.pointer_type(DTYPE)) + row * (x_stride >> SHIFT) + k[:, None]
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    wait_for_earlier_kernels(T)
    for at in tl.range(0, size >> SHIFT, STEP, num_stages=DEPTH):
        left = (size >> SHIFT) - at
        w = tl.load(w_at + at, k[None, :] < left, 0.0, cache_modifier=".cg")
        a = tl.load(x_at + at, (k[:, None] < left) & (row < m), 0.0)
        # The weight is the left operand, whose 64 rows Hopper's instruction needs. Its FP8 form keeps only
        # some 14 bits of a sum, so each 128 products are added to an fp32 accumulator outside it.
        acc = tl.dot(w, a, acc, max_num_imprecise_acc=128 if DTYPE.is_fp8() else None)

    inside = (row < m) & (column < n)
    terms = load_terms(
        row, column, m, n, x_scale, x_scale_stride, weight_scale, weight_scale_stride, bias, bias_stride, bias_kind, T
    )
    store_result(acc, terms, bias_kind, out, (tl.program_id(2) * m + row) * out_stride + column, inside, out_kind)


@triton.jit
def sum_splits(
    partials: abi.Pointer16,
    out: abi.Pointer,
    bias: abi.Pointer,
    x_scale: abi.Pointer,
    weight_scale: abi.Pointer,
    out_stride: abi.Long,
    bias_stride: abi.Long,
    m: abi.Int,
    n: abi.Int,
    splits: abi.Int,
    x_scale_stride: abi.Int,
    weight_scale_stride: abi.Int,
    bias_kind: abi.Int,
    out_kind: abi.Int,
    T: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out = the sum of fp32 partials (splits, m, n), in that order, scaled and biased. The grid is (N tiles, m)."""
    release_next_kernel(T)
    row = tl.program_id(1)
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = column < n
    at = partials.to(tl.pointer_type(tl.float32)) + row * n + column
    wait_for_earlier_kernels(T)
    terms = load_terms(
        row, column, m, n, x_scale, x_scale_stride, weight_scale, weight_scale_stride, bias, bias_stride, bias_kind, T
    )
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, splits, 8):
        for i in tl.static_range(8):  # unrolled, so that the loads overlap
            acc += tl.load(at + (first + i) * (m * n), inside & (first + i < splits), 0.0)
    store_result(acc, terms, bias_kind, out, row * out_stride + column, inside, out_kind)
