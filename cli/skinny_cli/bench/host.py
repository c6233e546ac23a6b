"""What a call costs the host, and what it costs in memory."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional

from .common import Bench, Results, Row, host_times, target

_FIRST_RESULT = """
import importlib.util, sys, time
sys.modules["triton"] = None
import torch
x = torch.ones(1, 4096, device="cuda", dtype=torch.bfloat16)
weight = torch.ones(1024, 4096, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
start = time.perf_counter()
spec = importlib.util.spec_from_file_location("kernel", sys.argv[1])
kernel = sys.modules["kernel"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(kernel)
assert kernel.linear(x, weight).tolist()[0][0] == 4096
print(time.perf_counter() - start)
"""


def _extra_bytes(call: Callable[[], torch.Tensor]) -> int:
    torch.cuda.reset_peak_memory_stats()
    result = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return extra


def host_suite(bench: Bench) -> Results:
    """Eager calls on an input of shape (1, 1, 4096)."""
    sk = bench.kernel
    x, gain, weight = (
        torch.randn(s, device=bench.device, dtype=torch.bfloat16) for s in ((1, 1, 4096), 4096, (1024, 4096))
    )
    pairs: dict[str, list[Callable[[], torch.Tensor]]] = {
        "linear": [lambda: sk.linear(x, weight), lambda: functional.linear(x, weight)],
        "rms_norm": [lambda: sk.rms_norm(x, gain, 1e-5), lambda: functional.rms_norm(x, (4096,), gain, 1e-5)],
    }
    rows: list[Row] = []
    for name, calls in pairs.items():
        ours, theirs = map(statistics.median, host_times(calls, 1000, 9, wait=True))
        rows.append({"call": name, "ours": ours, "torch": theirs, "extra bytes": _extra_bytes(calls[0])})
    first = subprocess.run(
        [sys.executable, "-c", _FIRST_RESULT, Path(sk.__file__)], check=True, stdout=subprocess.PIPE, text=True
    )
    linear, norm = rows[:2]
    return Results(
        rows,
        [
            target("linear: wall time over F.linear's", linear["ours"] / linear["torch"], 1, at_most=True),
            target("rms_norm: microseconds above F.rms_norm", norm["ours"] - norm["torch"], 3, at_most=True),
            target("seconds from import to the first result, without Triton", float(first.stdout), 1, at_most=True),
        ],
    )
