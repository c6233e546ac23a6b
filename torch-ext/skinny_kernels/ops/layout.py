"""How kernels see tensors: as rows of adjacent elements, one stride apart."""

from collections.abc import Sequence

import torch
from torch import Tensor

KERNEL_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float8_e4m3fn: "fp8", torch.float8_e4m3fnuz: "fp8"}


def single_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The step that walks all these dimensions in order: 0 for one element, None if there is no such step."""
    step, span = None, 1
    # The stride of a dimension of size 1 means nothing, and `is_contiguous()` ignores it too.
    for size, stride in reversed([pair for pair in zip(shape, strides, strict=True) if pair[0] != 1]):
        if step is None:
            step = stride
        elif stride != step * span:
            return None
        span *= size
    return step or 0


def row_stride(tensor: Tensor | None) -> int | None:
    """Elements from one row to the next, or None if the tensor must be copied to have such a stride."""
    if tensor is None:
        return 0
    if tensor.stride(-1) != 1 and tensor.shape[-1] != 1:
        return None
    return single_stride(tensor.shape[:-1], tensor.stride()[:-1])


def scale_stride(scale: Tensor | None) -> int | None:
    """Like `row_stride`, for one scale or a scale per row. Kernels index scales with 32 bits."""
    if scale is None:
        return 0
    stride = single_stride(scale.shape, scale.stride())
    return None if stride is None or stride * scale.numel() >= 2**31 else stride


def rows_aligned(tensor: Tensor | None) -> bool:
    """Whether every row starts and ends on a multiple of 16 bytes."""
    if tensor is None:
        return True
    stride, size = row_stride(tensor), tensor.element_size()
    return stride is not None and not (tensor.data_ptr() | stride * size | tensor.shape[-1] * size) & 15


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def per_row(scale: Tensor, rows: Sequence[int]) -> Tensor:
    """A checked scale, shaped to broadcast against (*rows, width)."""
    return scale.reshape(1) if scale.numel() == 1 else scale.reshape(*rows, 1)


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Every output and workspace that a kernel writes comes from here, and so from torch's allocator."""
    return like.new_empty(shape, dtype=dtype)
