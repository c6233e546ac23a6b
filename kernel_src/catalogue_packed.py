"""The variants for integer weights. Sixteen formats share the budget, so most get two or three tiles."""

from collections.abc import Iterator
from typing import NamedTuple

from .compiler import Variant
from .dequantize import dequantize_packed
from .gemm_packed import gemm_packed
from .occupancy import register_cap
from .targets import Target


class Tile(NamedTuple):
    block_m: int
    warps: int
    depth: int
    fit: int | None = None  # as in catalogue.Tile
    block_n: int = 32
    group: int = 128  # every format has a tile with 32, which takes any call
    norm: bool = False


def _nvidia_tiles(bits: int, folds: bool) -> Iterator[Tile]:
    # Wide outputs want few warps to a block, and narrow ones many, or many blocks.
    yield from (Tile(8, 8, 2 if bits <= 4 else 1, 2), Tile(16, 8, 1, group=32))
    if bits == 4 or (folds and bits <= 2):
        yield Tile(8, 4, 2, 4)
    if bits == 4 or (folds and bits <= 3):
        yield Tile(8, 16, 2, 1)
    if bits == 4 or (folds and bits in (2, 8)):
        yield Tile(16, 4, 2, 2)
    if folds:
        yield Tile(8, 8, 1, 2 if bits < 8 else 1, norm=True)
    if folds and bits > 3:
        yield Tile(8, 16, 1, 2, block_n=16) if bits == 4 else Tile(8, 8, 2, 2, block_n=16)
    if folds and bits == 4:
        yield from (Tile(16, 4, 1, 4), Tile(16, 8, 2, 1), Tile(8, 8, 1, 2, group=32))


def _amd_tiles(bits: int, folds: bool) -> Iterator[Tile]:
    yield Tile(16, 8, 4, block_n=16)  # narrow outputs need this many blocks to fill the compute units
    yield from (Tile(16, 8, 2), Tile(16, 4, 2, group=32))
    if folds:
        yield Tile(16, 8, 2, norm=True)
    if bits in (4, 8):
        yield Tile(32, 4, 2)


def packed_variants(target: Target) -> Iterator[Variant]:
    tiles = _nvidia_tiles if target.backend == "cuda" else _amd_tiles
    for dtype in ("bf16", "fp16"):
        yield Variant(dequantize_packed, 4, {"DTYPE": dtype, "ROWS": 16, "BLOCK": 512})
        for bits in range(1, 9):
            for t in tiles(bits, dtype == "bf16"):
                form = {"DTYPE": dtype, "WEIGHT": f"int{bits}", "GROUP": t.group, "NORM": t.norm}
                sizes = {"BLOCK_M": t.block_m, "BLOCK_N": t.block_n, "DEPTH": t.depth}
                yield Variant(gemm_packed, t.warps, form | sizes, register_cap(t.warps, t.fit))
