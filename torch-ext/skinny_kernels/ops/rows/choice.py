"""Which variant runs a row op, and on what grid: list, filter, rank."""

from ...runtime.devices import Gpu
from ...runtime.drivers import Grid
from ...runtime.launch import MOST_BLOCKS, ceil_div
from ...runtime.manifest import Variant
from ...runtime.plans import forced


def choose_rowwise(
    gpu: Gpu,
    op: str,
    dtype: str,
    fp8: bool,
    rows: int,
    width: int,
    *,
    whole_rows: bool,
    aligned: bool,
    fp32_weight: bool = False,
    adds: bool = False,
) -> tuple[Variant, Grid, bool]:
    """The variant, its grid, and whether it should prefetch its input.

    `whole_rows` says that the op reduces over a row; `aligned` that every row starts and ends on 16 bytes.
    """
    # Small enough for all blocks to start while the previous kernel still runs.
    small = rows * width <= 8 * 1024 * gpu.units
    # From about a row to each unit, spreading the rows only adds the exchange, unless a block could barely hold one.
    spread = 6 * rows <= gpu.units or (rows > gpu.units and width > 12288)

    def can_run(variant: Variant) -> bool:
        p = variant.params
        if (p["aligned"] and not aligned) or (p["span"] == "piece") == whole_rows:
            return False
        if (p.get("fp32_weight", False), p.get("adds", False)) != (fp32_weight, adds):
            return False
        return p["span"] != "row" or width <= p["block"] * p["cluster"]

    def rank(variant: Variant) -> tuple[int, ...]:
        p = variant.params
        held = p["block"] * p["cluster"]
        if p["span"] == "piece":
            return variant.name != forced.variant, not p["aligned"], held if small or width < held else -held
        shape = width > held, held, (p["cluster"] > 1) != spread, p["span"] == "loop"
        return variant.name != forced.variant, not p["aligned"], *shape

    variant = min(filter(can_run, gpu.manifest.select(op=op, dtype=dtype, fp8=fp8)), key=rank)
    p = variant.params
    parts = ceil_div(width, p["block"]) if p["span"] == "piece" else p["cluster"]
    tiles = ceil_div(rows, p["rows"])
    layers = ceil_div(tiles, MOST_BLOCKS)
    # A few rows arrive quickly anyway. With many, blocks that just stream would only ask for everything twice.
    prefetch = rows * width > 65536 and (small or whole_rows)
    return variant, (parts, ceil_div(tiles, layers), layers), prefetch
