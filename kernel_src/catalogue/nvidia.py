"""NVIDIA's tile sets. Hopper's was fitted by timing, and Ampere's borrows from it."""

import functools
from collections.abc import Iterator

from .tiles import (
    AttentionTile,
    BitserialTile,
    ExpertsTiles,
    FusedTiles,
    GemmTile,
    PackedTile,
    RowTile,
    TileSet,
    direct,
)


def early(block_n: int, *, warps: int, slice_bytes: int = 128, fit: int | None = None) -> GemmTile:
    return GemmTile("early", 8, block_n, warps, slice_bytes, 1, fit or 16 // warps)


def staged(block_m: int, block_n: int, *, depth: int, slice_bytes: int = 256, fit: int = 2) -> GemmTile:
    return GemmTile("staged", block_m, block_n, max(4, block_n // 16), slice_bytes, depth, fit)


_HOPPER_GEMM = {
    "plain": [
        direct(8, 16, warps=4, slice_bytes=256),
        direct(8, 16, warps=8, slice_bytes=256, fit=3),
        direct(8, 16, warps=16, slice_bytes=256),
        direct(8, 32, warps=8, slice_bytes=256),
        direct(8, 32, warps=4),
        direct(16, 16, warps=16),
        direct(16, 32, warps=4),
        staged(8, 16, depth=4),
        staged(8, 32, depth=5),
        staged(8, 64, depth=6),
        staged(16, 16, depth=3),
        staged(16, 32, depth=4),
        staged(16, 64, depth=5),
        staged(32, 32, depth=7, slice_bytes=128),
        staged(32, 32, depth=6, fit=1),
        staged(32, 64, depth=4),
        staged(32, 64, depth=8, fit=1),
        staged(32, 128, depth=5, fit=1),
        staged(64, 32, depth=4, fit=1),
        staged(64, 64, depth=3),
        staged(64, 64, depth=7, fit=1),
        staged(64, 128, depth=4, fit=1),
    ],
    "widening": [
        direct(8, 16, warps=4, slice_bytes=256),
        direct(8, 32, warps=4),
        early(16, warps=4, slice_bytes=256),
        early(16, warps=8, fit=3),
        early(16, warps=8, slice_bytes=256),
        early(16, warps=16),
        early(16, warps=16, slice_bytes=256),
        early(32, warps=8),
        early(32, warps=16),
        staged(32, 64, depth=3),
        staged(64, 64, depth=4, slice_bytes=128),
    ],
    "blocks": [
        direct(8, 16, warps=4, depth=2),
        direct(8, 16, warps=8, depth=2),
        direct(8, 16, warps=16, depth=2),
        direct(16, 16, warps=8),
        staged(8, 32, depth=4),
        staged(16, 32, depth=3),
        staged(16, 64, depth=4),
        staged(32, 64, depth=3),
        staged(64, 64, depth=4, slice_bytes=128),
    ],
    "fp8 blocks": [staged(64, 128, depth=6, slice_bytes=128, fit=1)],
    "int4": [staged(32, 64, depth=4, slice_bytes=128), staged(64, 128, depth=4, slice_bytes=128, fit=1)],
    "bf16 int4": [staged(64, 64, depth=5, slice_bytes=128, fit=1)],
}
# The staged loop needs Hopper's warpgroup instruction, so tall direct tiles stand in for it.
_AMPERE_GEMM = {
    "plain": [
        *(tile for tile in _HOPPER_GEMM["plain"] if tile.loop == "direct"),
        direct(8, 16, warps=8, slice_bytes=256, depth=2),
        direct(16, 16, warps=8, depth=2),
        direct(16, 32, warps=8, depth=2),
        direct(32, 32, warps=4),
        direct(32, 32, warps=8),
        direct(32, 64, warps=4),
        direct(64, 32, warps=4),
    ],
}
_FUSED_16 = FusedTiles(
    [direct(8, 16, warps=8, slice_bytes=256), direct(8, 32, warps=8)],
    [direct(8, 32, warps=4, slice_bytes=256)],
)
_SWIGLU_FP8 = [direct(8, 32, warps=4), direct(8, 32, warps=8)]
_FUSED = {
    ("bf16", "bf16"): _FUSED_16,
    ("fp16", "fp16"): _FUSED_16,
    ("bf16", "fp8"): FusedTiles(
        [early(16, warps=8), direct(8, 16, warps=8, fit=3)],
        [*_SWIGLU_FP8, early(32, warps=4, slice_bytes=256, fit=2)],
    ),
    ("fp16", "fp8"): FusedTiles([direct(8, 16, warps=8)], _SWIGLU_FP8),
}
_EXPERTS = ExpertsTiles(
    [
        direct(8, 32, warps=4),
        direct(8, 32, warps=4, slice_bytes=256),
        direct(16, 32, warps=4),
        direct(32, 64, warps=4),
        direct(8, 16, warps=8, slice_bytes=256),
    ],
    direct(16, 32, warps=4),
    [direct(8, 32, warps=4, depth=2)],
)
_ATTENTION = [
    AttentionTile(8, 64, 16, warps=8),
    AttentionTile(8, 64, 16, warps=4, fit=3),
    AttentionTile(8, 128, 16, warps=8),
    AttentionTile(8, 128, 16, warps=4, fit=3),
    AttentionTile(8, 512, 16, warps=8, caps=True, parts=4),
]


def _packed(bits: int, bf16: bool, *, hopper: bool = False) -> Iterator[PackedTile]:
    # Wide outputs want few warps to a block, and narrow ones many, or many blocks.
    yield from (PackedTile(8, 8, 2 if bits <= 4 else 1, 2), PackedTile(16, 8, 1, group=32))
    if bits == 4 or (bf16 and bits <= 2):
        yield PackedTile(8, 4, 2, 4)
    if bits == 4 or (bf16 and bits <= 3):
        yield PackedTile(8, 16, 2 if hopper or bits < 4 else 1, 1)  # the deeper one spills on Ampere
    if bits == 4 or (bf16 and bits in (2, 8)):
        yield PackedTile(16, 4, 2, 2)
    if bf16:
        yield PackedTile(8, 8, 1, 2 if bits < 8 else 1, norm=True)
    if bf16 and bits > 3:
        yield PackedTile(8, 16, 1, 2, block_n=16) if bits == 4 else PackedTile(8, 8, 2, 2, block_n=16)
    if bf16 and bits == 4:
        yield from (PackedTile(16, 4, 1, 4), PackedTile(16, 8, 2, 1), PackedTile(8, 8, 1, 2, group=32))


AMPERE = TileSet(
    gemm=_AMPERE_GEMM,
    fused=_FUSED,
    packed=_packed,
    float4=[PackedTile(8, 8, 1, 2), PackedTile(16, 8, 1), PackedTile(8, 4, 2), PackedTile(8, 16, 1, 1, block_n=16)],
    experts=_EXPERTS,
    attention=[*_ATTENTION, AttentionTile(8, 256, 16, warps=8, caps=True, parts=2)],
    bitserial=[
        BitserialTile("popcount", 1, 32, 8, 2, 4),
        BitserialTile("popcount", 1, 32, 16, 2, 1),
        BitserialTile("popcount", 1, 32, 16, 2, 4),
        BitserialTile("popcount", 1, 32, 16, 2, 8),
        BitserialTile("popcount", 1, 64, 32, 1, 2),
        BitserialTile("unpack", 2, 32, 8, 1, 4),
    ],
    piece_threads=256,  # few rows end sooner with 4 elements to a thread than with 8
)
HOPPER = AMPERE._replace(
    gemm=_HOPPER_GEMM,
    packed=functools.partial(_packed, hopper=True),
    attention=[*_ATTENTION, AttentionTile(8, 256, 16, warps=4, caps=True)],  # which spills on Ampere
    cluster_norms=(RowTile("row", 2048, 256, cluster=4), RowTile("row", 2048, 256, cluster=8)),
    cluster_rows=(RowTile("row", 2048, 256, cluster=8), RowTile("row", 4096, 512, cluster=8)),
)
