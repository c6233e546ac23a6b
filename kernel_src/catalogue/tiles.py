"""The terms in which a tile set is written."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

FLOAT4_GROUPS = {"mxfp4": 32, "nvfp4": 16}


class GemmTile(NamedTuple):
    loop: str
    block_m: int  # rows of x
    block_n: int  # rows of the weight
    warps: int
    slice_bytes: int  # of a weight's row, that a warp takes in a step
    depth: int  # steps in flight
    fit: int | None = None  # caps the registers so that this many blocks fit an SM, where ptxas would take more


def direct(
    block_m: int, block_n: int, *, warps: int, slice_bytes: int = 128, depth: int = 1, fit: int | None = None
) -> GemmTile:
    return GemmTile("direct", block_m, block_n, warps, slice_bytes, depth, fit)


class PackedTile(NamedTuple):
    """For `gemm_packed`. Fields are as in GemmTile."""

    block_m: int
    warps: int
    depth: int
    fit: int | None = None
    block_n: int = 32
    group: int = 128  # every format has a tile with 32, which takes any call
    norm: bool = False


class AttentionTile(NamedTuple):
    heads: int
    width: int
    slots: int
    warps: int
    fit: int | None = None
    caps: bool = False  # whether it can cap the scores, which adds to the loop
    parts: int = 1  # warps that share a head's width


class RowTile(NamedTuple):
    span: str
    block: int
    threads: int
    rows: int = 1
    cluster: int = 1
    aligned: bool = True


class BitserialTile(NamedTuple):
    design: str
    planes: int
    rows: int
    columns: int
    depth: int
    warps: int


class FusedTiles(NamedTuple):
    plain: list[GemmTile]
    swiglu: list[GemmTile]  # these take 16 rows of each weight


class ExpertsTiles(NamedTuple):
    """A tile of 16 rows of the weight cannot take gate and up. A quantised warp's slice is always 128 columns."""

    plain: list[GemmTile]
    quantised: GemmTile  # for every format and size of group. `plain` has its height too, for mixed formats.
    usual: list[GemmTile]  # for bf16 x and the formats that most checkpoints have


class TileSet(NamedTuple):
    """Every tile that a target gets, but for FP8 ones where it has no FP8.

    `gemm` is by the kind of GEMM. A kind that starts with a type, as "fp8 blocks" does, is for x of that type alone.

    plain     x and the weight have one type
    widening  an FP8 weight with row scales, and 16-bit x
    blocks    an FP8 weight with block scales; with 16-bit x, these tiles serve row scales too
    int4      4-bit weights in groups of 128, for more rows than `gemm_packed` is quick at
    """

    gemm: dict[str, list[GemmTile]]
    fused: dict[tuple[str, str], FusedTiles]  # by x's type and the weight's
    packed: Callable[[int, bool], Iterable[PackedTile]]  # of the weight's bits, and whether x is bf16
    float4: list[PackedTile]  # fp16 x gets the first two
    experts: ExpertsTiles
    attention: list[AttentionTile]
    bitserial: list[BitserialTile]
    piece_threads: int  # for an elementwise block of 1,024 elements
    cluster_norms: tuple[RowTile, ...] = ()  # row tiles on a cluster of blocks: for norms, and for the other ops
    cluster_rows: tuple[RowTile, ...] = ()
