"""Random inputs with their exact results, and the rule for whether a result is right."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..formats import INTEGER_FORMATS, TILED, QuantizedWeight, matrix
from ..formats.float4 import FLOAT4
from ..formats.fp8 import real_values
from ..formats.packing import TILE, round_zero
from ..ops.attention.call import AttentionCall, exact_attention
from ..ops.attention.choice import AttentionProblem
from ..ops.attention.op import decode_attention
from ..ops.linear import linear
from ..ops.linear.problem import Problem
from ..runtime.checks import FP8_LIMITS
from ..runtime.devices import fp8_dtype
from ..runtime.launch import ceil_div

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
ALL_FORMATS = FORMATS | {f"{dtype}-{name}": (dtype, name, "blocks") for dtype in HALVES for name in TILED}
_EXACT_ROWS = 4096  # of a weight, that are in fp64 at a time


def plain_problem(format: str, m: int, n: int, k: int, static_weight: bool) -> Problem:
    dtype, weight, scales = ALL_FORMATS[format]
    problem = Problem(dtype, weight, scales, m, n, k, static_weight)
    return problem._replace(group_size=max(TILED[weight].group_sizes)) if problem.format.packed else problem


def random(generator: torch.Generator, dtype: str, *shape: int) -> Tensor:
    """Normal values. Callers have generators of their own, so that the user's random state is left alone."""
    device = generator.device
    values = torch.randn(shape, generator=generator, device=device, dtype=HALVES.get(dtype, torch.bfloat16))
    return values.to(fp8_dtype(device)) if dtype == "fp8" else values


def random_scale(generator: torch.Generator, *shape: int) -> Tensor:
    return 0.25 + torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float32) / 4


def random_tiled(
    generator: torch.Generator, format: str, n: int, k: int, group_size: int, size: float = 1
) -> QuantizedWeight:
    """Of about `size`, a power of two, times normal values. Zero points lie between the integers."""
    if format in FLOAT4:
        draw = functools.partial(torch.randint, generator=generator, device=generator.device, dtype=torch.uint8)
        codes, shape = draw(16, (n, k)), (n, ceil_div(k, FLOAT4[format].group_size))
        if format == "mxfp4":
            return QuantizedWeight.from_codes(codes, draw(3, shape) + round(124 + math.log2(size)), format)
        return QuantizedWeight.from_codes(codes, draw(48, 64, shape), format, random_scale(generator, n, 1) * size)
    top, groups = 2 ** INTEGER_FORMATS[format], ceil_div(k, group_size)
    values = torch.randint(top, (n, k), generator=generator, device=generator.device, dtype=torch.uint8)
    scale = (random_scale(generator, n, groups) * (8 / top)).half().float() * size
    zero = round_zero((top - 1) * (random_scale(generator, n, groups) + 0.125))
    return QuantizedWeight.from_integers(values, scale, zero, format, group_size=group_size)


def _repeated_tiles(generator: torch.Generator, p: Problem, n: int, copies: int) -> list[QuantizedWeight]:
    """They repeat a few tiles, since packing whole weights would take seconds and gigabytes."""
    few = random_tiled(generator, p.weight, min(n, 37 * TILE), p.k, p.group_size)
    tiles = torch.arange(ceil_div(n, TILE), device=generator.device) % len(few.data)
    return [replace(few, shape=(n, p.k), data=few.data[tiles], scales=few.scales[tiles]) for _ in range(copies)]


def gated(gate_up: Tensor, gate: str) -> Tensor:
    x, up = gate_up.chunk(2, -1)
    return (torch.nn.functional.silu(x) if gate == "silu" else torch.nn.functional.gelu(x, approximate="tanh")) * up


@dataclass
class Gemm:
    """Inputs for a problem. `weights` are different matrices of one shape, or tuples of them, to be used in turn."""

    problem: Problem
    x: Tensor
    weights: list[Any]
    x_scale: Tensor | None
    weight_scale: Tensor | None  # of each matrix
    norm_weight: Tensor | None = None
    residual: Tensor | None = None

    @classmethod
    def make(cls, p: Problem, device: torch.device, *, total_bytes: int = 0, per_row: bool = False) -> "Gemm":
        """Enough weights to fill `total_bytes`. Outer scales are per tensor, unless `per_row`."""
        generator = torch.Generator(device).manual_seed(p.n + p.k)
        copies = max(1, ceil_div(total_bytes, p.n * p.k_bytes))
        parts: list[list[Any]] = [
            _repeated_tiles(generator, p, n, copies)
            if p.format.packed
            else list(random(generator, p.weight, copies, n, p.k))
            for n in p.parts or (p.n,)
        ]
        if p.scales == "blocks":
            shapes = (p.m, ceil_div(p.k, 128)), (ceil_div(p.n, 128), ceil_div(p.k, 128))
        else:
            shapes = (p.m if per_row else 1, 1), (p.n if per_row else 1, 1)
        x_scale = random_scale(generator, *shapes[0]) if p.dtype == "fp8" else None
        weight_scale = random_scale(generator, *shapes[1]) if p.weight == "fp8" else None
        weights = list(zip(*parts, strict=True)) if p.parts else parts[0]
        gemm = cls(p, random(generator, p.dtype, p.m, p.k), weights, x_scale, weight_scale)
        if p.norm:
            gemm.norm_weight = random(generator, p.dtype, p.k) * p.k**-0.5
        elif p.gate:
            gemm.x *= p.k**-0.5  # so that gate times up stays within fp16
        if p.residual:
            gemm.residual = torch.ones(p.m, p.n, dtype=HALVES.get(p.dtype, torch.bfloat16), device=device)
        synchronize(device)  # which makes the weights static
        return gemm

    def run(self, turn: int = 0, bias: Tensor | None = None, split_k: int | None = None) -> Any:
        p = self.problem
        return linear(
            self.x,
            self.weights[turn % len(self.weights)],
            bias,
            x_scale=self.x_scale,
            weight_scale=[self.weight_scale] * len(p.parts) or self.weight_scale,
            static_weight=p.static_weight,
            split_k=split_k,
            norm_weight=self.norm_weight,
            swiglu=p.gate == "silu",
            geglu=p.gate == "gelu",
            residual=self.residual,
        )

    def _real_rows(self, weight: Any) -> Iterator[Tensor]:
        w = (
            weight.as_matrix()
            if isinstance(weight, QuantizedWeight)
            else matrix(weight, self.weight_scale, None, "", ())
        )
        for first in range(0, w.n, _EXACT_ROWS):
            yield w.format.real_rows(w, first, min(first + _EXACT_ROWS, w.n), torch.float64)

    def exact(self) -> Tensor:
        """The results for the first turn, side by side, in fp64. A residual counts as ones."""
        p, x = self.problem, real_values(self.x, self.x_scale, torch.float64, 1)
        if self.norm_weight is not None:
            x = torch.nn.functional.rms_norm(x, (p.k,), self.norm_weight.double(), 1e-6)
        weights = self.weights[0] if p.parts else self.weights[:1]
        y = torch.cat([x @ rows.t() for weight in weights for rows in self._real_rows(weight)], 1)
        return gated(y, p.gate) if p.gate else y + p.residual

    def error(self, result: Tensor, exact: Tensor) -> float:
        p, size = self.problem, exact.square().mean().sqrt().item()
        if p.norm or p.gate:  # as separate launches, these round what passes between them
            return error(result, exact, size / 8 + exact.abs() / 32)
        # Hopper sums up to 256 FP8 products in some 14 bits, and integers' zero points cancel most of each sum.
        coarse = p.format.packed or (p.dtype == "fp8" and result.is_cuda and not torch.version.hip)
        return error(result, exact, size * (2.0**-8 if coarse else 2.0**-13))

    @functools.cached_property
    def _expected(self) -> Tensor:
        return self.exact()

    def is_right(self) -> bool:
        if self.residual is not None:
            self.residual.fill_(1)
        result = self.run()
        return self.error(torch.cat(result, 1) if isinstance(result, tuple) else result, self._expected) <= 1


class Decoding:
    """`decode_attention` after `length` tokens, with caches to be used in turn that have some spare room."""

    @staticmethod
    def capacity(length: int) -> int:
        return length + length // 3

    def __init__(self, p: AttentionProblem, device: torch.device, length: int, copies: int) -> None:
        self.problem, generator = p, torch.Generator(device).manual_seed(0)
        heads = p.kv_heads * p.group, p.kv_heads, p.kv_heads
        self.qkv = [random(generator, p.dtype, p.batch, count, p.head_dim) for count in heads]
        shape = copies, 2, p.batch, p.kv_heads, self.capacity(length), p.head_dim
        self.caches = [tuple(pair) for pair in random(generator, p.dtype, *shape)]
        angles = 3 * random(generator, p.dtype, 1, p.head_dim // 16 * 8).repeat(1, 2)
        self.angles, self.position = (angles.cos(), angles.sin()), torch.tensor([length], device=device)
        self.options: dict[str, Any] = {"position": self.position, "soft_cap": 50.0 if p.capped else None}

    def run(self, turn: int = 0) -> Tensor:
        (q, k, v), (keys, values) = self.qkv, self.caches[turn % len(self.caches)]
        return decode_attention(q, k, v, keys, values, *self.angles, **self.options)

    @functools.cached_property
    def _expected(self) -> Tensor:
        last = [tensor[-1:] for tensor in (*self.qkv, *self.caches[0])]  # one sequence, to bound the memory
        return exact_attention(*last, *self.angles, **self.options, wide=torch.float64)[0]

    def is_right(self) -> bool:
        return _attention_error(self.run()[-1:], self._expected) <= 1


def _attention_error(result: Tensor, exact: Tensor) -> float:
    # The softmax's weights are rounded to the dtype, and q may round the other way.
    return error(result, exact, 2 * torch.finfo(result.dtype).eps * exact.square().mean(-1, keepdim=True).sqrt())


@dataclass
class Attention:
    """Arguments for `decode_attention`."""

    tensors: list[Tensor]
    options: dict[str, Any]

    @classmethod
    def make(cls, device: torch.device, dtype: str, sizes: tuple[int, ...], with_options: bool) -> "Attention":
        """`sizes` is the batch, query heads to a group, groups, slots, the head's width, and the rotary dimension."""
        batch, group, groups, slots, width, rotary_dim = sizes
        generator = torch.Generator(device).manual_seed(0)
        shapes = [(batch, groups * group, width), *[(batch, groups, width)] * 2, *[(batch, groups, slots, width)] * 2]
        tensors = [random(generator, dtype, *shape) for shape in shapes]
        angles = 3 * random(generator, dtype, batch, rotary_dim // 2).repeat(1, 2)
        options = {
            "position": (slots - 1) // torch.arange(1, batch + 1, device=device),
            "mask": random(generator, dtype, batch, slots) > -0.5,
            "window": slots * 2 // 3 + 1,
            "q_norm": random(generator, dtype, width),
            "k_norm": random(generator, dtype, width),
            "eps": 0.1,
            "scale": 0.15,
            "offset": 0.25,
            "v_norm": True,
            "sinks": 3 * random(generator, dtype, groups * group),
            "gate": random(generator, dtype, *shapes[0]),
        }
        return cls([*tensors, angles.cos(), angles.sin()], options if with_options else {})

    def with_tokens(self, tokens: int) -> AttentionCall:
        """With that many different tokens for each sequence."""
        call = AttentionCall(*self.tensors, **self.options)  # type: ignore[arg-type]
        return call.changed(lambda tensor: torch.stack([tensor.roll(token, -1) for token in range(tokens)], 1))

    def error(self, attend: Callable[..., Tensor]) -> float:
        """Of the result and of both caches."""
        exact, *caches = exact_attention(*self.tensors, **self.options, wide=torch.float64)
        result = attend(*self.tensors, **self.options)
        stored = (error(cache, expected, 2.0**-18) for cache, expected in zip(self.tensors[3:5], caches, strict=True))
        return max(_attention_error(result, exact), *stored)


def error(result: Tensor, exact: Tensor, noise: float | Tensor) -> float:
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
