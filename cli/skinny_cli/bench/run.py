"""Runs suites, and prints and saves their figures."""

import dataclasses
import datetime
import importlib.metadata
import inspect
import json
import os
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from rich.console import Console
from rich.table import Table

from ..hub import exported_kernel, local_kernel
from .attention import attention_suite
from .bitserial import bitserial_suite
from .calls import calls_suite, experts_suite
from .common import SKIPPABLE, Bench, Row, cell, compare_with_baseline
from .gemm import gemm_suite, sweep_suite, tuned_suite
from .generate import generate_suite
from .host import host_suite
from .interfaces import interfaces_suite
from .lowbit import lowbit_suite
from .mlp import mlp_suite
from .rows import rows_suite
from .speculation import speculation_suite
from .subject import subject_of

SUITES = {
    "gemm": gemm_suite,
    "rows": rows_suite,
    "attention": attention_suite,
    "host": host_suite,
    "mlp": mlp_suite,
    "lowbit": lowbit_suite,
    "generate": generate_suite,
    "calls": calls_suite,
    "experts": experts_suite,
    "speculation": speculation_suite,
    "sweep": sweep_suite,
    "tuned": tuned_suite,
    "bitserial": bitserial_suite,
    "interfaces": interfaces_suite,
}
_WITHOUT_FP8 = ("host", "lowbit", "bitserial", "attention", "calls", "experts", "speculation")
_WITH_BASELINE = ("gemm", "host", "lowbit", "generate", "calls")
_WITH_CASES = ("attention", "generate", "calls", "experts", "speculation")
_PEERS = ("transformers", "peft", "liger-kernel", "flashinfer-python", "humming-kernels", "gemlite")


def table(title: str, rows: list[Row]) -> Table:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    result = Table(*columns, title=title, title_justify="left", box=None)
    for row in rows:
        result.add_row(*(cell(row.get(name)) for name in columns))
    return result


def _about(bench: Bench) -> Row:
    """What a reader needs to know of the run, beside its figures."""
    installed = [name for name in _PEERS if any(importlib.metadata.distributions(name=name))]
    reads = " and ".join(f"{name} ({rate / 1e6:.2f} TB/s)" for name, rate in bench.reads.items())
    return {
        "GPU": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "peers": ", ".join(f"{name} {importlib.metadata.version(name)}" for name in installed),
        **{f"{prefix}build": build.kernel.__name__ for prefix, build in bench.builds.items()},
        "date": datetime.date.today().isoformat(),
        "skipped": list(bench.skipped),
        "only": list(bench.only),
        "failures": bench.failures,
        "read ceiling, TB/s": bench.ceiling / 1e6,
        "floor": f"the faster of {reads} at reading 2 GiB",
    }


def _check_request(suites: list[str], baseline: Path | None, skipped: list[str], only: list[str]) -> None:
    if unknown := [name for name in suites if name not in SUITES]:
        raise ValueError(f"There is no suite {unknown[0]!r}; they are: {', '.join(SUITES)}")
    if unknown := [name for name in skipped if name not in SKIPPABLE]:
        raise ValueError(f"{unknown[0]!r} cannot be skipped; these can: {', '.join(SKIPPABLE)}")
    if baseline and not list(baseline.glob("build/*/metadata.json")):
        raise ValueError(f"{baseline} is not a folder that `skinny-kernels export` wrote")
    if baseline and not set(suites) & set(_WITH_BASELINE):
        raise ValueError(f"Only these suites time a baseline: {', '.join(_WITH_BASELINE)}")
    if only and not set(suites) & set(_WITH_CASES):
        raise ValueError(f"--only chooses among the cases of these suites alone: {', '.join(_WITH_CASES)}")
    if not torch.cuda.is_available():
        raise ValueError("The benchmarks need a GPU, and torch sees none")


def run(
    suites: list[str], file: Path | None, baseline: Path | None, skipped: list[str], only: list[str]
) -> dict[str, Any]:
    """Returns the figures, as they are saved."""
    _check_request(suites, baseline, skipped, only)
    device = torch.device("cuda", torch.cuda.current_device())
    with mock.patch.dict(os.environ, SKINNY_KERNELS_STRICT="1"), torch.no_grad():
        bench = Bench(exported_kernel(), device, baseline and local_kernel(baseline), skipped, only)
        return run_suites(bench, suites, file, baseline.resolve().name if baseline else None)


def run_suites(bench: Bench, suites: list[str], file: Path | None, baseline_name: str | None = None) -> dict[str, Any]:
    gpu = bench.part("runtime.devices").gpu_of(bench.device)
    if not (gpu and gpu.manifest.fp8) and set(suites) - set(_WITHOUT_FP8):
        raise ValueError(f"There are no FP8 kernels for this GPU, so it can only run: {', '.join(_WITHOUT_FP8)}")
    console, figures = Console(width=260), _about(bench) | {"baseline": baseline_name}
    console.print(*(f"{name}: {value}" for name, value in figures.items()), sep="\n", markup=False)
    console.print("Times are in microseconds, except in `generate`, `calls`, `experts` and `speculation`.")
    for name in suites:
        if file:  # before each suite too, so that a bad path shows at once
            file.write_text(json.dumps(figures, indent=1))
        start = time.perf_counter()
        with bench.surviving(name):
            results = SUITES[name](bench)
            if not results.rows:
                raise ValueError("no case was measured" + f"; --only asks for {list(bench.only)}" * bool(bench.only))
            compare_with_baseline(results)
            method = " ".join(inspect.cleandoc(SUITES[name].__doc__ or "").split())
            figures[name] = {"method": method} | dataclasses.asdict(results)
            title = f"{name}: summary, after {time.perf_counter() - start:.0f} s"
            console.print(table(name, results.rows), table(title, results.summary))
        subject_of.cache_clear()
    for name, error in bench.failures.items():
        console.print(f"{name} failed: {error}", markup=False)
    if file:
        file.write_text(json.dumps(figures, indent=1))
    return figures


def read_figures(files: list[Path]) -> dict[str, Any]:
    """Those of several runs on one kind of GPU. A later run's suite replaces an earlier one's."""
    figures: dict[str, Any] = {}
    for file in files:
        try:
            saved = json.loads(file.read_text())
            gpu = saved["GPU"]
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{file} was not written by `bench --json`") from error
        if figures.get("GPU", gpu) != gpu:
            raise ValueError(f"{file} is from {gpu}, but {files[0]} is from {figures['GPU']}; draw them apart")
        figures |= saved
    return figures
