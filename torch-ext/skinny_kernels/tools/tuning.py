"""`tune`: finds the fastest way to run each problem on this GPU, and keeps the results for later runs."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..ops.attention import choice as attention_choice
from ..ops.attention.choice import AttentionProblem, Partition
from ..ops.experts import choice as experts_choice
from ..ops.linear import choice as gemm_choice
from ..ops.linear import cost
from ..ops.linear.problem import MOST_ROWS, ROW_COUNTS, SINGLE, Choice, Problem, row_count
from ..runtime import tuning_file
from ..runtime.devices import Gpu
from ..runtime.plans import force, observe
from ..runtime.tuning_file import Entries, Entry, runner_of
from ..runtime.workspace import workspace_cap
from . import samples, subjects
from .contest import AnyProblem, Inputs, Outcome, contest
from .session import Progress, count_on_stderr, require_gpu

_FOR_EACH_BINARY = 4  # candidates that are timed in a layer


class Timing(NamedTuple):
    choice: Choice | Partition | experts_choice.Tiles | str
    microseconds: float


@dataclass
class Tuned:
    problem: AnyProblem
    calls: int = 1  # that the times are for: its own, or all of a layer's
    best: Timing | None = None  # what later calls use. None if that is the default, and it was not timed now.
    default: Timing | None = None  # None if the results were already in the file, or the default was wrong
    over_cap: dict[Any, int] = field(default_factory=dict)  # skipped candidates, and the bytes that each needs
    wrong: list[str] = field(default_factory=list)  # candidates that failed the check

    def __str__(self) -> str:
        text, unit = f"{self.problem}: ", "us" if self.calls == 1 else "us a layer"
        text += f"{self.best.microseconds:.2f} {unit} with {self.best.choice}" if self.best else "the default"
        if self.default:
            text += " (the default)" if self.best == self.default else f" (default {self.default.microseconds:.2f} us)"
        elif not self.wrong:
            text += " (from the file)"
        if self.over_cap:
            needs = sorted({(choice.splits, size) for choice, size in self.over_cap.items()})
            split = "split-K {} needs" if isinstance(self.problem, Problem) else "{} splits need"
            text += f"\n  skipped {len(self.over_cap)} candidates over the workspace cap: "
            text += ", ".join(f"{split.format(splits)} {size / 2**20:g} MiB" for splits, size in needs)
        return text + "".join(f"\n  WRONG RESULT, please report: {name}" for name in self.wrong)


@dataclass
class TuneReport:
    file: Path
    results: list[Tuned]

    def __str__(self) -> str:
        return "\n".join([*map(str, self.results), f"Saved in {self.file}"])


def tune(
    shapes: Iterable[tuple[int, int]] = (),
    *,
    model: Any = None,
    rows: Iterable[int] = ROW_COUNTS,
    formats: Iterable[str] = ("bf16",),
    static_weight: bool | None = None,
    workspace_mib: int | None = None,
    device: torch.device | str | int | None = None,
    progress: Progress = count_on_stderr,
) -> TuneReport:
    """Find the fastest way to run `linear`, `decode_attention` and `experts` on this GPU, for all later calls.

    Each problem's results are saved as soon as it is done, and are not measured again, so an interrupted
    run resumes. While it runs it overrides the choice of variant in the whole process.

    Args:
        shapes: weight shapes, (N, K).
        model: an accelerated model, whose decoding step is tuned as it runs. Or a model id or folder, of which only
            the config is read: its linear layers add their shapes, and its step is tuned on random weights.
        rows: row counts, and a model's batch sizes. A GEMM's result serves those that round up as its own does, to
            1, 8, 16, 32 or 64.
        formats: x's and the weight's types: "bf16", "fp16", "fp8", "bf16-fp8" or "fp16-fp8", the last three also
            with "-blocks", for block scales; or such as "bf16-int4", in groups of 128, or "bf16-mxfp4".
            A loaded model has its own.
        static_weight: tune only for calls that pass this value. None tunes for both.
        workspace_mib: skip candidates that need more. By default, the cap that calls use.
        device: by default a loaded model's, or else the current GPU.
    """
    cap = min(workspace_cap(workspace_mib), workspace_cap())  # no call would take a result over the process's own
    if isinstance(shapes, (str, torch.nn.Module)):
        raise TypeError("shapes must be a list of (N, K); pass a model as model=...")
    for name, given in (("rows", rows), ("formats", formats)):
        if isinstance(given, (int, str)):
            raise TypeError(f"{name} must be a list, such as [{given!r}]")
    shapes, rows, formats = list(shapes), list(rows), list(formats)
    loaded = subjects.loaded_model(model)
    shapes += subjects.linear_shapes(model) if model and loaded is None else []
    if not shapes and loaded is None:
        raise ValueError("There is nothing to tune: give shapes, as (N, K), or a model")
    plain = _plain_problems(shapes, rows, formats, static_weight)
    device, gpu = require_gpu(device if device is not None else "cuda" if loaded is None else loaded.device)
    for p in plain:
        if not gpu.manifest.select(dtype=p.dtype, weight=p.weight):
            raise ValueError(f"formats asks for {p.dtype} x {p.weight}, which {gpu.manifest.target} has no kernels for")
    with torch.no_grad(), gpu.select_device(gpu.index), force(workspace=cap):
        groups: list[list[AnyProblem]] = [[p] for p in plain]
        if loaded is not None:
            groups += subjects.steps_of(loaded, rows)
        elif model and static_weight is not False:
            groups += subjects.steps_from_config(model, formats, rows, device)
        jobs = {p.key: (p, tuple(group)) for group in groups for p in reversed(group)}  # a fused call after its parts
        inputs = functools.lru_cache(1)(lambda group: Inputs(group, device))
        steps = [job for job in jobs.values() if _ways(gpu, job[0]) != [gemm_choice.APART]]
        results = [_tune(gpu, p, inputs(group)) for p, group in progress(steps)]
    return TuneReport(tuning_file.path(), results)


def _plain_problems(
    shapes: Sequence[tuple[int, int]], rows: list[int], formats: list[str], static_weight: bool | None
) -> list[Problem]:
    if not formats or not set(formats) <= set(samples.ALL_FORMATS):
        raise ValueError(f"formats is {formats}, but it must be a list of some of: {', '.join(samples.ALL_FORMATS)}")
    if not rows or not all(1 <= m <= MOST_ROWS for m in rows):
        raise ValueError(f"rows is {rows}, but the kernels are for 1 to {MOST_ROWS} rows")
    statics = (True, False) if static_weight is None else (static_weight,)
    problems = [
        samples.plain_problem(name, m, n, k, static)
        for name, (n, k), m, static in itertools.product(formats, shapes, sorted(map(row_count, rows)), statics)
    ]
    for p in problems:
        if p.n < 1 or p.k < 1 or (p.k % 8 if p.format.packed else p.k_bytes % 16):
            raise ValueError(f"shapes has {p.n}x{p.k}, but N and K must be positive, and a row a multiple of 16 bytes")
    return problems


def _ways(gpu: Gpu, p: AnyProblem) -> Sequence[Any]:
    if isinstance(p, AttentionProblem):
        return attention_choice.ways(gpu, p)
    return gemm_choice.ways(gpu, p) if isinstance(p, Problem) else experts_choice.ways(gpu, p)


def promising(gpu: Gpu, p: Any, ways: Sequence[Any]) -> Iterator[Any]:
    """Every binary, but of its many ways to cut a GEMM only those that the cost model ranks first."""
    for runner, grouped in itertools.groupby(ways, runner_of):
        listed = list(grouped)
        if not isinstance(runner, str) and runner.kernel == SINGLE:
            listed = sorted(listed, key=lambda way: cost.kernel_time(gpu, p, way))[:_FOR_EACH_BINARY]
        yield from listed


def _tune(gpu: Gpu, p: AnyProblem, inputs: Inputs) -> Tuned:
    result, ways = Tuned(p, len(inputs.problems)), _ways(gpu, p)
    needs = {way: way.workspace_bytes(p) for way in ways if not isinstance(way, str)}
    result.over_cap = {way: size for way, size in needs.items() if size > workspace_cap()}
    known = tuning_file.lookup(gpu, p.key, set(map(runner_of, ways)))
    if {way.variant for way in needs} <= set(known):
        entries = ((way, known.get(runner_of(way))) for way in ways)
        winners = [Timing(way, entry.microseconds) for way, entry in entries if entry and _is(way, entry)]
        result.best = min(winners, key=lambda each: each.microseconds, default=None)
        return result

    sample, layers = inputs.for_timing(p)
    default = observe(sample.run, tuned=False)[p]
    rivals = [way for way in ways if way not in result.over_cap]
    outcome = contest(sample, default, list(promising(gpu, p, rivals)) if result.calls > 1 else rivals, layers)
    tuning_file.store(gpu, p.key, _entries(outcome))
    result.calls, result.wrong = len(layers[0].samples), list(map(str, outcome.wrong))
    if default in outcome.times:
        result.default = Timing(default, outcome.times[default])
    result.best = Timing(outcome.winner, outcome.times[outcome.winner]) if outcome.winner else result.default
    return result


def _settings(way: Any) -> dict[str, Any]:
    return {name: getattr(way, name) for name in Entry._fields if hasattr(way, name)}


def _is(way: Any, winner: Entry) -> bool:
    return winner.wins and winner._replace(**_settings(way)) == winner


def _entries(outcome: Outcome) -> Entries:
    """For each runner its fastest way, or the winner."""
    entries: Entries = {}
    for way in sorted(outcome.times, key=lambda way: (way == outcome.winner, -outcome.times[way])):
        entries[runner_of(way)] = Entry(round(outcome.times[way], 3), way == outcome.winner, **_settings(way))
    return entries | dict.fromkeys(outcome.condemned)
