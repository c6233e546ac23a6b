"""How other projects store a layer of 4-bit floats, and its reader. A byte's low half is its first code."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import QuantizedWeight
from ...formats.float4 import FLOAT4
from ...formats.packing import TILE
from .refusal import unsupported

_VALUES = 1 << 24  # packed at once, which bounds the memory


class Float4Scheme(NamedTuple):
    format: str
    codes: str  # the names of a layer's tensors
    scale: str = "weight_scale"
    factor: str | None = None
    divides: bool = False  # whether the factor is stored as its inverse

    @property
    def names(self) -> set[str]:
        return {self.codes, self.scale, self.factor or self.scale}

    def fault(self, tensors: dict[str, Tensor], n: int, k: int) -> str | None:
        """The tensors may be on the meta device."""
        kind = FLOAT4[self.format]
        if tensors.keys() != self.names:
            return f"has the tensors {sorted(tensors)}, but {self.format} has {sorted(self.names)}"
        for leaf, dtypes, shape in (
            (self.codes, (torch.uint8,), (n, k / 2)),
            (self.scale, (kind.scale_dtype, torch.uint8), (n, k / kind.group_size)),
        ):
            dtype, found = tensors[leaf].dtype, tuple(tensors[leaf].shape)
            if dtype not in dtypes or found != shape:
                return f"has a {leaf} of {dtype} {found}, which is no {self.format} of {(n, k)}"
        if self.factor and not (tensors[self.factor].is_floating_point() and tensors[self.factor].numel() == 1):
            return f"has a {self.factor} that is not one number"
        return None

    def repack(self, name: str, tensors: dict[str, Tensor]) -> QuantizedWeight:
        pairs, factor = tensors[self.codes], tensors[self.factor].float().reshape(1) if self.factor else None
        factor = factor.reciprocal() if factor is not None and self.divides else factor
        (n, half), parts = pairs.shape, []
        rows = max(1, _VALUES // (2 * half * TILE)) * TILE
        for some, scale in zip(pairs.split(rows), tensors[self.scale].split(rows), strict=True):
            codes = torch.stack((some & 15, some >> 4), 2).flatten(1)
            try:
                parts.append(QuantizedWeight.from_codes(codes, scale, self.format, factor))
            except ValueError as error:
                raise unsupported(f"{name} has scales that are negative or not finite") from error
        data, scales = torch.cat([part.data for part in parts]), torch.cat([part.scales for part in parts])
        return replace(parts[0], shape=(n, 2 * half), data=data, scales=scales)


MODELOPT_NVFP4 = Float4Scheme("nvfp4", "weight", factor="weight_scale_2")
COMPRESSED_NVFP4 = Float4Scheme("nvfp4", "weight_packed", factor="weight_global_scale", divides=True)
COMPRESSED_MXFP4 = Float4Scheme("mxfp4", "weight_packed")
GPT_OSS = Float4Scheme("mxfp4", "blocks", "scales")  # the ends of the names of a stack's tensors
FACTOR_NAMES = {"weight_scale_2", "weight_global_scale"}
