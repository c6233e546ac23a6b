"""The linear layer with a weight of integers or 4-bit floats."""

from typing import Any

import torch
from torch import Tensor, nn

from ...formats import QuantizedWeight
from .guard import plain
from .linear import QuantizedLinear

TENSOR_NAMES = ("weight", "weight_groups", "weight_columns")


class TiledLinear(QuantizedLinear):
    """Its tensors are the same on every device and in a checkpoint.

    `weight` and `weight_groups` are a `QuantizedWeight`'s `data` and `scales`. If there is a `weight_columns`, column
    i of the weight multiplies column `weight_columns[i]` of the input.
    """

    group_size: int
    weight_groups: nn.Parameter
    weight_columns: nn.Parameter | None
    _stored_dtype = torch.int32

    @classmethod
    def convert(cls, module: Any, weight: QuantizedWeight, columns: Tensor | None = None) -> None:
        cls._take_over(module, weight.data)
        module.format, module.group_size = weight.format, weight.group_size
        # Parameters, because a device_map does not offload buffers.
        for name, tensor in zip(TENSOR_NAMES[1:], (weight.scales, columns), strict=True):
            module.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))

    def operands(self) -> tuple[QuantizedWeight, Tensor | None, None]:
        shape, data = (self.out_features, self.in_features), plain(self.weight)
        return QuantizedWeight(self.format, shape, self.group_size, data, self.weight_groups), self.bias, None

    def forward(self, input: Tensor) -> Tensor:
        if (columns := self.weight_columns) is not None and input.shape[-1:] == columns.shape:  # else `linear` raises
            input = input.index_select(-1, columns)
        return super().forward(input)

    def _real_weight(self) -> Tensor:
        real = super()._real_weight()
        return real if self.weight_columns is None else real[:, self.weight_columns.argsort()]

    def _tensor_names(self) -> tuple[str, ...]:
        return TENSOR_NAMES

    def describe(self) -> str:
        return f"{self.format} in groups of {self.group_size}{'' if self.weight_columns is None else ', act-order'}"
