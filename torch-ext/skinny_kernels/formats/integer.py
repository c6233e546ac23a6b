"""Integers of 1 to 8 bits, with a scale and a zero point for each group. `packing` has their layout."""

import torch
from torch import Tensor

from ..runtime.devices import Gpu
from . import packing
from .base import Matrix, Slices
from .rounding import fit_groups
from .tiled import Form, TiledFormat


class IntegerFormat(TiledFormat):
    group_sizes = packing.GROUP_SIZES

    def forms(self, n: int, k: int, group_size: int) -> tuple[Form, Form]:
        data, scales = packing.shapes(n, k, self.bits, group_size)
        return (torch.int32, data), (torch.int32, scales)

    def dequantize(self, w: Matrix, dtype: torch.dtype) -> Tensor:
        return packing.real_weight(w.data, w.scales, w.n, w.k, w.group_size).to(dtype)

    def slices(self, gpu: Gpu, w: Matrix, dtype: torch.dtype, room: int) -> Slices:
        form = {"bits": self.bits, "group_shift": self.strides(w)["group_shift"]}
        return Slices(gpu, "dequantize_packed", ("weight", "groups"), w, dtype, room, **form)

    def quantize_rows(self, rows: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
        parts = [fit_groups(groups, self.bits) for groups in _groups(rows, group_size)]
        values, scale, zero = (torch.cat([t.flatten(1) for t in each], 1) for each in zip(*parts, strict=True))
        return packing.pack_values(values, self.bits), packing.pack_groups(scale, zero, group_size)


def _groups(rows: Tensor, size: int) -> list[Tensor]:
    """The whole groups, and the shorter last one, as (rows, groups, values)."""
    whole = rows.shape[1] // size
    parts = rows[:, : whole * size].unflatten(1, (whole, size)), rows[:, None, whole * size :]
    return [part for part in parts if part.numel()]


INTEGERS = {f"int{bits}": IntegerFormat(f"int{bits}", bits) for bits in range(1, 9)}
