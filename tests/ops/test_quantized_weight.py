"""`quantize_weight`, and how a `QuantizedWeight` holds its values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import skinny_kernels as sk
from skinny_kernels.formats import tiled

from ..simulator.posing import pose_as
from ..support import halves, laid_out, layouts, randn

widths, group_sizes = st.integers(1, 8), st.sampled_from([32, 64, 128])


def integers(n, k, bits, group_size, scale_dtype=torch.float16):
    groups = -(-k // group_size)
    scale = (torch.randn(n, groups) / 2**bits).to(scale_dtype)
    return torch.randint(2**bits, (n, k)), scale, torch.randint(16 * 2**bits + 1, (n, groups)) / 16


def real(values, scale, zero, group_size):
    group = torch.arange(values.shape[1]) // group_size
    return (values - zero.double()[:, group]) * scale.double()[:, group]


@given(st.integers(0, 40), st.sampled_from([0, 1, 31, 128, 200, 576]), widths, group_sizes, halves)
def test_integers_are_kept_whole(n, k, bits, group_size, scale_dtype):
    parts = integers(n, k, bits, group_size, scale_dtype)
    weight = sk.QuantizedWeight.from_integers(*parts, f"int{bits}", group_size=group_size)
    assert all((got == given).all() for got, given in zip(weight.to_integers(), parts, strict=True))
    assert torch.equal(weight.dequantize(torch.float64), real(*parts, group_size))


@pytest.mark.parametrize("bits", range(1, 9))
def test_the_words_lie_as_the_manual_says(bits):
    values, scale, zero = integers(32, 256, bits, 64)
    weight = sk.QuantizedWeight.from_integers(values, scale, zero, f"int{bits}", group_size=64)
    assert weight.data.nbytes * 8 == values.numel() * bits and weight.scales.nbytes == 4 * scale.numel()
    tile, unit, row, lane = 1, 1, 11, 2
    words = []
    for length in [4] * (bits // 4) + [2] * (bits // 2 % 2) + [1] * (bits % 2):
        start = 64 * len(words) + (4 * row + lane) * length
        words += weight.data[tile, unit, start : start + length].tolist()
    for half in range(2):
        stream = sum((word >> 16 * half & 0xFFFF) << 16 * i for i, word in enumerate(words))
        for pair in range(16):
            column = 128 * unit + 32 * (pair // 4) + 8 * lane + 2 * (pair % 4) + half
            assert stream >> bits * pair & 2**bits - 1 == values[16 * tile + row, column]
    word = weight.scales[tile, 3, row]
    assert word & 0x1FFF == 16 * zero[27, 3] and (word & ~0x1FFF).view(torch.float32) == scale[27, 3]


@given(st.integers(1, 70), st.sampled_from([1, 40, 128, 576]), widths, group_sizes, halves, layouts)
def test_slices_and_layouts_change_nothing(monkeypatch, n, k, bits, group_size, dtype, layout):
    weight = randn(n, k, dtype=dtype, device="cpu")
    whole = sk.quantize_weight(weight, f"int{bits}", group_size=group_size)
    with monkeypatch.context() as patch:
        patch.setattr(tiled, "_SLICE", 16)
        sliced = sk.quantize_weight(laid_out(weight, layout).requires_grad_(), f"int{bits}", group_size=group_size)
    assert whole.shape == (n, k) and torch.equal(whole.data, sliced.data) and torch.equal(whole.scales, sliced.scales)


def test_each_bit_about_halves_the_error(device):
    weight = randn(64, 576, device=device)
    errors = [(sk.quantize_weight(weight, f"int{bits}").dequantize() - weight).std() for bits in range(1, 9)]
    assert all(error < 1.6 / 2**bits for bits, error in enumerate(errors, 1)), errors


def test_fp8(gpu, fp8):
    x, weight = randn(3, 256, device=gpu), randn(32, 256, device=gpu)
    quantized = sk.quantize_weight(weight, "fp8")
    q, scale = sk.quantize_fp8(weight)
    assert (quantized.dequantize() - weight).norm() < 0.03 * weight.norm()
    assert torch.equal(sk.linear(x, quantized), sk.linear(x, q, weight_scale=scale))
    expected = sk.linear(x, (q, q), weight_scale=(scale, scale), swiglu=True)
    assert torch.equal(sk.linear(x, (quantized, quantized), swiglu=True), expected)


def test_fp8_moves_to_a_device_with_the_other_format():
    weight = sk.quantize_weight(randn(32, 256, device="cpu"), "fp8")
    with pose_as("gfx942"):
        moved = weight.to("cpu")
    assert moved.data.dtype == torch.float8_e4m3fnuz and torch.equal(moved.dequantize(), weight.dequantize())
    assert torch.equal(moved.to("cpu").dequantize(), weight.dequantize())


ONES = torch.ones(2, 1)
VALUES = torch.ones(2, 8, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.quantize_weight(ONES, "int9"), "format is 'int9'.*fp8, int1"),
        (lambda: sk.quantize_weight(ONES, 4), "format is 4"),
        (lambda: sk.quantize_weight(ONES, "int4", group_size=16), "group_size is 16"),
        (lambda: sk.quantize_weight(ONES[0], "int4"), r"weight has shape \(1,\)"),
        (lambda: sk.quantize_weight(VALUES, "int4"), "weight is torch.int64"),
        (lambda: sk.quantize_weight(ONES / 0, "int4"), "NaN or infinity"),
        (lambda: sk.quantize_weight(ONES, "fp8").to_integers(), "no integers"),
        (lambda: sk.QuantizedWeight.from_integers(VALUES, ONES, ONES, "fp8"), "format is 'fp8'"),
        (lambda: sk.QuantizedWeight.from_integers(VALUES * 16, ONES, ONES, "int4"), "from 0 to 15"),
        (lambda: sk.QuantizedWeight.from_integers(-VALUES, ONES, ONES, "int4"), "from 0 to 15"),
        (lambda: sk.QuantizedWeight.from_integers(VALUES / 1, ONES, ONES, "int4"), "must hold integers"),
        (lambda: sk.QuantizedWeight.from_integers(VALUES, ONES / 3, ONES, "int4"), "scale must be.*11 significant"),
        (lambda: sk.QuantizedWeight.from_integers(VALUES, ONES / 0, ONES, "int4"), "scale must be finite"),
        (lambda: sk.QuantizedWeight.from_integers(VALUES, ONES, -ONES, "int4"), "zero must be"),
        (lambda: sk.QuantizedWeight.from_integers(VALUES, ONES, ONES / 32, "int4"), "zero must be"),
        (lambda: sk.QuantizedWeight.from_integers(VALUES, ONES.t(), ONES, "int4"), "scale has shape"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
