"""The variants that each target gets. Sparse on purpose: sizes, strides and cheap options are run-time arguments."""

import itertools
from collections.abc import Iterator

from triton import JITFunction

from ..attention import decode_attention, merge_attention
from ..bitserial.dense import bitserial_dense
from ..bitserial.pack import bitserial_pack
from ..delta import gated_delta_step
from ..formats.float4 import dequantize_float4
from ..formats.fp8 import dequantize
from ..formats.integer import dequantize_packed
from ..gemm.experts import gemm_experts
from ..gemm.fused import gemm_fused, gemm_packed
from ..gemm.skinny import gemm_skinny, sum_splits
from ..gemm.staged import PRODUCER_WARPS
from ..rope import rotate_heads
from ..routing import choose_experts, group_pairs, sum_experts
from ..rowwise import rowwise
from ..sampling.kernels import pick_token, score_tokens
from ..targets import Target
from ..toolchain.occupancy import register_cap
from ..toolchain.recipe import Recipe
from . import amd, nvidia
from .tiles import FLOAT4_GROUPS, GemmTile, RowTile, TileSet

TILE_SETS = {"cdna": amd.CDNA, "cdna3": amd.CDNA3, "ampere": nvidia.AMPERE, "hopper": nvidia.HOPPER}
HALVES = ("bf16", "fp16")


def catalogue(target: Target) -> list[Recipe]:
    """In the manifest's order, in which the runtime breaks ties."""
    tiles, lanes = TILE_SETS[target.tiles], target.warp_size
    recipes = [*_gemms(tiles), *_row_kernels(tiles, lanes), *_fused_gemms(tiles), *_attention(tiles, lanes)]
    recipes += [*_packed_gemms(tiles), *_bitserial(tiles, lanes), Recipe(sum_splits, 128 // lanes, {"BLOCK_N": 128})]
    recipes += [Recipe(dequantize, 4, {"DTYPE": d, "WEIGHT": "fp8", "ROWS": 8, "BLOCK": 1024}) for d in HALVES]
    recipes += [*_sampling(lanes), *_experts(tiles, lanes)]
    unfused = {"enable_fp_fusion": False}  # or the lanes that share a sum of squares would each round it otherwise
    recipes += [Recipe(gated_delta_step, 256 // lanes, {"DTYPE": dtype, "STATE": 128}, unfused) for dtype in HALVES]
    return [r for r in recipes if target.fp8 or not (r.params.get("FP8") or r.params.get("WEIGHT") == "fp8")]


def _gemms(tiles: TileSet) -> Iterator[Recipe]:
    formats = [(dtype, dtype, "outer", "plain") for dtype in (*HALVES, "fp8")]
    formats += [(dtype, "fp8", "outer", "widening") for dtype in HALVES]
    formats += [(dtype, "fp8", "blocks", "blocks") for dtype in (*HALVES, "fp8")]
    formats += [(dtype, "int4", "blocks", "int4") for dtype in HALVES]
    for dtype, weight, scales, kind in formats:
        listed = tiles.gemm.get(kind, []) + tiles.gemm.get(f"{dtype} {kind}", [])
        # Widening to fp16 is a quarter of the work of widening to bf16, and not worth doing early.
        plain = [t._replace(loop="direct") if t.loop == "early" else t for t in listed]
        for tile in {t[:-1]: t for t in plain}.values() if dtype == "fp16" else listed:
            yield _gemm(gemm_skinny, tile, DTYPE=dtype, WEIGHT=weight, SCALES=scales)


def _fused_gemms(tiles: TileSet) -> Iterator[Recipe]:
    for (dtype, weight), fused in tiles.fused.items():
        for swiglu, listed in ((False, fused.plain), (True, fused.swiglu)):
            for tile, norm in itertools.product(listed, (True, False) if dtype == "bf16" else (False,)):
                yield _gemm(gemm_fused, tile, DTYPE=dtype, WEIGHT=weight, NORM=norm, SWIGLU=swiglu)


def _gemm(kernel: JITFunction, tile: GemmTile, **params: object) -> Recipe:
    sizes = {"BLOCK_M": tile.block_m, "BLOCK_N": tile.block_n, "SLICE_BYTES": tile.slice_bytes, "DEPTH": tile.depth}
    options = register_cap(tile.warps + PRODUCER_WARPS.value * (tile.loop == "staged"), tile.fit)
    return Recipe(kernel, tile.warps, {"LOOP": tile.loop, **params, **sizes}, options)


def _packed_gemms(tiles: TileSet) -> Iterator[Recipe]:
    """Twenty formats share the budget, so most get two or three tiles."""
    for dtype in ("bf16", "fp16"):
        yield Recipe(dequantize_packed, 4, {"DTYPE": dtype, "ROWS": 16, "BLOCK": 512})
        yield Recipe(dequantize_float4, 4, {"DTYPE": dtype, "ROWS": 16, "BLOCK": 512})
        listed = {f"int{bits}": tiles.packed(bits, dtype == "bf16") for bits in range(1, 9)}
        for weight, group in FLOAT4_GROUPS.items():
            listed[weight] = [tile._replace(group=group) for tile in tiles.float4[: None if dtype == "bf16" else 2]]
        for weight, own in listed.items():
            for t in own:
                form = {"DTYPE": dtype, "WEIGHT": weight, "GROUP": t.group, "NORM": t.norm}
                sizes = {"BLOCK_M": t.block_m, "BLOCK_N": t.block_n, "DEPTH": t.depth}
                yield Recipe(gemm_packed, t.warps, form | sizes, register_cap(t.warps, t.fit))


def _experts(tiles: TileSet, lanes: int) -> Iterator[Recipe]:
    """Only the lowest 16-bit tiles fold the norm: with more rows, its own launch hardly counts."""
    usual = {"fp8": 128, "int4": 128, **FLOAT4_GROUPS}  # formats, with their groups
    yield from (Recipe(choose_experts, 1, {"EXPERTS": count, "ALIGNED": False}) for count in (128, 512))
    yield Recipe(group_pairs, 256 // lanes, {"PAIRS": 4096, "ALIGNED": False}, one_block=True)
    for dtype in HALVES:
        yield Recipe(sum_experts, 128 // lanes, {"DTYPE": dtype, "BLOCK": 128, "ALIGNED": False})
        for tile in tiles.experts.plain:
            folds = dtype == "bf16" and tile.block_m == tiles.experts.plain[0].block_m and tile.block_n > 16
            for norm in (True, False) if folds else (False,):
                yield _gemm(gemm_experts, tile, DTYPE=dtype, WEIGHT=dtype, GROUP=0, NORM=norm)
        for weight, group in (usual | {f"int{bits}": 32 for bits in range(1, 9)}).items():
            yield _gemm(gemm_experts, tiles.experts.quantised, DTYPE=dtype, WEIGHT=weight, GROUP=group, NORM=False)
        for tile, (weight, group) in itertools.product(tiles.experts.usual if dtype == "bf16" else (), usual.items()):
            tile = tile._replace(depth=1) if weight == "fp8" else tile  # whose step has twice the bytes
            yield _gemm(gemm_experts, tile, DTYPE=dtype, WEIGHT=weight, GROUP=group, NORM=False)


def _attention(tiles: TileSet, lanes: int) -> Iterator[Recipe]:
    for dtype in HALVES:
        for tile in tiles.attention:
            params = {"DTYPE": dtype, "HEADS": tile.heads, "WIDTH": tile.width, "SLOTS": tile.slots}
            params |= ({"CAPS": True} if tile.caps else {}) | ({"PARTS": tile.parts} if tile.parts > 1 else {})
            yield Recipe(decode_attention, tile.warps, params, register_cap(tile.warps, tile.fit))
        for width in (128, 512):
            yield Recipe(rotate_heads, 256 // lanes, {"DTYPE": dtype, "HEADS": 16, "WIDTH": width})
        for splits, width in ((32, 128), (128, 32)):
            yield Recipe(merge_attention, 4, {"DTYPE": dtype, "SPLITS": splits, "WIDTH": width})


def _bitserial(tiles: TileSet, lanes: int) -> Iterator[Recipe]:
    yield Recipe(bitserial_pack, 128 // lanes, {"RUN": 4, "ALIGNED": True})
    yield Recipe(bitserial_pack, 128 // lanes, {"RUN": 1, "ALIGNED": False})
    for t in tiles.bitserial:
        params = {"DESIGN": t.design, "PLANES": t.planes, "ROWS": t.rows, "COLUMNS": t.columns, "DEPTH": t.depth}
        yield Recipe(bitserial_dense, t.warps, params)


def _row_kernels(tiles: TileSet, lanes: int) -> Iterator[Recipe]:
    pieces = [RowTile("piece", 1024, tiles.piece_threads), RowTile("piece", 2048, 256)]
    pieces.append(RowTile("piece", 1024, 256, aligned=False))
    rows = [RowTile("row", 1024, 128), RowTile("row", 4096, 512), RowTile("row", 16384, 1024)]
    rows += [RowTile("loop", 8192, 512), RowTile("loop", 1024, 256, aligned=False)]
    norms = [*rows, RowTile("row", 2048, 256), *tiles.cluster_norms]
    rows += tiles.cluster_rows
    # Few models keep a norm's weight in fp32, so it gets one tile for narrow rows and two that take any row.
    few = [RowTile("row", 2048, 256), RowTile("loop", 4096, 512), RowTile("loop", 1024, 256, aligned=False)]
    for op, fp8, listed, more in (
        ("norm", False, [*norms, RowTile("row", 8192, 512), RowTile("row", 128, 128, rows=8)], {}),  # 128 is for heads
        ("norm", True, norms, {}),
        ("norm", False, few, {"FP32_WEIGHT": True}),
        ("norm", True, few, {"FP32_WEIGHT": True}),
        ("norm", False, [*few, RowTile("row", 4096, 512), RowTile("row", 8192, 1024)], {"ADDS": True}),
        ("silu_mul", False, pieces, {}),
        ("silu_mul", True, pieces + rows, {}),
        ("quantize", True, pieces + rows, {}),
    ):
        for dtype in HALVES:
            for tile in listed:
                params = {"OP": op, "DTYPE": dtype, "FP8": fp8, "ROWS": tile.rows, "BLOCK": tile.block}
                shape = {"SPAN": tile.span, "CLUSTER": tile.cluster, "ALIGNED": tile.aligned}
                yield Recipe(rowwise, tile.threads // lanes, {**params, **shape, **more})


def _sampling(lanes: int) -> Iterator[Recipe]:
    exact = {"enable_fp_fusion": False}  # score - top must be 0 for the top score, however large
    for samples, warps, more in ((False, 128 // lanes, {}), (True, 16, {"TILE": 64})):
        params = {"SAMPLES": samples, "BLOCK": 1024, "CHUNK": 128, "ALIGNED": False}
        yield Recipe(score_tokens, 256 // lanes, params, exact)
        yield Recipe(pick_token, warps, params | {"PARTS": 512} | more, exact)
