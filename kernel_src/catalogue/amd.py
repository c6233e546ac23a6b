"""AMD's tile sets. None was timed, so they span a range for the tuner to choose from.

There is no staged loop: a compute unit has far more registers than LDS, so the loads in flight wait in registers.
"""

from collections.abc import Iterator

from .tiles import AttentionTile, BitserialTile, ExpertsTiles, FusedTiles, GemmTile, PackedTile, TileSet, direct

_COMMON = [
    direct(16, 16, warps=4, depth=2),
    direct(16, 16, warps=8, depth=2),
    direct(16, 16, warps=16, depth=2),
    direct(32, 32, warps=8),
    direct(64, 32, warps=4),
]
_GEMM = {
    "plain": [
        *_COMMON,
        direct(16, 16, warps=8, depth=4),
        direct(16, 16, warps=16, depth=4),
        direct(16, 32, warps=8, depth=2),
        direct(32, 16, warps=8, depth=4),
        direct(32, 32, warps=8, depth=2),
        direct(32, 64, warps=4),
        direct(64, 64, warps=4),
    ],
    "blocks": _COMMON,
}
# Their speed is unmeasured, so only the tuner picks them.
_SPARSE = [GemmTile("sparse", 8, 16, 8, 128, 2), GemmTile("sparse", 8, 32, 4, 128, 2)]
_FUSED = FusedTiles(
    [direct(16, 16, warps=8, depth=2), direct(16, 32, warps=8, depth=2)],
    [direct(16, 32, warps=4, depth=2), direct(16, 32, warps=8, depth=2)],
)
_FUSED_SHALLOW = _FUSED._replace(plain=[_FUSED.plain[0], direct(16, 32, warps=8)])  # the deeper one spills with a norm
_EXPERTS = ExpertsTiles(
    [direct(16, 32, warps=4, depth=2), direct(32, 64, warps=4)], direct(16, 32, warps=4, depth=2), []
)


def _packed(bits: int, bf16: bool) -> Iterator[PackedTile]:
    yield PackedTile(16, 8, 4, block_n=16)  # narrow outputs need this many blocks to fill the compute units
    yield from (PackedTile(16, 8, 2), PackedTile(16, 4, 2, group=32))
    if bf16:
        yield PackedTile(16, 8, 2, norm=True)
    if bits in (4, 8):
        yield PackedTile(32, 4, 2)


CDNA = TileSet(
    gemm=_GEMM,
    fused={
        ("bf16", "bf16"): _FUSED,
        ("fp16", "fp16"): _FUSED,
        ("bf16", "fp8"): _FUSED_SHALLOW,
        ("fp16", "fp8"): _FUSED,
    },
    packed=_packed,
    float4=[PackedTile(16, 8, 2, block_n=16), PackedTile(16, 4, 2)],
    experts=_EXPERTS,
    # A narrower head would not fill a wave's 16-byte loads.
    attention=[
        AttentionTile(16, 128, 16, warps=4),
        AttentionTile(16, 256, 16, warps=4, caps=True, parts=2),
        AttentionTile(16, 512, 16, warps=4, caps=True, parts=4),
    ],
    bitserial=[
        BitserialTile("popcount", 1, 32, 2, 2, 2),
        BitserialTile("popcount", 1, 32, 2, 2, 8),
        BitserialTile("popcount", 1, 32, 4, 2, 4),
        BitserialTile("popcount", 1, 32, 8, 1, 4),
        BitserialTile("unpack", 1, 32, 16, 2, 4),
        BitserialTile("unpack", 2, 32, 16, 2, 4),
        BitserialTile("unpack", 4, 32, 16, 1, 4),
        BitserialTile("unpack", 4, 64, 64, 1, 4),
    ],
    piece_threads=128,
)
CDNA3 = CDNA._replace(gemm=_GEMM | {"fp8 plain": _SPARSE})
