"""Graphs, streams, threads, and kernels that start before the previous one ends."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import skinny_kernels as sk
from skinny_kernels.runtime.plans import force

from ..support import bits, randn


@pytest.fixture(autouse=True)
def kernels_only():
    with force(vendor=False):
        yield


def test_two_graphs_share_a_pool_while_another_stream_runs(real_gpu):
    xs, weight = randn(3, 4, 7168, device=real_gpu), randn(384, 7168, device=real_gpu)
    pool, graphs, outputs = torch.cuda.graph_pool_handle(), [], []
    for x in xs[:2]:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            outputs.append(sk.linear(x, weight, split_k=4))
    expected, other = [sk.linear(x, weight, split_k=4) for x in xs], torch.cuda.Stream()
    torch.cuda.synchronize()
    for _ in range(100):
        for graph, output, wanted in zip(graphs, outputs, expected, strict=False):
            output.zero_()
            graph.replay()
            with torch.cuda.stream(other):
                assert torch.equal(sk.linear(xs[2], weight, split_k=4), expected[2])
            assert torch.equal(output, wanted)


@pytest.mark.slow
def test_capture_may_be_the_very_first_call_and_triton_is_not_needed(real_gpu):
    program = """
import sys; sys.modules["triton"] = None
import torch, skinny_kernels as sk
x, graph = torch.ones(2, 16384, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    q, scale = sk.rms_norm_fp8(x, x[0], 0.0)
    y = sk.linear(q, q, x_scale=scale, weight_scale=scale, split_k=4)
graph.replay()
assert y.tolist() == [[16384] * 2] * 2, y
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(sk.__file__).parents[1], check=True)


@pytest.mark.parametrize(("m", "split_k"), [(1, 1), (8, 4), (48, 3)])
def test_every_run_gives_the_same_bits(real_gpu, fp8, m, split_k):
    x, weight = randn(m, 16384, device=real_gpu), randn(2304, 16384, dtype="fp8", device=real_gpu)
    gain, scale = randn(16384, device=real_gpu), torch.ones(1, device=real_gpu)

    def run():
        q, q_scale = sk.rms_norm_fp8(x, gain, 1e-5)
        return sk.linear(q, weight, x_scale=q_scale, weight_scale=scale, split_k=split_k)

    first, *others = [run() for _ in range(200)]
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("kernels_between", [0, 3])
@pytest.mark.parametrize("m", [1, 32])
def test_a_weight_written_just_before_the_call_is_the_one_used(real_gpu, m, kernels_between):
    """The writers are our own kernels, which let their successors start at once."""
    source, x = randn(4096, 4096, device=real_gpu), randn(m, 2048, device=real_gpu)

    def run(synchronize):
        weight = sk.silu_mul(source)
        synchronize()
        for _ in range(kernels_between):
            sk.silu_mul(x)
        return weight, sk.linear(x, weight), sk.rms_norm(x, sk.silu_mul(source)[-1], 1e-5)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, *results = run(lambda: None)
    for _ in range(20):
        source.normal_()
        graph.replay()
        weight, product, _ = run(torch.cuda.synchronize)
        assert torch.equal(results[0], product) and torch.equal(results[1], sk.rms_norm(x, weight[-1], 1e-5))


@pytest.mark.parametrize("m", [1, 16, 64])
def test_a_chain_with_static_weights_equals_one_with_waits(real_gpu, fp8, m):
    gain, up, down = (
        randn(8192, device=real_gpu),
        randn(2048, 8192, dtype="fp8", device=real_gpu),
        randn(8192, 1024, dtype="fp8", device=real_gpu),
    )
    x, scale = randn(m, 8192, device=real_gpu), torch.full((1,), 0.02, device=real_gpu)

    def run(pause):
        h, residual = x, x.clone()
        for _ in range(8):
            q, q_scale = pause(sk.rms_norm_fp8(h, gain, 1e-5, residual=residual, static_weight=True))
            gate_up = pause(sk.linear(q, up, x_scale=q_scale, weight_scale=scale, static_weight=True, split_k=2))
            h = pause(sk.linear(pause(sk.silu_mul(gate_up)), down, weight_scale=scale, static_weight=True))
        return h

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(lambda value: value)
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert torch.equal(bits(result), bits(run(lambda value: (torch.cuda.synchronize(), value)[1])))


def test_the_launch_is_on_the_current_stream(real_gpu):
    x, stream = torch.zeros(1, 64, dtype=torch.bfloat16, device=real_gpu), torch.cuda.Stream()
    sk.linear(x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        assert sk.linear(x.fill_(1), x).item() == 64


def test_threads_do_not_mix_their_arguments(gpu):
    xs, weight = randn(4, 2, 256, device=gpu), randn(16, 256, device=gpu)
    expected = [sk.linear(x, weight) for x in xs]
    repeats = 500 if gpu.type == "cuda" else 10
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: [sk.linear(x, weight) for _ in range(repeats)], xs)
    assert all(torch.equal(y, wanted) for ys, wanted in zip(results, expected, strict=True) for y in ys)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_launch_is_on_the_tensors_device():
    x = torch.ones(2, 64, dtype=torch.bfloat16, device="cuda:1")
    y = sk.linear(x, x)
    assert y.device == x.device and (y == 64).all() and torch.cuda.current_device() == 0
