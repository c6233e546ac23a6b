"""`linear` on integer weights, against Humming, GemLite and torch's int4 GEMM."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from rich.progress import track
from torch import Tensor

from .common import Bench, Results, Row, mean, require_right, target
from .gemm import SHAPES
from .lowbit_peers import GROUP, Layer, Sample, installed

# Bits, row counts, the column to compare with, and how many times its speed we must have.
CASES = [(4, (1, 8), "best peer", 1.4), (2, (1, 8), "best peer", 1.7), (4, (16, 32), "Humming", 1.0)]
CASES += [(bits, (1, 8), "Humming", 1.0) for bits in (3, 5, 6, 8)]


def _time(bench: Bench, name: str, layers: Sequence[Layer], x: Tensor, real: Tensor, size: int) -> float:
    exact = x.float() @ real.t()
    allowed = 0.1 if name == "GemLite" else 0.01  # it sums in 16 bits
    require_right(name, ((layers[0](x) - exact).norm() / exact.norm()).item() / allowed)
    calls = bench.timing.calls_for(len(layers), size)
    return bench.timing.graph_time(lambda turn: layers[turn % len(layers)](x), calls, 3)


def random_weight(bench: Bench, bits: int, n: int, k: int) -> tuple[Any, Sample]:
    values = torch.randint(2**bits, (n, k), dtype=torch.uint8, device=bench.device)
    scale = ((1 + torch.rand(n, k // GROUP, device=bench.device)) / 2**bits).bfloat16()
    zero = torch.full_like(scale, 2 ** (bits - 1))
    weight = bench.kernel.QuantizedWeight.from_integers(values, scale, zero, f"int{bits}", group_size=GROUP)
    return weight, Sample(bits, values, scale, weight.dequantize())


def _rows(bench: Bench, bits: int, counts: Sequence[int], n: int, k: int) -> Iterator[Row]:
    weight, sample = random_weight(bench, bits, n, k)
    size = weight.data.nbytes + weight.scales.nbytes
    copies = range(-(-bench.timing.ROTATION_BYTES // size))
    weights = [dataclasses.replace(weight, data=weight.data.clone(), scales=weight.scales.clone()) for _ in copies]
    ours = [functools.partial(bench.kernel.linear, weight=each, static_weight=True) for each in weights]
    peers = {}
    for name, make in installed(bits, max(counts)):
        theirs = [make(sample) for _ in copies]
        peers[name] = list(zip(*(copy.settings for copy in theirs), strict=True)), theirs[0].real()
    variants = bench.part("runtime.devices").gpu_of(bench.device).manifest.select
    bench.samples.synchronize(bench.device)
    for m in counts:
        x = torch.randn(m, k, dtype=torch.bfloat16, device=bench.device)
        time_ours = functools.partial(_time, bench, f"linear on int{bits}", ours, x, sample.real, size)
        row: Row = {"bits": bits, "shape": f"{n}x{k}", "M": m, "floor": size / bench.ceiling, "ours": time_ours()}
        with bench.force(pdl=False):
            row["no PDL"] = time_ours()
        for variant in (v for v in variants(dtype="bf16", weight=f"int{bits}") if not v.params.get("norm")):
            with bench.force(variant=variant.name):
                row["our best variant"] = min(time_ours(), row.get("our best variant", torch.inf))
        for name, (settings, real) in peers.items():
            row[name] = min(_time(bench, name, layers, x, real, size) for layers in settings)
        if peers:
            row["best peer"] = min(row[name] for name in peers)
        yield row


def lowbit_suite(bench: Bench) -> Results:
    """bf16 activations, groups of 128, static weights. A summary line needs its peer installed."""
    rows: list[Row] = []
    for (bits, counts, _, _), shape in track(list(itertools.product(CASES, SHAPES["8B"])), "Integer weights"):
        rows += _rows(bench, bits, counts, *shape)
    summary = []
    for bits, counts, peer, must in CASES:
        some = [row for row in rows if row["bits"] == bits and row["M"] in counts]
        what = f"{bits} bits, M = {counts[0]} and {counts[1]}"
        summary.append(target(f"{what}: share of the floor", mean(some, "floor", "ours")))
        if peer in some[0]:
            summary.append(target(f"{what}: x {peer}", mean(some, peer, "ours"), must))
    summary.append(target("default time over our best variant's", mean(rows, "ours", "our best variant")))
    return Results(rows, summary)
