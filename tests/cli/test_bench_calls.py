"""The suite `calls` on tiny models, and the check of what `generate` returns."""

import dataclasses
import itertools
import types

import pytest
import torch

from skinny_cli.bench import calls, common, pages, request, run, shapes
from skinny_cli.bench.shapes import ModelShape
from skinny_cli.bench.subject import step_bytes, subject_of

CPU = torch.device("cpu")
TINY = ModelShape("tiny", "llama", (64, 64, 2, 2, 1, 2048), {"initializer_range": 0.3})
SAMPLED = {"do_sample": True, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
SMALLER = {"batch": 2, "prompt": 3, "new": 2, "turns": 1, "larger": 3, "smaller": 2, "calls": 4, "longest": 5}
SMALLER |= {"context": 6, "messages": (2, 3), "answer": 2}
VISION = {
    "qwen3_vl": {"depth": 1, "hidden_size": 64, "intermediate_size": 16, "deepstack_visual_indexes": []},
    "gemma3": {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 16},
}


def tiny(shape):
    """Of the same family, with the same width of head."""
    head = shape.config().get_text_config().head_dim if shape.family.startswith(("qwen3_vl", "qwen3_5")) else 16
    layers = 4 if "qwen3_5" in shape.family else 1  # so that one has attention
    more = {name: value for name, value in shape.more.items() if name != "num_kv_shared_layers"} | {"head_dim": head}
    more |= {"layer_types": shape.more["layer_types"][-1:]} if "layer_types" in more else {}
    more |= {"linear_num_value_heads": 16} if "qwen3_5" in shape.family else {}
    more |= {"num_experts": 8, "moe_intermediate_size": 16} if "moe" in shape.family.split("_") else {}
    more |= {"vocab_size_per_layer_input": 256} if shape.family == "gemma4_text" else {}
    more |= {"num_local_experts": 4} if shape.family == "gpt_oss" else {}
    more |= {"mamba_n_heads": 2} if shape.family == "granitemoehybrid" else {}
    vision = None if shape.vision is None else VISION[shape.family]
    return dataclasses.replace(shape, sizes=(32, 32, layers, 2, 1, 256), more=more, vision=vision)


@pytest.fixture
def on_cpu(bench, monkeypatch, may_fall_back):
    """With no GPU, and a clock by which a call takes 3 ms and each token 2."""
    real = request.Request.run
    monkeypatch.setattr(request.Request, "run", lambda r, *a, **o: (3 + 2 * r.new, real(r, *a, **o)[1]))
    monkeypatch.setattr(bench.part("runtime.devices"), "gpu_of", lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    for name, value in (("PROMPT", 3), ("SHORT", 2), ("FEW_STEPS", 1), ("STEPS", 1), ("_SMALL_BYTES", 0)):
        monkeypatch.setattr(calls, name, value)
    for name in ("CASES", "EXPERTS_CASES"):
        cases = getattr(calls, name)
        monkeypatch.setattr(
            calls, name, [(n, tiny(s), f, {k: SMALLER.get(k, v) for k, v in g.items()}) for n, s, f, g in cases]
        )
    return bench


@pytest.mark.slow
def test_every_case_reaches_the_page(on_cpu, tmp_path):
    on_cpu.builds[common.BASELINE] = common.Build(on_cpu.kernel)
    figures = run.run_suites(on_cpu, ["calls"], None, "v1")
    rows = figures["calls"]["rows"]
    assert not figures["failures"] and len({row["name"] for row in rows}) == len(calls.CASES)
    assert {row["ours"] for row in rows if row["what"].startswith("a step")} == {2}
    pages.keep(figures, tmp_path)
    page = pages.filled("<!-- figures: calls -->\n<!-- end of figures -->", pages.read(tmp_path))
    assert "speed over the baseline's | eager | 7.00 ms | 7.00 ms | 1.00 | >= 1.8, **missed** |" in page


def test_the_experts_suite(on_cpu):
    figures = run.run_suites(on_cpu, ["experts"], None)
    assert not figures["failures"] and len({row["name"] for row in figures["experts"]["rows"]}) == len(
        calls.EXPERTS_CASES
    )


def test_a_case_that_fails_costs_only_itself(on_cpu, monkeypatch):
    on_cpu.only = ["BEAMS", "batch 256"]
    monkeypatch.setattr(calls, "race", lambda *_: 1 / 0)
    figures = run.run_suites(on_cpu, ["calls"], None)
    assert figures["failures"] == {"beams, 8B": "ZeroDivisionError: division by zero"}
    assert [row["name"] for row in figures["calls"]["rows"]] == ["batch 256, 8B"]
    on_cpu.only = ["nothing"]
    assert "no case was measured" in run.run_suites(on_cpu, ["calls"], None)["failures"]["calls"]


def test_a_leak_shows(on_cpu, monkeypatch):
    on_cpu.only, count = ["many calls"], itertools.count()
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 10**5 * next(count))
    assert [row["met"] for row in calls.calls_suite(on_cpu).rows] == [False, True]


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        (shapes.GLM4, 8.78),
        (shapes.OLMO3, 6.89),
        (shapes.SMOLLM3, 3.08),
        (shapes.QWEN3_VL, 4.02),
        (shapes.QWEN3_5, 4.20),
        (shapes.GEMMA3_4B, 3.88),
        (shapes.QWEN3_MOE, 3.04),
        (shapes.GPT_OSS, 3.61),
    ],
)
def test_the_floor_counts_the_text_models_matrices(shape, billions):
    assert step_bytes(subject_of(shape, torch.device("meta")).stock) / 2e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize("options", [{}, {"num_beams": 4}, SAMPLED], ids=["greedy", "beams", "sampled"])
@torch.no_grad()
def test_wrong_tokens_are_noticed(options):
    subject = subject_of(TINY, CPU)
    asked = subject.request(2, 3, 4, **options)
    right = asked.run(subject.stock)[1]
    asked.check("right", right, subject.stock)
    one_wrong = right.clone()
    one_wrong[1, -1] = subject.stock(right[1:, :-1]).logits[0, -1].float().median(0).indices
    for wrong in (one_wrong, right[:, :-1], right.flip(0)):
        with pytest.raises(RuntimeError, match="wrong result"):
            asked.check("wrong", wrong, subject.stock)


@torch.no_grad()
def test_a_race_checks_every_turn_and_sampled_tokens_by_their_seed():
    subject, seeds = subject_of(TINY, CPU), iter((0, 0, 1))

    def generate(*args, **options):
        torch.manual_seed(next(seeds))
        return subject.stock.generate(*args, **options)

    rival = types.SimpleNamespace(generate=generate), subject.request(1, 3, 24, **SAMPLED)
    with pytest.raises(RuntimeError, match="by its seed"):
        request.race({"reseeded": rival}, subject.stock, 2)
