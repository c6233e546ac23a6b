"""What `linear` asks of a weight format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import layout
from ..runtime.devices import Gpu
from ..runtime.launch import ceil_div, launcher


class Matrix(NamedTuple):
    """One weight of a call, of N x K real values."""

    format: "Format"
    data: Tensor
    scales: Any  # a tensor, or None
    bias: Tensor | None
    n: int
    k: int
    group_size: int  # values along K that share a scale; 0 unless the format is packed


class Slices:
    """Yields (rows, those rows in 16 bits) of a quantised matrix, reusing one buffer of at most `room` bytes."""

    def __init__(
        self, gpu: Gpu, kernel: str, inputs: tuple[str, str], w: Matrix, dtype: torch.dtype, room: int, **values: int
    ) -> None:
        variant = gpu.manifest.only(kernel, dtype=layout.KERNEL_DTYPES[dtype])
        self.total, tile = w.n, variant.params["rows"]
        # Whole tiles, of 8 rows or more, keep each slice of the output aligned.
        step = min(w.n, room // (2 * w.k) // tile * tile)
        self.new_buffer = layout.allocator((step, w.k), dtype, w.data.device)
        self.launches = []
        for first in range(0, w.n, step):
            rows = min(step, w.n - first)
            grid = ceil_div(rows, tile), ceil_div(w.k, variant.params["block"]), 1
            launch = launcher(gpu, variant, grid, (*inputs, "out"), first_row=first, rows=rows, width=w.k, **values)
            self.launches.append((first, rows, launch))

    def __call__(self, data: Tensor, scales: Tensor) -> Iterator[tuple[slice, Tensor]]:
        buffer = self.new_buffer()
        for first, rows, launch in self.launches:
            launch(data.data_ptr(), scales.data_ptr(), buffer.data_ptr())
            yield slice(first, first + rows), buffer[:rows]


class Format(ABC):
    """How a weight's values are stored. The defaults suit data that is an (N, K) tensor."""

    packed = False  # whether the data is in tiles, padded along K, so that the caller must state N and K
    tile_rows = 1  # a kernel's block takes a multiple of this many rows
    scales_pointer = "scale"  # what the kernel for several weights calls each one's scales

    def __init__(self, name: str, bits: int) -> None:
        self.name, self.bits = name, bits  # the name is also the `weight` parameter of its variants

    @abstractmethod
    def check(self, w: Matrix, x: Tensor) -> None:
        """Raise unless this is a whole weight that can multiply x. Its data is a tensor on x's device."""

    @abstractmethod
    def dequantize(self, w: Matrix, dtype: torch.dtype) -> Tensor:
        """The real values, (N, K)."""

    def row_step(self, w: Matrix) -> int:
        """A matrix can be cut at multiples of this many rows."""
        return 1

    def rows(self, w: Matrix, first: int, end: int) -> Matrix:
        """A view, from a multiple of `row_step` on."""
        return w._replace(data=w.data[first:end], n=end - first)

    def real_rows(self, w: Matrix, first: int, end: int, dtype: torch.dtype) -> Tensor:
        spare = first % self.row_step(w)
        return self.dequantize(self.rows(w, first - spare, end), dtype)[spare:]

    def moved(self, data: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Data and scales that came from another device, as their present one holds them."""
        return data, scales

    def unreadable(self, gpu: Gpu, w: Matrix) -> str | None:
        """Why kernels cannot read the weight where it lies, if they cannot."""
        if not layout.rows_aligned(w.data):
            return "the weight's rows are not runs of memory that start and end on multiples of 16 bytes"
        return None if layout.within_reach(gpu.manifest.tile_reach, w.data) else "the weight's rows are too far apart"

    def scales_along_k(self, w: Matrix) -> bool:
        return False

    def row_bytes(self, w: Matrix) -> int:
        """From one row of the data to the next."""
        return (layout.row_stride(w.data) or 0) * w.data.element_size()

    def scale_strides(self, w: Matrix) -> layout.ScaleStrides | None:
        """How a kernel finds a value's scale; None if the scales must be copied first."""
        return layout.ScaleStrides()

    def strides(self, w: Matrix) -> dict[str, int]:
        """The arguments by which the kernel for several weights finds values and scales."""
        scales = self.scale_strides(w) or layout.ScaleStrides()
        return {"weight_stride": self.row_bytes(w), "scale_stride": scales.stride}

    def expert_strides(self, w: Matrix) -> tuple[int, layout.ScaleStrides]:
        """The same for the experts' kernel."""
        return self.row_bytes(w), self.scale_strides(w) or layout.ScaleStrides()

    def offsets(self, w: Matrix, row: int) -> tuple[int, int]:
        """Bytes to where that row starts, in the data and in the scales."""
        stride, _, shift = self.scale_strides(w) or layout.ScaleStrides()
        return row * self.row_bytes(w), 4 * (row >> shift) * stride

    def slices(self, gpu: Gpu, w: Matrix, dtype: torch.dtype, room: int) -> Slices | None:
        """The weight in 16 bits, for torch's GEMM; None if it is not quantised."""
        return None
