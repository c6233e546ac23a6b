"""Which variants run the experts' two GEMMs."""

from typing import NamedTuple

from ...formats import TILED
from ...runtime import tuning_file
from ...runtime.devices import Gpu
from ...runtime.launch import ceil_div
from ...runtime.manifest import Variant
from ...runtime.plans import decide, named
from ...runtime.workspace import workspace_cap
from ..linear.problem import queue_bytes, row_count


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

    @property
    def key(self) -> str:
        """In the tuning file."""
        return str(self._replace(rows=row_count(self.rows)))

    def __str__(self) -> str:
        names = (f"{name} in groups of {group}" if name in TILED else name for name, group in self.kinds)
        sizes = f"{self.rows}x{self.width}x{self.inner} {self.dtype} x {' and '.join(dict.fromkeys(names))}"
        return f"experts {sizes}, {self.top_k} of {self.experts}" + ", norm" * self.norm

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


class Tiles(NamedTuple):
    """They have one height."""

    variant: Variant  # for gate and up, with the norm if it folds one
    down: Variant

    def workspace_bytes(self, p: ExpertsProblem) -> int:
        return p.workspace_bytes(self.variant.params["block_m"])

    def __str__(self) -> str:
        return f"{self.variant.name}, then {self.down.name}"


def _best(variants: list[Variant], k: int) -> Variant:
    def rank(variant: Variant) -> tuple[bool, bool, int]:
        """A round of a block's loop should be full, and of the rest, long."""
        size = queue_bytes(variant)
        return not variant.params["norm"], ceil_div(2 * k, size) * size > 2.25 * k, -size

    return min(named(variants) or variants, key=rank)


def _all_tiles(gpu: Gpu, p: ExpertsProblem) -> list[Tiles]:
    """Each variant that can take gate and up, with the best of its height for down."""
    listed = [variant for variant in gpu.manifest.select(dtype=p.dtype) if variant.kernel == "gemm_experts"]
    first, second = (
        [v for v in listed if v.params["weight"] == name and v.params["group"] <= group] for name, group in p.kinds
    )
    tiles = []
    for variant in first:
        downs = [v for v in second if v.params["block_m"] == variant.params["block_m"] and not v.params["norm"]]
        if downs and variant.params["block_n"] > 16 and (p.norm or not variant.params["norm"]):
            tiles.append(Tiles(variant, _best(downs, p.inner)))
    return tiles


def ways(gpu: Gpu, p: ExpertsProblem) -> list[Tiles]:
    """All that the tuner may try."""
    return [tiles for tiles in _all_tiles(gpu, p) if tiles.workspace_bytes(p) <= workspace_cap()]


def _default_tiles(gpu: Gpu, p: ExpertsProblem) -> Tiles:
    listed = _all_tiles(gpu, p)
    listed = [tiles for tiles in listed if named(tiles)] or listed
    heights = sorted({tiles.variant.params["block_m"] for tiles in listed})
    # A second job of one expert finds its weights in the cache, so a tile need only hold most experts' pairs.
    height = next((each for each in heights if 3 * p.pairs <= 2 * each * p.experts or p.rows <= each), heights[-1])
    usable = {tiles.variant: tiles for tiles in listed if tiles.variant.params["block_m"] == height}
    return usable[_best(list(usable), p.width)]


def choose_tiles(gpu: Gpu, p: ExpertsProblem) -> Tiles:
    def tuned_or_default() -> Tiles:
        default, usable = _default_tiles(gpu, p), {tiles.variant: tiles for tiles in ways(gpu, p)}
        winners = tuning_file.winners(gpu, [p.key], default, list(usable))
        return next((usable[variant] for variant, _ in winners if isinstance(variant, Variant)), default)

    return decide(p, tuned_or_default)
