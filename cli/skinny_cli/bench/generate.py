"""`generate` on random weights of published shapes, against transformers' static cache with `torch.compile`."""

import contextlib
import copy
import functools
import multiprocessing
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from rich.progress import track

from .common import Bench, Build, Results, Row, own_tuning_cache, release_memory, require_close, target, timed
from .request import Request, per_token
from .shapes import LLAMA_1B, LLAMA_8B, QWEN3, ModelShape
from .subject import step_bytes, subject_of

EAGER_STEPS = 5
_JOB_BYTES = 21e9  # of GPU memory for one compiled case


class Workload(NamedTuple):
    shape: ModelShape
    batch: int
    prompt: int
    must: float  # times the compiled speed
    must_without_pdl: float | None = None
    weights: str | None = None
    new: int = 128
    turns: int = 2  # timed calls in a round
    rounds: int = 1  # through the settings. A small model feels the host's drift, so its settings alternate.

    def __str__(self) -> str:
        return f"{self.shape.name}, batch {self.batch}, prompt {self.prompt}"


WORKLOADS = (
    Workload(QWEN3, 1, 128, 3.5, turns=4, rounds=3),
    Workload(LLAMA_1B, 1, 128, 2.5, 2, turns=3, rounds=3),
    Workload(LLAMA_8B, 1, 128, 1.7, 1.5),
    Workload(LLAMA_8B, 1, 128, 2.5, weights="fp8"),
    Workload(LLAMA_8B, 1, 128, 3.3, weights="int4"),
    Workload(LLAMA_8B, 8, 128, 1.3),
    Workload(LLAMA_8B, 32, 128, 1.3),
    Workload(LLAMA_8B, 1, 4096, 1.3),
)


def _eager_steps(prompt: torch.Tensor, models: dict[str, Any]) -> Row:
    """Milliseconds for a call of each model on one token. The first model is the reference."""
    row, expected = {}, None
    for name, model in models.items():
        for _ in range(2):  # stock attention is slow at a length that it meets for the first time
            output = model(prompt, logits_to_keep=1)
            cache = {key: value for key, value in output.items() if key != "logits"}
            step = functools.partial(model, prompt[:, :1], **cache)
            steps = [timed(step, prompt.device) for _ in range(EAGER_STEPS)]
        logits = torch.stack([output.logits for _, output in steps])
        expected = logits if expected is None else expected
        require_close(name, logits, expected, 0.25)  # right runs differ by some percent, and wrong ones by over 100
        row[name] = statistics.median(milliseconds for milliseconds, _ in steps)
    return row


def _accelerate(build: Build, model: Any, weights: str | None = None) -> Any:
    report = build.accelerate(model, weights=weights)
    if report.unfused:
        raise RuntimeError(f"{build.kernel.__name__} did not fuse the model, so it was not timed: {report.unfused}")
    return report


@contextlib.contextmanager
def _afresh(bench: Bench, models: dict[str, Any], **overrides: Any) -> Iterator[None]:
    """The builds' models under these overrides, with no graph left that was captured under others."""
    with contextlib.ExitStack() as stack:
        for prefix, model in models.items():
            stack.enter_context(bench.builds[prefix].force(**overrides))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that quantised layers stay
                bench.builds[prefix].kernel.restore(model)
            _accelerate(bench.builds[prefix], model)
        yield


def _named(models: dict[str, Any], column: str) -> dict[str, Any]:
    return {prefix + column: model for prefix, model in models.items()}


def _settings(
    bench: Bench, work: Workload, models: dict[str, Any], request: Request, reference: Any, tuned: bool
) -> Row:
    """Milliseconds a token under each setting. The baseline takes turns with the default one."""
    ours = {"": models[""]}
    settings: dict[str, tuple[dict[str, Any], dict[str, bool]]] = {
        "no PDL": (ours, {"pdl": False}),
        "ours": (models, {}),
    }
    if tuned:
        settings["tuned"] = ours, {"tuned": True}
    times = defaultdict(list)
    for _ in range(work.rounds):
        for column, (some, overrides) in settings.items():
            with _afresh(bench, some, **overrides):
                for name, time in per_token(_named(some, column), request, reference, work.turns).items():
                    times[name].append(time)
    return {name: statistics.median(each) for name, each in times.items()}


def _measure(bench: Bench, work: Workload) -> Iterator[Row]:
    subject = subject_of(work.shape, bench.device)
    request = subject.request(work.batch, work.prompt, work.new)
    row: Row = {"case": str(work), "weights": work.weights or "bf16"}
    # Quantising works in the memory that it frees, so it needs weights of its own.
    models = {prefix: copy.deepcopy(subject.stock) if work.weights else subject.copy() for prefix in bench.builds}
    with bench.force():
        milliseconds, report = timed(lambda: _accelerate(bench, models[""], work.weights), bench.device)
        first, tokens = request.run(models[""])
    for prefix in models.keys() - {""}:
        _accelerate(bench.builds[prefix], models[prefix], work.weights)
    reference = subject.dequantised(models[""], list(report.quantised))
    request.check("the first call", tokens, reference)
    if "tune" not in bench.skipped:
        tune = functools.partial(bench.kernel.tune, model=models[""], rows=[work.batch], progress=iter)
        with bench.surviving(f"tune, {work}, {row['weights']}"):
            row["tune, s"] = timed(tune, bench.device)[0] / 1000
    row |= _settings(bench, work, models, request, reference, tuned="tune, s" in row)
    row |= {"accelerate, s": milliseconds / 1000, "first call, s": (first - row["ours"] * work.new) / 1000}
    if not work.weights:
        row["floor"] = step_bytes(subject.stock) / bench.ceiling / 1000
    if "stock" not in bench.skipped:
        with _afresh(bench, models):
            row |= per_token(
                {"stock prefill": reference} | _named(models, "prefill"), request._replace(new=1), reference, 5
            )
            if not work.weights:
                row |= _eager_steps(request.prompt, {"stock step": reference} | _named(models, "step"))
    yield row


@torch.no_grad()
def _time_compiled(work: Workload, device: torch.device, all_warm: Any, turn: Any) -> float:
    """Workloads compile side by side, each in its own process, and are then timed one at a time."""
    try:
        subject = subject_of(work.shape, device)
        request = subject.request(work.batch, work.prompt, work.new, cache_implementation="static")
        request.run(subject.stock)
    finally:
        all_warm.wait()
    with turn:
        row = per_token({"compiled": subject.stock}, request, subject.stock, 3)
        torch.cuda.empty_cache()  # the check's logits
        return row["compiled"]


def _compiled(workloads: list[Workload], device: torch.device) -> dict[str, float]:
    subject_of.cache_clear()
    release_memory()
    jobs = max(1, int(torch.cuda.mem_get_info()[0] // _JOB_BYTES))
    context = multiprocessing.get_context("spawn")
    times: dict[str, float] = {}
    for first in track(range(0, len(workloads), jobs), "torch.compile"):
        some = workloads[first : first + jobs]
        with context.Manager() as manager, ProcessPoolExecutor(len(some), context) as pool:
            shared = device, manager.Barrier(len(some)), manager.Lock()
            futures = {str(work): pool.submit(_time_compiled, work, *shared) for work in some}
            times |= {case: future.result() for case, future in futures.items()}
    return times


def generate_suite(bench: Bench) -> Results:
    """Random weights of the shapes of Llama 3 8B, Llama 3.2 1B and Qwen3 0.6B. `generate` makes 128 greedy tokens, and
    looks for an end token that never comes. Times are milliseconds a token by the wall clock, with the prefill
    included: the median of two calls or more. The slow peer is `cache_implementation="static"` in bf16, which
    transformers compiles. The floor counts only the weights. Every token is checked against the logits of the stock
    model, which for quantised weights holds their values.
    """
    workloads = {f"{work}, {work.weights or 'bf16'}": work for work in WORKLOADS}
    with own_tuning_cache():
        rows = bench.measure({name: functools.partial(_measure, bench, work) for name, work in workloads.items()})
    if rows and "compiled" not in bench.skipped:
        with bench.surviving("torch.compile"):
            compiled = _compiled(list({row["case"]: workloads[row["name"]] for row in rows}.values()), bench.device)
            rows = [row | {"compiled": compiled[row["case"]]} for row in rows]
    return Results(rows, list(_summary(rows, workloads)))


def _summary(rows: list[Row], workloads: dict[str, Workload]) -> Iterator[Row]:
    for row in rows:
        work = workloads[row["name"]]
        for name, must in (("ours", work.must), ("no PDL", work.must_without_pdl)):
            if "compiled" in row and must:
                yield target(f"{row['name']}, {name}: x compiled", row["compiled"] / row[name], must)
    plain = [row for row in rows if row["weights"] == "bf16"]
    worst_cases = {
        "an eager step / stock's": ([r["step"] / r["stock step"] for r in plain if "step" in r], 0.5),
        "prefill / stock's": ([r["prefill"] / r["stock prefill"] for r in plain if "prefill" in r], 1.05),
        "accelerate, s": ([r["accelerate, s"] for r in plain], 1),
        "first call, s": ([r["first call, s"] for r in plain], 3),
        "time after `tune` / before": ([r["tuned"] / r["ours"] for r in rows if "tuned" in r], 1.02),
    }
    for what, (values, most) in worst_cases.items():
        if values:
            yield target(f"{what}: worst", max(values), most, at_most=True)
