"""Inputs for `route` and `experts`, and the error of a call on them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..ops.experts.call import ExpertsCall, exact_experts
from ..ops.experts.op import experts
from ..ops.experts.route import choose_experts, exact_choice
from ..ops.linear.problem import queue_bytes
from ..runtime.devices import Gpu
from ..runtime.manifest import Variant
from . import samples


def make(device: torch.device, dtype: str, sizes: tuple[int, ...], with_options: bool = False) -> dict[str, Any]:
    """`sizes` is the rows, `top_k`, the experts, and the widths of x and inside an expert."""
    rows, top_k, count, width, inner = sizes
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return samples.random(generator, dtype, *shape)

    arguments: dict[str, Any] = {
        "x": random(rows, width),
        "gate_up": random(count, 2 * inner, width).mul_(width**-0.5),
        "down": random(count, width, inner).mul_(inner**-0.5),
        "indices": random(rows, count).float().argsort()[:, :top_k].contiguous(),
        "shares": samples.random_scale(generator, rows, top_k),
    }
    if with_options:
        arguments |= {"activation": "gelu", "norm_weight": random(width) / 2, "eps": 0.1, "norm_offset": 1.0}
        arguments |= {"shared": random(rows, width), "shared_gate": random(rows, 1), "residual": random(rows, width)}
    return arguments


def exact(arguments: dict[str, Any]) -> Tensor:
    defaults = dict.fromkeys(ExpertsCall._fields) | {"activation": "silu", "eps": 1e-6, "norm_offset": 0.0}
    return exact_experts(*(defaults | arguments).values(), wide=torch.float64)


def error(arguments: dict[str, Any]) -> float:
    """The normalised x and the gated values are rounded, so each term of a result is off by a rounding or two."""
    expected, result = exact(arguments), experts(**arguments)
    own = exact({name: arguments[name] for name in arguments.keys() - {"residual", "shared", "shared_gate"}})
    return samples.error(
        result, expected, 6 * torch.finfo(result.dtype).eps * own.square().mean(-1, keepdim=True).sqrt()
    )


def gemm_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    """One row with several turns of the loop; then more rows for an expert than a tile holds."""
    p, long = variant.params, queue_bytes(variant) + 72
    for sizes in ((1, 2, 3, *((long, 24) if p["gated"] else (24, long))), (p["block_m"] + 1, 2, 2, 40, 24)):
        yield error(make(device, p["dtype"], sizes, p["norm"]))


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
