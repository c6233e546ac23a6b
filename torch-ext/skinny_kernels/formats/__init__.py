"""The weight formats, and `QuantizedWeight`, which holds a weight in one of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..runtime.checks import check_scale, check_shape, check_tensor
from ..runtime.launch import ceil_div
from . import packing
from .base import Format, Matrix
from .dense import BF16, FP16, WIDE
from .float4 import FLOAT4
from .fp8 import FN, FNUZ, FP8
from .integer import INTEGERS
from .tiled import TiledFormat

TILED: dict[str, TiledFormat] = {**INTEGERS, **FLOAT4}
_QUANTIZED: dict[str, Format] = {FP8.name: FP8, **TILED}
BY_NAME = {BF16.name: BF16, FP16.name: FP16, **_QUANTIZED}
FORMATS = tuple(_QUANTIZED)  # the names that a QuantizedWeight may have
INTEGER_FORMATS = {name: format.bits for name, format in INTEGERS.items()}
_BY_DTYPE = {torch.bfloat16: BF16, torch.float16: FP16, FN: FP8, FNUZ: FP8}


def matrix(data: Tensor, scales: Tensor | None, bias: Tensor | None, format: str, sizes: Sequence[int]) -> Matrix:
    """Of a plain tensor, whose `format` is empty; or of a QuantizedWeight, whose `sizes` are N, K and group size."""
    if format and format not in _QUANTIZED:
        raise ValueError(f"weight has the format {format!r}; make it with quantize_weight")
    if format and _QUANTIZED[format].packed:
        return Matrix(_QUANTIZED[format], data, scales, bias, *sizes)
    check_matrix("weight", data)
    return Matrix(_BY_DTYPE.get(data.dtype, WIDE), data, scales, bias, data.shape[0], data.shape[1], 0)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight of `shape` (N, K) for `linear`, or (E, N, K) for `experts`. That is held as one of (E * N, K).

    In "fp8", `data` is (N, K) in the device's FP8 format, `scales` is fp32 (N, 1), and `group_size` is K.
    In "int1" to "int8", both are int32 words, the same on every device, and real = (value - zero) * scale.
    In "mxfp4" and "nvfp4" they are int32 and uint8, and real = the code's value * scale * factor.
    """

    format: str
    shape: tuple[int, ...]
    group_size: int
    data: Tensor
    scales: Tensor

    @property
    def bits(self) -> int:
        return _QUANTIZED[self.format].bits if self.format in _QUANTIZED else 0

    @classmethod
    def from_integers(
        cls, values: Tensor, scale: Tensor, zero: Tensor, format: str, *, group_size: int = 128
    ) -> "QuantizedWeight":
        """Pack a weight that is quantised already. Raises unless nothing is lost.

        Args:
            values: (N, K), integers from 0 to 2**bits - 1.
            scale: (N, ceil(K / group_size)), of 11 significant bits at most, as all bf16 and fp16 values are.
            zero: of the same shape, multiples of 1/16 from 0 to below 512.
        """
        check_format(format, tuple(INTEGER_FORMATS), group_size)
        check_matrix("values", values)
        (n, k), bits = values.shape, INTEGER_FORMATS[format]
        _check_integers("values", values, 2**bits, "add an offset to signed ones, and to zero")
        rounded = []
        for name, tensor, nearest, rule in (
            ("scale", scale, packing.round_scale, "finite, with 11 significant bits at most; round it to 16 bits"),
            ("zero", zero, packing.round_zero, "multiples of 1/16, from 0 to below 512"),
        ):
            check_tensor(name, tensor, values.device)
            check_shape(name, tensor, (n, ceil_div(k, group_size)))
            rounded.append(nearest(tensor.detach().float()))
            if not ((rounded[-1] == tensor) & tensor.isfinite()).all():
                raise ValueError(f"{name} must be {rule}")
        scales = packing.pack_groups(rounded[0], rounded[1], group_size)
        return cls(format, (n, k), group_size, packing.pack_values(values, bits), scales)

    def to_integers(self) -> tuple[Tensor, Tensor, Tensor]:
        """What `from_integers` takes: uint8 values, and fp32 scales and zero points."""
        if self.format not in INTEGER_FORMATS:
            raise ValueError(f"the format is {self.format!r}, which has no integers; read data and scales")
        n, k = self.as_matrix()[4:6]
        values = packing.unpack_values(self.data, n, k).to(torch.uint8)
        return values, *packing.unpack_groups(self.scales, n, ceil_div(k, self.group_size))

    @classmethod
    def from_codes(cls, codes: Tensor, scale: Tensor, format: str, factor: Tensor | None = None) -> "QuantizedWeight":
        """Pack a weight that is in 4-bit floats already.

        Args:
            codes: (N, K), integers from 0 to 15.
            scale: for "mxfp4", e8m0 (N, ceil(K / 32)); for "nvfp4", e4m3fn (N, ceil(K / 16)). Or their bytes, as uint8.
            factor: for "nvfp4" only, which needs it. fp32: one value, or (N, 1).
        """
        check_format(format, tuple(FLOAT4), packing.UNIT)
        check_matrix("codes", codes)
        _check_integers("codes", codes, 16, "give each of a byte's two codes an element")
        (n, k), kind = codes.shape, FLOAT4[format]
        check_tensor("scale", scale, codes.device)
        check_shape("scale", scale, (n, ceil_div(k, kind.group_size)))
        if scale.dtype not in (torch.uint8, kind.scale_dtype):
            raise TypeError(f"scale is {scale.dtype}, but {format} has {kind.scale_dtype}, or those bytes as uint8")
        _check_integers("scale", scale := scale.view(torch.uint8), kind.scale_end, "other bytes are negative or NaN")
        if (factor is not None) != kind.has_factors:
            raise ValueError("factor is for nvfp4 only, which needs it")
        if factor is not None:
            check_scale("factor", factor, codes.device, (n,))
            if not (factor * 256).isfinite().all():
                raise ValueError("factor must be finite, and below 2**120")
            factor = factor.detach().reshape(factor.numel(), 1)
        return cls(format, (n, k), kind.group_size, *kind.pack(codes, scale, factor))

    def to_codes(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """What `from_codes` takes: uint8 codes and scales, and each row's factor or None."""
        if self.format not in FLOAT4:
            raise ValueError(f"the format is {self.format!r}, which has no 4-bit floats")
        return FLOAT4[self.format].unpack(self.as_matrix())

    def as_stack(self, count: int) -> "QuantizedWeight":
        """The same rows as `count` experts, one after the other."""
        n, k = math.prod(self.shape[:-1]), self.shape[-1]
        if not isinstance(count, int) or count < 1 or n % count:
            raise ValueError(f"count is {count!r}, but it must divide the weight's {n} rows")
        return QuantizedWeight(self.format, (count, n // count, k), self.group_size, self.data, self.scales)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real weight."""
        w = self.as_matrix()
        return w.format.dequantize(w, torch.float32).to(dtype).contiguous().view(self.shape)

    def as_matrix(self) -> Matrix:
        sizes = math.prod(self.shape[:-1]), self.shape[-1], self.group_size
        return matrix(self.data, self.scales, None, self.format, sizes)

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        """The same weight on another device."""
        device = torch.device(device)
        data, scales = self.as_matrix().format.moved(self.data.to(device), self.scales.to(device))
        return replace(self, data=data, scales=scales)


def check_format(format: str, formats: tuple[str, ...], group_size: int) -> None:
    if format not in formats:
        raise ValueError(f"format is {format!r}, but it must be one of {', '.join(formats)}")
    packing.check_group_size(group_size)


def _check_integers(name: str, values: Tensor, end: int, advice: str) -> None:
    if values.is_floating_point() or values.is_complex():
        raise TypeError(f"{name} is {values.dtype}, but it must hold integers; quantize_weight takes real weights")
    if values.numel() and not 0 <= int(values.min()) <= int(values.max()) < end:
        raise ValueError(f"{name} must be from 0 to {end - 1}; {advice}")


def check_matrix(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but it must be (N, K), as in nn.Linear")
