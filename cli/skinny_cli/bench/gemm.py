"""`linear` against torch's GEMM."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any
from unittest import mock

import torch
from rich.progress import track

from .common import Bench, Call, Results, Row, mean, require_right, target

SHAPES = {
    "405B/8": [(2304, 16384), (13312, 16384), (16384, 6656), (16384, 2048)],
    "8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)],
    "1B": [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)],
    "0.6B": [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)],
}
# Qwen2.5-7B, Phi-3-mini and SmolLM2-135M, which the cost model was fitted to as well.
FITTED = [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944), (9216, 3072), (3072, 3072), (16384, 3072)]
FITTED += [(3072, 8192), (960, 576), (3072, 576), (576, 1536), (49152, 576)]
# Gemma 2 2B, Mistral NeMo and Qwen2.5-0.5B. Nothing is fitted to these.
UNSEEN = [(4096, 2304), (2304, 2048), (18432, 2304), (2304, 9216), (6144, 5120), (5120, 4096), (28672, 5120)]
UNSEEN += [(5120, 14336), (1152, 896), (896, 896), (9728, 896), (896, 4864)]
SEEN = list(dict.fromkeys(shape for shapes in SHAPES.values() for shape in shapes))
FORMATS = ("fp8", "bf16")


def _problems(
    bench: Bench, shapes: list[tuple[int, int]], rows: tuple[int, ...], title: str
) -> Iterator[tuple[Row, Any, int]]:
    """A row of the table, its inputs, and the number of calls to time. Row counts share their weights."""
    for name, (n, k) in track([(name, shape) for name in FORMATS for shape in shapes], title):
        problem = bench.problem(*bench.samples.FORMATS[name], max(rows), n, k, True)
        gemm = bench.samples.Gemm.make(problem, bench.device, total_bytes=bench.timing.ROTATION_BYTES)
        size = n * problem.k_bytes
        for m in rows:
            row = {"format": name, "shape": f"{n}x{k}", "M": m, "MB": size / 1e6, "floor": size / bench.ceiling}
            some = dataclasses.replace(gemm, problem=problem._replace(m=m), x=gemm.x[:m])
            yield row, some, bench.timing.calls_for(len(gemm.weights), size)


def _vendor_calls(gemm: Any) -> list[Call]:
    """torch's GEMM, at each of its settings."""

    def scaled(fast: bool, turn: int) -> torch.Tensor:
        weight = gemm.weights[turn % len(gemm.weights)]
        scales = gemm.x_scale.view(()), gemm.weight_scale.view(())
        return torch._scaled_mm(gemm.x, weight.t(), *scales, out_dtype=torch.bfloat16, use_fast_accum=fast)

    if gemm.problem.dtype == "fp8":
        return [functools.partial(scaled, fast) for fast in (False, True)]
    return [lambda turn: torch.nn.functional.linear(gemm.x, gemm.weights[turn % len(gemm.weights)])]


def _checked_vendor_calls(gemm: Any, exact: torch.Tensor) -> list[Call]:
    for call in (peers := _vendor_calls(gemm)):
        require_right("torch's GEMM", ((call(0) - exact).norm() / exact.norm()).item() / 0.01)
    return peers


def _capture_ours(bench: Bench, gemm: Any, exact: torch.Tensor, calls: int, **overrides: bool) -> tuple[Any, str]:
    """The graph, and the path that its calls take."""
    with bench.force(**{"tuned": False, **overrides}):
        with bench.kernel.record_paths() as routes:
            require_right(f"linear at {gemm.problem}", gemm.error(gemm.run(), exact))
        return bench.timing.capture(gemm.run, calls), next(iter(routes)).path


def _time_ours(bench: Bench, gemm: Any, exact: torch.Tensor, calls: int, **overrides: bool) -> float:
    return bench.timing.replay_times([_capture_ours(bench, gemm, exact, calls, **overrides)[0]], calls, 3)[0]


def gemm_suite(bench: Bench) -> Results:
    """Static weights, the default choice, and the kernels forced."""
    rows = []
    for row, gemm, calls in _problems(bench, SEEN + UNSEEN, (1, 8, 16, 32, 64), "GEMM"):
        exact = gemm.exact()
        times = {peer: bench.timing.graph_time(peer, calls, 3) for peer in _checked_vendor_calls(gemm, exact)}
        peer, row["torch"] = min(times.items(), key=lambda item: item[1])
        row["ours"] = _time_ours(bench, gemm, exact, calls, vendor=False)
        row["ratio"], row["of floor"] = row["torch"] / row["ours"], row["floor"] / row["ours"]
        if row["M"] <= 8:
            row["no PDL"] = _time_ours(bench, gemm, exact, calls, vendor=False, pdl=False)
            with bench.force(vendor=False, tuned=False):
                row["ours, mixed"], row["torch, mixed"] = bench.between(gemm.run, calls), bench.between(peer, calls)
        if row["M"] <= 8 and row["format"] == "fp8":
            wide = dataclasses.replace(gemm, problem=gemm.problem._replace(dtype="bf16"), x_scale=None)
            wide.x = gemm.x.to(torch.bfloat16)
            row["bf16 x"] = _time_ours(bench, wide, exact / gemm.x_scale, calls)
        rows.append(row)
    return Results(rows, _gemm_summary(rows))


def _among(rows: list[Row], shapes: list[tuple[int, int]]) -> list[Row]:
    return [row for n, k in shapes for row in rows if row["shape"] == f"{n}x{k}"]


def _gemm_summary(rows: list[Row]) -> list[Row]:
    seen, unseen = _among(rows, SEEN), _among(rows, UNSEEN)
    few = [row for row in seen if row["M"] <= 8]
    large = [row for row in few if row["MB"] >= 100]
    first = [row for row in _among(rows, SHAPES["405B/8"][:3]) if row["format"] == "fp8" and row["M"] <= 32]

    def speedup(what: str, some: list[Row], must: float | None = None) -> Row:
        return target(f"{what}: x torch", mean(some, "torch", "ours"), must)

    return [
        speedup("M = 1 and 8", few, 1.15),
        *(
            speedup(f"M = {m}, {f}", [r for r in few if (r["M"], r["format"]) == (m, f)], 1.15)
            for f in FORMATS
            for m in (1, 8)
        ),
        target("100 MB and more, M <= 8: share of the floor", mean(large, "floor", "ours"), 0.88),
        target("100 MB and more, M <= 8: share of the floor, worst", min(row["of floor"] for row in large), 0.88),
        speedup("16-100 MB, M <= 8", [row for row in few if 16 <= row["MB"] < 100], 1.2),
        speedup("up to 8.4 MB, M <= 8", [row for row in few if row["MB"] <= 8.4], 1.8),
        speedup("M = 16, 32 and 64", [row for row in seen if row["M"] > 8], 1.05),
        *(speedup(f"M = {m}", [row for row in seen if row["M"] == m]) for m in (16, 32, 64)),
        speedup("three first 405B shapes, FP8, M <= 32", first, 1.1),
        target("PDL off, M <= 8: x torch", mean(few, "torch", "no PDL"), 1.05),
        target("a PyTorch kernel between calls, M <= 8: x torch", mean(few, "torch, mixed", "ours, mixed")),
        target(
            "bf16 x FP8 weight, M <= 8: time over FP8 x FP8",
            mean([row for row in few if "bf16 x" in row], "bf16 x", "ours"),
            1.1,
            at_most=True,
        ),
        speedup("unseen shapes, M <= 8", [row for row in unseen if row["M"] <= 8]),
        speedup("unseen shapes, M = 16, 32 and 64", [row for row in unseen if row["M"] > 8]),
    ]


def sweep_suite(bench: Bench) -> Results:
    """The worst case: calls as users make them, so some go to torch's GEMM. Row counts straddle each tile."""
    rows = []
    for row, gemm, calls in _problems(bench, SEEN + FITTED + UNSEEN, (1, 2, 5, 8, 9, 16, 17, 32, 33, 47, 64), "Sweep"):
        exact = gemm.exact()
        graphs = [bench.timing.capture(peer, calls) for peer in _checked_vendor_calls(gemm, exact)]
        for name, static in (("static", True), ("not static", False)):
            gemm.problem = gemm.problem._replace(static_weight=static)
            graph, row[f"{name}: path"] = _capture_ours(bench, gemm, exact, calls)
            graphs.append(graph)
        *peers, static_time, other_time = bench.timing.replay_times(graphs, calls, 5)
        row |= {"torch": min(peers), "static": min(peers) / static_time, "not static": min(peers) / other_time}
        rows.append(row)
    summary = []
    for name in ("static", "not static"):
        summary.append(target(f"{name}: worst x torch", min(row[name] for row in rows), 0.95))
        summary.append(target(f"{name}: mean x torch", geometric_mean(row[name] for row in rows)))
        on_kernels = min(row[name] for row in rows if row[f"{name}: path"] == "kernel")
        summary.append(target(f"{name}: worst x torch, of the calls on our kernels", on_kernels))
        routed = sum(row[f"{name}: path"] == "vendor" for row in rows) / len(rows)
        summary.append(target(f"{name}: share routed to torch", routed))
    return Results(rows, summary)


def tuned_suite(bench: Bench) -> Results:
    """The default choice against the tuner's, on the unseen shapes. It uses a cache of its own."""
    rows, counts = [], (1, 8, 32)
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, SKINNY_KERNELS_CACHE=cache):
        options = {"rows": counts, "formats": FORMATS, "static_weight": True}
        bench.kernel.tune(UNSEEN, **options, progress=lambda steps: track(steps, "Tuning"))
        for row, gemm, calls in _problems(bench, UNSEEN, counts, "Tuned"):
            exact = gemm.exact()
            row["default"] = _time_ours(bench, gemm, exact, calls, vendor=False)
            row["tuned"] = _time_ours(bench, gemm, exact, calls, vendor=False, tuned=True)
            rows.append(row)
    return Results(rows, [target("default time over tuned time", mean(rows, "default", "tuned"), 1.05, at_most=True)])
