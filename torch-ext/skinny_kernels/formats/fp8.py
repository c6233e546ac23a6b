"""FP8 with fp32 scales, and the conversion between its two encodings, which changes no real value."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime import devices, layout
from ..runtime.checks import check_native_fp8, check_scale
from .base import Format, Matrix, Slices

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
NEGATIVE_ZERO = 0x80  # in e4m3fn. In e4m3fnuz this byte is NaN, and every other has half the value.
BLOCK = 128  # values along K, and rows of a weight, that share a block scale


def to_fnuz(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    data = weight.view(torch.uint8)
    return data.masked_fill(data == NEGATIVE_ZERO, 0).view(FNUZ), scale.float() * 2


def to_fn(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Exact, because nothing here makes an e4m3fnuz value above 224, whose byte would be NaN in e4m3fn."""
    return weight.view(FN), scale / 2


def to_native(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """In the format of the weight's device."""
    if weight.dtype == devices.fp8_dtype(weight.device):
        return weight, scale
    return to_fnuz(weight, scale) if weight.dtype == FN else to_fn(weight, scale)


def real_values(tensor: Tensor, scale: Tensor | None, dtype: torch.dtype, block_rows: int) -> Tensor:
    """Stored values times their scales. `block_rows` is how many rows share a block scale."""
    if scale is None:
        return tensor.to(dtype)
    if not layout.in_blocks(scale, tensor):
        return tensor.to(dtype) * layout.per_row(scale, tensor.shape[:-1])
    if block_rows > 1:
        scale = scale.repeat_interleave(block_rows, 0)[: tensor.shape[0]]
    return tensor.to(dtype) * scale.repeat_interleave(BLOCK, -1)[..., : tensor.shape[-1]]


def check_scale_of(name: str, tensor: Tensor, scale: Tensor | None, blocks: Sequence[int]) -> None:
    """`blocks` is the shape of block scales, less its last dimension."""
    if scale is None:
        raise ValueError(f"{name} is FP8, so {name}_scale is needed; pass the scale that it was quantised with")
    shape = *blocks, (tensor.shape[-1] + BLOCK - 1) // BLOCK
    check_scale(f"{name}_scale", scale, tensor.device, tensor.shape[:-1], shape)


class Fp8Format(Format):
    """One scale, one for each row, or one for each block. x in FP8 is read as this too, with a block of one row."""

    def __init__(self, block_rows: int) -> None:
        super().__init__("fp8", 8)
        self.block_rows = block_rows

    def check(self, w: Matrix, x: Tensor) -> None:
        check_native_fp8("weight", w.data)
        check_scale_of("weight", w.data, w.scales, [(w.n + BLOCK - 1) // BLOCK])

    def dequantize(self, w: Matrix, dtype: torch.dtype) -> Tensor:
        return real_values(w.data, w.scales, dtype, self.block_rows)

    def row_step(self, w: Matrix) -> int:
        return self.block_rows if self.scales_along_k(w) else 1

    def rows(self, w: Matrix, first: int, end: int) -> Matrix:
        step = self.row_step(w)
        scales = w.scales if w.scales.numel() == 1 else w.scales[first // step : -(-end // step)]
        return super().rows(w, first, end)._replace(scales=scales)

    def moved(self, data: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        return to_native(data, scales)

    def scales_along_k(self, w: Matrix) -> bool:
        return layout.in_blocks(w.scales, w.data)

    def scale_strides(self, w: Matrix) -> layout.ScaleStrides | None:
        strides = layout.scale_strides(w.scales, w.data)
        return strides and strides._replace(shift=(self.block_rows.bit_length() - 1) * self.scales_along_k(w))

    def slices(self, gpu: devices.Gpu, w: Matrix, dtype: torch.dtype, room: int) -> Slices:
        scales = (self.scale_strides(w) or layout.ScaleStrides()).named("scale")
        return Slices(gpu, "dequantize", ("q", "scale"), w, dtype, room, q_stride=self.row_bytes(w), **scales)


FP8, FP8_ROWS = Fp8Format(BLOCK), Fp8Format(1)
