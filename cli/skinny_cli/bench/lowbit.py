"""`linear` on integer weights, against Humming, GemLite and torch's int4 GEMM; and on 4-bit floats, against those."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from rich.progress import track
from torch import Tensor

from .common import Bench, Call, Results, Row, mean, require_close, synchronize, target
from .gemm import SHAPES
from .lowbit_peers import GROUP, Layer, Sample, installed

# Bits, row counts, the column to compare with, and how many times its speed we must have.
CASES = [(4, (1, 8), "best peer", 1.4), (2, (1, 8), "best peer", 1.7), (4, (16, 32), "Humming", 1.0)]
CASES += [(bits, (1, 8), "Humming", 1.0) for bits in (3, 5, 6, 8)]
FLOATS = ("mxfp4", "nvfp4")


def _in_turn(layers: Sequence[Layer], x: Tensor) -> Call:
    return lambda turn: layers[turn % len(layers)](x)


def _quantized_weight(kernel: Any, bits: int, values: Tensor, scale: Tensor) -> Any:
    zero = torch.full_like(scale, 2 ** (bits - 1))
    return kernel.QuantizedWeight.from_integers(values, scale, zero, f"int{bits}", group_size=GROUP)


def random_weight(bench: Bench, bits: int, n: int, k: int) -> tuple[Any, Sample]:
    values = torch.randint(2**bits, (n, k), dtype=torch.uint8, device=bench.device)
    scale = ((1 + torch.rand(n, k // GROUP, device=bench.device)) / 2**bits).bfloat16()
    real = (values.float() - 2 ** (bits - 1)) * scale.repeat_interleave(GROUP, 1)
    return _quantized_weight(bench.kernel, bits, values, scale), Sample(bits, values, scale, real)


def _copies(bench: Bench, kernel: Any, weight: Any) -> tuple[list[Layer], int]:
    """Layers on enough copies to overflow the GPU's cache, and how many calls to time."""
    size = weight.data.nbytes + weight.scales.nbytes
    count = -(-bench.timing.ROTATION_BYTES // size)
    weights = [
        dataclasses.replace(weight, data=weight.data.clone(), scales=weight.scales.clone()) for _ in range(count)
    ]
    layers: list[Layer] = [functools.partial(kernel.linear, weight=each, static_weight=True) for each in weights]
    return layers, bench.timing.calls_for(count, size)


def _rows(bench: Bench, bits: int, counts: Sequence[int], n: int, k: int) -> Iterator[Row]:
    weight, sample = random_weight(bench, bits, n, k)
    size = weight.data.nbytes + weight.scales.nbytes
    ours = {}
    for build in bench.builds.values():
        own = _quantized_weight(build.kernel, bits, sample.values, sample.scale)
        ours[build.kernel], calls = _copies(bench, build.kernel, own)
    peers = {}
    for name, make in installed(bits, max(counts)):
        if name not in bench.skipped:
            theirs = [make(sample) for _ in ours[bench.kernel]]
            peers[name] = list(zip(*(copy.settings for copy in theirs), strict=True)), theirs[0].real()
    variants = bench.part("runtime.devices").gpu_of(bench.device).manifest.select(dtype="bf16", weight=f"int{bits}")
    synchronize(bench.device)

    def measure(x: Tensor) -> Row:
        exact = x.float() @ sample.real.t()

        def check(name: str, result: Tensor, expected: Tensor = exact) -> None:
            require_close(f"{name} on int{bits}", result, expected, 0.1 if name == "GemLite" else 0.01)  # 16-bit sums

        def time(name: str, layers: Sequence[Layer], expected: Tensor) -> float:
            check(name, layers[0](x), expected)
            return bench.timing.graph_time(_in_turn(layers, x), calls, 3)

        row: Row = {"bits": bits, "shape": f"{n}x{k}", "M": len(x), "floor": size / bench.ceiling}
        for column, pdl in (("ours", True), ("no PDL", False)):
            row |= bench.time_builds(column, lambda kernel: _in_turn(ours[kernel], x), check, calls, pdl=pdl)
        for variant in (v for v in variants if not v.params.get("norm")):
            with bench.force(variant=variant.name):
                best = row.get("our best variant", torch.inf)
                row["our best variant"] = min(best, time(variant.name, ours[bench.kernel], exact))
        for name, (settings, real) in peers.items():
            row[name] = min(time(name, layers, x.float() @ real.t()) for layers in settings)
        return row | ({"best peer": min(row[name] for name in peers)} if peers else {})

    for m in counts:
        yield measure(torch.randn(m, k, dtype=torch.bfloat16, device=bench.device))


def _float4_row(bench: Bench, m: int, n: int, k: int) -> Row:
    """The time of each 4-bit format on one weight."""
    real, x = (torch.randn(rows, k, dtype=torch.bfloat16, device=bench.device) for rows in (n, m))
    row: Row = {}
    for format in ("int4", *FLOATS):
        weight = bench.kernel.quantize_weight(real, format)
        layers, calls = _copies(bench, bench.kernel, weight)
        synchronize(bench.device)
        require_close(format, layers[0](x), x.float() @ weight.dequantize().t(), 0.01)
        with bench.force():
            row[format] = bench.timing.graph_time(_in_turn(layers, x), calls, 3)
    return row


def lowbit_suite(bench: Bench) -> Results:
    """bf16 activations and static weights in groups of 128, on the five Llama 8B shapes. The peers are torch's int4
    GEMM and, where they are installed, Humming, with its own choice of kernel and the better of PDL on and off, and
    GemLite, tuned beforehand.
    """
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
    fours = [_float4_row(bench, m, *shape) for m in (1, 8) for shape in SHAPES["8B"]]
    summary += [target(f"{name}, M = 1 and 8: x our int4", mean(fours, "int4", name), 0.85) for name in FLOATS]
    summary.append(target("default time over our best variant's", mean(rows, "ours", "our best variant")))
    return Results(rows, summary)
