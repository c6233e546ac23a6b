"""Which variant runs a row op, on what grid: list, filter, rank."""

from .devices import Gpu
from .drivers import Grid
from .launch import MOST_BLOCKS, ceil_div
from .manifest import Variant
from .plans import forced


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
    layers = ceil_div(tiles, MOST_BLOCKS)
    return variant, (parts, ceil_div(tiles, layers), layers)
