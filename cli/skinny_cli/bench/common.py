"""What the suites share."""

import contextlib
import gc
import importlib
import inspect
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any
from unittest import mock

import torch
from torch import Tensor

Row = dict[str, Any]
Call = Callable[[int], Any]  # takes the turn, which picks the weight or input
BASELINE = "baseline: "  # starts the name of a column that times the other build
SLOW_PEERS = ("compiled", "Humming", "GemLite")
SKIPPABLE = ("peers", *SLOW_PEERS, "stock", "tune")  # the slow parts of `generate` and `lowbit`
_CEILING_SHAPE = 2**17, 2**13  # of bf16 values: 2 GiB


@dataclass
class Results:
    rows: list[Row]
    summary: list[Row] = field(default_factory=list)


class Build:
    """A loaded copy of the package."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def part(self, name: str) -> Any:
        return importlib.import_module(f"{self.kernel.__name__}.{name}")

    def accelerate(self, model: Any, **options: Any) -> Any:
        """For plain decoding. Random weights repeat themselves, which would flatter speculation."""
        if "speculate" in inspect.signature(self.kernel.accelerate).parameters:  # a baseline may be older
            options["speculate"] = False
        return self.kernel.accelerate(model, **options)

    def force(self, **overrides: Any) -> Any:
        """The one internal that a baseline must have. Tuning files are ignored unless `overrides` says otherwise."""
        return self.part("runtime.plans").force(**{"tuned": False, **overrides})


class Bench(Build):
    """The build under test, perhaps a baseline to time beside it, and the GPU's read ceiling."""

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        baseline: Any = None,
        skipped: Collection[str] = (),
        only: Collection[str] = (),
    ) -> None:
        super().__init__(kernel)
        self.device, self.only = device, only
        self.skipped = [*skipped, *SLOW_PEERS * ("peers" in skipped)]
        self.failures: dict[str, str] = {}  # a suite or a case -> its error
        self.builds: dict[str, Build] = {"": self} | ({BASELINE: Build(baseline)} if baseline else {})
        self.samples, self.timing = self.part("tools.samples"), self.part("tools.timing")
        self.reads = self._time_reads()
        self.ceiling = max(self.reads.values())

    def _time_reads(self) -> dict[str, float]:
        """Bytes a microsecond, for each of the fastest ways that we know to read a large tensor."""
        generator = torch.Generator(self.device).manual_seed(0)
        weight = self.samples.random(generator, "bf16", *_CEILING_SHAPE)
        x, words = self.samples.random(generator, "bf16", 1, weight.shape[1]), weight.view(torch.float32)
        synchronize(self.device)
        calls: dict[str, Call] = {
            "torch's sum": lambda _: words.sum(),
            "our GEMM": lambda _: self.kernel.linear(x, weight, static_weight=True),
        }
        with self.force(vendor=False):
            total, product = (call(0) for call in calls.values())
            require_right(
                "torch's sum", abs(total - words.sum(1).double().sum()).item() / (1e-3 * words.numel() ** 0.5)
            )
            require_close("our GEMM", product, x @ weight.t(), 0.01)
            return {name: weight.nbytes / self.timing.graph_time(call, 4, 5) for name, call in calls.items()}

    @contextlib.contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        """An error is printed and noted, and the run goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures[name] = f"{type(error).__name__}: {error}"

    def measure(self, cases: Mapping[str, Callable[[], Iterable[Row]]]) -> list[Row]:
        """The rows of the cases that were asked for. They are printed as they come, so a run cut short leaves them."""
        rows = []
        for name, case in cases.items():
            if self.only and not any(text.lower() in name.lower() for text in self.only):
                continue
            start = time.perf_counter()
            with self.surviving(name):
                for row in case():
                    rows.append({"name": name} | row)
                    print(*(f"{key}: {cell(value)}" for key, value in rows[-1].items()), sep="; ", flush=True)
                release_memory()
            print(f"{name} took {time.perf_counter() - start:.1f} s", flush=True)
        return rows

    def time_builds(
        self, column: str, make: Callable[[Any], Call], check: Callable[[str, Any], None], calls: int, **overrides: Any
    ) -> Row:
        """Each build's time for the call that `make` gives for its package. Their graphs are replayed in turn."""
        graphs = {}
        for prefix, build in self.builds.items():
            with build.force(**overrides):
                call = make(build.kernel)
                check(prefix + column, call(0))
                graphs[prefix + column] = self.timing.capture(call, calls)
        return dict(zip(graphs, self.timing.replay_times(list(graphs.values()), calls, 5), strict=True))

    def between(self, call: Call, calls: int) -> float:
        """Time with an ordinary PyTorch kernel after each call, that kernel's own time included."""
        small = torch.zeros(4096, device=self.device)
        return self.timing.graph_time(lambda turn: (call(turn), small.add_(1)), calls, 3)


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def release_memory() -> None:
    gc.collect()  # a model may be part of a cycle
    torch.cuda.empty_cache()


def timed(call: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    """Milliseconds by the wall clock, and the result."""
    synchronize(device)
    start = time.perf_counter()
    result = call()
    synchronize(device)
    return (time.perf_counter() - start) * 1000, result


def cell(value: Any) -> str:
    return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


@contextlib.contextmanager
def own_tuning_cache() -> Iterator[None]:
    """An empty one, so that the user's is neither read nor written."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, SKINNY_KERNELS_CACHE=cache):
        yield


def host_times(
    calls: Sequence[Callable[[], object]], repeats: int, turns: int, *, wait: bool = False
) -> list[list[float]]:
    """For each call, its microseconds in each turn. They alternate, so that a drift hits all alike.

    A turn starts on an idle GPU. It ends when the calls are issued, or with `wait`, when they are done.
    """
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + turns):
        for call, samples in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            if wait:
                torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) * 1e6 / repeats)
    return [samples[1:] for samples in times]  # the first turn warms up


def mean(rows: Iterable[Row], numerator: str, denominator: str) -> float:
    return geometric_mean(row[numerator] / row[denominator] for row in rows)


def target(what: str, value: float, must: float | None = None, *, at_most: bool = False) -> Row:
    """A line of a summary, with the figure that the project holds itself to."""
    met = None if must is None else value <= must if at_most else value >= must
    return {"what": what, "value": value, "target": must and f"{'<=' if at_most else '>='} {must:g}", "met": met}


def compare_with_baseline(results: Results) -> None:
    """For each column that a baseline has too, add our time over its time to the rows and to the summary."""
    for name in dict.fromkeys(name for row in results.rows for name in row if name.startswith(BASELINE)):
        column, some = name.removeprefix(BASELINE), [row for row in results.rows if name in row]
        for row in some:
            row[f"{column} / baseline"] = row[column] / row[name]
        what = f"Time over the baseline's ({column})"
        results.summary.append(target(what, mean(some, column, name), 1.02, at_most=True))
        results.summary.append(target(f"{what}, worst", max(row[column] / row[name] for row in some)))


def require_right(name: str, error: float) -> None:
    if not error <= 1:
        raise RuntimeError(f"{name} gave a wrong result ({error:.3g} times the allowed error), so it was not timed")


def require_close(name: str, result: Tensor, expected: Tensor, tolerance: float) -> None:
    """`tolerance` bounds the norm of the difference over the norm of what is expected."""
    expected = expected.double()
    require_right(name, ((result.double() - expected).norm() / expected.norm()).item() / max(tolerance, 1e-12))
