"""`check`: every binary for a GPU, against fp64."""

import itertools
import math
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix
from ..formats import INTEGER_FORMATS, TILED, matrix
from ..formats.float4 import FLOAT4
from ..formats.fp8 import FP8, real_values
from ..formats.packing import GROUP_SIZES
from ..ops.attention.call import token_by_token
from ..ops.attention.op import attention_op, decode_attention
from ..ops.attention.rope import exact_rotation, rotate_heads
from ..ops.linear import linear
from ..ops.linear.problem import Problem, queue_bytes, row_step
from ..ops.rows.activation import gelu_mul, silu_mul, silu_mul_fp8
from ..ops.rows.norm import add_normed, rms_norm, rms_norm_fp8
from ..ops.rows.quantize import quantize_fp8
from ..runtime.checks import FP8_LIMITS
from ..runtime.devices import Gpu
from ..runtime.manifest import Variant
from ..runtime.paths import record_paths
from ..runtime.plans import force
from . import bitserial_cases, delta_cases, experts_cases, samples, sampling_cases
from .session import Progress, count_on_stderr, require_gpu

# No route names these.
_UNNAMED = (
    "sum_splits",
    "dequantize",
    "dequantize_packed",
    "dequantize_float4",
    "merge_attention",
    "score_tokens",
    "group_pairs",
    "sum_experts",
)


@dataclass
class CheckReport:
    """Print it for a bug report."""

    system: dict[str, str]
    errors: dict[str, float] = field(default_factory=dict)  # binary -> its largest error over what is allowed
    failures: dict[str, str] = field(default_factory=dict)  # binary -> what went wrong

    @property
    def passed(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        lines = [f"{name}: {value}" for name, value in self.system.items()]
        right = [error for name, error in self.errors.items() if name not in self.failures]
        lines.append(f"{len(right)} of {len(right) + len(self.failures)} binaries match fp64.")
        lines += [f"FAILED {name}: {reason}" for name, reason in self.failures.items()]
        return "\n".join(lines)


def check(device: torch.device | str | int = "cuda", *, progress: Progress = count_on_stderr) -> CheckReport:
    """Run every binary for this GPU on random inputs, and compare with fp64.

    While it runs it overrides the choice of variant in the whole process.
    """
    device, gpu = require_gpu(device)
    report = CheckReport(
        {
            "build": add_op_namespace_prefix("").rstrip(":"),
            "GPU": f"{gpu.name} ({gpu.manifest.target}, {gpu.units} compute units)",
            "torch": f"{torch.__version__}, ROCm {torch.version.hip}, CUDA {torch.version.cuda}",
            "Python": f"{platform.python_version()} on {platform.platform()}",
        }
    )
    for variant in progress(gpu.manifest.variants):
        try:
            error = report.errors[variant.name] = check_variant(gpu, variant, device)
        except RuntimeError as failure:
            report.failures[variant.name] = str(failure).splitlines()[0]
        else:
            if error > 1:
                report.failures[variant.name] = f"its error is {error:.3g} times what rounding allows"
    return report


def check_variant(gpu: Gpu, variant: Variant, device: torch.device) -> float:
    """A binary's largest error, as a share of what is allowed."""
    with (
        torch.no_grad(),
        force(variant=variant.name, block_rows=variant.params.get("block_n")),
        record_paths() as routes,
    ):
        error = max(_CASES[variant.kernel](gpu, variant, device))
    if variant.kernel not in _UNNAMED:
        others = {route.detail for route in routes if variant.name not in route.detail}
        if others or not routes:
            raise RuntimeError(f"it was not chosen for its own test; these were: {others}")
    return error


def _gemm_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    """Ragged in every dimension: several turns of the main loop, then less than one, split."""
    p = variant.params
    if p["weight"] in INTEGER_FORMATS:
        generator = torch.Generator(device).manual_seed(0)
        for m, k in ((p["block_m"] - 1, 4 * queue_bytes(variant) + 96), (1, 416)):
            weight = samples.random_tiled(generator, p["weight"], p["block_n"] + 48, k, 128)
            real = [weight.dequantize(torch.float64)]
            yield _fused_error(generator, p | {"norm": False}, m, real, None, weight=[weight])
        return
    queue = queue_bytes(variant) // (1 if p["weight"] == "fp8" else 2)
    for m, k, static_weight, split_k in ((p["block_m"] - 1, 2 * queue + 144, True, 1), (1, 400, False, 2)):
        n = 128 * (p["scales"] == "blocks") + p["block_n"] + 3 * row_step(variant)
        problem = Problem(p["dtype"], p["weight"], p["scales"], m, n, k, static_weight)
        yield _gemm_error(problem, device, split_k)


def _gemm_error(problem: Problem, device: torch.device, split_k: int) -> float:
    gemm = samples.Gemm.make(problem, device, per_row=True)
    bias = samples.random(torch.Generator(device).manual_seed(0), problem.dtype.replace("fp8", "bf16"), problem.n)
    return gemm.error(gemm.run(bias=bias, split_k=split_k), gemm.exact() + bias)


def _fused_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    """Two or three weights with ragged ends, and then one with Gemma's options."""
    p = variant.params
    queue = queue_bytes(variant) // (1 if p["weight"] == "fp8" else 2)
    for m, k, sizes in (
        (p["block_m"] - 1, 2 * queue + 144, (19, 19) if p["swiglu"] else (35, 3, 17)),
        (1, 400, (22,) if p["swiglu"] or p["norm"] else (5, 6)),
    ):
        generator = torch.Generator(device).manual_seed(0)
        weights = [samples.random(generator, p["weight"], n, k) for n in sizes]
        scales = [samples.random_scale(generator, n) / 8 if p["weight"] == "fp8" else None for n in sizes]
        real = [real_values(weight, scale, torch.float64, 1) for weight, scale in zip(weights, scales, strict=True)]
        gate, offset = ("gelu", 1) if m == 1 else ("silu", 0)
        yield _fused_error(generator, p, m, real, p["swiglu"] and gate, offset, weight=weights, weight_scale=scales)


def _packed_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    """Three weights with ragged ends, over several turns of the main loop; then gates, where the tile has them."""
    p, generator = variant.params, torch.Generator(device).manual_seed(0)
    for m, k, sizes, group_size in (
        (p["block_m"] - 1, 256 * p["warps"] * p["depth"] + 136, (35, 3, 17), p["group"]),
        (1, 400, (19, 19), max(64, p["group"])),
    ):
        weights = [samples.random_tiled(generator, p["weight"], n, k, group_size) for n in sizes]
        real = [weight.dequantize(torch.float64) for weight in weights]
        for gate in ("silu", "gelu") if m == 1 and p["block_n"] > 16 else (None,):
            yield _fused_error(generator, p, m, real, gate, weight=weights)


def _fused_error(
    generator: torch.Generator,
    p: dict[str, Any],
    m: int,
    real: list[Tensor],
    gate: str | None,
    offset: int = 0,
    **options: Any,
) -> float:
    """Of `linear` with these options, biases, and a norm if the variant has one. `real` are the weights' values."""
    x, raw = (samples.random(generator, p["dtype"], *rows, real[0].shape[1]) for rows in ((m,), ()))
    biases = [samples.random(generator, p["dtype"], len(weight)) for weight in real]
    # Powers of two, so that x times the norm's weight is exact and the results have just one rounding.
    norm_weight = raw.sign() * raw.abs().clamp(min=0.25).log2().round().exp2() if p["norm"] else None
    stored = None if norm_weight is None else norm_weight - offset
    x /= 1 if p["norm"] else 8
    samples.synchronize(x.device)
    options |= {"swiglu": gate == "silu", "geglu": gate == "gelu", "norm_offset": offset * p["norm"]}
    result = linear(x, bias=biases, norm_weight=stored, eps=0.1, static_weight=m > 1, **options)
    h = x.double() if norm_weight is None else _norm(x.double(), norm_weight, 0.1)
    exact = h @ torch.cat(real).t() + torch.cat(biases)
    exact = samples.gated(exact, gate) if gate else exact
    noise = 2.0**-13 * exact.square().mean().sqrt().item()
    return samples.error(result if gate else torch.cat(result, 1), exact, noise)


def _norm(h: Tensor, weight: Tensor, eps: float) -> Tensor:
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * weight.double()


def _attention_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    """A short cache in one part, then a long one in several, some of them empty, with every option."""
    p = variant.params
    merges = variant.kernel == "merge_attention"
    width = 256 if merges else p["width"]  # which takes several blocks to merge
    for sizes, options in (
        ((2, 2, 2, 150, width, width), False),
        ((2, p.get("heads", 0) + 1, 1 + (not merges), 700, width - 16, 32), True),
    ):
        if options or not merges:
            case = samples.Attention.make(device, p["dtype"], sizes, options)
            if options and p.get("caps"):
                case.options["soft_cap"] = 2.0
            yield case.error(decode_attention)
    if not merges:  # several tokens must have the bits of a call each. Only the second sequence has room for them.
        together, apart = (
            samples.Attention.make(device, p["dtype"], (2, 1, 1, 9, width, 32), True).with_tokens(2) for _ in "ab"
        )
        yield 0 if attention_op(*together)[1].equal(token_by_token(attention_op, *apart)[1]) else math.inf


def _rotation_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    """Whole heads with angles for each sequence, and then narrower ones with a norm."""
    generator, dtype, width = torch.Generator(device).manual_seed(0), variant.params["dtype"], variant.params["width"]
    for head_dim, angles, has_norm in ((width, (2, 3, width), False), (width - 16, (1, 3, 32), True)):
        shapes = (2, 3, 5, head_dim), angles, angles, (head_dim,)
        x, cos, sin, weight = (samples.random(generator, dtype, *shape) for shape in shapes)
        rest = cos, sin, weight if has_norm else None, 0.1, 0.25
        yield samples.error(rotate_heads(x, *rest), exact_rotation(x.double(), *rest), 2.0**-18)


def _sum_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    yield _gemm_error(Problem("fp16", "fp16", "outer", 3, 131, 11 * 64, False), device, 11)


def _dequantize_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    generator = torch.Generator(device).manual_seed(0)
    q, scale = samples.random(generator, "fp8", 131, 1040), samples.random_scale(generator, 2, 9)
    dtype = samples.HALVES[variant.params["dtype"]]
    for rows, values in FP8.slices(gpu, matrix(q, scale, None, "", ()), dtype, 2**18)(q, scale):
        yield samples.error(values, real_values(q, scale, torch.float64, 128)[rows], 0.0)


def _dequantize_packed_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    generator, dtype = torch.Generator(device).manual_seed(0), samples.HALVES[variant.params["dtype"]]
    formats = INTEGER_FORMATS if variant.kernel == "dequantize_packed" else FLOAT4
    for format, group_size in zip(formats, itertools.cycle(GROUP_SIZES)):
        weight = samples.random_tiled(generator, format, 37, 584, group_size)
        slices = TILED[format].slices(gpu, weight.as_matrix(), dtype, 2 * 32 * 584)
        assert slices
        for rows, values in slices(weight.data, weight.scales):
            yield samples.error(values, weight.dequantize(torch.float64)[rows], 0.0)


def _row_cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    p = variant.params
    generator = torch.Generator(device).manual_seed(0)
    rows = p["rows"] + 1
    width = p["block"] * (p["cluster"] if p["span"] == "row" else 2) + (8 if p["span"] == "loop" else -8)
    width += not p["aligned"]
    x, other, weight = (samples.random(generator, p["dtype"], *shape) for shape in ((rows, width),) * 2 + ((width,),))
    if p.get("fp32_weight"):
        weight = weight.float() * 1.003  # no longer exact in 16 bits
    if p.get("adds"):
        exact = _norm(x.double(), weight, 1e-5) + other
        for factor in (None, weight[:1]):
            result = add_normed(x, other, weight, 1e-5, 0.0, False, factor)
            yield samples.error(result, exact * (1 if factor is None else factor), 2.0**-18)
        return
    # The kernels that take pieces of rows read their scales, and the others compute them. The norm does both.
    given = samples.random_scale(generator, rows, 1) / 16
    for scale in [given, None] if p["op"] == "norm" else [given if p["span"] == "piece" else None]:
        if p["op"] == "norm":
            residual, h = other.clone(), (x + other).double()
            exact = _norm(h, weight, 1e-5)
            if p["fp8"]:
                yield _fp8_error(*rms_norm_fp8(x, weight, 1e-5, residual=residual, scale=scale), exact, scale)
            else:
                yield samples.error(rms_norm(x, weight, 1e-5, residual=residual), exact, 0.0)
            yield 0.0 if torch.equal(residual, x + other) else torch.inf
        elif p["op"] == "silu_mul":
            exact = samples.gated((gate_up := torch.cat((x, other), 1)).double(), "silu")
            if p["fp8"]:
                yield _fp8_error(*silu_mul_fp8(gate_up, scale=scale), exact, scale)
            else:
                yield samples.error(silu_mul(gate_up), exact, 0.0)
                exact = samples.gated(gate_up.double(), "gelu")
                yield samples.error(gelu_mul(gate_up), exact, 2.0**-40)  # the reference's 1 + tanh cancels
        else:
            yield _fp8_error(*quantize_fp8(x, scale=scale), x.double(), scale)


def _fp8_error(q: Tensor, scale: Tensor, exact: Tensor, given: Tensor | None) -> float:
    limit = FP8_LIMITS[q.dtype]
    error = samples.error(q, (exact / scale).clamp(-limit, limit), 0.0)
    if given is None:
        peak = exact.abs().amax(-1, keepdim=True)
        error = max(error, samples.error(scale * limit / peak, torch.ones_like(peak), 1e-5))
    return error


_CASES: dict[str, Callable[[Gpu, Variant, torch.device], Iterator[float]]] = {
    "gemm_skinny": _gemm_cases,
    "gemm_fused": _fused_cases,
    "decode_attention": _attention_cases,
    "merge_attention": _attention_cases,
    "rotate_heads": _rotation_cases,
    "gated_delta_step": delta_cases.cases,
    "choose_experts": experts_cases.choice_cases,
    "group_pairs": experts_cases.grouping_cases,
    "gemm_experts": experts_cases.gemm_cases,
    "sum_experts": experts_cases.grouping_cases,
    "sum_splits": _sum_cases,
    "dequantize": _dequantize_cases,
    "gemm_packed": _packed_cases,
    "dequantize_packed": _dequantize_packed_cases,
    "dequantize_float4": _dequantize_packed_cases,
    "rowwise": _row_cases,
    "score_tokens": sampling_cases.cases,
    "pick_token": sampling_cases.cases,
    "bitserial_pack": bitserial_cases.pack_cases,
    "bitserial_dense": bitserial_cases.dense_cases,
}
