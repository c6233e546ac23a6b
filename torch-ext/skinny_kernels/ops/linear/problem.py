"""A GEMM's sizes, and one way of running it."""

from typing import NamedTuple

from ...formats import BY_NAME
from ...formats.base import Format
from ...runtime import layout
from ...runtime.drivers import Grid
from ...runtime.launch import ceil_div
from ...runtime.manifest import Variant
from .call import Call

ROW_COUNTS = (1, 8, 16, 32, 64)  # a tuned result serves the row counts up to its own
MOST_ROWS = ROW_COUNTS[-1]  # that the kernels take
ALIKE_ROWS = 8  # that every tile holds. Up to so many rows, a token has the bits that it would have alone.
# The kernels: for one weight, for several dense or FP8 ones with a norm or a gate, and the same for packed ones.
SINGLE, FUSED, PACKED = "gemm_skinny", "gemm_fused", "gemm_packed"


class Problem(NamedTuple):
    """What the choice of a variant depends on."""

    dtype: str  # of x: "bf16", "fp16" or "fp8"
    weight: str  # its format
    scales: str  # "blocks" if a scale changes along K, else "outer"
    m: int
    n: int  # of all weights together
    k: int
    static_weight: bool
    group_size: int = 0  # of a packed weight
    parts: tuple[int, ...] = ()  # N of each weight; empty unless there are several, a norm or a gate
    norm: bool = False
    gate: str | None = None
    residual: bool = False

    @property
    def format(self) -> Format:
        return BY_NAME[self.weight]

    @property
    def k_bytes(self) -> int:
        """Of a row of the weight."""
        return self.k * BY_NAME[self.weight].bits // 8

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the results."""
        return (self.n // 2,) if self.gate else self.parts or (self.n,)

    @property
    def key(self) -> str:
        """In the tuning file."""
        return str(self._replace(m=row_count(self.m)))

    def __str__(self) -> str:
        scales = f"groups of {self.group_size}" if self.format.packed else self.scales == "blocks" and "block scales"
        notes = scales, self.static_weight and "static", self.norm and "norm", self.gate, self.residual and "residual"
        n = "+".join(map(str, self.parts or (self.n,)))
        return ", ".join([f"{self.m}x{n}x{self.k} {self.dtype} x {self.weight}", *(note for note in notes if note)])


def row_count(m: int) -> int:
    return min((count for count in ROW_COUNTS if count >= m), default=m)


def problem_of(call: Call) -> Problem:
    first, sizes = call.weights[0], tuple(w.n for w in call.weights)
    blocks = layout.in_blocks(call.x_scale, call.x) or first.format.scales_along_k(first)
    types = layout.KERNEL_DTYPES[call.x.dtype], first.format.name, "blocks" if blocks else "outer"
    p = Problem(*types, call.m, sum(sizes), first.k, call.static_weight, first.group_size, sizes * call.is_fused)
    return p._replace(norm=call.norm_weight is not None, gate=call.gate, residual=call.residual is not None)


class Choice(NamedTuple):
    variant: Variant
    block_rows: int  # of one weight, to a block
    splits: int  # at most; the grid has the true number

    def split_bytes(self, p: Problem) -> int:
        return ceil_div(p.k_bytes, 128 * self.splits) * 128  # whole cache lines, and whole blocks of scales

    def grid(self, p: Problem) -> Grid:
        """N tiles, M tiles and splits, none of them empty."""
        m_tiles = ceil_div(p.m, self.variant.params["block_m"])
        return ceil_div(p.n, self.block_rows), m_tiles, ceil_div(p.k_bytes, self.split_bytes(p))

    def workspace_bytes(self, p: Problem) -> int:
        """Split-K keeps one fp32 result per split. The filter and the launch both ask here."""
        splits = self.grid(p)[2]
        return 4 * splits * p.m * p.n if splits > 1 else 0

    def __str__(self) -> str:
        if self.variant.kernel == PACKED:  # which has only full tiles, and never splits
            return self.variant.name
        return f"{self.variant.name}, {self.block_rows} rows a block, split-K {self.splits}"


def row_step(variant: Variant) -> int:
    """What rows per block, N and the output's stride must be multiples of. The staged loop stores 8 at a time."""
    return max(BY_NAME[variant.params["weight"]].tile_rows, 8 if variant.params.get("loop") == "staged" else 1)


def queue_bytes(variant: Variant) -> int:
    """How much of each of its weight rows a block keeps in flight."""
    v = variant.params
    slices = 16 * v["warps"] // v["block_n"] if v["loop"] == "staged" else v["warps"]
    return slices * v["slice_bytes"] * v["depth"]
