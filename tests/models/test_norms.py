"""Each norm and linear layer that `accelerate` swaps, against its own code."""

import copy
import importlib

import pytest
import torch
from torch import nn

import skinny_kernels as sk
from skinny_kernels.models.matching import ACTIVATIONS, ORIGINALS

ROWS = [(layer, each) for layer in ORIGINALS if layer not in ACTIVATIONS for each in ORIGINALS[layer]]
EPS = 0.25  # so that a wrong one shows


def build(layer, original, **options):
    cls = getattr(importlib.import_module(original.module), original.name)
    if layer == "Linear":
        module = cls(32, 16)
    else:
        module = cls(**options) if layer == "WeightlessRMSNorm" else cls(32, **options)
        setattr(module, "eps" if hasattr(module, "eps") else "variance_epsilon", EPS)
    for parameter in module.parameters():
        parameter.data.normal_()
    return module


@torch.no_grad()
def compare(stock, layer, device):
    """Asserts that a swapped copy computes the same, and returns the number of our ops that it called."""
    inputs = torch.randn(2 if layer == "GatedRMSNorm" else 1, 2, 3, 32).bfloat16().to(device)
    ours = copy.deepcopy(stock.to(device))
    assert sk.accelerate(ours).swapped == {"": layer}
    with sk.record_paths() as routes:
        result, expected = ours(*inputs), stock(*inputs)
    exact = stock.float()(*inputs.float())
    assert result.dtype == expected.dtype and (result - exact).norm() <= 1.25 * (expected - exact).norm()
    return routes.total()


@pytest.mark.parametrize(("layer", "original"), ROWS, ids=[each.name for _, each in ROWS])
def test_each_original(gpu, layer, original):
    assert compare(build(layer, original).bfloat16(), layer, gpu) == (layer != "WeightlessRMSNorm")


@pytest.mark.parametrize("layer", ["RMSNorm", "GemmaRMSNorm", "OlmoRMSNorm", "Gemma4RMSNorm"])
def test_an_fp32_weight_takes_the_kernel_unless_it_widens_the_result(gpu, layer):
    assert compare(build(layer, ORIGINALS[layer][0]), layer, gpu) == (layer != "RMSNorm")


def test_norms_without_a_weight_or_an_eps(gpu):
    assert not compare(build("Gemma4RMSNorm", *ORIGINALS["Gemma4RMSNorm"], with_scale=False), "Gemma4RMSNorm", gpu)
    assert not compare(nn.RMSNorm(32, EPS, elementwise_affine=False), "TorchRMSNorm", gpu)
    assert not compare(nn.RMSNorm(32).bfloat16(), "TorchRMSNorm", gpu)


def test_a_second_eps_is_not_taken_for_the_one_that_the_code_reads(gpu):
    (norm := build("GemmaRMSNorm", ORIGINALS["GemmaRMSNorm"][0]).bfloat16()).variance_epsilon = 9.0
    compare(norm, "GemmaRMSNorm", gpu)


def test_norms_over_groups_or_two_dimensions_are_left():
    for norm in (build("GemmaRMSNorm", ORIGINALS["GemmaRMSNorm"][1], group_size=8), nn.RMSNorm((3, 32))):
        assert "the last dimension" in sk.accelerate(norm).left[""]
