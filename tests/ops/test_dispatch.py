"""The ops as torch sees them: compiled, traced, differentiated."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

import skinny_kernels as sk
from skinny_kernels._ops import ops
from skinny_kernels.ops.attention.rope import rotate_heads
from skinny_kernels.ops.rows.activation import gelu_mul
from skinny_kernels.ops.rows.norm import add_normed
from skinny_kernels.ops.sampling.op import pick_tokens
from skinny_kernels.runtime import torch_private
from skinny_kernels.tools import delta_cases
from skinny_kernels.tools.sampling_cases import pick_call

from ..support import LIMITS, bits, paths, randn


def every_function(x, residual, gain, weight, q_weight, scale):
    """Results, and then the tensors that were written in place."""
    y = sk.rms_norm(x, gain, 1e-5, residual=residual)
    q, q_scale = sk.rms_norm_fp8(y, gain, 1e-5, residual=residual, offset=1.0)
    gate_up = sk.linear(q, q_weight, gain.repeat(2), x_scale=q_scale, weight_scale=scale, split_k=2)
    results = [sk.silu_mul(gate_up), *sk.silu_mul_fp8(gate_up), *sk.quantize_fp8(y, scale=scale), sk.linear(y, weight)]
    flat, buffer = residual.view(-1, x.shape[-1]), torch.ones_like(y).flatten(0, 1)
    a, _ = sk.residual_rms(y.flatten(0, 1), flat, gain, 1e-5, scale)
    b = sk.swiglu(sk.skinny_gemm(a, q_weight.t(), scale), scale, buffer)
    return [*results, b, sk.skinny_gemm(b, q_weight[:256].t(), scale, buffer), residual]


def inputs(rows, device):
    shapes = (*rows, 256), (*rows, 256), (256,), (64, 256)
    scale = torch.tensor([0.0625], device=device)
    return [*(randn(*s, device=device) for s in shapes), randn(512, 256, dtype="fp8", device=device), scale]


def assert_same(function, args):
    for got, expected in zip(*(f(*[t.clone() for t in args]) for f in (function, every_function)), strict=True):
        assert got.dtype == expected.dtype and torch.equal(bits(got), bits(expected))


@pytest.mark.slow
def test_compiled_equals_eager(gpu, fp8):
    torch.compiler.reset()
    compiled = torch.compile(every_function, fullgraph=True, backend="inductor" if gpu.type == "cuda" else "aot_eager")
    for rows in ((1, 1), (2, 7), (3, 5)):
        assert_same(compiled, inputs(rows, gpu))


@pytest.mark.slow
def test_inductor_on_the_cpu():
    torch.compiler.reset()
    compiled = torch.compile(every_function, fullgraph=True)
    for rows in ((1, 1), (2, 7)):
        assert_same(compiled, inputs(rows, "cpu"))


def test_a_tracer_sees_the_ops(gpu, fp8):
    args = inputs((2, 3), gpu)
    graph = make_fx(every_function)(*inputs((2, 3), gpu))
    names = {
        node.target.name().split("::")[1].split(".")[0] for node in graph.graph.nodes if "skinny" in str(node.target)
    }
    assert names == {"rms_norm", "silu_mul", "quantize_fp8", "linear", "skinny_gemm"}
    assert_same(graph, args)


def every_op(x, residual, gain, weight, q_weight, scale):
    every_function(x, residual, gain, weight, q_weight, scale)
    packed = sk.quantize_weight(weight, "int4")
    for w in (weight, packed):
        sk.linear(x, w, out_dtype=torch.float32)
        sk.linear(x, (w, weight), norm_weight=gain)
        sk.linear(x, (w, w), norm_weight=gain, swiglu=True)
        sk.linear(x, w, gain[:64].clone(), residual=residual[..., :64].clone())
    sk.rms_norm(x, gain, 1e-5)
    sk.quantize_fp8(x)
    heads = [t[..., :64].clone() for t in (x, x[:, :1], x[:, 1:2], x[:, None], residual[:, None], x[:, 0], x[:, 1])]
    sk.decode_attention(*heads)
    rotate_heads(x.unflatten(-1, (4, 64)), heads[0], heads[0].clone(), gain[:64].clone(), 1e-5, 0.0)
    sk.gated_delta_step(*delta_cases.make(x.device, "bf16", (2, 1, 2, 16, 16)))
    mixture = x, weight.view(4, 16, 256), weight[:32].view(4, 256, 8), *sk.route(x, weight[:4], 2)
    sk.experts(*mixture)
    sk.experts(*mixture, residual=residual)
    gelu_mul(x)
    add_normed(x, residual, gain, 1e-5, 1.0, False, gain[:1].clone())
    ops.gelu_mul(x, scale, None, None)
    sk.bitserial_dense(x.to(torch.int8), sk.bitpack(weight.to(torch.int8), 2), 2, 2)
    pick_tokens(*pick_call(x[0], torch.ones_like(x[0], dtype=torch.float32), top_k=5))


class Calls(TorchDispatchMode):
    """Keeps the calls of our ops."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == ops.name:
            self.seen.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.slow
def test_every_registered_op_passes_opcheck(gpu, fp8):
    with Calls() as calls:
        every_op(*inputs((2, 3), gpu))
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith(f"{ops.name}::")}
    assert {op.name() for op, _ in calls.seen} == registered
    for op, args in calls.seen:
        # torch's test of a schema compares the arguments before and after, which it cannot do in FP8.
        has_fp8 = any(isinstance(arg, torch.Tensor) and arg.dtype in LIMITS for arg in args)
        tests = ["test_faketensor", "test_aot_dispatch_dynamic"] + ["test_schema"] * (not has_fp8)
        torch.library.opcheck(op, args, test_utils=tests)


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.private_torch
def test_a_default_device_costs_a_repeated_call_no_python(gpu, fp8, monkeypatch):
    x, residual, gain, weight, q_weight, scale = inputs((2, 3), gpu)
    q, output = q_weight[:4].clone(), torch.zeros(4, 512, dtype=torch.float16, device=gpu)
    b, seen = q_weight.t(), []

    def calls():
        y = sk.linear(x, (weight, q_weight), weight_scale=(None, scale), norm_weight=gain)[0]
        sk.residual_rms(x, residual, gain, 1e-5, scale)
        sk.skinny_gemm(q, b, scale, output)
        return y, sk.linear(x, weight), sk.silu_mul_fp8(x)[1]

    expected, handler = calls(), DeviceContext.__torch_function__
    monkeypatch.setattr(DeviceContext, "__torch_function__", lambda *args: seen.append(args[1]) or handler(*args))
    with torch.device("meta"):
        results = calls()
        assert not seen
        with pytest.raises(ValueError, match="weight has shape"):
            sk.linear(x, b)
        assert torch.empty(1).is_meta and seen
    assert all(map(torch.equal, results, expected))


def test_any_other_function_mode_sees_the_op(gpu):
    x, _, _, weight, _, _ = inputs((2, 3), gpu)
    expected = sk.linear(x, weight)
    with torch.device("meta"), Functions() as functions:
        result = sk.linear(x, weight)
    assert ops.linear.default in functions.seen and torch.equal(result, expected)


def test_meta_tensors():
    results = every_function(*(t.to("meta") for t in inputs((2, 3), "cpu")))
    assert [(r.shape, r.dtype) for r in results] == [(r.shape, r.dtype) for r in every_function(*inputs((2, 3), "cpu"))]


def test_a_write_bumps_the_version(gpu, fp8):
    x, residual, gain, _, q_weight, scale = inputs((2, 3), gpu)
    output = torch.zeros(512, 512, dtype=torch.float16, device=gpu)[:4]
    versions = residual._version, output._version
    sk.rms_norm(x, gain, 1e-5, residual=residual)
    sk.skinny_gemm(q_weight[:4], q_weight.t(), scale, output)
    assert residual._version > versions[0] and output._version > versions[1]
    with torch.inference_mode():
        fresh = x.clone()
        sk.rms_norm(x, gain, 1e-5, residual=fresh)
    assert torch.equal(fresh, 2 * x)


def block(x, residual, gain, weight):
    residual = residual.clone()
    return sk.silu_mul(sk.linear(sk.rms_norm(x, gain, 1e-5, residual=residual), weight)).sum() + residual.square().sum()


def test_gradients_are_right():
    tensors = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((2, 8), (2, 8), (8,), (6, 8))]
    assert torch.autograd.gradcheck(block, tensors, check_forward_ad=True)


@pytest.mark.parametrize("how", ["eager", "compiled", "registered op"])
def test_gradients_are_not_dropped(gpu, may_fall_back, how):
    x, residual, gain, weight = (t.requires_grad_() for t in inputs((2, 3), gpu)[:4])
    if how == "registered op":
        ops.linear(x, weight, None, None, None, "", [], None, False, None).sum().backward()
        torch.testing.assert_close(x.grad[0, 0], weight.detach().sum(0))
        return
    function = torch.compile(block, fullgraph=True, backend="aot_eager") if how == "compiled" else block
    function(x, residual, gain, weight).backward()
    assert all(t.grad.isfinite().all() and t.grad.any() for t in (x, residual, gain, weight))
    with torch.no_grad(), sk.record_paths() as routes:
        block(x, residual, gain, weight)
    assert paths(routes) == {"kernel"}


def test_forward_gradients_are_not_dropped_under_compile():
    tensors = tuple(torch.randn(s) for s in ((2, 8), (2, 8), (8,), (6, 8)))

    def derivative():
        return torch.func.jvp(block, tensors, tensors[1::-1] + tensors[2:])[1]

    torch.testing.assert_close(torch.compile(derivative, fullgraph=True, backend="aot_eager")(), derivative())


def test_vmap():
    x, gain = randn(3, 2, 64, device="cpu"), randn(64, device="cpu")
    assert torch.equal(torch.vmap(lambda t: sk.linear(t, gain[None]))(x), sk.linear(x, gain[None]))


@pytest.mark.slow
@pytest.mark.private_torch
def test_inductors_code_skips_the_dispatcher(gpu):
    x, residual, gain, weight, _, _ = inputs((2, 3), gpu)

    def function(residual):
        return sk.linear(sk.rms_norm(sk.rms_norm(x, gain, 1e-5), gain, 1e-5, residual=residual), weight)

    torch.compiler.reset()
    compiled, copies = torch.compile(function, fullgraph=True), [residual.clone() for _ in range(2)]
    with torch._inductor.config.patch(force_disable_caches=True):
        compiled(copies[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = compiled(residual)
        ops.silu_mul.pure(x, None, None)
    assert {event.name.split("::")[1] for event in profile.events() if "skinny" in event.name} == {"silu_mul"}
    assert torch.equal(result, function(copies[1])) and torch.equal(residual, copies[1])


def test_a_mistake_is_named_under_compile():
    x = randn(2, 64, device="cpu")
    with pytest.raises(RuntimeError, match=r"weight has shape \(2, 32\)"):
        torch.compile(lambda: sk.linear(x, x[:, :32]), fullgraph=True, backend="aot_eager")()


@pytest.mark.parametrize(("rows", "path"), [(14, "vendor"), (1, "kernel")])
def test_a_repeated_call_changes_nothing(gpu, may_fall_back, monkeypatch, rows, path):
    x, weight, bias = (randn(*shape, device=gpu) for shape in ((5, rows, 64), (32, 64), (32,)))
    first, biased = sk.linear(x, weight), sk.linear(x, weight, bias)
    with monkeypatch.context() as patch, sk.record_paths() as routes:
        if torch_private.tensor_check([x]):
            patch.setattr(sk.runtime.register, "planned", None)
        assert torch.equal(sk.linear(x, weight), first) and torch.equal(sk.linear(x, weight, bias), biased)
    assert paths(routes) == {path} and routes.total() == 2
    parameter = torch.nn.Parameter(weight)
    with torch.no_grad():
        sk.linear(x, parameter)
    with sk.record_paths() as routes:
        assert sk.linear(x, parameter).requires_grad
    assert paths(routes) == {"fallback"}
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(sk.linear(forward_ad.make_dual(x, x), weight)).tangent is not None
    assert "skinny" in make_fx(lambda t: sk.linear(t, weight))(x).code
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        assert "skinny" in torch.jit.trace(lambda t: sk.linear(t, weight), x).code
    shifted = x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    torch.testing.assert_close(sk.linear(shifted, weight), first)
    with torch.autocast(gpu.type, torch.float16):
        assert sk.linear(x, weight).dtype == x.dtype
    assert sk.linear(x, weight, out_dtype=torch.float32).dtype == torch.float32
    assert torch.equal(torch.vmap(lambda t: sk.linear(t, weight))(x[None])[0], first)
    for args, options, message in (
        ((x.view(-1, 32), weight), {}, "weight has shape"),
        ((x, weight.half()), {}, "weight is torch.float16"),
        ((x, weight, bias[:1]), {}, "bias has shape"),
        ((x, weight), {"split_k": 0}, "split_k is 0"),
        ((x, weight), {"weight_scale": torch.ones(1, device=gpu)}, "for FP8 only"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            sk.linear(*args, **options)


@pytest.mark.parametrize("rows", [3, 20, 70])
def test_plans_hold_no_tensors(gpu, fp8, rows):
    def call():
        args = x, residual, gain, weight, q_weight, scale = inputs((1, rows), gpu)
        packed, small = sk.quantize_weight(randn(256, 256, device=gpu), "int4"), x.to(torch.int8)
        every_function(*args)
        for w in (weight.repeat(4, 1), packed):
            sk.linear(x, w, residual=residual)
            sk.linear(x, (w, w), norm_weight=gain, swiglu=True)
        sk.linear(q_weight[:rows], q_weight, x_scale=scale, weight_scale=scale)
        sk.bitserial_dense(small, sk.bitpack(small[0], 2), 2, 2)
        return [weakref.ref(tensor.untyped_storage()) for tensor in (*args, packed.data, small)]

    references = call()
    gc.collect()
    assert not [reference for reference in references if reference() is not None]
