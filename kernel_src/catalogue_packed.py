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
    yield from (Tile(8, 8, 1, 2), Tile(16, 8, 1, group=32))
    if folds:
        yield Tile(8, 8, 1, 2, norm=True)
    if bits == 4 or (folds and bits in (2, 3, 5, 6, 8)):
        yield Tile(8, 16, 1, 1)
    if bits == 4 or (folds and bits == 2):
        yield from (Tile(8, 4, 2, 4), Tile(16, 4, 1, 4))
    if folds and bits in (2, 4):
        yield Tile(8, 8, 1, 3, block_n=16)
    if folds and bits == 4:
        yield from (Tile(8, 4, 1, 4, norm=True), Tile(8, 16, 1, 1, norm=True), Tile(8, 8, 1, 2, group=32))
        yield from (Tile(16, 8, 1, 2), Tile(16, 16, 1, 1), Tile(32, 4, 1, 2), Tile(32, 8, 1))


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
