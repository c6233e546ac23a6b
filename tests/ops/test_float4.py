"""MXFP4 and NVFP4 as weights of `linear`."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import skinny_kernels as sk
from skinny_kernels.tools.samples import random_tiled

from ..support import assert_rounded, gemm_noise, halves, laid_out, layouts, paths, randn

FORMATS = {"mxfp4": (32, ml_dtypes.float8_e8m0fnu, 255), "nvfp4": (16, ml_dtypes.float8_e4m3fn, 127)}
formats = st.sampled_from(list(FORMATS))


def decoded(codes, dtype):
    return torch.from_numpy(codes.cpu().numpy().view(dtype).astype(np.float64))


def every_code_and_scale(format, device):
    """A row for each first scale, in which each place of a unit meets several codes. Also its exact values."""
    size, scale_type, count = FORMATS[format]
    rows, columns = torch.arange(count)[:, None], torch.arange(128)
    codes = ((columns + columns // 16 + rows) % 16).to(device, torch.uint8)
    scale = ((rows + torch.arange(128 // size)) % count).to(device, torch.uint8)
    factor = torch.tensor(0.125, device=device) if format == "nvfp4" else None
    exact = decoded(codes, ml_dtypes.float4_e2m1fn) * decoded(scale, scale_type).repeat_interleave(size, 1)
    return sk.QuantizedWeight.from_codes(codes, scale, format, factor), exact * (1 if factor is None else 0.125)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", FORMATS)
def test_every_code_under_every_scale_is_exact(device, format, dtype):
    weight, exact = every_code_and_scale(format, device)
    assert torch.equal(weight.dequantize().cpu(), exact.float())
    rows = exact.float().isfinite().all(1)  # MXFP4's largest values pass fp32's, and zero times those is NaN
    ones = torch.eye(128, dtype=dtype, device=device)
    products = torch.cat([sk.linear(part, weight, out_dtype=torch.float32) for part in ones.split(64)])
    assert torch.equal(products.T.cpu()[rows], exact.float()[rows])
    rows = exact.to(dtype).isfinite().all(1) & ((exact.abs() >= torch.finfo(dtype).tiny) | (exact == 0)).all(1)
    assert torch.equal(sk.linear(ones, weight).T.cpu()[rows], exact.to(dtype)[rows])  # which dequantises it


@given(
    formats,
    halves,
    st.sampled_from([1, 3, 17, 70]),
    st.sampled_from([1, 16, 50]),
    st.sampled_from([5, 40, 128, 1100]),
    layouts,
)
def test_against_fp64(gpu, guarded, format, dtype, m, n, k, layout):
    weight = random_tiled(torch.Generator(gpu).manual_seed(0), format, n, k, 0)
    x, bias = laid_out(randn(m, k, dtype=dtype, device=gpu), layout), randn(n, dtype=dtype, device=gpu)
    real = weight.dequantize(dtype if m > 64 else torch.float32).double()
    exact = x.double() @ real.T + bias
    noise = gemm_noise(x, exact) + (m > 64) * torch.finfo(dtype).eps * (exact.abs() + bias.abs())
    assert_rounded(sk.linear(x, weight, bias), exact, noise + 2**-14)


@pytest.mark.parametrize("format", FORMATS)
def test_a_gate_and_a_residual_need_no_launch_of_their_own(gpu, format):
    weight, x = sk.quantize_weight(randn(64, 96, device=gpu) / 10, format), randn(3, 96, device=gpu)
    exact, residual = x.double() @ weight.dequantize(torch.float64).T, randn(3, 64, device=gpu)
    expected = exact + residual, torch.nn.functional.silu(exact[:, :32]) * exact[:, 32:]
    with sk.record_paths() as routes:
        results = sk.linear(x, weight, residual=residual), sk.linear(x, weight, swiglu=True)
    assert paths(routes) == {"kernel"} and sum(routes.values()) == 2
    for result, each in zip(results, expected, strict=True):
        assert_rounded(result, each, 1e-3)


@given(formats, st.integers(0, 40), st.integers(0, 300))
def test_codes_and_scales_are_kept(format, n, k):
    size, _, count = FORMATS[format]
    codes, scale = torch.randint(16, (n, k)).byte(), torch.randint(count, (n, -(-k // size))).byte()
    given = codes, scale, torch.rand(n, 1) if format == "nvfp4" else None
    torch.testing.assert_close(
        sk.QuantizedWeight.from_codes(*given[:2], format, given[2]).to_codes(), given, rtol=0, atol=0
    )


@pytest.mark.parametrize(("format", "bits", "most"), [("mxfp4", 4.25, 0.115), ("nvfp4", 4.5, 0.1)])
@pytest.mark.parametrize("size", [2.0**-100, 1.0, 2.0**100])
def test_quantising(format, bits, most, size):
    real = torch.randn(64, 4096) * size
    real[3] = 0
    weight = sk.quantize_weight(real, format)
    assert (weight.data.nbytes + weight.scales.nbytes) * 8 / real.numel() == pytest.approx(bits, abs=0.01)
    assert (weight.dequantize(torch.float64) - real).norm() < most * real.double().norm()
    codes, scale, factor = weight.to_codes()
    units = decoded(scale, FORMATS[format][1]).repeat_interleave(FORMATS[format][0], 1).float()
    nearest = (
        (real / (units if factor is None else units * factor)).nan_to_num().numpy().astype(ml_dtypes.float4_e2m1fn)
    )
    assert torch.equal(decoded(codes, ml_dtypes.float4_e2m1fn), torch.from_numpy(nearest.astype(np.float64)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("codes", torch.full((2, 32), 16)),
        ("codes", torch.ones(2, 32)),
        ("scale", torch.full((2, 2), 0x7F, dtype=torch.uint8)),
        ("scale", torch.ones(2, 2)),
        ("scale", torch.ones(2, 1, dtype=torch.uint8)),
        ("factor", None),
        ("factor", torch.tensor(torch.inf)),
        ("format", "int4"),
    ],
)
def test_errors_name_the_argument(name, value):
    right = {"codes": torch.ones(2, 32).byte(), "scale": torch.ones(2, 2).byte(), "format": "nvfp4"}
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        sk.QuantizedWeight.from_codes(**right | {"factor": torch.ones(())} | {name: value})
