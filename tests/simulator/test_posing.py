"""Ops on the real path into the simulator: that it gives right answers, and that it catches planted faults."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import skinny_kernels as sk
from skinny_kernels.runtime.manifest import read_manifest

from . import code_object
from .faults import Fault, Unsupported
from .posing import UNITS, pose_as

each_target = pytest.mark.parametrize("target", UNITS)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


X, WEIGHT, GAIN = random(5, 4608), random(40, 4608), random(4608)


def gemm(split_k=1):
    return sk.linear(X, WEIGHT, out_dtype=torch.float32, split_k=split_k)


def norm():
    return sk.rms_norm(X[:, :4096], GAIN[:4096], 1e-5, residual=X[:, :4096].flip(0))


def assert_is_product(y, x=X, weight=WEIGHT):
    torch.testing.assert_close(y.double(), x.double() @ weight.double().T, rtol=0, atol=1e-3)


@each_target
def test_an_op_runs_its_binary_and_the_pose_ends_with_its_block(target):
    with pose_as(target) as pose, sk.record_paths() as inside:
        assert_is_product(gemm())
    with sk.record_paths() as outside:
        gemm()
    ((route,), (name,)) = inside, pose.launched
    assert route.path == "kernel" and name in route.detail
    assert [route.path for route in outside] == ["fallback"]


def test_compiled_code_runs_in_the_simulator():
    with pose_as("gfx942") as pose:
        assert_is_product(torch.compile(gemm, backend="aot_eager", fullgraph=True)())
    assert pose.launched


def test_threads_run_in_the_simulator():
    inputs = [X * 2.0**-i for i in range(4)]
    with pose_as("gfx942") as pose, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: sk.linear(x, WEIGHT, out_dtype=torch.float32), inputs))
    assert pose.launched
    for x, y in zip(inputs, results, strict=True):
        assert_is_product(y, x)


@pytest.mark.parametrize("order", ["reverse", 1])
def test_another_order_of_blocks_and_waves_gives_the_same_bits(order):
    def results():
        return sk.linear(X[:2], WEIGHT[:3], split_k=2), sk.rms_norm(X[:2, :2048], GAIN[:2048], 1e-5)

    with pose_as("gfx942"):
        expected = results()
    with pose_as("gfx942", order=order):
        assert all(map(torch.equal, results(), expected))


def without(pattern, index):
    """An edit that removes one of the matches."""

    def edit(text):
        match = list(re.finditer(pattern, text))[index]
        return text[: match.start()] + text[match.end() :]

    return edit


def count_in_binary(target, op, pattern):
    with pose_as(target) as pose:
        op()
    (variant,) = (variant for variant in pose.gpu.manifest.variants if variant.name in pose.launched)
    return len(re.findall(pattern, code_object.assembly_of(variant.read())))


@each_target
@pytest.mark.parametrize("op", [gemm, norm])
def test_each_removed_barrier_is_caught(target, op):
    barriers = count_in_binary(target, op, "s_barrier")
    assert barriers
    for index in range(barriers):
        with pose_as(target, edit_assembly=without("s_barrier", index)), pytest.raises(Fault, match="LDS race"):
            op()


@each_target
@pytest.mark.parametrize("op", [gemm, norm])
@pytest.mark.parametrize(
    ("wait", "message"),
    [
        (r"vmcnt\(\d+\)", "its global load"),
        (r"lgkmcnt\(\d+\)", "its scalar load"),
        (r"lgkmcnt\(0\)(?=\s+s_barrier)", "its LDS write"),
    ],
)
def test_removed_waits_are_caught(target, op, wait, message):
    with pose_as(target, edit_assembly=lambda text: re.sub(wait, "", text)), pytest.raises(Fault, match=message):
        op()


def test_a_wait_that_leaves_one_load_too_many_is_caught():
    def edit(text):
        return re.sub(r"vmcnt\((\d+)\)", lambda match: f"vmcnt({int(match[1]) + 1})", text)

    with pose_as("gfx942", edit_assembly=edit), pytest.raises(Fault, match="its global load"):
        gemm()


def edited_manifest(edit):
    manifest = read_manifest("gfx942")
    return dataclasses.replace(manifest, variants=tuple(dataclasses.replace(v, **edit(v)) for v in manifest.variants))


@pytest.mark.parametrize("name", ["weight_stride", "x_stride", "n", "k_bytes"])
def test_a_shifted_argument_offset_is_caught(name):
    def shift(variant):
        return {"arguments": tuple(a._replace(offset=a.offset + 4 * (a.name == name)) for a in variant.arguments)}

    x = X.roll(len(name), 1)  # so that no earlier result, left in freed memory, can pass for this one
    with pose_as("gfx942", manifest=edited_manifest(shift)), pytest.raises((Fault, AssertionError)) as caught:
        assert_is_product(sk.linear(x, WEIGHT, out_dtype=torch.float32, split_k=1), x)
    assert caught.type is Fault or "not close" in str(caught.value)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [("argument_bytes", 8, "bytes of arguments"), ("shared_bytes", -4, "LDS address"), ("threads", -64, "threads")],
)
def test_a_wrong_launch_size_is_caught(field, change, message):
    manifest = edited_manifest(lambda variant: {field: getattr(variant, field) + change})
    with pose_as("gfx942", manifest=manifest), pytest.raises(Fault, match=message):
        gemm()


def test_e4m3fn_bytes_fed_as_fnuz_are_caught():
    one = torch.ones(1)
    x, weight = (t.abs().to(torch.float8_e4m3fn) for t in (X[:, :256], WEIGHT[:, :256]))

    def product(dtype):
        return sk.linear(x.view(dtype), weight.view(dtype), x_scale=one, weight_scale=one, out_dtype=torch.float32)

    with pose_as("gfx950") as right:
        assert_is_product(product(torch.float8_e4m3fn), x, weight)
    with pose_as("gfx942") as wrong:
        y = product(torch.float8_e4m3fnuz)
    assert right.launched and wrong.launched
    assert_is_product(4 * y, x, weight)  # each operand is read as half its value
    with pytest.raises(AssertionError, match="not close"):
        assert_is_product(y, x, weight)


def test_a_binary_for_another_target_is_refused():
    with pose_as("gfx942", manifest=read_manifest("gfx950")), pytest.raises(Fault, match="gfx950 on gfx942"):
        gemm()


def test_a_store_past_the_output_is_caught():
    def edit(text):
        return re.sub(r"(global_store_dword .* off)$", r"\1 offset:4", text, flags=re.MULTILINE)

    with pose_as("gfx942", edit_assembly=edit), pytest.raises(Fault, match="out of bounds: writing"):
        gemm()


def test_a_load_past_the_input_is_caught():
    def edit(text):
        return re.sub(r"(_load_dwordx4 [va]\S+ \S+ (off|s\S+ \S+ offen))(?= nt|\n)", r"\1 offset:4080", text)

    with pose_as("gfx942", edit_assembly=edit), pytest.raises(Fault, match="out of bounds: reading"):
        sk.linear(X[:1, :64].clone(), WEIGHT[:1, :64].clone())


@pytest.mark.parametrize(
    ("line", "message"), [("v_sin_f32_e32 v0, v0", "unknown opcode"), ("v_add_f32_e64 v0, v0, v0 clamp", "modifier")]
)
def test_what_is_not_modelled_is_refused_even_where_it_cannot_run(line, message):
    def edit(text):
        return text.replace("s_endpgm", f"s_endpgm\n{line}")

    with pose_as("gfx942", edit_assembly=edit), pytest.raises(Unsupported, match=message):
        gemm()
