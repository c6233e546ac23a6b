"""Random GEMMs with their exact results, and the rule for whether a result is right."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.checks import FP8_LIMITS
from ..ops.linear import linear, real_values
from ..runtime.devices import fp8_dtype
from ..runtime.launch import ceil_div
from ..runtime.problem import Problem

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# name -> the x dtype, weight dtype and scales of a Problem
FORMATS = {
    "bf16": ("bf16", "bf16", "outer"),
    "fp16": ("fp16", "fp16", "outer"),
    "fp8": ("fp8", "fp8", "outer"),
    "fp8-blocks": ("fp8", "fp8", "blocks"),
    "bf16-fp8": ("bf16", "fp8", "outer"),
    "fp16-fp8": ("fp16", "fp8", "outer"),
    "bf16-fp8-blocks": ("bf16", "fp8", "blocks"),
    "fp16-fp8-blocks": ("fp16", "fp8", "blocks"),
}


def random(generator: torch.Generator, dtype: str, *shape: int) -> Tensor:
    """Normal values. Callers have generators of their own, so that the user's random state is left alone."""
    device = generator.device
    values = torch.randn(shape, generator=generator, device=device, dtype=HALVES.get(dtype, torch.bfloat16))
    return values.to(fp8_dtype(device)) if dtype == "fp8" else values


def random_scale(generator: torch.Generator, *shape: int) -> Tensor:
    return 0.25 + torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float32) / 4


@dataclass
class Gemm:
    """Inputs for a problem. `weights` are different matrices of one shape, to be used in turn."""

    problem: Problem
    x: Tensor
    weights: list[Tensor]
    x_scale: Tensor | None
    weight_scale: Tensor | None

    @classmethod
    def make(cls, p: Problem, device: torch.device, *, total_bytes: int = 0, per_row: bool = False) -> "Gemm":
        """Enough weights to fill `total_bytes`. Outer scales are per tensor, unless `per_row`."""
        generator = torch.Generator(device).manual_seed(p.n + p.k)
        copies = max(1, ceil_div(total_bytes, p.n * p.k_bytes))
        weights = list(random(generator, p.weight, copies, p.n, p.k))
        if p.scales == "blocks":
            shapes = (p.m, ceil_div(p.k, 128)), (ceil_div(p.n, 128), ceil_div(p.k, 128))
        else:
            shapes = (p.m if per_row else 1, 1), (p.n if per_row else 1, 1)
        x_scale = random_scale(generator, *shapes[0]) if p.dtype == "fp8" else None
        weight_scale = random_scale(generator, *shapes[1]) if p.weight == "fp8" else None
        gemm = cls(p, random(generator, p.dtype, p.m, p.k), weights, x_scale, weight_scale)
        synchronize(device)  # which makes the weights static
        return gemm

    def run(self, turn: int = 0, bias: Tensor | None = None, split_k: int | None = None) -> Tensor:
        return linear(
            self.x,
            self.weights[turn % len(self.weights)],
            bias,
            x_scale=self.x_scale,
            weight_scale=self.weight_scale,
            static_weight=self.problem.static_weight,
            split_k=split_k,
        )

    def exact(self) -> Tensor:
        """The result for the first weight in fp64, made a part at a time to bound the memory."""
        x = real_values(self.x, self.x_scale, torch.float64, 1)
        parts = []
        for first in range(0, self.problem.n, 4096):
            weight, scale = self.weights[0][first : first + 4096], self.weight_scale
            if scale is not None and len(scale) > 1:
                rows = 128 if self.problem.scales == "blocks" else 1
                scale = scale[first // rows : (first + 4096) // rows]
            parts.append(x @ real_values(weight, scale, torch.float64, 128).t())
        return torch.cat(parts, 1)

    def error(self, result: Tensor, exact: Tensor) -> float:
        # Hopper sums up to 256 FP8 products in some 14 bits; everything else is summed in fp32.
        noise = 2.0**-8 if self.problem.dtype == "fp8" and result.is_cuda and not torch.version.hip else 2.0**-13
        return error(result, exact, noise * exact.square().mean().sqrt().item())


def error(result: Tensor, exact: Tensor, noise: float) -> float:
    """The largest error as a share of what is allowed: one rounding to the result's type, and `noise`.

    So a result is right if this is at most 1. NaN counts as infinite.
    """
    info = torch.finfo(result.dtype)
    epsilon = 0.125 if result.dtype in FP8_LIMITS else info.eps
    allowed = 0.505 * epsilon * exact.abs().clamp(min=info.tiny) + noise
    return ((result.double() - exact).abs() / allowed).nan_to_num(torch.inf, torch.inf).max().item()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
