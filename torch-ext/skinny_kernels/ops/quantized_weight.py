"""`QuantizedWeight`, and `quantize_weight`, which makes one."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..runtime.launch import ceil_div
from . import packing
from .checks import FLOATS, check_shape, check_tensor
from .fp8_formats import to_native
from .quantize import quantize_fp8
from .rounding import fit_groups

INTEGER_FORMATS = {f"int{bits}": bits for bits in range(1, 9)}
FORMATS = ("fp8", *INTEGER_FORMATS)
_SLICE = 1 << 22  # the most values that are worked on at once, in fp32
_ROOMY_SLICE = 1 << 24  # the same where there is memory to spare; its kernels outlast their launches


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight of `shape` (N, K) for `linear`.

    In "fp8", `data` is (N, K) in the device's FP8 format, `scales` is fp32 (N, 1), and `group_size` is K.
    In "int1" to "int8", both are int32 words, the same on every device, and real = (value - zero) * scale.
    """

    format: str
    shape: tuple[int, int]
    group_size: int
    data: Tensor
    scales: Tensor

    @property
    def bits(self) -> int:
        return 8 if self.format == "fp8" else INTEGER_FORMATS.get(self.format, 0)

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
        bits = _bits(format, tuple(INTEGER_FORMATS), group_size)
        _check_matrix("values", values)
        n, k = values.shape
        if values.is_floating_point() or values.is_complex():
            raise TypeError(f"values is {values.dtype}, but it must hold integers; quantize_weight takes real weights")
        if values.numel() and not 0 <= int(values.min()) <= int(values.max()) < 2**bits:
            raise ValueError(f"values must be from 0 to {2**bits - 1}; add an offset to signed ones, and to zero")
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
        n, k = self.shape
        values = packing.unpack_values(self.data, n, k).to(torch.uint8)
        return values, *packing.unpack_groups(self.scales, n, ceil_div(k, self.group_size))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real weight, (N, K)."""
        if self.format == "fp8":
            return (self.data.float() * self.scales).to(dtype)
        return packing.real_weight(self.data, self.scales, *self.shape, self.group_size).to(dtype).contiguous()

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        """The same weight on another device."""
        data, scales = self.data.to(torch.device(device)), self.scales.to(torch.device(device))
        if self.format == "fp8":
            data, scales = to_native(data, scales)
        return replace(self, data=data, scales=scales)


def quantize_weight(weight: Tensor, format: str, *, group_size: int = 128) -> QuantizedWeight:
    """Quantise a weight for `linear`, on its device and with no calibration data.

    Args:
        weight: (N, K), of any size.
        format: "fp8", with a scale for each row; or "int1" to "int8", with a scale and a zero point for each group.
        group_size: 32, 64 or 128 values along K. The last group of a row may be shorter.
    """
    return quantize_with_room(weight, format, group_size, 0)


def quantize_with_room(weight: Tensor, format: str, group_size: int, room: int) -> QuantizedWeight:
    """The same result, in fewer launches for `room` more bytes of memory."""
    bits = _bits(format, FORMATS, group_size)
    _check_matrix("weight", weight)
    if weight.dtype not in FLOATS:
        raise TypeError(f"weight is {weight.dtype}, but it must hold real values; convert it with .to(torch.bfloat16)")
    weight, (n, k) = weight.detach(), weight.shape
    if format == "fp8":
        return QuantizedWeight(format, (n, k), k, *quantize_fp8(weight))
    data, scales = (weight.new_empty(shape, dtype=torch.int32) for shape in packing.shapes(n, k, bits, group_size))
    # The search holds up to 24 bytes for each value of a slice. With the result, that stays within 2 bytes a weight.
    size = min(_SLICE, max(n * k * (15 - bits) // (8 * 24), _SLICE // 32))
    step = max(1, min(size + room // 24, _ROOMY_SLICE) // (packing.TILE * max(k, 1)))
    for tile in range(0, len(data) if k else 0, step):
        rows = weight[tile * packing.TILE : (tile + step) * packing.TILE].float()
        if not rows.isfinite().all():
            raise ValueError("weight holds NaN or infinity, which integers cannot; mend it with nan_to_num")
        parts = [fit_groups(groups, bits) for groups in _groups(rows, group_size)]
        values, scale, zero = (torch.cat([t.flatten(1) for t in each], 1) for each in zip(*parts, strict=True))
        data[tile : tile + step] = packing.pack_values(values, bits)
        scales[tile : tile + step] = packing.pack_groups(scale, zero, group_size)
    return QuantizedWeight(format, (n, k), group_size, data, scales)


def _groups(rows: Tensor, size: int) -> list[Tensor]:
    """The whole groups, and the shorter last one, as (rows, groups, values)."""
    whole = rows.shape[1] // size
    parts = rows[:, : whole * size].unflatten(1, (whole, size)), rows[:, None, whole * size :]
    return [part for part in parts if part.numel()]


def _bits(format: str, formats: tuple[str, ...], group_size: int) -> int:
    if format not in formats:
        raise ValueError(f"format is {format!r}, but it must be one of {', '.join(formats)}")
    packing.check_group_size(group_size)
    return INTEGER_FORMATS.get(format, 8)


def _check_matrix(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but it must be (N, K), as in nn.Linear")
