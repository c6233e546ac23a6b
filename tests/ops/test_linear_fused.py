"""`linear` with several weights, a norm, SwiGLU or a residual."""

from functools import partial

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st

import skinny_kernels as sk
from skinny_kernels.runtime import devices
from skinny_kernels.runtime.plans import force

from ..support import assert_rounded, bits, halves, laid_out, layouts, leading, randn
from .test_linear import scaled

row_counts = leading | st.sampled_from([(8,), (16,), (17,)])
depths = st.sampled_from([16, 72, 576, 1040, 4496])


def norm(x, gain, eps=1e-6):
    return torch.nn.functional.rms_norm(x.double(), gain.shape, gain.double(), eps)


def assert_close(result, exact, typical):
    """Within a few roundings of the terms that were summed, at worst, and about one on average."""
    error = (result.double() - exact).abs() / (torch.finfo(result.dtype).eps * (typical + exact.abs()) + 1e-7)
    assert result.shape == exact.shape and error.max() <= 2
    assert error.numel() < 200 or error.square().mean().sqrt() <= 0.4


def check_fused(device, rows, sizes, k, dtype, kind, layout, normed, biased, swiglu):
    x = laid_out(randn(*rows, k, dtype=dtype, device=device), layout)
    gain = laid_out(randn(k, dtype=dtype, device=device), layout) if normed else None
    weights = [laid_out(randn(n, k, dtype="fp8" if kind else dtype, device=device), "padded") for n in sizes]
    if not kind:
        weights = [weight.mul_(k**-0.5) for weight in weights]
    scales, real = zip(*(scaled(w, kind, block_rows=128) if kind else (None, w.double()) for w in weights), strict=True)
    biases = [randn(n, dtype=dtype, device=device) for n in sizes] if biased else None
    result = sk.linear(x, weights, biases, weight_scale=scales, norm_weight=gain, swiglu=swiglu)
    assert_fused(result, x, gain, real, biases, swiglu)


def assert_fused(result, x, gain, real, biases, swiglu):
    """`swiglu` may be another activation."""
    h, sizes = x.double() if gain is None else norm(x, gain), [len(weight) for weight in real]
    exact = h @ torch.cat(real).t() + (torch.cat(biases) if biases else 0)
    typical = (h.square() @ torch.cat(real).square().t()).sqrt()
    if swiglu:
        (gate, up), (gate_typical, up_typical) = exact.chunk(2, -1), typical.chunk(2, -1)
        exact = (swiglu if callable(swiglu) else torch.nn.functional.silu)(gate) * up
        typical = (gate_typical + gate.abs()) * (up_typical + up.abs())
    else:
        assert [part.shape[-1] for part in result] == sizes and all(part.is_contiguous() for part in result)
    assert_close(result if swiglu else torch.cat(result, -1), exact, typical)


@st.composite
def forms(draw):
    """The weights' row counts, and whether SwiGLU follows."""
    n = st.sampled_from([1, 7, 16, 40, 136])
    if draw(st.booleans()):
        return draw(st.lists(n, min_size=1, max_size=3)), False
    return draw(n.flatmap(lambda n: st.sampled_from([[n, n], [2 * n]]))), True


@given(row_counts, forms(), depths, halves, layouts, st.sampled_from([True, True, False]), st.booleans())
def test_16_bit(device, guarded, rows, form, k, dtype, layout, normed, biased):
    check_fused(device, rows, form[0], k, dtype, None, layout, normed, biased, form[1])


@given(
    row_counts,
    forms(),
    st.sampled_from([16, 576, 2064]),
    halves,
    st.sampled_from(["tensor", "row", "blocks"]),
    st.booleans(),
)
def test_fp8_weights(device, fp8, guarded, rows, form, k, dtype, kind, biased):
    check_fused(device, rows, form[0], k, dtype, kind, "dense", True, biased, form[1])


@pytest.mark.parametrize(("dtype", "launches"), [(torch.bfloat16, 1), (torch.float16, 2)])
@pytest.mark.parametrize(("sizes", "swiglu"), [([64, 16, 16], False), ([48, 48], True), ([96], True)])
def test_launches(gpu, dtype, launches, sizes, swiglu):
    with sk.record_paths() as routes:
        check_fused(gpu, (8,), sizes, 256, dtype, None, "dense", True, True, swiglu)
    assert routes.total() == launches and any("gemm_fused" in route.detail for route in routes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("swiglu", [False, True])
def test_large_values_stay_finite(device, dtype, swiglu):
    x, gain = torch.full((2, 256), 30000, dtype=dtype, device=device), torch.full((256,), 4, dtype=dtype, device=device)
    weight = torch.full((32, 256), 2**-8, dtype=dtype, device=device)
    result = sk.linear(x, (weight, weight), norm_weight=gain, swiglu=swiglu)
    expected = 16 * torch.tensor(4.0).sigmoid() if swiglu else 4
    assert torch.allclose((result if swiglu else result[1]).float(), torch.tensor(float(expected)), rtol=0.01)


@given(row_counts, halves, st.sampled_from([None, "fp8", "int4"]), st.sampled_from([1.0, 0.25]), st.booleans())
def test_gemmas_norm_and_gate(device, guarded, rows, dtype, format, offset, apart):
    assume(format != "fp8" or (gpu := devices.gpu_of(device)) is None or gpu.manifest.fp8)
    x, gain = randn(*rows, 384, dtype=dtype, device=device), randn(384, dtype=dtype, device=device)
    weights = (randn(64, 384, dtype=dtype, device=device) / 16).chunk(1 + apart)
    weights = [sk.quantize_weight(weight, format) if format else weight for weight in weights]
    real = [weight.dequantize(torch.float64) if format else weight.double() for weight in weights]
    result = sk.linear(x, weights, norm_weight=gain, norm_offset=offset, geglu=True)
    assert_fused(result, x, gain.double() + offset, real, None, partial(torch.nn.functional.gelu, approximate="tanh"))


@pytest.mark.parametrize("options", [{}, {"geglu": True}, {"geglu": True, "norm_offset": 1.0}], ids=str)
def test_those_and_a_missing_norm_cost_no_launch(gpu, options):
    x, weight = randn(2, 256, device=gpu), randn(32, 256, device=gpu)
    with sk.record_paths() as routes:
        sk.linear(x, (weight, weight), norm_weight=x[0] if "norm_offset" in options else None, **options)
    assert routes.total() == 1


@given(row_counts | st.just((70,)), halves, st.sampled_from([None, "int4"]), st.booleans(), st.sampled_from([None, 3]))
def test_multiplier(device, guarded, rows, dtype, format, biased, split_k):
    x, weight = randn(*rows, 640, dtype=dtype, device=device), randn(48, 640, dtype=dtype, device=device) / 16
    weight, bias = sk.quantize_weight(weight, format) if format else weight, x.flatten()[:48] if biased else None
    real, residual = weight.dequantize(torch.float64) if format else weight.double(), x[..., :48].clone()
    exact = residual - 0.3 * (x.double() @ real.t() + (bias if biased else 0))
    assert sk.linear(x, weight, bias, residual=residual, multiplier=-0.3, split_k=split_k) is residual
    assert_close(residual, exact, 1.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"multiplier": 2.0}, "multiplier is for"),
        ({"swiglu": True, "geglu": True}, "both given"),
        ({"multiplier": torch.ones(2)}, "multiplier is for"),
        ({"norm_offset": 1.0}, "norm_offset is added"),
        ({"multiplier": 1e40, "residual": torch.ones(1, 2)}, "multiplier is 1e"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(ValueError, match=message):
        sk.linear(torch.ones(1, 8), torch.ones(2, 8), **options)


def test_rows_do_not_affect_each_other(gpu):
    x, gain, weight = (randn(*shape, device=gpu) for shape in ((4, 512), (512,), (32, 512)))
    before = sk.linear(x, weight, norm_weight=gain, swiglu=True)
    x[1], x[2] = torch.nan, 0
    after = sk.linear(x, weight, norm_weight=gain, swiglu=True)
    assert torch.equal(after[::3], before[::3]) and after[1].isnan().all() and not after[2].any()


@given(
    row_counts | st.just((70,)),
    st.sampled_from([7, 40, 136]),
    depths,
    halves,
    layouts,
    st.booleans(),
    st.sampled_from([None, 3]),
)
@example((1, 1), 40, 72, torch.bfloat16, "dense", False, None)
@example((8,), 136, 576, torch.bfloat16, "padded", False, None)
@example((70,), 7, 4496, torch.bfloat16, "dense", True, None)
def test_residual(device, guarded, rows, n, k, dtype, layout, biased, split_k):
    x, weight = randn(*rows, k, dtype=dtype, device=device), randn(n, k, dtype=dtype, device=device) / 16
    bias = randn(n, dtype=dtype, device=device) if biased else None
    residual = laid_out(randn(*rows, n, dtype=dtype, device=device), layout)
    product = x.double() @ weight.double().t() + (bias if biased else 0)
    exact, version = residual + product, residual._version
    stock = residual + torch.nn.functional.linear(x, weight, bias)
    assert sk.linear(x, weight, bias, residual=residual, split_k=split_k) is residual and residual._version > version
    assert torch.equal(residual, stock) or not (rows == (70,) and biased and devices.gpu_of(device))
    on_torch = rows == (70,) or devices.gpu_of(device) is None
    typical = k**0.5 / 16  # of a sum. torch rounds the product before the add, and cuBLAS its partial sums too.
    assert_rounded(residual, exact, 2**-14 * typical + on_torch * 2**-7 * (product.abs() + 1 + 2 * typical))


def test_the_residual_may_be_x(gpu):
    hidden, weight = randn(1, 1024, device=gpu), randn(1024, 1024, device=gpu) / 32
    expected = sk.linear(hidden, weight, residual=hidden.clone())
    assert torch.equal(sk.linear(hidden, weight, residual=hidden), expected)


def block(x, gain, gate, up, down):
    hidden = x.clone()
    sk.linear(sk.linear(hidden, (gate, up), norm_weight=gain, swiglu=True), down, residual=hidden)
    return torch.cat(sk.linear(hidden, (gate, up), norm_weight=gain), -1)


def block_inputs(rows, device):
    return [randn(*shape, device=device) / 4 for shape in ((*rows, 64), (64,), (96, 64), (96, 64), (64, 96))]


@pytest.mark.slow
def test_compiled_equals_eager(gpu):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="inductor" if gpu.type == "cuda" else "aot_eager")
    for rows in ((1, 1), (2, 3)):
        args = block_inputs(rows, gpu)
        assert torch.equal(bits(compiled(*args)), bits(block(*args)))


def test_gradients(gpu, may_fall_back):
    args = [t.requires_grad_() for t in block_inputs((3,), gpu)]
    x, gain, gate, up, down = wide = [t.detach().double().requires_grad_() for t in args]
    hidden = x + (torch.nn.functional.silu(norm(x, gain) @ gate.t()) * (norm(x, gain) @ up.t())) @ down.t()
    (norm(hidden, gain) @ torch.cat((gate, up)).t()).square().sum().backward()
    with force(vendor=False):
        block(*args).square().sum().backward()
    assert all((a.grad - b.grad).norm() < 0.03 * b.grad.norm() for a, b in zip(args, wide, strict=True))


def test_no_rows(device):
    assert block(*block_inputs((0,), device)).shape == (0, 192)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("one, two or three", lambda w: {"weight": [w] * 4}),
        ("bias must be None or a tuple of 2", lambda w: {"weight": (w, w), "bias": w[:, 0]}),
        ("swiglu needs", lambda w: {"weight": (w, w[:4]), "swiglu": True}),
        ("swiglu needs", lambda w: {"weight": w[:3], "swiglu": True}),
        ("norm_weight has shape", lambda w: {"weight": w, "norm_weight": w[:, 0]}),
        ("eps is", lambda w: {"weight": w, "norm_weight": w[0], "eps": -1.0}),
        ("residual has shape", lambda w: {"weight": w, "residual": w}),
        ("residual is written in place", lambda w: {"weight": w, "residual": w[0, :8].expand(2, 8)}),
        ("residual goes with one weight", lambda w: {"weight": (w, w), "residual": w[:2, :8]}),
    ],
)
def test_errors(gpu, message, make):
    weight = randn(8, 32, device=gpu)
    before = weight.clone()
    with pytest.raises(ValueError, match=message):
        sk.linear(randn(2, 32, device=gpu), **make(weight))
    assert torch.equal(weight, before)


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize(("sizes", "swiglu"), [([48], False), ([32, 16, 16], False), ([32, 32], True)])
def test_an_fp32_norm_weight_is_never_read_as_16_bits(device, format, sizes, swiglu):
    x, gain = randn(2, 256, device=device), randn(256, dtype=torch.float32, device=device)
    weights = [randn(n, 256, device=device) / 16 for n in sizes]
    weights = [sk.quantize_weight(weight, format) if format else weight for weight in weights]
    real = [weight.dequantize(torch.float64) if format else weight.double() for weight in weights]
    assert_fused(sk.linear(x, weights, norm_weight=gain, swiglu=swiglu), x, gain, real, None, swiglu)


def test_a_mistake_in_the_last_of_mixed_weights_launches_nothing(gpu):
    x, weight = randn(2, 128, device=gpu), randn(16, 128, device=gpu)
    weights = sk.quantize_weight(weight, "int4"), weight, weight[:, :64]
    with sk.record_paths() as routes, pytest.raises(ValueError, match="weight has shape"):
        sk.linear(x, weights, norm_weight=x[0])
    assert not routes
