"""`linear` on integer weights."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import skinny_kernels as sk
from skinny_kernels.runtime import devices
from skinny_kernels.runtime.plans import force

from ..support import assert_rounded, gemm_noise, halves, laid_out, layouts, leading, paths, randn
from .test_linear_fused import assert_fused, forms, norm
from .test_quantized_weight import group_sizes, integers, real, widths

row_counts = leading | st.sampled_from([(8,), (9,), (17,), (64,)])
depths = st.sampled_from([1, 37, 72, 576, 1040, 4488])


def make(n, k, bits, group_size, device):
    """A weight, and its values in fp64."""
    values, scale, zero = integers(n, k, bits, group_size)
    parts = values, (scale.float() * k**-0.5).bfloat16(), zero
    weight = sk.QuantizedWeight.from_integers(*parts, f"int{bits}", group_size=group_size)
    return weight.to(device), real(*parts, group_size).to(device)


def noise(x, values):
    """For fp32 sums, in which a value counts with an offset of up to 64 times its range."""
    return 2.0**-15 * x.double().norm(dim=-1, keepdim=True) * values.abs().max()


@given(
    row_counts,
    st.sampled_from([1, 16, 40, 136]),
    depths,
    widths,
    group_sizes,
    halves,
    layouts,
    st.sampled_from([None, "same", torch.float32]),
    st.sampled_from([None, torch.float32]),
)
def test_one_weight(device, guarded, rows, n, k, bits, group_size, dtype, layout, bias_dtype, out_dtype):
    x, (weight, values) = (
        laid_out(randn(*rows, k, dtype=dtype, device=device), layout),
        make(n, k, bits, group_size, device),
    )
    bias = bias_dtype and laid_out(randn(n, dtype=dtype if bias_dtype == "same" else bias_dtype, device=device), layout)
    result = sk.linear(x, weight, bias, out_dtype=out_dtype, static_weight=False)
    assert result.dtype == (out_dtype or dtype) and result.is_contiguous()
    assert_rounded(result, x.double() @ values.t() + (0 if bias is None else bias), noise(x, values))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bits", range(1, 9))
def test_outliers_and_a_long_positive_row(gpu, bits, dtype):
    weight, values = make(32, 16384, bits, 128, gpu)
    x = torch.cat(
        (randn(1, 16384, dtype=dtype, device=gpu, outliers=True), randn(1, 16384, dtype=dtype, device=gpu).abs())
    )
    exact = x.double() @ values.t()
    assert_rounded(sk.linear(x, weight), exact, gemm_noise(x, exact))


@given(row_counts, forms(), depths, widths, group_sizes, halves, layouts, st.booleans(), st.booleans())
def test_fused(device, guarded, rows, form, k, bits, group_size, dtype, layout, normed, biased):
    x = laid_out(randn(*rows, k, dtype=dtype, device=device), layout)
    gain = laid_out(randn(k, dtype=dtype, device=device), layout) if normed else None
    weights, values = zip(*(make(n, k, bits, group_size, device) for n in form[0]), strict=True)
    biases = [randn(n, dtype=dtype, device=device) / 4 for n in form[0]] if biased else None
    assert_fused(sk.linear(x, weights, biases, norm_weight=gain, swiglu=form[1]), x, gain, values, biases, form[1])


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize(("sizes", "swiglu"), [([64, 16, 16], False), ([48, 48], True), ([96], True)])
def test_every_width_fuses_into_one_launch(gpu, bits, sizes, swiglu):
    x, gain, biases = randn(8, 576, device=gpu), randn(576, device=gpu), [randn(n, device=gpu) / 4 for n in sizes]
    weights, values = zip(*(make(n, 576, bits, 128, gpu) for n in sizes), strict=True)
    folding = devices.gpu_of(gpu).manifest.only("gemm_packed", weight=f"int{bits}", norm=True)
    with force(variant=folding.name), sk.record_paths() as routes:
        result = sk.linear(x, weights, biases, norm_weight=gain, swiglu=swiglu)
    assert routes.total() == 1
    assert_fused(result, x, gain, values, biases, swiglu)


@pytest.mark.parametrize("swiglu", [False, True])
@pytest.mark.parametrize("other", ["int3", "groups of 32", "bf16", "fp8", "no rows", "no bias"])
def test_mixed_weights(gpu, fp8, other, swiglu):
    x, gain, first = randn(2, 256, device=gpu), randn(256, device=gpu), make(32, 256, 4, 128, gpu)[0]
    plain = randn(0 if other == "no rows" and not swiglu else 32, 256, device=gpu) / 16
    format, group_size = other if other in ("int3", "fp8") else "int4", 32 if other == "groups of 32" else 128
    second = plain if other == "bf16" else sk.quantize_weight(plain, format, group_size=group_size)
    values = [first.dequantize().double(), (plain if other == "bf16" else second.dequantize()).double()]
    biases = [randn(len(v), device=gpu) * (i == 0 or other != "no bias") / 4 for i, v in enumerate(values)]
    given = biases[0], None if other == "no bias" else biases[1]
    assert_fused(sk.linear(x, (first, second), given, norm_weight=gain, swiglu=swiglu), x, gain, values, biases, swiglu)


@given(row_counts | st.just((70,)), st.sampled_from([7, 40]), depths, widths, halves, layouts, st.booleans())
def test_residual(device, guarded, rows, n, k, bits, dtype, layout, biased):
    x, (weight, values) = randn(*rows, k, dtype=dtype, device=device), make(n, k, bits, 128, device)
    bias = randn(n, dtype=dtype, device=device) if biased else None
    residual = laid_out(randn(*rows, n, dtype=dtype, device=device), layout)
    product = x.double() @ values.t() + (bias if biased else 0)
    exact, version = residual + product, residual._version
    assert sk.linear(x, weight, bias, residual=residual) is residual and residual._version > version
    assert_rounded(residual, exact, noise(x, values) + (rows == (70,)) * 2**-7 * (product.abs() + 1))


@pytest.fixture
def staged(real_gpu):
    """The staged loop's variants for 4-bit weights, by x's dtype."""
    manifest = devices.gpu_of(real_gpu).manifest
    if not manifest.select(loop="staged"):
        pytest.skip(f"{manifest.target} has no staged loop")
    names = {torch.bfloat16: "bf16", torch.float16: "fp16"}
    return {dtype: manifest.select(loop="staged", weight="int4", dtype=name) for dtype, name in names.items()}


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
@given(
    row_counts | st.sampled_from([(33,), (3, 16)]),
    st.sampled_from([16, 80, 272]),
    st.sampled_from([32, 288, 2592, 8352]),
    halves,
    layouts,
    st.integers(0, 2),
    st.sampled_from(["plain", "bias", "residual", "static", "fused"]),
)
def test_the_staged_loop(gpu, staged, guarded, rows, n, k, dtype, layout, index, form):
    x, (weight, values) = laid_out(randn(*rows, k, dtype=dtype, device=gpu), layout), make(n, k, 4, 128, gpu)
    bias = randn(n, dtype=dtype, device=gpu) if form == "bias" else None
    residual = laid_out(randn(*rows, n, dtype=dtype, device=gpu), layout) if form == "residual" else None
    exact = x.double() @ values.t() + sum(term.double() for term in (bias, residual) if term is not None)
    torch.cuda.synchronize()
    with force(variant=staged[dtype][index % len(staged[dtype])].name), sk.record_paths() as routes:
        if form == "fused":
            gain = randn(k, dtype=dtype, device=gpu)
            assert_fused(sk.linear(x, [weight] * 2, norm_weight=gain, swiglu=True), x, gain, [values] * 2, None, True)
        else:
            y = sk.linear(x, weight, bias, residual=residual, static_weight=form == "static")
            assert_rounded(y, exact, noise(x, values))
    assert any("staged" in route.detail for route in routes) or (form == "residual" and layout != "dense")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_the_staged_loop_a_large_zero_point_costs_no_more_than_16_bit_weights(real_gpu, staged, dtype):
    values, scale, zero = integers(256, 1024, 4, 128)
    parts = values, (scale.float() / 256).bfloat16(), torch.randint(16 * 512, zero.shape) / 16
    weight, exact = sk.QuantizedWeight.from_integers(*parts, "int4").to(real_gpu), real(*parts, 128).to(real_gpu)
    x = randn(32, 1024, dtype=dtype, device=real_gpu)
    with force(variant=staged[dtype][0].name):
        error = sk.linear(x, weight, out_dtype=torch.float32) - x.double() @ exact.t()
    assert error.norm() < 2 * (x.double() @ (exact.to(dtype) - exact).t()).norm()


def test_the_residual_may_be_x(gpu):
    hidden, weight = randn(1, 1024, device=gpu), make(1024, 1024, 4, 128, gpu)[0]
    expected = sk.linear(hidden, weight, residual=hidden.clone())
    assert torch.equal(sk.linear(hidden, weight, residual=hidden), expected)


@pytest.mark.parametrize(("n", "k", "bits"), [(136, 2064, 4), (531, 2059, 3)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_more_than_64_rows_are_dequantised_within_the_cap(device, guarded, monkeypatch, dtype, n, k, bits):
    monkeypatch.setenv("SKINNY_KERNELS_WORKSPACE_MIB", "1")
    x, bias = randn(2, 35, k, dtype=dtype, device=device), randn(n, dtype=dtype, device=device)
    weight, values = make(n, k, bits, 64, device)
    with sk.record_paths() as routes:
        y = sk.linear(x, weight, bias)
    exact = x.double() @ values.t() + bias
    assert "kernel" not in paths(routes) and all(size <= 2**20 for size in guarded)
    assert (y - exact).norm() < 0.004 * exact.norm() and (y - exact).abs().max() < 0.04 * exact.std()


def test_with_no_workspace_the_kernels_take_any_number_of_rows(gpu, guarded, monkeypatch):
    monkeypatch.setenv("SKINNY_KERNELS_WORKSPACE_MIB", "0")
    x, (weight, values) = randn(70, 256, device=gpu), make(24, 256, 5, 128, gpu)
    assert_rounded(sk.linear(x, weight), x.double() @ values.t(), noise(x, values))
    assert guarded == [2 * 70 * 24]


def test_rows_do_not_affect_each_other(gpu):
    x, gain, weight = randn(4, 520, device=gpu), randn(520, device=gpu), make(32, 520, 4, 128, gpu)[0]
    before = sk.linear(x, weight, norm_weight=gain, swiglu=True)
    x[1], x[2] = torch.nan, 0
    after = sk.linear(x, weight, norm_weight=gain, swiglu=True)
    assert torch.equal(after[::3], before[::3]) and after[1].isnan().all() and not after[2].any()


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 64), (2, 0, 64), (2, 8, 0)])
def test_empty_input(device, m, n, k):
    bias, weight = randn(n, device=device), sk.quantize_weight(randn(n, k, device=device), "int4")
    assert torch.equal(sk.linear(randn(m, k, device=device), weight, bias), bias.expand(m, n))


def test_fp32_and_scattered_words_take_the_reference(gpu, may_fall_back):
    x, (weight, values) = randn(2, 256, device=gpu), make(24, 256, 4, 128, gpu)
    with sk.record_paths() as routes:
        torch.testing.assert_close(sk.linear(x.float(), weight), (x.double() @ values.t()).float())
        scattered = dataclasses.replace(weight, data=laid_out(weight.data, "every other"))
        assert_rounded(sk.linear(x, scattered), x.double() @ values.t(), noise(x, values))
    assert paths(routes) == {"fallback"}


def block(x, gain, gate, up, down):
    hidden = x.clone()
    sk.linear(sk.linear(hidden, (gate, up), norm_weight=gain, swiglu=True), down, residual=hidden)
    return torch.cat(sk.linear(hidden, (gate, up), norm_weight=gain), -1)


def block_weights(device, middle=96):
    return zip(*(make(n, k, 3, 64, device) for n, k in ((middle, 64), (middle, 64), (64, middle))), strict=True)


@pytest.mark.slow
def test_compiled_equals_eager(gpu):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="inductor" if gpu.type == "cuda" else "aot_eager")
    for rows, middle in (((1, 1), 96), ((2, 3), 96), ((2, 3), 160)):
        weights, _ = block_weights(gpu, middle)
        args = randn(*rows, 64, device=gpu), randn(64, device=gpu), *weights
        assert torch.equal(compiled(*args), block(*args))


def test_gradients(gpu, may_fall_back):
    weights, values = block_weights(gpu)
    args = [randn(*shape, device=gpu).requires_grad_() for shape in ((3, 64), (64,))]
    wide = [t.detach().double().requires_grad_() for t in args]
    block(*args, *weights).square().sum().backward()
    (x, gain), (gate, up, down) = wide, values
    hidden = x + (torch.nn.functional.silu(norm(x, gain) @ gate.t()) * (norm(x, gain) @ up.t())) @ down.t()
    (norm(hidden, gain) @ torch.cat((gate, up)).t()).square().sum().backward()
    assert all((a.grad - b.grad).norm() < 0.03 * b.grad.norm() for a, b in zip(args, wide, strict=True))


def test_a_graph_sees_a_weight_that_it_wrote(real_gpu):
    x, (weight, _), (other, values) = (
        randn(4, 4096, device=real_gpu),
        *(make(512, 4096, 4, 128, real_gpu) for _ in "ab"),
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        weight.scales.copy_(other.scales)
        weight.data.copy_(other.data)
        y = sk.linear(x, weight)
    graph.replay()
    assert_rounded(y, x.double() @ values.t(), noise(x, values))


def test_a_weight_of_more_than_2_gib(real_gpu):
    x, (end, values) = randn(1, 16384, device=real_gpu), make(16, 16384, 8, 128, real_gpu)
    tiles = 2**31 // end.data.nbytes + 2
    data, scales = (torch.cat((t.new_zeros(tiles - 1, *t.shape[1:]), t)) for t in (end.data, end.scales))
    y = sk.linear(x, sk.QuantizedWeight("int8", (16 * tiles, 16384), 128, data, scales))
    assert not y[:, :-16].any()
    assert_rounded(y[:, -16:], x.double() @ values.t(), noise(x, values))


@pytest.mark.parametrize(
    ("message", "change"),
    [
        (r"weight has shape \(8, 64\).*\(N, 56\)", lambda x, w: {"x": x[:, :56]}),
        ("x is torch.float8", lambda x, w: {"x": x.to(sk.fp8_dtype(x.device))}),
        ("x must be a tensor", lambda x, w: {"x": None}),
        ("weight is on", lambda x, w: {"weight": w.to("meta")}),
        ("weight.data is", lambda x, w: {"weight": dataclasses.replace(w, format="int5")}),
        ("weight.data is", lambda x, w: {"weight": dataclasses.replace(w, data=w.data.float())}),
        ("weight.scales is", lambda x, w: {"weight": dataclasses.replace(w, group_size=32)}),
        ("the format 'int9'", lambda x, w: {"weight": dataclasses.replace(w, format="int9")}),
        ("groups of 48", lambda x, w: {"weight": dataclasses.replace(w, group_size=48)}),
        ("holds its own scales", lambda x, w: {"weight_scale": x[0, 0].float()}),
        ("x_scale is for FP8", lambda x, w: {"x_scale": x[0, 0].float()}),
        ("bias has shape", lambda x, w: {"bias": x[0]}),
        ("split_k is 0", lambda x, w: {"split_k": 0}),
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_errors(gpu, message, change, in_place):
    x, weight, residual = randn(2, 64, device=gpu), make(8, 64, 4, 128, gpu)[0], torch.ones(2, 8, device=gpu)
    with sk.record_paths() as routes, pytest.raises((TypeError, ValueError), match=message):
        sk.linear(**{"x": x, "weight": weight, "residual": residual if in_place else None} | change(x, weight))
    assert not routes and (residual == 1).all()


def test_a_few_tokens_on_rows_of_less_than_a_byte(gpu):
    x, weight = randn(1, 2, 5, device=gpu), sk.quantize_weight(randn(16, 5, device=gpu), "int1")
    assert torch.equal(sk.linear(x, (weight, weight))[1], sk.linear(x[0], (weight, weight))[1][None])
