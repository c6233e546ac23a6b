"""The tuner on a whole decoding step: fused forms, integer weights, attention and loaded models."""

# ruff: noqa: F811
import json

import pytest
import torch

import skinny_kernels as sk
from skinny_kernels.ops.attention.choice import AttentionProblem, choose_attention, default_partition
from skinny_kernels.ops.experts import choice as experts_choice
from skinny_kernels.ops.experts.choice import ExpertsProblem
from skinny_kernels.ops.linear.choice import APART, choose, ways
from skinny_kernels.ops.linear.problem import Problem
from skinny_kernels.runtime import plans, tuning_file
from skinny_kernels.tools import contest, samples, subjects
from skinny_kernels.tools.experts_cases import Routed

from ..models.test_swap import tiny
from ..support import bare_gpu
from .test_tune import clock, mi300, tune  # noqa: F401

pytestmark = pytest.mark.usefixtures("mi300", "clock")
CPU = torch.device("cpu")
ATTENTION = AttentionProblem("bf16", 1, 1, 2, 32)
QKV = Problem("bf16", "bf16", "outer", 2, 80, 128, True, parts=(48, 16, 16), norm=True)
GATE_UP = Problem("bf16", "fp8", "outer", 2, 96, 128, True, parts=(48, 48), norm=True, gate="silu")
INT4 = Problem("bf16", "int4", "blocks", 2, 48, 256, True, 128, residual=True)
INT4_GATE_UP = INT4._replace(n=64, parts=(32, 32), gate="silu", residual=False)


@pytest.fixture
def tune_step(monkeypatch):
    """Tunes for a model whose step is these problems."""

    def run(*problems, **options):
        monkeypatch.setattr(subjects, "loaded_model", lambda model: model)
        monkeypatch.setattr(subjects, "steps_of", lambda model, rows: [list(problems)])
        return tune((), model="a model", **options).results

    return run


@pytest.mark.parametrize("p", [QKV, GATE_UP, INT4, INT4_GATE_UP], ids=str)
def test_every_way_of_a_form_is_right_and_the_winner_is_used(mi300, clock, tune_step, p):
    default = choose(mi300.gpu, p)
    clock.rule = lambda routes: 2.0 if len(routes) > 1 or next(iter(routes)).detail == str(default) else 1.0
    (result,) = tune_step(p)
    assert not result.wrong and result.best.microseconds == 1 and result.best.choice != default
    gemm = samples.Gemm.make(p._replace(m=5), CPU)
    with sk.record_paths() as routes:
        assert gemm.is_right()
    assert [route.detail for route in routes] == [str(result.best.choice)]


@pytest.mark.parametrize("kinds", [[("bf16", 128)] * 2, [("nvfp4", 16), ("fp8", 128)]], ids=str)
def test_experts_are_tuned(mi300, clock, tune_step, kinds):
    p = ExpertsProblem("bf16", 3, 2, 5, 32, 16, True, tuple(kinds))
    default, listed = experts_choice.choose_tiles(mi300.gpu, p), experts_choice.ways(mi300.gpu, p)
    clock.rule = lambda routes: 1.0 + any(route.detail == str(default) for route in routes)
    (result,) = tune_step(p)
    assert not result.wrong and (result.best.choice != default) == (len(listed) > 1)
    assert experts_choice.choose_tiles(mi300.gpu, p._replace(rows=5)) == result.best.choice
    sample = Routed(p, CPU, 1)
    assert sample.is_right()
    sample.routings[0] = (sample.routings[0] + 1) % 5
    assert not sample.is_right()


@pytest.mark.parametrize("p", [QKV, INT4_GATE_UP, INT4], ids=str)
def test_the_check_of_a_form_can_fail(p):
    gemm = samples.Gemm.make(p, CPU)
    assert gemm.is_right()
    gemm.x[1, :32] = 0
    assert not gemm.is_right()


@pytest.mark.parametrize("p", [QKV, INT4_GATE_UP._replace(norm=True)], ids=str)
def test_separate_launches_can_win(mi300, clock, tune_step, p):
    clock.fast = ["rowwise"]
    (result,) = tune_step(p)
    assert not result.wrong and result.best.choice == APART == choose(mi300.gpu, p)


def test_a_fused_entry_that_its_binary_cannot_run_is_ignored(mi300):
    default = choose(mi300.gpu, GATE_UP)
    for settings in ({"block_rows": 8, "splits": 2}, {"block_rows": default.variant.params["block_n"]}):
        tuning_file.store(mi300.gpu, GATE_UP.key, {default.variant: tuning_file.Entry(1.0, **settings)})
        assert choose(mi300.gpu, GATE_UP) == default


def test_a_plain_result_serves_a_residual_until_that_is_tuned(mi300, clock, tune_step):
    p = Problem("bf16", "bf16", "outer", 8, 40, 256, False, residual=True)
    default, (plain,) = choose(mi300.gpu, p), tune().results
    assert choose(mi300.gpu, p) == plain.best.choice != default
    clock.rule = lambda routes: 1.0
    tune_step(p)
    assert choose(mi300.gpu, p) == default


@pytest.fixture
def short_caches(monkeypatch):
    monkeypatch.setattr(contest, "LENGTHS", (20, 300))
    monkeypatch.setattr(contest, "_cache_bytes", lambda p, length: 1)


def parts(routes):
    return max(int(route.detail.split()[-2]) for route in routes if route.op == "decode_attention")


@pytest.mark.usefixtures("short_caches")
def test_tuned_attention_does_not_depend_on_the_caches_capacity(mi300, clock, tune_step):
    clock.rule = lambda routes: 1 / parts(routes)
    (result,) = tune_step(ATTENTION)
    assert choose_attention(mi300.gpu, ATTENTION) == result.best.choice != default_partition(mi300.gpu, ATTENTION)
    case = samples.Decoding(ATTENTION, CPU, 300, 1)
    for position in (30, 130, 290):
        case.position.fill_(position)
        views = [[cache[:, :, :capacity] for cache in case.caches[0]] for capacity in (position + 1, 400)]
        with sk.record_paths() as routes:
            tight, roomy = (sk.decode_attention(*case.qkv, *v, *case.angles, position=case.position) for v in views)
        assert torch.equal(tight, roomy) and parts(routes) > 1


@pytest.mark.usefixtures("short_caches")
def test_attention_keeps_a_default_that_is_faster_at_one_length(mi300, clock, tune_step):
    default = default_partition(mi300.gpu, ATTENTION)

    def rule(routes):
        is_default = next(iter(routes)).detail.startswith(default.variant.name)
        return 1.0 if is_default else 0.1 if parts(routes) > 1 else 1.05

    clock.rule = rule
    (result,) = tune_step(ATTENTION)
    assert result.best.choice == default == choose_attention(mi300.gpu, ATTENTION)


@pytest.mark.usefixtures("short_caches")
def test_attention_is_held_to_the_cap(mi300, clock, tune_step, monkeypatch):
    clock.rule = lambda routes: 1 / parts(routes)
    (result,) = tune_step(ATTENTION, workspace_mib=0)
    assert result.over_cap and parts(clock.timed) == 1 and "splits need" in str(result)
    tuning_file.path().unlink()
    tuning_file._read.cache_clear()
    assert tune_step(ATTENTION)[0].best.choice.splits > 1
    monkeypatch.setenv("SKINNY_KERNELS_WORKSPACE_MIB", "0")
    assert choose_attention(mi300.gpu, ATTENTION).splits == 1


def test_a_tuned_split_of_integer_weights_is_held_to_the_cap(monkeypatch):
    hopper, p = bare_gpu("sm_90", 132), INT4._replace(m=48, n=4096, k=14336)
    split = next(way for way in ways(hopper, p) if way.splits == 2)
    entries = {choose(hopper, p, p.n).variant: tuning_file.Entry(2.0, wins=False)}
    tuning_file.store(hopper, p.key, entries | {split.variant: tuning_file.Entry(1.0, True, *split[1:])})
    assert choose(hopper, p, p.n) == split
    for mib in (0, 1):
        monkeypatch.setenv("SKINNY_KERNELS_WORKSPACE_MIB", str(mib))
        assert choose(hopper, p, p.n).workspace_bytes(p) <= mib << 20 < split.workspace_bytes(p)


def test_a_fused_forms_separate_launches_are_held_to_the_cap(clock, tune_step):
    p = Problem("bf16", "bf16", "outer", 2, 2, 16384, True, parts=(2,), norm=True)
    for mib in (0, 1):
        tune_step(p._replace(m=1 + mib), workspace_mib=mib)
        assert any("gemm_skinny" in route.detail for route in clock.timed)
        assert any("split-K 2" in route.detail for route in clock.timed) == bool(mib)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_loaded_model_is_tuned_for_what_it_launches(clock, monkeypatch, weights):
    monkeypatch.setattr(contest, "LENGTHS", (20,))
    model, prompt = tiny("llama", "cpu", torch.bfloat16), torch.tensor([[5, 9, 3]])
    sk.accelerate(model, weights=weights)

    def steps():
        seen = plans.observe(lambda: model.generate(prompt, max_new_tokens=2, min_new_tokens=2, do_sample=False))
        return {p: way for p, way in seen.items() if isinstance(p, AttentionProblem) or p.m == 1}

    before, generation = steps(), plans.generation
    defaults = {str(way) for way in before.values()}
    clock.rule = lambda routes: 1.0 + sum(route.detail in defaults for route in routes)
    results = {result.problem: result for result in tune((), model=model, rows=[1], device=None).results}
    after = steps()
    assert set(results) == set(before) and plans.generation > generation and plans.forced == plans.Overrides()
    assert all(after[p] == result.best.choice and not result.wrong for p, result in results.items() if p in after)
    assert any(after[p] != before[p] for p in after if p in before and getattr(p, "parts", None))
    assert any(p.weight == (weights or "bf16") for p in results if isinstance(p, Problem) and p.gate)
    (problems,) = json.loads(tuning_file.path().read_text())["gpus"].values()
    assert set(problems) == {p.key for p in before}


def test_a_model_that_is_not_accelerated():
    with pytest.raises(ValueError, match="call accelerate"):
        tune((), model=tiny("llama", "cpu", torch.bfloat16))
