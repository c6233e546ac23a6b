"""Which variant runs a GEMM on integer weights."""

import math
from collections.abc import Sequence

from .devices import Gpu
from .launch import ceil_div
from .manifest import Variant
from .plans import forced


def choose_packed(gpu: Gpu, variants: list[Variant], m: int, sizes: Sequence[int], k: int, swiglu: bool) -> Variant:
    """For results of `sizes` columns, among variants that all give them."""

    def microseconds(variant: Variant) -> float:
        """On the busiest compute unit. It counts instructions and round trips to memory, and is fitted to no GPU."""
        v = variant.params
        blocks = sum(ceil_div(n, v["block_n"] >> swiglu) for n in sizes) * ceil_div(m, v["block_m"])
        per_unit, steps = ceil_div(blocks, gpu.units), ceil_div(k, 128 * v["warps"])
        # Cycles for 128 columns: unpacking the weights; multiplying them and applying scales; loading and summing x.
        cycles = v["block_n"] * (1.2 + v["block_m"] / 32 * (2 + 128 / v["group"])) + 2 * v["block_m"]
        work = per_unit * steps * v["warps"] * cycles / 1800
        waits = ceil_div(per_unit, variant.blocks_per_unit) * ceil_div(steps, v["depth"]) * gpu.manifest.latency
        return math.hypot(work, waits)

    return min([variant for variant in variants if variant.name == forced.variant] or variants, key=microseconds)
