"""One chart of our speed over the best peer's, from the figures that `bench` saves."""

from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

Row = dict[str, Any]
_INK, _BAR = "#768390", "#2f81f7"  # both stand out from white and from near black, so there is no background


class Bar(NamedTuple):
    label: str
    suite: str
    peers: tuple[str, ...]  # the columns that may hold a peer's time
    takes: Callable[[Row], bool]
    torch: str = "torch"  # what the column of that name timed


_ROW_PEERS = ("compiled", "Liger", "FlashInfer", "FlashInfer, PDL")
_INTEGER_PEERS = ("torch", "Humming", "GemLite")
_NAMES = {"compiled": "torch.compile", "FlashInfer, PDL": "FlashInfer"}
BARS = (
    Bar("GEMM, FP8, 1 and 8 rows", "gemm", ("torch",), lambda r: r["format"] == "fp8" and r["M"] <= 8, "_scaled_mm"),
    Bar("GEMM, bf16, 1 and 8 rows", "gemm", ("torch",), lambda r: r["format"] == "bf16" and r["M"] <= 8, "F.linear"),
    Bar("GEMM, int4, 1 and 8 rows", "lowbit", _INTEGER_PEERS, lambda r: r["bits"] == 4 and r["M"] <= 8),
    Bar("GEMM, int2, 1 and 8 rows", "lowbit", _INTEGER_PEERS, lambda r: r["bits"] == 2 and r["M"] <= 8),
    Bar(
        "Bit-serial, 1-2 bits, 1 and 8 rows",
        "bitserial",
        ("torch",),
        lambda r: max(r["bits"]) <= 2 and r["M"] <= 8,
        "_int_mm",
    ),
    Bar("Add + RMSNorm, 1 to 32 rows", "rows", _ROW_PEERS, lambda r: r["op"] == "norm" and r["rows"] <= 32),
    Bar("SwiGLU, 1 to 32 rows", "rows", _ROW_PEERS, lambda r: r["op"] == "SwiGLU" and r["rows"] <= 32),
    Bar("generate, bf16, batch 1", "generate", ("compiled",), lambda r: ", batch 1," in r["case"]),
)


def speedups(figures: dict[str, Any]) -> Iterator[tuple[str, list[float]]]:
    """For each bar that the figures have a peer for: its label, and our speed over the best peer's in each case."""
    for bar in BARS:
        rows = [row for row in figures.get(bar.suite, {}).get("rows", ()) if bar.takes(row) and row.keys() & bar.peers]
        names = {"torch": bar.torch, **_NAMES}
        peers = dict.fromkeys(names.get(peer, peer) for peer in bar.peers if any(peer in row for row in rows))
        if rows:
            ratios = [min(row[peer] for peer in bar.peers if peer in row) / row["ours"] for row in rows]
            yield f"{bar.label}\nvs {', '.join(peers)}", ratios


def draw(figures: dict[str, Any], file: Path) -> None:
    """In the format that the file's suffix names. The same figures give the same bytes."""
    bars = dict(speedups(figures))
    if not bars:
        raise ValueError(f"The chart needs one of these suites: {', '.join(dict.fromkeys(b.suite for b in BARS))}")
    style: Any = dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK)
    style |= {"svg.fonttype": "none", "svg.hashsalt": "skinny-kernels", "font.size": 10}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(8.5, 1.1 + 0.5 * len(bars)), layout="constrained")
        axes, most = figure.subplots(), max(1, *map(max, bars.values()))
        for y, ratios in enumerate(bars.values()):
            mean = geometric_mean(ratios)
            axes.barh(y, mean, 0.6, color=_BAR, alpha=0.6)
            axes.plot((min(ratios), max(ratios)), (y, y), "|-", color="#bf6a02", linewidth=1.6)
            axes.text(max(ratios) + most / 60, y, f"{mean:.2f}x", va="center", weight="bold")
        axes.axvline(1, color=_INK, linestyle="--", linewidth=1)
        axes.set_yticks(range(len(bars)), list(bars))
        axes.set(xlim=(0, 1.12 * most), ylim=(len(bars) - 0.5, -0.5))
        axes.set_xlabel("Bars and numbers: geometric mean. Lines: worst to best case. Dashed: the peer.", size=9)
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.suptitle(f"Speed over the best peer, on {figures['GPU']}", weight="bold")
        figure.savefig(file, transparent=True, metadata={"Date": None} if file.suffix == ".svg" else None)
