"""The call forms of hf-rocm-kernels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import skinny_kernels as sk

from ..support import assert_quantized, assert_rounded, gemm_noise, laid_out, layouts, randn
from .test_linear import depths, outputs, splits
from .test_rowwise import exact_norm, exact_silu_mul


@pytest.mark.parametrize("with_scale", [False, True])
def test_residual_rms(device, fp8, with_scale):
    x, residual, weight, buffer = (
        randn(*s, dtype=torch.float16, device=device) for s in ((4, 512),) * 2 + ((512,), (4, 24))
    )
    scale, total = torch.tensor([0.5], device=device) if with_scale else None, x + residual
    out, returned = sk.residual_rms(x, residual, weight, 1e-5, scale, buffer, num_threads=256, force_scalar=True)
    assert returned is residual and torch.equal(residual, total) and not buffer.any()
    if with_scale:
        assert_quantized(out, scale, exact_norm(total, weight), scale)
    else:
        assert_rounded(out, exact_norm(total, weight))


def test_swiglu(device, fp8):
    gate_up, buffer = randn(4, 512, dtype=torch.float16, device=device), randn(4, 24, device=device)
    scale = torch.tensor([0.25], device=device)
    out = sk.swiglu(gate_up_proj=gate_up, scale_tensor=scale, next_buffer=buffer, force_scalar=False, num_threads=64)
    assert_quantized(out, scale, exact_silu_mul(gate_up), scale)
    assert not buffer.any()


@given(st.sampled_from([1, 8, 32, 70]), outputs, depths, st.none() | layouts, splits)
def test_skinny_gemm_adds_to_its_output(device, fp8, guarded, m, n, k, layout, split_k):
    a, weight = randn(m, k, dtype="fp8", device=device), randn(n, k, dtype="fp8", device=device)
    output = layout and laid_out(30 * randn(m, n, dtype=torch.float16, device=device), layout)
    product = 0.5 * a.double() @ weight.double().t()
    exact = product if output is None else product + output
    result = sk.skinny_gemm(a, weight.t(), torch.tensor([0.5], device=device), output, split_k=split_k, b_lanes=3)
    assert result.dtype == torch.float16 and (output is None or result is output)
    assert_rounded(result, exact, gemm_noise(a, (a.double().square() @ weight.double().square().t()).sqrt() / 2))


def test_no_rows(device, fp8):
    x, scale = randn(0, 64, device=device), torch.ones(1, device=device)
    assert sk.residual_rms(x, x.clone(), randn(64, device=device), 1e-5, scale)[0].shape == (0, 64)
    q = sk.swiglu(x, scale)
    assert sk.skinny_gemm(q, randn(8, 32, dtype="fp8", device=device).t(), scale).shape == (0, 8)
