"""Which variant runs attention, and how it splits the cache."""

import functools
from typing import NamedTuple

from ...runtime import tuning_file
from ...runtime.devices import Gpu
from ...runtime.launch import ceil_div
from ...runtime.manifest import Manifest, Variant
from ...runtime.plans import decide, forced, named
from ...runtime.workspace import workspace_cap

_UNSPLIT_SLOTS = 384  # up to here, more steps usually cost less than the launch that merges the splits
_UNSPLIT_WIDE_SLOTS = 128
_UNSPLIT_CROWDED_SLOTS = 1024
_UNSPLIT_CANDIDATES = (32, 64, _UNSPLIT_WIDE_SLOTS, _UNSPLIT_SLOTS, 768, _UNSPLIT_CROWDED_SLOTS)
_LEAST_FILL = 0.7  # of the compute units
_EVEN_FILL = 0.85  # of the places for small blocks, in the mean over a grid's rounds


@functools.cache
def attention_variants(manifest: Manifest, dtype: str | None, head_dim: int, capped: bool = False) -> list[Variant]:
    listed = [variant for variant in manifest.select(dtype=dtype) if variant.kernel == "decode_attention"]
    return [v for v in listed if head_dim <= v.params["width"] and (v.params.get("caps") or not capped)]


@functools.cache
def mergers(manifest: Manifest, dtype: str) -> list[Variant]:
    """By the most splits that each takes."""
    listed = [variant for variant in manifest.select(dtype=dtype) if variant.kernel == "merge_attention"]
    return sorted(listed, key=lambda variant: variant.params["splits"])


class AttentionProblem(NamedTuple):
    """What the choice depends on. The cache's capacity is left out, since a result's bits must not depend on that."""

    dtype: str
    batch: int
    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    capped: bool = False  # whether the scores have a soft cap

    def tiles(self, variant: Variant) -> int:
        """Blocks for each split of a sequence."""
        return self.kv_heads * ceil_div(self.group, variant.params["heads"])

    def workspace_bytes(self, splits: int) -> int:
        """Each split's fp32 result for each query head, and its weight."""
        return 4 * self.batch * self.kv_heads * self.group * splits * (self.head_dim + 1) if splits > 1 else 0

    @property
    def key(self) -> str:
        """In the tuning file."""
        return str(self)

    def __str__(self) -> str:
        heads, cap = self.kv_heads * self.group, ", capped" * self.capped
        return f"attention {self.batch}x{heads}x{self.head_dim} {self.dtype}, {self.kv_heads} KV heads{cap}"


class Partition(NamedTuple):
    """All that orders attention's sums, but for the number of slots that a sequence sees, which the kernel finds."""

    variant: Variant
    splits: int  # at most
    unsplit_slots: int  # a sequence with no more earlier slots than this is not split

    @property
    def step(self) -> int:
        """The slots that a block reads at a time."""
        return self.variant.params["warps"] // self.variant.params.get("parts", 1) * self.variant.params["slots"]

    def merger(self, manifest: Manifest) -> Variant | None:
        """The same one however many splits a sequence uses, since each has its own order."""
        listed = mergers(manifest, self.variant.params["dtype"])
        return next((variant for variant in named(listed) or listed if self.splits <= variant.params["splits"]), None)

    def splits_for(self, earlier_slots: int) -> int:
        """How many splits a sequence uses when it sees that many slots before the new one."""
        return min(self.splits, ceil_div(earlier_slots, self.step)) if earlier_slots > self.unsplit_slots else 1

    def workspace_bytes(self, p: AttentionProblem) -> int:
        return p.workspace_bytes(self.splits)

    def __str__(self) -> str:
        return self.variant.name + f", up to {self.splits} splits past {self.unsplit_slots} slots" * (self.splits > 1)


def _narrowest(gpu: Gpu, p: AttentionProblem) -> list[Variant]:
    variants = attention_variants(gpu.manifest, p.dtype, p.head_dim, p.capped)
    width = min(variant.params["width"] for variant in variants)
    return named(variants) or [variant for variant in variants if variant.params["width"] == width]


def _most_splits(gpu: Gpu, p: AttentionProblem, variant: Variant, waves: int = 1) -> int:
    """That the merge takes, and that the GPU runs in so many rounds of blocks."""
    resident = waves * gpu.units * variant.blocks_per_unit // (p.batch * p.tiles(variant))
    listed = named(mergers(gpu.manifest, p.dtype)) or mergers(gpu.manifest, p.dtype)
    few, many = (merger.params["splits"] for merger in (listed[0], listed[-1]))
    return max(1, min(resident, many if 2 * resident > 3 * few else few))  # a few more are not worth a larger merge


def default_partition(gpu: Gpu, p: AttentionProblem) -> Partition:
    variants = _narrowest(gpu, p)
    blocks = p.batch * p.tiles(variants[0])
    # Large blocks end a short cache soonest. Small ones are for grids that would crowd the GPU, or that large
    # ones could neither split nor spread over most of it.
    large = 2 * blocks <= gpu.units or _LEAST_FILL * gpu.units <= blocks <= gpu.units
    variant = min(variants, key=lambda v: -v.threads if large else v.threads)
    splits, cap, places = _most_splits(gpu, p, variant), workspace_cap(), gpu.units * variant.blocks_per_unit
    even = next((n for n in range(splits, 9) if n * blocks >= _EVEN_FILL * places * ceil_div(n * blocks, places)), 0)
    if not large and even > splits and p.workspace_bytes(even) <= cap:
        return Partition(variant, even, _UNSPLIT_CROWDED_SLOTS)  # several full rounds, in place of a thin one
    while p.workspace_bytes(splits) > cap:
        splits -= 1
    # The merge is cheapest when it starts early, on a GPU that is all but idle. Wide heads then split at once.
    idle = gpu.manifest.pdl and forced.pdl and 4 * blocks <= gpu.units
    width = variant.params["width"]
    unsplit = _UNSPLIT_WIDE_SLOTS if idle and width > 64 else _UNSPLIT_SLOTS
    return Partition(variant, splits, unsplit // (4 if width > 256 else 1))


def ways(gpu: Gpu, p: AttentionProblem) -> list[Partition]:
    """All that the tuner may try."""
    listed = []
    for variant in _narrowest(gpu, p):
        most = _most_splits(gpu, p, variant)
        counts = {max(1, most // 2), most, _most_splits(gpu, p, variant, waves=2)} - {1}
        listed.append(Partition(variant, 1, _UNSPLIT_SLOTS))
        listed += [Partition(variant, count, slots) for count in sorted(counts) for slots in _UNSPLIT_CANDIDATES]
    return listed


def choose_attention(gpu: Gpu, p: AttentionProblem) -> Partition:
    def tuned_or_default() -> Partition:
        default = default_partition(gpu, p)
        for variant, entry in tuning_file.winners(gpu, [p.key], default, _narrowest(gpu, p)):
            assert isinstance(variant, Variant)
            tuned = Partition(variant, entry.splits, entry.unsplit_slots)
            if tuned.merger(gpu.manifest) and tuned.workspace_bytes(p) <= workspace_cap():
                return tuned
        return default

    return decide(p, tuned_or_default)
