"""Threads, each on its own stream, mix eager calls with graph replays. Every result has the bits of a quiet run."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings

import skinny_kernels as sk

from ..support import bits, randn

THREADS, ROWS, WIDTH = 4, (1, 7, 33, 70), 512


def make_layer(device):
    """A function of x that chains every op, and returns the bits of their results."""
    gain, *qkv, out = (randn(*shape, device=device) / 16 for shape in [(WIDTH,), *[(WIDTH, WIDTH)] * 4])
    up, up_scale = sk.quantize_fp8(randn(4 * WIDTH, WIDTH, device=device))
    down, head = (sk.quantize_weight(randn(WIDTH, k * WIDTH, device=device), f) for k, f in ((2, "int4"), (1, "fp8")))
    cache, angles = randn(max(ROWS), 4, 40, 128, device=device), randn(1, 128, device=device)
    planes = sk.bitpack(bits(out), 2)

    def layer(x):
        residual, caches = x.clone(), [cache[: len(x)].clone() for _ in range(2)]
        heads = (t.view(-1, 4, 128) for t in sk.linear(x, qkv, norm_weight=gain, static_weight=True))
        attended = sk.decode_attention(*heads, *caches, angles, angles)
        sk.linear(attended.flatten(1), out, residual=residual, static_weight=True)
        q, scale = sk.rms_norm_fp8(x, gain, 1e-5, residual=residual, static_weight=True)
        gate_up = sk.linear(q, up, x_scale=scale, weight_scale=up_scale, split_k=2)
        y = sk.linear(sk.rms_norm(sk.linear(sk.silu_mul(gate_up), down), gain, 1e-5), head, static_weight=True)
        results = *sk.quantize_fp8(y), *sk.silu_mul_fp8(gate_up), sk.bitserial_dense(bits(y), planes, 3, 2)
        return torch.cat([bits(t) for t in (residual, caches[0][:, :, -1].flatten(1), y, *results)], 1)

    return layer


class Worker:
    """A stream, and a graph for each number of rows."""

    def __init__(self, seed, layer, cases, share_a_pool):
        self.random, self.layer, self.cases = random.Random(seed), layer, cases
        self.stream, self.graphs, pool = torch.cuda.Stream(), {}, torch.cuda.graph_pool_handle()
        for x, _ in cases[: len(ROWS)]:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(self.stream):
                layer(held := x.clone())  # torch's GEMM sets itself up for each stream
            with torch.cuda.graph(graph, pool=pool if share_a_pool else None, stream=self.stream):
                self.graphs[len(x)] = graph, held, layer(held)
            graph.replay()  # which also writes its guard bytes
            torch.cuda.synchronize()

    def wrong_rounds(self, rounds):
        wrong = []
        with torch.cuda.stream(self.stream):
            for x, expected in self.random.choices(self.cases, k=rounds):
                if self.random.random() < 0.3:
                    result = self.layer(x)
                else:
                    graph, held, result = self.graphs[len(x)]
                    held.copy_(x)
                    graph.replay()
                wrong.append((result != expected).any())
            return torch.stack(wrong).sum().item()


@pytest.mark.soak
@pytest.mark.parametrize("guards", ["with guard bytes", "back to back"])  # filling the guards keeps our kernels apart
def test_soak(real_gpu, fp8, request, count, guards):
    if guards == "with guard bytes":
        request.getfixturevalue("guarded")
    layer, rounds = make_layer(real_gpu), 2 * settings().max_examples
    inputs = [randn(rows, WIDTH, device=real_gpu) for rows in ROWS * 3]
    torch.cuda.synchronize()  # the weights are static from here on
    cases = [(x, layer(x)) for x in inputs]
    torch.cuda.synchronize()
    # In a shared pool, one graph's guard bytes may lie where another keeps its temporaries.
    workers = [Worker(seed, layer, cases, guards == "back to back") for seed in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(lambda worker: worker.wrong_rounds(rounds), workers)) == [0] * THREADS
    count["rounds of the soak passed, each a chain of every op"] = THREADS * rounds
