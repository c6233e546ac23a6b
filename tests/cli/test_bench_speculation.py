"""The suite `speculation` on tiny models, fused on the ops' references."""

import functools

import pytest
import torch

from skinny_cli.bench import run, shapes, speculation
from skinny_cli.bench.shapes import ModelShape
from skinny_cli.bench.subject import subject_of

TINY = ModelShape("tiny", "llama", (32, 32, 1, 2, 1, 256), {"initializer_range": 0.3})


@pytest.fixture
def steps(bench, monkeypatch, may_fall_back):
    """Yields how many tokens each step with drafts added."""
    drafts, counts = bench.part("models.decode.speculation"), []
    note, real = drafts.Speculation.note, subject_of(TINY, bench.device)
    prompts = dict.fromkeys(speculation.TASKS, real.request(1, 5, 0).prompt)
    monkeypatch.setattr(drafts.Speculation, "note", lambda *args: counts.append(args[2]) or note(*args))
    monkeypatch.setattr(drafts, "_has_plain_bits", lambda *args: True)
    monkeypatch.setattr(bench.part("runtime.devices"), "gpu_of", lambda device: None)
    monkeypatch.setattr(bench.part("models.decode.family_reader"), "require_kernels", lambda *args: None)
    monkeypatch.setattr(speculation, "_real", functools.cache(lambda device: (real, prompts)))
    for name, value in (("NEW", 24), ("CONTEXTS", (9,)), ("_TURNS", 1)):
        monkeypatch.setattr(speculation, name, value)
    monkeypatch.setattr(shapes, "LLAMA_8B", TINY)
    monkeypatch.setattr(shapes, "LLAMA_1B", ModelShape("smaller", "llama", (32, 16, 1, 2, 1, 256)))
    return counts


def test_every_case_is_measured(bench, steps):
    figures = run.run_suites(bench, ["speculation"], None)
    assert not figures["failures"] and len(figures["speculation"]["rows"]) == len(speculation.TASKS) + 3


def test_scripts_make_an_assistant_mostly_right(bench, steps):
    bench.only = ["assistant"]
    speculation.speculation_suite(bench)
    assert max(steps) > 1 and sum(steps) > 1.5 * len(steps)


def test_other_tokens_get_no_figure(bench, steps, monkeypatch):
    bench.only, text = ["assistant"], bench.part("models.decode.drafters").Text
    extend = text.extend
    monkeypatch.setattr(text, "extend", lambda self, tokens, count: extend(self, tokens, torch.ones_like(count)))
    assert not speculation.speculation_suite(bench).rows and "the text with drafts" in str(bench.failures)
