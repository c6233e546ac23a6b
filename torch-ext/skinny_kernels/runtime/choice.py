"""Which variant runs a call, on what grid: list, filter, rank."""

from typing import NamedTuple

from .devices import Gpu
from .drivers import Grid
from .manifest import Variant
from .plans import forced

WORKSPACE_CAP = 128 << 20
_MOST_BLOCKS = 65535  # along a grid's second and third axes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _narrow(variants: list[Variant]) -> list[Variant]:
    return [variant for variant in variants if variant.name == forced.variant] or variants


def choose_rowwise(
    gpu: Gpu, op: str, dtype: str, fp8: bool, rows: int, width: int, *, whole_rows: bool, aligned: bool
) -> tuple[Variant, Grid]:
    """`whole_rows` says that the op reduces over a row; `aligned` that every row starts and ends on 16 bytes."""

    def can_run(variant: Variant) -> bool:
        p = variant.params
        if p["aligned"] and not aligned:
            return False
        if p["span"] == "piece":
            return not whole_rows
        if fp8 and op != "norm" and not whole_rows:
            return False
        return p["span"] == "loop" or width <= p["block"] * p["cluster"]

    def rank(variant: Variant) -> tuple[int, ...]:
        p = variant.params
        return not p["aligned"], p["span"] == "loop", p["block"] * p["cluster"], (p["cluster"] > 1) != (rows <= 32)

    variant = min(_narrow(list(filter(can_run, gpu.manifest.select(op=op, dtype=dtype, fp8=fp8)))), key=rank)
    p = variant.params
    parts = ceil_div(width, p["block"]) if p["span"] == "piece" else p["cluster"]
    tiles = ceil_div(rows, p["rows"])
    layers = ceil_div(tiles, _MOST_BLOCKS)
    return variant, (parts, ceil_div(tiles, layers), layers)


class GemmChoice(NamedTuple):
    variant: Variant
    grid: Grid  # N tiles, M tiles, splits
    split_bytes: int
    prefetch_bytes: int


def workspace_bytes(m: int, n: int, splits: int) -> int:
    """Split-K keeps one fp32 result per split."""
    return 4 * splits * m * n if splits > 1 else 0


def choose_gemm(gpu: Gpu, dtype: str, m: int, n: int, k_bytes: int, split_k: int | None) -> GemmChoice:
    candidates = _narrow([v for v in gpu.manifest.select(dtype=dtype) if "block_m" in v.params])
    variant = min(candidates, key=lambda v: (ceil_div(m, v.params["block_m"]), v.params["block_m"]))
    splits = min(split_k or 1, _MOST_BLOCKS, max(1, WORKSPACE_CAP // (workspace_bytes(m, n, 2) // 2)))
    # Whole cache lines to a split, and no split left empty.
    split_bytes = ceil_div(k_bytes, 128 * splits) * 128
    p = variant.params
    grid = ceil_div(n, p["block_n"]), ceil_div(m, p["block_m"]), ceil_div(k_bytes, split_bytes)
    return GemmChoice(variant, grid, split_bytes, 0)
