"""The sparse-MFMA GEMM. Small integers make every sum exact, so one misplaced byte shows."""

import pytest
import torch

import skinny_kernels as sk
from skinny_kernels.runtime.manifest import read_manifest
from skinny_kernels.runtime.plans import force

from .posing import pose_as

FP8 = torch.float8_e4m3fnuz


def integers(*shape):
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def sparse_results(x, weight, bias, x_scale, weight_scale, split_k=1):
    names = [variant.name for variant in read_manifest("gfx942").select(loop="sparse")]
    assert names
    for name in names:
        with pose_as("gfx942") as pose, force(variant=name):
            options = {"x_scale": x_scale, "weight_scale": weight_scale, "out_dtype": torch.float32, "split_k": split_k}
            y = sk.linear(x.to(FP8), weight.to(FP8), bias, **options)
        assert name in pose.launched
        yield y


@pytest.mark.parametrize(
    ("m", "n", "k", "split_k"), [(1, 1, 16, 1), (3, 50, 2064, 1), (8, 70, 6400, 1), (8, 33, 4112, 3)]
)
def test_it_is_exact(m, n, k, split_k):
    x, weight, bias = integers(m, k), integers(n, k + 16)[:, :k], integers(n)
    x_scale, weight_scale = 2.0 ** (integers(m, 1) % 3), 2.0 ** (integers(n, 1) % 2)
    expected = (x * x_scale).double() @ (weight * weight_scale).double().T + bias
    for y in sparse_results(x, weight, bias, x_scale, weight_scale, split_k):
        assert torch.equal(y.double(), expected)


def test_a_nan_stays_in_its_row_or_column():
    x, weight, one = integers(8, 256), integers(40, 256), torch.ones(1)
    x[2, 130] = weight[17, 5] = torch.nan
    for y in sparse_results(x, weight, None, one, one):
        torch.testing.assert_close(y, x @ weight.T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("m", [1, 8])
@pytest.mark.parametrize("n", [16, 2304])
def test_it_is_never_the_default(m, n):
    one = torch.ones(1)
    with pose_as("gfx942") as pose:
        sk.linear(integers(m, 128).to(FP8), integers(n, 128).to(FP8), x_scale=one, weight_scale=one)
    assert pose.launched
    assert pose.launched.isdisjoint(variant.name for variant in pose.gpu.manifest.select(loop="sparse"))
