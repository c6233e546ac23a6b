"""The weights of all experts for one of the two GEMMs, in any format."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import Matrix, matrix
from ...runtime.checks import check_matches, check_tensor
from ...runtime.devices import Gpu
from ...runtime.launch import MOST_BLOCKS


class Stack(NamedTuple):
    """A plain tensor, whose `format` is empty; or a QuantizedWeight, which is one matrix of all the experts' rows."""

    data: Tensor
    scales: Tensor | None
    bias: Tensor | None
    format: str
    shape: Sequence[int]
    group_size: int

    def _matrix(self) -> Matrix:
        count, n, k = self.shape
        data = self.data if self.format else self.data[0]
        return matrix(data, self.scales, None, self.format, (count * n, k, self.group_size))

    def check(self, name: str, x: Tensor, shape: tuple[int, int, int]) -> None:
        if not self.format:
            check_matches(name, self.data, x, shape)
        else:
            check_tensor(name, self.data, x.device)
            w = self._matrix() if len(self.shape) == 3 else None
            if w is None or tuple(self.shape) != shape or (w.n, w.k) != (shape[0] * shape[1], shape[2]):
                raise ValueError(f"{name} has shape {tuple(self.shape)}, but it and its data must have shape {shape}")
            if w.format.name != self.format:
                raise TypeError(f"{name} is {self.format}, but its data is {self.data.dtype}")
            try:
                w.format.check(w, x)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name} is not a whole weight: {error}") from None
        if self.bias is not None:
            check_matches(f"{name}_bias", self.bias, x, shape[:2])

    def apply(self, expert: int, x: Tensor) -> Tensor:
        """In x's type, and in PyTorch."""
        if self.format:
            w, n = self._matrix(), self.shape[1]
            weight = w.format.real_rows(w, expert * n, (expert + 1) * n, x.dtype)
        else:
            weight = self.data[expert].to(x.dtype)
        return torch.nn.functional.linear(x, weight, None if self.bias is None else self.bias[expert].to(x.dtype))

    @property
    def kind(self) -> tuple[str, int]:
        """A variant's weight, and its largest group."""
        w = self._matrix()
        return w.format.name, w.group_size or 128

    def has_kernel(self, gpu: Gpu, halves: int) -> bool:
        """Whether a kernel can read it where it lies. Each expert's rows are in so many parts."""
        if not 0 < min(self.shape) <= max(self.shape) < 16 * MOST_BLOCKS:
            return False
        w, (_, n, k) = self._matrix(), self.shape
        return (
            bool(gpu.manifest.select(weight=w.format.name))
            and not (w.format.unreadable(gpu, w) or w.format.scale_strides(w) is None)
            and not (n % w.format.row_step(w) or n % (halves * w.format.tile_rows) or k % 8)
            and self.strides()["expert_stride"] % 16 == 0
        )

    def strides(self) -> dict[str, int]:
        """The arguments by which the kernel finds an expert's values and scales."""
        w = self._matrix()
        data, scales = w.format.offsets(w, self.shape[1]) if self.format else (self.data.stride(0) * 2, 0)
        stride, scale_strides = w.format.expert_strides(w)
        return {"weight_stride": stride, "expert_stride": data, "expert_scale_stride": scales} | scale_strides.named(
            "scale"
        )
