"""What the formats that lie in tiles of 16 rows share: integers and 4-bit floats."""

from abc import abstractmethod

import torch
from torch import Tensor

from ..runtime import layout
from ..runtime.checks import check_rows, check_tensor
from ..runtime.devices import Gpu
from ..runtime.launch import ceil_div
from .base import Format, Matrix
from .packing import TILE

_SLICE = 1 << 22  # the most values that are worked on at once, in fp32
_ROOMY_SLICE = 1 << 24  # the same where there is memory to spare; its kernels outlast their launches
Form = tuple[torch.dtype, tuple[int, ...]]


class TiledFormat(Format):
    packed = True
    tile_rows = TILE
    scales_pointer = "groups"
    group_sizes: tuple[int, ...]

    @abstractmethod
    def forms(self, n: int, k: int, group_size: int) -> tuple[Form, Form]:
        """Of the data and of the scales."""

    @abstractmethod
    def quantize_rows(self, rows: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
        """The data and the scales of finite fp32 rows. It may hold 24 bytes for each value."""

    def check(self, w: Matrix, x: Tensor) -> None:
        check_rows("x", x)
        check_tensor("weight.scales", w.scales, x.device)
        if w.group_size not in self.group_sizes:
            raise ValueError(f"weight has groups of {w.group_size}; make it with quantize_weight")
        forms = self.forms(w.n, w.k, w.group_size)  # kernels trust these
        for name, words, (dtype, shape) in zip(("data", "scales"), (w.data, w.scales), forms, strict=True):
            if words.dtype != dtype or tuple(words.shape) != shape:
                raise ValueError(
                    f"weight.{name} is {words.dtype} {tuple(words.shape)}, but an {self.name} weight of shape "
                    f"{(w.n, w.k)} with groups of {w.group_size} has {dtype} {shape}; make it with quantize_weight"
                )

    def row_step(self, w: Matrix) -> int:
        return TILE

    def rows(self, w: Matrix, first: int, end: int) -> Matrix:
        tiles = slice(first // TILE, ceil_div(end, TILE))
        return w._replace(data=w.data[tiles], scales=w.scales[tiles], n=end - first)

    def unreadable(self, gpu: Gpu, w: Matrix) -> str | None:
        if w.k << 8 >= 2**30:
            return "the weight's rows are too long for 32-bit offsets"
        if not all(words.is_contiguous() and words.data_ptr() % 16 == 0 for words in (w.data, w.scales)):
            return "the weight's words are not one run of memory that starts on a multiple of 16 bytes"
        return None

    def scales_along_k(self, w: Matrix) -> bool:
        return True

    def row_bytes(self, w: Matrix) -> int:
        return w.data[0].nbytes // TILE

    def scale_strides(self, w: Matrix) -> layout.ScaleStrides:
        return layout.ScaleStrides(w.scales[0].nbytes // 4, TILE, TILE.bit_length() - 1)

    def strides(self, w: Matrix) -> dict[str, int]:
        shift = w.group_size.bit_length() - 1
        return {"tile_stride": w.data[0].nbytes, "group_stride": w.scales[0].nbytes, "group_shift": shift}

    def expert_strides(self, w: Matrix) -> tuple[int, layout.ScaleStrides]:
        tile_stride, group_stride, shift = self.strides(w).values()
        return tile_stride, layout.ScaleStrides(group_stride, 0, shift)

    def quantize(self, weight: Tensor, group_size: int, room: int) -> tuple[Tensor, Tensor]:
        """The data and the scales. With `room` more bytes of memory, it takes fewer launches."""
        n, k = weight.shape
        data, scales = (weight.new_zeros(shape, dtype=dtype) for dtype, shape in self.forms(n, k, group_size))
        # With the result, a slice's temporaries are within 2 bytes a weight.
        size = min(_SLICE, max(n * k * (15 - self.bits) // (8 * 24), _SLICE // 32))
        step = max(1, min(size + room // 24, _ROOMY_SLICE) // (TILE * max(k, 1)))
        for tile in range(0, len(data) if k else 0, step):
            rows = weight[tile * TILE : (tile + step) * TILE].float()
            if not rows.isfinite().all():
                raise ValueError(f"weight holds NaN or infinity, which {self.name} cannot; mend it with nan_to_num")
            data[tile : tile + step], scales[tile : tile + step] = self.quantize_rows(rows, group_size)
        return data, scales
