"""Every feature through each interface, against stock PyTorch through the same one."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from rich.progress import track
from torch import Tensor

from .common import Bench, Call, Results, Row, host_times, require_close, target
from .features import OPS, Case, Size
from .kernelized import LAYERS
from .request import per_token
from .rows import compile_anew
from .shapes import ModelShape
from .subject import subject_of

# The MLPs of Qwen2.5 1.5B and 14B, up to ten times the rows that the kernels are made for; and ten times the width.
SIZES = [Size(rows, k, n) for k, n in ((1536, 8960), (5120, 13824)) for rows in (1, 7, 48, 640)]
SIZES += [Size(3, 40960, 4352)]
SIZES += [Size(rows, 2560, 9728) for rows in (1, 7, 48, 640)]  # Qwen3 4B, which nothing is fitted to
# Each costs seconds. Between them they have every form of registered op, and torch's GEMM behind ours.
COMPILED = {
    ("rms_norm, residual", SIZES[4]),
    ("silu_mul_fp8", SIZES[1]),
    ("linear", SIZES[0]),
    ("linear", SIZES[3]),
    ("linear, FP8 x FP8", SIZES[1]),
    ("linear, int4", SIZES[4]),
    ("linear, norm and SwiGLU", SIZES[0]),
    ("LlamaRMSNorm", SIZES[7]),
}
SMALL = ModelShape("small", "llama", (1536, 8960, 4, 24, 8, 32000))
BATCHES, PROMPT, NEW = (1, 80), 40, 12
_MOST_COPIES = 32


def _real(result: Any) -> Tensor:
    """One matrix from a tensor, from several, or from FP8 values and their scales."""
    if isinstance(result, Tensor):
        return result.double()
    return result[0].double() * result[1] if result[0].element_size() == 1 else torch.cat(tuple(result), -1).double()


def _checked_paths(bench: Bench, name: str, case: Case, ours: Callable[..., Any], *stock: Callable[..., Any]) -> Row:
    """How many ops our call runs, and on which paths, once its result agrees with each of stock's."""

    def same_arguments() -> Sequence[Any]:
        torch.manual_seed(0)
        return case.new_arguments()

    arguments = same_arguments()  # which may take ops of its own
    with bench.kernel.record_paths() as routes:
        found = _real(ours(*arguments))
    if not routes:
        raise RuntimeError(f"{name} ran none of our ops, so it was not timed")
    for function in stock:
        expected = _real(function(*same_arguments()))[: len(found)]
        require_close(name, found, expected, case.tolerance)
    return {"ops": routes.total(), "path": " and ".join(sorted({route.path for route in routes}))}


def _excess(ours: Callable[[], object], stock: Callable[[], object], calls: int, turns: int) -> float:
    """Our host time less stock's: the median over pairs of neighbouring turns, which a drift hits alike."""
    return statistics.median(a - b for a, b in zip(*host_times((ours, stock), calls, turns), strict=True))


def _compare(
    bench: Bench,
    case: Case,
    ops: int,
    sets: Sequence[Sequence[Any]],
    ours: Callable[..., Any],
    *stock: Callable[..., Any],
) -> tuple[Row, Callable[..., Any]]:
    """The figures, with host times for each of our `ops`, and the peer that they are against."""

    def in_turn(function: Callable[..., Any]) -> Call:
        return lambda turn: function(*sets[turn % len(sets)])

    calls = bench.timing.calls_for(len(sets), case.nbytes)
    graphs = [bench.timing.capture(in_turn(function), calls) for function in (ours, *stock)]
    our_time, *times = bench.timing.replay_times(graphs, calls, 5)
    best = times.index(min(times))
    eager = functools.partial(ours, *sets[0]), functools.partial(stock[best], *sets[0])
    row = {"GPU": our_time, "stock": times[best], "x stock": times[best] / our_time}
    row["host excess"] = _excess(*eager, calls=20, turns=15) / ops
    row["in a graph"] = _excess(graphs[0].replay, graphs[1 + best].replay, calls=1, turns=3) / calls / ops
    return row, stock[best]


def _measure(bench: Bench, name: str, size: Size) -> Iterator[Row]:
    case, title = (OPS | LAYERS)[name](bench, size), f"{name} at {size}"
    copies = min(_MOST_COPIES, -(-bench.timing.ROTATION_BYTES // case.nbytes))
    sets = [case.new_arguments() for _ in range(copies)]
    about = {"feature": name, "rows": size.rows, "size": f"{size.n}x{size.k}"}
    about["bounded"] = not (case.quantised and size.rows > 64)

    ran = _checked_paths(bench, title, case, case.ours, *case.stock)
    figures, peer = _compare(bench, case, ran["ops"], sets, case.ours, *case.stock)
    yield {"interface": "kernelize" if name in LAYERS else "eager", **about, **ran, **figures}
    if (name, size) in COMPILED:
        pair = compile_anew(case.ours), compile_anew(peer)
        ran = _checked_paths(bench, f"{title}, compiled", case, *pair)
        yield {"interface": "compile", **about, **ran, **_compare(bench, case, ran["ops"], sets, *pair)[0]}


def _generate(bench: Bench, batch: int) -> Row:
    """By the wall clock, since the host and the GPU overlap."""
    subject = subject_of(SMALL, bench.device)
    bench.accelerate(ours := subject.copy())
    times = per_token({"wall": ours, "stock": subject.stock}, subject.request(batch, PROMPT, NEW), subject.stock, 5)
    row = {"interface": "generate", "feature": "a token", "rows": batch, "bounded": True}
    return row | {name: 1000 * time for name, time in times.items()} | {"x stock": times["stock"] / times["wall"]}


def _worst(what: str, rows: list[Row], column: str, must: float | None) -> Row:
    """A line of the summary that names its case."""
    at_most = column != "x stock"
    row = (max if at_most else min)(rows, key=lambda row: row[column])
    where = ", ".join(str(row[key]) for key in ("interface", "feature", "rows", "size") if key in row)
    return target(what, row[column], must, at_most=at_most) | {"case": where}


def _summary(rows: list[Row]) -> list[Row]:
    ops = [row for row in rows if "GPU" in row]
    bounded = [row for row in ops if row["bounded"]]
    groups: list[tuple[str, list[Row], bool]] = [("all", bounded, True)]
    groups += [
        (name, [r for r in bounded if r["interface"] == name], True) for name in ("eager", "kernelize", "compile")
    ]
    groups += [("prefill of quantised weights", [row for row in ops if not row["bounded"]], False)]
    summary = []
    for name, some, held in groups:
        summary.append(_worst(f"{name}: GPU speed over stock's, worst", some, "x stock", 0.95 if held else None))
        summary.append(_worst(f"{name}: host time above stock's, worst", some, "host excess", 3 if held else None))
    return [
        *summary,
        _worst("graphs: host time above stock's, worst", bounded, "in a graph", 3),
        _worst("generate: speed over stock's, worst", [row for row in rows if "wall" in row], "x stock", 0.95),
        target("cases under 0.95 of stock's GPU speed", sum(row["x stock"] < 0.95 for row in bounded)),
        target("cases over 3 us above stock's host time", sum(row["host excess"] > 3 for row in bounded)),
        target("cases with these targets", len(bounded)),
    ]


def interfaces_suite(bench: Bench) -> Results:
    """15 forms of the ops and three kernelized layers, as users call them: with the default routing, and no static
    weights. The sizes are the MLPs of Qwen2.5 1.5B and 14B and of Qwen3 4B at 1, 7, 48 and 640 rows, and one input
    40,960 wide. Nothing is fitted to Qwen3's. The peer is stock's fastest form, which for quantised weights includes
    bf16 `F.linear`. Host time above stock's is per op, the median of 15 alternating turns of 20 calls. Quantised and
    bit-serial GEMMs of 640 rows have no target.
    """
    cases = [(name, size) for name in OPS | LAYERS for size in SIZES]
    with bench.force():
        rows = [row for case in track(cases, "Interfaces") for row in _measure(bench, *case)]
        rows += [_generate(bench, batch) for batch in track(BATCHES, "generate")]
    return Results(rows, _summary(rows))
