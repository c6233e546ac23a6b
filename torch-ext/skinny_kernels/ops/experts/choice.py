"""Which variants run the experts' two GEMMs."""

from typing import NamedTuple

from ...runtime.devices import Gpu
from ...runtime.launch import ceil_div
from ...runtime.manifest import Variant
from ...runtime.plans import named
from ..linear.problem import queue_bytes


class ExpertsProblem(NamedTuple):
    dtype: str
    rows: int
    top_k: int
    experts: int
    width: int  # of x
    inner: int
    norm: bool
    kinds: tuple[tuple[str, int], ...]  # of the two stacks: the format, and the largest group that a variant may have

    @property
    def pairs(self) -> int:
        return self.rows * self.top_k

    def jobs(self, tile: int) -> int:
        """The most that any routing needs. Each is an expert, with up to `tile` of the pairs that chose it."""
        if self.rows == 1:
            return self.pairs
        return min(self.pairs, (self.pairs + min(self.experts, self.pairs) * (tile - 1)) // tile)

    def workspace_bytes(self, tile: int) -> int:
        """The normalised rows, each pair's result of both GEMMs, and the table of jobs."""
        return (
            2 * self.rows * self.width
            + self.pairs * (2 * self.inner + 4 * self.width)
            + 4 * self.jobs(tile) * (2 + tile)
        )


def choose_tiles(gpu: Gpu, p: ExpertsProblem) -> tuple[Variant, Variant]:
    """For gate and up, with the norm if one of that height folds it; and for down. They have one height."""
    listed = [variant for variant in gpu.manifest.select(dtype=p.dtype) if variant.kernel == "gemm_experts"]
    first, second = (
        [v for v in listed if v.params["weight"] == name and v.params["group"] <= group] for name, group in p.kinds
    )
    first = [v for v in first if v.params["block_n"] > 16 and (p.norm or not v.params["norm"])]
    second = [v for v in second if not v.params["norm"]]
    common = {v.params["block_m"] for v in first} & {v.params["block_m"] for v in second}
    heights = sorted(common & {v.params["block_m"] for v in named(listed)} or common)
    # A second job of one expert finds its weights in the cache, so a tile need only hold most experts' pairs.
    height = next((each for each in heights if 3 * p.pairs <= 2 * each * p.experts or p.rows <= each), heights[-1])

    def best(variants: list[Variant], k: int) -> Variant:
        usable = [variant for variant in variants if variant.params["block_m"] == height]

        def rank(variant: Variant) -> tuple[bool, bool, int]:
            """A round of a block's loop should be full, and of the rest, long."""
            size = queue_bytes(variant)
            return not variant.params["norm"], ceil_div(2 * k, size) * size > 2.25 * k, -size

        return min(named(usable) or usable, key=rank)

    return best(first, p.width), best(second, p.inner)
