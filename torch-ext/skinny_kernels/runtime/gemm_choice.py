"""Which variant runs a GEMM, and how the work is cut into blocks: list, filter, rank."""

from collections.abc import Iterator
from typing import NamedTuple

from .devices import Gpu
from .drivers import Grid
from .launch import MOST_BLOCKS, ceil_div
from .manifest import Variant
from .plans import forced

WORKSPACE_CAP = 128 << 20


class Problem(NamedTuple):
    dtype: str  # of x
    weight: str
    scales: str  # "outer" or "blocks", as the kernel has them
    m: int
    n: int
    k: int
    static_weight: bool

    @property
    def k_bytes(self) -> int:
        return self.k if self.weight == "fp8" else 2 * self.k


class Choice(NamedTuple):
    variant: Variant
    block_rows: int  # weight rows to a block
    splits: int  # at most; the grid has the true number

    def split_bytes(self, p: Problem) -> int:
        return ceil_div(p.k_bytes, 128 * self.splits) * 128  # whole cache lines, and whole blocks of scales

    def grid(self, p: Problem) -> Grid:
        """N tiles, M tiles and splits, none of them empty."""
        m_tiles = ceil_div(p.m, self.variant.params["block_m"])
        return ceil_div(p.n, self.block_rows), m_tiles, ceil_div(p.k_bytes, self.split_bytes(p))

    def workspace_bytes(self, p: Problem) -> int:
        """Split-K keeps one fp32 result per split. The filter and the launch both ask here."""
        splits = self.grid(p)[2]
        return 4 * splits * p.m * p.n if splits > 1 else 0

    def __str__(self) -> str:
        return f"{self.variant.name}, {self.block_rows} rows a block, split-K {self.splits}"


def choose_gemm(gpu: Gpu, p: Problem, split_k: int | None, *, wide_stores: bool, has_vendor: bool) -> Choice | None:
    vs = gpu.manifest.select(dtype=p.dtype, weight=p.weight, scales=p.scales)
    vs = [v for v in vs if wide_stores or v.params["loop"] != "staged"]
    vs = [v for v in vs if v.name == forced.variant] or vs
    variant = min(vs, key=lambda v: (ceil_div(p.m, v.params["block_m"]), v.params["block_m"]))
    return Choice(variant, variant.params["block_n"], min(split_k or 1, max(1, WORKSPACE_CAP // (4 * p.m * p.n))))
