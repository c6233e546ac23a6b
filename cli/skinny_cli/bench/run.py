"""Runs suites, and prints and saves their figures."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from rich.console import Console
from rich.table import Table

from ..hub import exported_kernel
from .bitserial import bitserial_suite
from .common import Bench, Row
from .gemm import gemm_suite, sweep_suite, tuned_suite
from .generate import generate_suite
from .host import host_suite
from .interfaces import interfaces_suite
from .lowbit import lowbit_suite
from .mlp import mlp_suite
from .rows import rows_suite

SUITES = {
    "gemm": gemm_suite,
    "rows": rows_suite,
    "host": host_suite,
    "mlp": mlp_suite,
    "lowbit": lowbit_suite,
    "generate": generate_suite,
    "sweep": sweep_suite,
    "tuned": tuned_suite,
    "bitserial": bitserial_suite,
    "interfaces": interfaces_suite,
}
_WITHOUT_FP8 = ("host", "lowbit", "bitserial")


def table(title: str, rows: list[Row]) -> Table:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    result = Table(*columns, title=title, title_justify="left", box=None)
    for row in rows:
        values = (row.get(name) for name in columns)
        result.add_row(*("" if v is None else f"{v:.3f}" if isinstance(v, float) else str(v) for v in values))
    return result


def run(suites: list[str], file: Path | None) -> dict[str, Any]:
    """Returns the figures, as they are saved."""
    if unknown := [name for name in suites if name not in SUITES]:
        raise ValueError(f"There is no suite {unknown[0]!r}; they are: {', '.join(SUITES)}")
    if not torch.cuda.is_available():
        raise ValueError("The benchmarks need a GPU, and torch sees none")
    console, kernel = Console(width=180), exported_kernel()
    with mock.patch.dict(os.environ, SKINNY_KERNELS_STRICT="1"), torch.no_grad():
        bench = Bench(kernel)
        gpu = bench.part("runtime.devices").gpu_of(bench.device)
        if not (gpu and gpu.manifest.select(weight="fp8")) and set(suites) - set(_WITHOUT_FP8):
            raise ValueError(f"There are no FP8 kernels for this GPU, so it can only run: {', '.join(_WITHOUT_FP8)}")
        system = {"GPU": torch.cuda.get_device_name(), "torch": torch.__version__, "build": kernel.__name__}
        figures: dict[str, Any] = system | {"read ceiling, TB/s": bench.ceiling / 1e6}
        console.print(table("Times are in microseconds, except for `generate`.", [figures]))
        for name in suites:
            if file:  # before each suite too, so that a bad path shows at once
                file.write_text(json.dumps(figures, indent=1))
            results = SUITES[name](bench)
            console.print(table(name, results.rows), table(f"{name}: summary", results.summary))
            figures[name] = dataclasses.asdict(results)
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
