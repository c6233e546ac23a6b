"""Experts inside models that are not fused, and those that run code of the user's own."""

import copy

import pytest
import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import skinny_kernels as sk

from .decoding import ALL, assert_same, generate, pair
from .tiny_types import tiny_type


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe", "olmoe"])
def test_other_families_get_the_op(references, on_references, name):
    stock = tiny_type(name)
    report = sk.accelerate(ours := copy.deepcopy(stock))
    assert "Experts" in report.swapped.values() and report.decoding == "graph"
    with sk.record_paths() as routes:
        assert_same(*(generate(model, **ALL) for model in (ours, stock)))
    assert any(route.op == "experts" for route in routes)


def test_experts_with_other_code_are_left_and_reported():
    report = sk.accelerate(tiny_type("gpt_oss"))
    assert "Experts" not in report.swapped.values() and any("Experts" in why for why in report.left.values())


@pytest.mark.parametrize("change", ["implementation", "gate"])
def test_a_later_change_applies(references, on_references, monkeypatch, change):
    models = pair("mixtral")
    before = generate(models[1], **ALL)
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "halving", lambda module, x, *_: x / 2)
    for model in models:
        model.config._experts_implementation = "halving" if change == "implementation" else "batched_mm"
        if change == "gate":
            model.model.layers[0].mlp.experts._apply_gate = lambda gate_up: gate_up.chunk(2, -1)[1]
    assert_same(generate(models[1], **ALL), expected := generate(models[0], **ALL))
    assert not torch.allclose(torch.stack(expected.logits), torch.stack(before.logits), atol=0.01)
