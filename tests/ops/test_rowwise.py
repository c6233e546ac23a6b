"""The norm, SwiGLU and quantisation."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import skinny_kernels as sk
from skinny_kernels._ops import ops
from skinny_kernels.ops.rows.activation import gelu_mul
from skinny_kernels.ops.rows.norm import add_normed

from ..support import LIMITS, assert_quantized, assert_rounded, bits, halves, laid_out, layouts, leading, randn

widths = st.sampled_from([1, 7, 64, 128, 576, 769, 1024, 2048, 2880, 4096, 5120, 8200, 16384, 18944])
widths |= st.integers(1, 6000)
scale_kinds = st.sampled_from(["computed", "per tensor", "per row"])


def exact_norm(h, weight, eps=1e-5, offset=0.0):
    h = h.double()
    return h / (h.square().mean(-1, keepdim=True) + eps).sqrt() * (weight.double() + offset)


def exact_silu_mul(gate_up):
    gate, up = gate_up.double().chunk(2, -1)
    return gate / (1 + (-gate).exp()) * up


def make_scale(kind, rows, device):
    if kind == "per row":
        return laid_out(0.01 + torch.rand(*rows, 1, device=device) / 20, "padded")
    return torch.tensor(0.02, device=device) if kind == "per tensor" else None


@given(leading, widths, halves, layouts, st.none() | layouts, layouts, st.sampled_from([0.0, 1.0]), st.booleans())
def test_norm(device, guarded, rows, width, dtype, x_layout, residual_layout, weight_layout, offset, outliers):
    x = laid_out(randn(*rows, width, dtype=dtype, device=device, outliers=outliers), x_layout)
    weight = laid_out(randn(width, dtype=dtype, device=device), weight_layout)
    residual = residual_layout and laid_out(randn(*rows, width, dtype=dtype, device=device), residual_layout)
    h = x if residual is None else x + residual
    y = sk.rms_norm(x, weight, 1e-5, residual=residual, offset=offset)
    assert y.dtype == dtype and y.is_contiguous()
    assert_rounded(y, exact_norm(h, weight, offset=offset))
    assert residual is None or torch.equal(residual, h)


@given(leading, widths, halves, layouts, scale_kinds, st.booleans())
def test_norm_fp8(device, fp8, guarded, rows, width, dtype, layout, kind, outliers):
    x = randn(*rows, width, dtype=dtype, device=device, outliers=outliers)
    residual = laid_out(randn(*rows, width, dtype=dtype, device=device), layout)
    weight, given_scale, h = randn(width, dtype=dtype, device=device), make_scale(kind, rows, device), x + residual
    q, scale = sk.rms_norm_fp8(x, weight, 1e-5, residual=residual, scale=given_scale)
    assert_quantized(q, scale, exact_norm(h, weight), given_scale)
    assert torch.equal(residual, h)


@given(leading, widths, halves, layouts, st.sampled_from([0.0, 1.0]))
def test_an_fp32_weight_is_not_rounded(device, guarded, rows, width, dtype, layout, offset):
    x, residual = (randn(*rows, width, dtype=dtype, device=device) for _ in range(2))
    weight, h = laid_out(randn(width, dtype=torch.float32, device=device), layout), x + residual
    y = sk.rms_norm(x, weight, 1e-5, offset=offset)
    assert y.dtype == dtype
    assert_rounded(y, exact_norm(x, weight, offset=offset))
    assert_rounded(sk.residual_rms(x, residual, weight, 1e-5)[0], exact_norm(h, weight))
    assert torch.equal(residual, h)


@given(leading, widths, halves, layouts, scale_kinds)
def test_an_fp32_weight_with_fp8_output(device, fp8, guarded, rows, width, dtype, layout, kind):
    x, given_scale = randn(*rows, width, dtype=dtype, device=device), make_scale(kind, rows, device)
    weight = laid_out(randn(width, dtype=torch.float32, device=device), layout)
    assert_quantized(*sk.rms_norm_fp8(x, weight, 1e-5, scale=given_scale), exact_norm(x, weight), given_scale)


@given(leading, widths, halves, layouts)
def test_silu_mul(device, guarded, rows, width, dtype, layout):
    gate_up = laid_out(4 * randn(*rows, 2 * width, dtype=dtype, device=device), layout)
    assert_rounded(sk.silu_mul(gate_up), exact_silu_mul(gate_up))


@given(leading, widths, halves, layouts, st.booleans())
def test_gelu_mul(gpu, guarded, rows, width, dtype, layout, apart):
    gate_up = laid_out(randn(*rows, 2 * width, dtype=dtype, device=gpu), layout)
    gate, up = gate_up.double().chunk(2, -1)
    result = gelu_mul(*gate_up.chunk(2, -1)) if apart else gelu_mul(gate_up)
    assert_rounded(result, torch.nn.functional.gelu(gate, approximate="tanh") * up)


@given(leading, widths, halves, layouts, st.booleans())
def test_add_normed(gpu, guarded, rows, width, dtype, layout, scaled):
    x, addend = (laid_out(randn(*rows, width, dtype=dtype, device=gpu), layout) for _ in range(2))
    weight, before = randn(width, dtype=dtype, device=gpu), addend.clone()
    factor = torch.tensor([0.3], dtype=dtype, device=gpu) if scaled else None
    exact = (exact_norm(x, weight, offset=1.0) + addend) * (factor if scaled else 1)
    assert_rounded(add_normed(x, addend, weight, 1e-5, 1.0, False, factor), exact, 2**-18)
    assert torch.equal(addend, before)


def test_gelu_of_gates_whose_cube_overflows(gpu):
    gate = torch.tensor([3e38, -3e38, 1e20, -1e20, 0, 30, -30, 1e-30], dtype=torch.bfloat16, device=gpu)
    assert torch.equal(gelu_mul(gate, torch.ones_like(gate))[:7], gate.relu()[:7])


@given(leading, widths, halves, layouts, scale_kinds)
def test_silu_mul_fp8(device, fp8, guarded, rows, width, dtype, layout, kind):
    gate_up = laid_out(4 * randn(*rows, 2 * width, dtype=dtype, device=device), layout)
    given_scale = make_scale(kind, rows, device)
    assert_quantized(*sk.silu_mul_fp8(gate_up, scale=given_scale), exact_silu_mul(gate_up), given_scale)


@given(leading, widths, halves, layouts, scale_kinds, st.booleans())
def test_quantize_gives_torchs_bits(device, fp8, guarded, rows, width, dtype, layout, kind, outliers):
    x = laid_out(randn(*rows, width, dtype=dtype, device=device, outliers=outliers), layout)
    given_scale = make_scale(kind, rows, device)
    q, scale = sk.quantize_fp8(x, scale=given_scale)
    assert_quantized(q, scale, x.double(), given_scale)
    assert torch.equal(bits(q), bits((x.float() / scale).clamp(-LIMITS[q.dtype], LIMITS[q.dtype]).to(q.dtype)))


@given(leading, widths, halves, layouts, layouts, st.sampled_from(["rms_norm", "silu_mul", "quantize_fp8"]))
def test_computed_scales_stay_in_their_tensor(device, fp8, guarded, rows, width, dtype, layout, scale_layout, op):
    x, weight = (
        laid_out(randn(*rows, width, dtype=dtype, device=device), layout),
        randn(width, dtype=dtype, device=device),
    )
    scale = laid_out(torch.zeros(*rows, 1, device=device), scale_layout)
    rest, exact = {
        "rms_norm": ((None, weight, 1e-5, 0.0, False), exact_norm(x, weight)),
        "silu_mul": ((x,), exact_silu_mul(torch.cat((x, x), -1))),
        "quantize_fp8": ((), x.double()),
    }[op]
    assert_quantized(getattr(ops, op).default(x, None, scale, *rest), scale, exact)


@pytest.mark.parametrize("shape", [(7, 769), (2, 2880), (2, 5120), (2, 65537), (2, 65536), (37, 128)], ids=str)
def test_a_row_does_not_spill_into_the_next(device, fp8, guarded, shape):
    x, weight = randn(*shape, device=device), randn(shape[1], device=device)
    buffer = torch.full((shape[0], shape[1] + 8), 7.0, dtype=x.dtype, device=device)
    q, scale = sk.rms_norm_fp8(x, weight, 1e-5, residual=buffer[:, :-8])
    assert_quantized(q, scale, exact_norm(x + 7, weight))
    assert (buffer[:, -8:] == 7).all()
    assert_rounded(sk.rms_norm(x, weight, 1e-5), exact_norm(x, weight))
    assert_quantized(*sk.quantize_fp8(x), x.double())
    assert_quantized(*sk.silu_mul_fp8(x.repeat(1, 2)), exact_silu_mul(x.repeat(1, 2)))


@pytest.mark.parametrize(("rows", "width"), [(32, 16384), (2048, 16384), (300, 8192), (70_000, 520), (600_000, 128)])
def test_many_rows(real_gpu, fp8, guarded, rows, width):
    x, residual, weight = (torch.randn(s, device=real_gpu).bfloat16() for s in ((rows, width), (rows, width), width))
    exact = exact_norm(x + residual, weight)
    assert_quantized(*sk.rms_norm_fp8(x, weight, 1e-5, residual=residual), exact)
    assert_rounded(sk.rms_norm(residual, weight, 1e-5), exact)
    assert_rounded(sk.silu_mul(x), exact_silu_mul(x))


def test_rows_further_apart_than_32_bits(gpu, fp8):
    buffer = torch.empty(2 * 2**30 + 512, dtype=torch.bfloat16, device=gpu)
    x, residual = (buffer.as_strided((3, 256), (2**30, 1), start) for start in (0, 256))
    x.copy_(randn(3, 256, device=gpu))
    weight, matrix = randn(256, device=gpu), randn(24, 256, device=gpu)
    for op in (sk.silu_mul, lambda t: sk.rms_norm(t, weight, 1e-5), lambda t: sk.quantize_fp8(t)[0]):
        assert torch.equal(bits(op(x)[2:]), bits(op(x[2:].clone())))
    assert torch.equal(sk.linear(x, matrix), sk.linear(x.contiguous(), matrix))
    sk.rms_norm(x.contiguous(), weight, 1e-5, residual=residual.fill_(1))
    assert torch.equal(residual, x + 1)


def test_casts_saturate_and_tiny_negatives_are_zero(device, fp8):
    x = torch.tensor([-0.0, -1e-7, 1e4, -1e4, torch.inf, -torch.inf, torch.nan, 1.0], device=device).bfloat16()
    q, _ = sk.quantize_fp8(x, scale=torch.ones((), device=device))
    limit = LIMITS[q.dtype]
    expected = torch.tensor([0, 0, limit, -limit, limit, -limit, torch.nan, 1.0], device=device)
    torch.testing.assert_close(q.float(), expected, rtol=0, atol=0, equal_nan=True)
    if q.dtype == torch.float8_e4m3fnuz:
        assert bits(q)[:2].tolist() == [0, 0]  # 0x80 would be NaN


def test_a_row_of_zeros_gets_a_usable_scale(device, fp8):
    x = torch.zeros(2, 256, dtype=torch.bfloat16, device=device)
    for q, scale in (sk.quantize_fp8(x), sk.silu_mul_fp8(x), sk.rms_norm_fp8(x, x[0] + 1, 1e-6)):
        assert (q.float() == 0).all() and (scale > 0).all() and (1 / scale).isfinite().all()


def test_large_fp16_values_stay_finite(device, fp8):
    x = torch.full((2, 512), 30000.0, dtype=torch.float16, device=device)
    weight = torch.full_like(x[0], 4)
    assert (sk.rms_norm(x, weight, 1e-5, residual=x.clone()) == 4).all()
    q, scale = sk.rms_norm_fp8(x, weight, 1e-5, residual=x.clone())
    torch.testing.assert_close(q.float() * scale, torch.full_like(x, 4).float())
    assert_quantized(*sk.silu_mul_fp8(x), exact_silu_mul(x))
    assert (sk.silu_mul(-x) == 0).all()


def test_an_overflowing_residual_becomes_infinite_as_in_torch(device, fp8):
    x = torch.tensor([60000.0, -60000.0, 32752.0, 1.0] * 4, dtype=torch.float16, device=device)
    residual = x.clone()
    sk.rms_norm_fp8(x, torch.ones_like(x), 1e-5, residual=residual)
    assert torch.equal(residual, x + x)


def test_a_row_ignores_the_values_in_other_rows(device):
    x, weight = randn(5, 128, device=device), randn(128, device=device)
    spoiled = x.clone()
    spoiled[1:] = torch.nan
    assert torch.equal(sk.rms_norm(x, weight, 1e-5)[0], sk.rms_norm(spoiled, weight, 1e-5)[0])


@pytest.mark.parametrize("shift", [0, 1])
def test_x_may_overlap_the_residual(device, shift):
    buffer, weight = randn(400, 64, device=device), randn(64, device=device)
    x, residual = buffer[:399], buffer[shift : 399 + shift]
    total = x + residual
    assert_rounded(sk.rms_norm(x, weight, 1e-5, residual=residual), exact_norm(total, weight))
    assert torch.equal(residual, total)


def test_the_first_call_adds_the_residual_once(device):
    x = torch.ones(2, 64, dtype=torch.bfloat16, device=device)
    residual = x.clone()
    sk.rms_norm(x, x[0], 1e-5, residual=residual)
    assert (residual == 2).all()


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64), (3, 0)], ids=str)
def test_empty_input(device, fp8, shape):
    x, weight = randn(*shape, device=device), randn(shape[-1], device=device)
    half = (*shape[:-1], shape[-1] // 2)
    assert sk.rms_norm(x, weight, 1e-5, residual=x.clone()).shape == shape
    assert sk.silu_mul(x).shape == half
    results = sk.rms_norm_fp8(x, weight, 1e-5), sk.quantize_fp8(x), sk.silu_mul_fp8(x)
    assert [(q.shape, scale.shape[:-1]) for q, scale in results] == [(s, shape[:-1]) for s in (shape, shape, half)]


def test_fp32_takes_the_reference(device, may_fall_back):
    x, weight = randn(3, 100, dtype=torch.float32, device=device), randn(100, dtype=torch.float32, device=device)
    with sk.record_paths() as routes:
        torch.testing.assert_close(sk.rms_norm(x, weight, 1e-5), exact_norm(x, weight).float())
    assert [route.path for route in routes] == ["fallback"]
