"""Decides how one `linear` call runs: on which path, and with which launches."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import devices
from ..runtime.choice import ceil_div, choose_gemm, workspace_bytes
from ..runtime.launch import Launch
from ..runtime.paths import Route
from . import layout

MOST_ROWS = 64


class Plan(NamedTuple):
    route: Route
    shape: tuple[int, ...]
    dtype: torch.dtype
    gemm: Launch | None = None
    sum_splits: Launch | None = None
    workspace_floats: int = 0
    copies: tuple[int, ...] = ()  # positions of the arguments that must be made dense first; never the weight


def plan_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    dtype: torch.dtype,
    static_weight: bool,
    split_k: int | None,
) -> Plan:
    m, (n, k) = math.prod(x.shape[:-1]), weight.shape
    shape = (*x.shape[:-1], n)
    gpu = devices.gpu_of(x.device)
    if gpu is None:
        return Plan(Route("linear", "fallback", f"no binaries for {x.device}"), shape, dtype)
    kinds = gpu.manifest.kinds
    types_fit = x.dtype == weight.dtype and x.dtype in layout.KERNEL_DTYPES and dtype in kinds
    if not types_fit or not 0 < m * n * k or max(m << 8, n, k) >= 2**30:
        reason = f"no kernel for {x.dtype} x {weight.dtype} -> {dtype} at {m}x{n}x{k}"
        return Plan(Route("linear", "fallback", reason), shape, dtype)
    if m > MOST_ROWS and _vendor_takes(x, weight, bias, x_scale, weight_scale, dtype):
        return Plan(Route("linear", "vendor", f"more than {MOST_ROWS} rows"), shape, dtype)
    if not layout.rows_aligned(weight):
        reason = "the weight's rows are not runs of memory that start and end on multiples of 16 bytes"
        return Plan(Route("linear", "fallback", reason), shape, dtype)

    strides = {
        0: layout.row_stride(x) if layout.rows_aligned(x) else None,
        2: layout.row_stride(bias),
        3: layout.scale_stride(x_scale),
        4: layout.scale_stride(weight_scale),
    }
    if copies := tuple(i for i, stride in strides.items() if stride is None):
        return Plan(Route("linear", "kernel", "after a copy"), shape, dtype, copies=copies)
    x_stride, bias_stride, x_scale_stride, weight_scale_stride = (stride or 0 for stride in strides.values())

    size = x.element_size()
    choice = choose_gemm(gpu, layout.KERNEL_DTYPES[x.dtype], m, n, k * size, split_k)
    splits = choice.grid[2]
    values: dict[str, Any] = {
        "x_stride": x_stride * size,
        "weight_stride": (layout.row_stride(weight) or 0) * size,
        "out_stride": bias_stride or n,  # only a bias that is the output has a row stride
        "bias_stride": bias_stride,
        "m": m,
        "n": n,
        "k_bytes": k * size,
        "split_bytes": choice.split_bytes,
        "prefetch_bytes": choice.prefetch_bytes,
        "splits": splits,
        "x_scale_stride": x_scale_stride,
        "weight_scale_stride": weight_scale_stride,
        "bias_kind": 0 if bias is None else kinds[bias.dtype],
        "out_kind": kinds[dtype],
        "static_weight": bool(static_weight),
    }
    if splits == 1:
        route = Route("linear", "kernel", choice.variant.name)
        return Plan(route, shape, dtype, Launch(gpu, choice.variant, choice.grid, **values))
    raw_sums = {"out_stride": n, "bias_kind": 0, "out_kind": kinds[torch.float32]}
    (adder,) = (variant for variant in gpu.manifest.variants if variant.kernel == "sum_splits")
    return Plan(
        Route("linear", "kernel", f"{choice.variant.name} in {splits} splits"),
        shape,
        dtype,
        Launch(gpu, choice.variant, choice.grid, **values | raw_sums),
        Launch(gpu, adder, (ceil_div(n, adder.params["block_n"]), m, 1), **values),
        workspace_bytes(m, n, splits) // 4,
    )


def _vendor_takes(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Tensor | None, weight_scale: Tensor | None, dtype: torch.dtype
) -> bool:
    """Whether torch has a GEMM for exactly this. If not, the kernels take any number of rows."""
    if bias is not None and (bias.dtype != dtype or bias.dim() != 1):
        return False
    if x_scale is None or weight_scale is None:
        return x_scale is None and x.dtype == dtype
    per_tensor = x_scale.numel() == weight_scale.numel() == 1
    return (
        x.device.type == "cuda"
        and dtype in ((torch.bfloat16, torch.float16) if per_tensor else (torch.bfloat16,))
        and weight.shape[0] % 16 == 0
        and all(t.is_contiguous() and layout.rows_aligned(t) for t in (x, weight, bias) if t is not None)
    )


def scaled_mm(x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Any, weight_scale: Any, dtype: torch.dtype) -> Tensor:
    """torch's FP8 GEMM, which takes two single scales or two aligned vectors of them."""
    rows = x.flatten(0, -2)
    if x_scale.numel() == weight_scale.numel() == 1:
        scales = x_scale.reshape(()), weight_scale.reshape(())
    else:
        scales = x_scale.reshape(-1, 1).expand(len(rows), 1), weight_scale.reshape(1, -1).expand(1, len(weight))
    a, b = (s if s.is_contiguous() and s.data_ptr() % 16 == 0 else layout.dense_copy(s) for s in scales)
    return torch._scaled_mm(rows, weight.t(), a, b, bias, out_dtype=dtype).unflatten(0, x.shape[:-1])
