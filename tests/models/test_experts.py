"""Experts inside models that are not fused, and those that run code of the user's own."""

import copy

import pytest
import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import skinny_kernels as sk
from skinny_kernels.models import experts_layer
from skinny_kernels.tools import subjects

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


def test_a_wrong_kernel_leaves_the_model_as_it_was(on_references, monkeypatch):
    right = experts_layer.experts
    monkeypatch.setattr(experts_layer, "experts", lambda *args, **options: -right(*args, **options))
    with pytest.warns(UserWarning, match="our Experts was 200% away"):
        assert not sk.accelerate(tiny_type("olmoe")).swapped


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


@torch.no_grad()
def test_the_index_after_the_last_is_skipped(references, on_references):
    stock, ours = (model.model.layers[0].mlp.experts for model in pair("mixtral"))
    x, shares = torch.randn(1, 64), torch.tensor([[0.5, 0.5]])
    torch.testing.assert_close(ours(x, torch.tensor([[0, 6]]), shares), stock(x, torch.tensor([[0]]), shares[:, :1]))


def test_kernelize_is_not_offered_them():
    assert not hasattr(sk.tag_layers(tiny_type("mixtral")).model.layers[0].mlp.experts, "kernel_layer_name")


def test_tune_reaches_past_the_dense_layers(gpu, tmp_path, may_fall_back):
    pair("qwen3_moe", gpu, torch.bfloat16)[0].config.save_pretrained(tmp_path)
    layer, _ = subjects.steps_from_config(tmp_path, ["bf16"], [1], gpu)
    assert any(getattr(problem, "n", None) == 6 for problem in layer)
    assert any(getattr(problem, "experts", None) == 6 for problem in layer)
