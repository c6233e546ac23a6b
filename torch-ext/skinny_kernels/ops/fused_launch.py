"""The launch of a GEMM on up to three weights, which `gemm_fused` and `gemm_packed` take alike."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.devices import Gpu
from ..runtime.launch import Launch, ceil_div
from ..runtime.manifest import Variant
from . import layout


class FusedLaunch:
    """For results of `widths` columns and of `dtype`. `values` are the arguments that only this kernel has.

    Where one weight holds gate and up, `halves` has the bytes to the up half of each of its three tensors.
    """

    def __init__(
        self,
        gpu: Gpu,
        variant: Variant,
        x: Tensor,
        bias: Tensor | None,
        widths: Sequence[int],
        dtype: torch.dtype,
        halves: Sequence[int],
        block_rows: int,
        **values: float,
    ) -> None:
        m, sizes = math.prod(x.shape[:-1]), [*widths, 0, 0]
        tiles = [ceil_div(n, block_rows) for n in sizes]
        self.launch = Launch(
            gpu,
            variant,
            (sum(tiles), ceil_div(m, variant.params["block_m"]), 1),
            x_stride=2 * (layout.row_stride(x) or 0),
            m=m,
            n_0=sizes[0],
            n_1=sizes[1],
            n_2=sizes[2],
            first_tile_1=tiles[0],
            first_tile_2=tiles[0] + tiles[1],
            k=x.shape[-1],
            block_rows=block_rows,
            first_wave=gpu.units * variant.blocks_per_unit,
            bias_kind=0 if bias is None else gpu.manifest.kinds[bias.dtype],
            **values,
        )
        self.new_outputs = [layout.allocator((*x.shape[:-1], n), dtype, x.device) for n in widths]
        self.no_outputs = (0,) * (3 - len(widths))
        self.halves = list(zip((2, 5, 8), halves, strict=False))

    def __call__(self, args: Sequence[Any], output: Tensor | None = None) -> list[Tensor]:
        """An op's first 11 arguments are the kernel's pointers: x, the norm's weight, and three triples."""
        outputs = [new() for new in self.new_outputs] if output is None else [output]
        pointers = [0 if t is None else t.data_ptr() for t in (*args[:11], *outputs)]
        for first, offset in self.halves:
            pointers[first + 1] = pointers[first] + offset
        self.launch(*pointers, *self.no_outputs)
        return outputs
