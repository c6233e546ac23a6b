"""MXFP4 and NVFP4: real = the code's value * its group's scale * its row's factor. docs/low-bit.md has the layout."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..runtime.devices import Gpu
from ..runtime.launch import ceil_div
from . import packing
from .base import Matrix, Slices
from .fp8 import FN
from .packing import TILE, UNIT
from .tiled import Form, TiledFormat

_LARGEST = 6.0
# Where each half of a word has the sign and the magnitude of its four codes: first as 4-bit integers, then for kernels.
_AS_INTEGERS = (3, 0), (7, 4), (11, 8), (15, 12)
_FOR_KERNELS = (15, 6), (12, 3), (14, 9), (13, 0)


def _moved(words: Tensor, sources: tuple[tuple[int, int], ...], targets: tuple[tuple[int, int], ...]) -> Tensor:
    result = torch.zeros_like(words)
    for source, target in zip(sources, targets, strict=True):
        for start, end, mask in zip(source, target, (0x10001, 0x70007), strict=True):
            result |= (words >> start & mask) << end
    return result


def values_of(codes: Tensor) -> Tensor:
    """In fp32. A code's bits are a sign and the low end of an fp16 number's exponent, with one of mantissa."""
    codes = codes.to(torch.int16)
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2**14


def _nearest(values: Tensor) -> Tensor:
    """The codes' values that are nearest, and of two the even one. The step is 0.5 up to 2, 1 up to 4, and then 2."""
    size = values.abs().clamp_(max=_LARGEST)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return size.div_(step).round_().mul_(step).copysign_(values)


def _codes_of(values: Tensor) -> Tensor:
    bits = (values * 2**-14).half().view(torch.int16)
    return (bits >> 12 & 8 | bits >> 9 & 7).to(torch.uint8)


class Float4Format(TiledFormat):
    """Its scales are bytes, four to a word. A row's factor, where the format has one, is the row's first word."""

    scale_dtype: torch.dtype
    scale_end: int  # bytes from here on are negative or not finite
    has_factors: bool

    def __init__(self, name: str, group_size: int) -> None:
        super().__init__(name, 4)
        self.group_size, self.group_sizes, self._words = group_size, (group_size,), UNIT // (4 * group_size)

    @abstractmethod
    def _fit(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        """For (rows, groups, values): each group's scale as a byte, and each row's factor, (rows, 1)."""

    def forms(self, n: int, k: int, group_size: int) -> tuple[Form, Form]:
        tiles, units, _ = data = packing.shapes(n, k, 4, UNIT)[0]
        return (torch.int32, data), (torch.uint8, (tiles, self.has_factors + units * self._words, TILE, 4))

    def pack(self, codes: Tensor, scale: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
        n, units = len(codes), ceil_div(codes.shape[1], UNIT)
        words = (
            pad(scale, (0, 4 * self._words * units - scale.shape[1])).view(n, units, 4, self._words).mT.flatten(1, 2)
        )
        if factor is not None:
            words = torch.cat(
                (factor.float().expand(n, 1).flatten().contiguous().view(torch.uint8).view(n, 1, 4), words), 1
            )
        scales = pad(words, (0, 0, 0, 0, 0, -n % TILE)).unflatten(0, (ceil_div(n, TILE), TILE)).transpose(1, 2)
        return _moved(packing.pack_values(codes, 4), _AS_INTEGERS, _FOR_KERNELS), scales.contiguous()

    def unpack(self, w: Matrix) -> tuple[Tensor, Tensor, Tensor | None]:
        codes = packing.unpack_values(_moved(w.data, _FOR_KERNELS, _AS_INTEGERS), w.n, w.k).to(torch.uint8)
        words = w.scales.transpose(1, 2).flatten(0, 1)[: w.n]
        factor = words[:, 0].flatten().clone().view(torch.float32)[:, None] if self.has_factors else None
        scale = words[:, int(self.has_factors) :].unflatten(1, (w.data.shape[1], self._words)).mT.flatten(1)
        return codes, scale[:, : ceil_div(w.k, self.group_size)], factor

    def _real(self, values: Tensor, scale: Tensor, factor: Tensor | None) -> Tensor:
        """For (rows, groups, values). Only the factor rounds."""
        values = values * scale.view(self.scale_dtype).float()[..., None]
        return values if factor is None else values * factor[..., None]

    def _grouped(self, rows: Tensor) -> Tensor:
        groups = ceil_div(rows.shape[1], self.group_size)
        return pad(rows, (0, -rows.shape[1] % self.group_size)).unflatten(1, (groups, self.group_size))

    def dequantize(self, w: Matrix, dtype: torch.dtype) -> Tensor:
        codes, scale, factor = self.unpack(w)
        return self._real(values_of(self._grouped(codes)), scale, factor).flatten(1)[:, : w.k].to(dtype)

    def slices(self, gpu: Gpu, w: Matrix, dtype: torch.dtype, room: int) -> Slices:
        return Slices(gpu, "dequantize_float4", ("weight", "groups"), w, dtype, room, **self.strides(w))

    def quantize_rows(self, rows: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
        groups = self._grouped(rows)
        scale, factor = self._fit(groups)
        units = self._real(groups.new_ones(()), scale, factor)
        codes = _codes_of(_nearest(torch.where(units > 0, groups / units, 0)))
        return self.pack(codes.flatten(1)[:, : rows.shape[1]], scale, factor)


class Mxfp4Format(Float4Format):
    scale_dtype, scale_end, has_factors = torch.float8_e8m0fnu, 0xFF, False

    def _fit(self, groups: Tensor) -> tuple[Tensor, None]:
        """Of two powers of two, the one with the smaller error: the peak is from 4 to 8 units, or from 2 to 4."""
        low = ((groups.abs().amax(-1).view(torch.int32) >> 23) - 2).clamp_(1, 252)
        errors = []
        for exponent in (low, low + 1):
            values = groups / (exponent << 23).view(torch.float32)[..., None]
            errors.append(torch.linalg.vector_norm(_nearest(values).sub_(values), dim=-1))
        return (low + ((2 * errors[1] < errors[0]) & (low < 252))).to(torch.uint8), None


class Nvfp4Format(Float4Format):
    scale_dtype, scale_end, has_factors = FN, 0x7F, True

    def _fit(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """A group's peak is the largest code, and a row's the largest scale."""
        peaks, top = groups.abs().amax(-1) / _LARGEST, torch.finfo(FN).max
        factor = (peaks.amax(1, keepdim=True) / top).clamp_(min=torch.finfo(torch.float32).tiny)
        return (peaks / factor).clamp_(max=top).to(FN).view(torch.uint8), factor


FLOAT4: dict[str, Float4Format] = {"mxfp4": Mxfp4Format("mxfp4", 32), "nvfp4": Nvfp4Format("nvfp4", 16)}
