"""The scripts that collect timings and fit the cost model."""

# ruff: noqa: F811
import math
from unittest import mock

import pytest

from cost_model import collect, fit, records
from skinny_kernels.ops.linear import choice, cost
from skinny_kernels.tools.samples import plain_problem

from ..support import bare_gpu
from .test_tune import clock, mi300  # noqa: F401


def test_collected_timings_are_read_back(mi300, clock, monkeypatch, tmp_path):
    for name, value in {"MODELS": {"tiny": collect.Model(32, 48, 2, 1, 16)}, "LENGTHS": (20,)}.items():
        monkeypatch.setattr(collect, name, value)
    clock.rule = lambda routes: 1.0 + len(str(routes)) % 7
    collect.collect(tmp_path, {"gemm": 1e-9, "attention": 1e-9}, "cpu")
    (attention,), (gemm,) = (records.read(file) for file in sorted(tmp_path.glob("*.jsonl")))
    assert (attention.length, attention.problem.head_dim, gemm.length) == (20, 16, 0)
    assert gemm.problem == collect.gemm_cases(mi300.gpu)[0][0]
    assert all(len(each.times) > 1 and each.regret() >= 1 for each in (attention, gemm))


@pytest.mark.parametrize(("op", "most"), [("gemm", 1.06), ("attention", 1.03)])
@pytest.mark.parametrize("held_out", [False, True])
def test_the_default_choices_are_near_the_best_committed_timings(op, most, held_out):
    timed = records.read(records.FOLDER / f"NVIDIA-H200-{op}.jsonl")
    # The timings reach 32 splits of attention, so they cannot judge a default that merges more.
    judged = [r for r in timed if not (r.length and r.default().splits > 32 and math.isnan(r.regret()))]
    assert len(timed) - len(judged) <= 2
    assert records.mean_regret(record for record in judged if record.held_out == held_out) < most


def test_a_fit_finds_the_constants_that_made_the_timings():
    gpu, timed = bare_gpu("sm_90", 132), []
    true = cost.FITTED["launch"]._replace(stream=1.2, sum_launch=3.0)
    with mock.patch.dict(cost.FITTED, launch=true):
        for m, n, k in ((1, 512, 8192), (8, 4096, 4096), (1, 28672, 4096), (32, 1024, 14336)):
            p = plain_problem("bf16", m, n, k, True)
            times = {way: cost.kernel_time(gpu, p, way) for way in choice.ways(gpu, p) if way != choice.VENDOR}
            timed.append(records.Record(gpu, p, True, False, 0, times))
    found = fit.fit(timed, ["launch"])["launch"]
    assert (found.stream, found.sum_launch) == pytest.approx((1.2, 3.0), rel=0.1)
