"""Inputs for `route` and `experts`, and the error of a call on them."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..formats import BY_NAME, TILED, QuantizedWeight
from ..ops.experts.call import exact_experts
from ..ops.experts.choice import ExpertsProblem
from ..ops.experts.op import call_of, experts
from ..ops.experts.route import choose_experts, exact_choice
from ..ops.linear.problem import queue_bytes
from ..runtime.devices import Gpu
from ..runtime.launch import ceil_div
from ..runtime.manifest import Variant
from . import samples


def random_stack(generator: torch.Generator, format: str, count: int, n: int, k: int, group_size: int = 128) -> Any:
    """Of about k**-0.5 times normal values. The format "fp8-blocks" needs whole blocks of 128 rows for a kernel."""
    size = 2.0 ** -round(math.log2(k) / 2)
    if format in TILED:
        return samples.random_tiled(generator, format, count * n, k, group_size, size).as_stack(count)
    values = samples.random(generator, format.removesuffix("-blocks"), count * n, k)
    if format in samples.HALVES:
        return values.mul_(size).view(count, n, k)
    shape = (count * n, 1) if format == "fp8" else (ceil_div(count * n, 128), ceil_div(k, 128))
    return QuantizedWeight("fp8", (count, n, k), k, values, samples.random_scale(generator, *shape) * 2 * size)


def make(
    device: torch.device,
    dtype: str,
    sizes: tuple[int, ...],
    with_options: bool = False,
    format: str | None = None,
    group_size: int = 128,
) -> dict[str, Any]:
    """`sizes` is the rows, `top_k`, the experts, and the widths of x and inside an expert."""
    rows, top_k, count, width, inner = sizes
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return samples.random(generator, dtype, *shape)

    arguments: dict[str, Any] = {
        "x": random(rows, width),
        "gate_up": random_stack(generator, format or dtype, count, 2 * inner, width, group_size),
        "down": random_stack(generator, format or dtype, count, width, inner, group_size),
        "indices": random(rows, count).float().argsort()[:, :top_k].contiguous(),
        "shares": samples.random_scale(generator, rows, top_k),
    }
    if with_options:
        arguments |= {"gate_up_bias": random(count, 2 * inner), "down_bias": random(count, width) / 4}
        arguments |= {"limit": 1.5, "up_offset": 1.0} | ({"slope": 1.702} if rows % 2 else {"activation": "gelu"})
        arguments |= {"norm_weight": random(width) / 2, "eps": 0.1, "norm_offset": 1.0}
        arguments |= {"shared": random(rows, width), "shared_gate": random(rows, 1), "residual": random(rows, width)}
    return arguments


def exact(arguments: dict[str, Any]) -> Tensor:
    return exact_experts(*call_of(**arguments), wide=torch.float64)


def _expectation(arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The exact result, and the noise: x's norm and the gated values are rounded, so each term is off a little."""
    own = exact({name: arguments[name] for name in arguments.keys() - {"residual", "shared", "shared_gate"}})
    return exact(arguments), 6 * torch.finfo(arguments["x"].dtype).eps * own.square().mean(-1, keepdim=True).sqrt()


def error(arguments: dict[str, Any]) -> float:
    expectation = _expectation(arguments)
    return samples.error(experts(**arguments), *expectation)


def bytes_read(p: ExpertsProblem) -> int:
    """Of the weights, at most."""
    gate_up, down = (BY_NAME[name].bits for name, _ in p.kinds)
    return min(p.pairs, p.experts) * p.width * p.inner * (2 * gate_up + down) // 8


class Routed:
    """Inputs for a problem, with routings to be used in turn. A few experts are repeated, each in memory of its own."""

    def __init__(self, p: ExpertsProblem, device: torch.device, copies: int) -> None:
        self.problem, generator = p, torch.Generator(device).manual_seed(0)
        self.arguments: dict[str, Any] = {"x": samples.random(generator, p.dtype, p.rows, p.width)}
        self.arguments["shares"] = samples.random_scale(generator, p.rows, p.top_k)
        self.arguments["norm_weight"] = samples.random(generator, p.dtype, p.width) if p.norm else None
        sizes = {"gate_up": (2 * p.inner, p.width), "down": (p.width, p.inner)}
        for (name, size), (format, group) in zip(sizes.items(), p.kinds, strict=True):
            self.arguments[name] = _repeated(
                random_stack(generator, format, min(3, p.experts), *size, group), p.experts
            )
        scores = torch.rand(copies, p.rows, p.experts, generator=generator, device=device)
        self.routings = [each.topk(p.top_k).indices for each in scores]

    def run(self, turn: int = 0) -> Tensor:
        return experts(indices=self.routings[turn % len(self.routings)], **self.arguments)

    @functools.cached_property
    def _expected(self) -> tuple[Tensor, Tensor]:
        return _expectation(self.arguments | {"indices": self.routings[0]})

    def is_right(self) -> bool:
        return samples.error(self.run(), *self._expected) <= 1


def _repeated(few: Any, count: int) -> Any:
    def repeat(tensor: Tensor) -> Tensor:
        order = torch.arange(count * len(tensor) // few.shape[0], device=tensor.device) % len(tensor)
        return tensor.view(torch.uint8)[order].view(tensor.dtype)

    if isinstance(few, Tensor):
        return repeat(few)
    return replace(few, shape=(count, *few.shape[1:]), data=repeat(few.data), scales=repeat(few.scales))


def gemm_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    """One row with several turns of the loop; then more rows for an expert than a tile holds."""
    p = variant.params
    long = 128 * p["warps"] * p["depth"] + 80 if p["group"] else queue_bytes(variant) + 72
    short, format = 48 if p["group"] else 24, p["weight"]
    sizes = 1, 2, 3, *((long, short) if p["block_n"] > 16 else (short, long))
    yield error(make(device, p["dtype"], sizes, p["norm"], format, p["group"]))
    format, widths = ("fp8-blocks", (128, 192)) if format == "fp8" else (format, (short, short))
    arguments = make(device, p["dtype"], (p["block_m"] + 1, 2, 2, *widths), True, format, max(64, p["group"]))
    yield error(arguments if p["norm"] else arguments | {"norm_weight": None, "norm_offset": 0.0})


def grouping_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    yield error(make(device, variant.params.get("dtype", "bf16"), (5, 9, 300, 16, 8), True))


def choice_error(logits: Tensor, *options: Any) -> float:
    (indices, shares), (expected, exact_shares) = (
        choose_experts(logits, *options),
        exact_choice(logits.double(), *options),
    )
    return (
        samples.error(shares, exact_shares.double(), 2.0**-18 * exact_shares.double())
        if indices.equal(expected)
        else torch.inf
    )


def choice_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    generator, count = torch.Generator(device).manual_seed(0), variant.params["experts"] - 8
    logits, bias = samples.random(generator, "bf16", 3, count), samples.random_scale(generator, count)
    yield choice_error(logits.round(), None, 9, "softmax", False, 1.0, 1, 1)
    yield choice_error(logits.float(), bias, 6, "sigmoid", True, 2.5, 8, 3)
