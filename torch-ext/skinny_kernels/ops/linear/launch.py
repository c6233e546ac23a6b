"""The launches of a call: of `gemm_skinny` on one weight, or of a kernel that takes up to three."""

from typing import Any

import torch
from torch import Tensor

from ...runtime import layout
from ...runtime.devices import Gpu
from ...runtime.launch import ceil_div, launcher
from ...runtime.paths import Route, recorders, take
from ...runtime.plans import Run
from .call import NORM_WEIGHT, RESIDUAL, WEIGHT_POSITIONS, Call, X
from .problem import SINGLE, Choice, problem_of

_SINGLE_POINTERS = "x", "weight", "out", "bias", "x_scale", "weight_scale"


def launching(gpu: Gpu, call: Call, choice: Choice) -> Run:
    x, bias, kinds = call.x, call.weights[0].bias, gpu.manifest.kinds
    values: dict[str, Any] = {
        "x_stride": (layout.row_stride(x) or 0) * x.element_size(),
        "m": call.m,
        "block_rows": choice.block_rows,
        "first_wave": gpu.units * choice.variant.blocks_per_unit,
        "bias_kind": 0 if bias is None else kinds[bias.dtype],
        "out_kind": kinds[call.dtype()],
        "accumulate": call.residual is not None,
        "multiplier": call.multiplier,
        "static_weight": call.static_weight,
    }
    return (_single if choice.variant.kernel == SINGLE else _grouped)(gpu, call, choice, values)


def _single(gpu: Gpu, call: Call, choice: Choice, values: dict[str, Any]) -> Run:
    """With a launch of `sum_splits` after it, if K is split."""
    p, (w,), adds = problem_of(call), call.weights, call.residual is not None
    grid, out_stride = choice.grid(p), (layout.row_stride(call.residual) or 0) if adds else p.n
    x_scales, weight_scales = layout.scale_strides(call.x_scale, call.x), w.format.scale_strides(w)
    assert x_scales and weight_scales
    values |= x_scales.named("x_scale") | weight_scales.named("weight_scale")
    values |= {"weight_stride": w.format.row_bytes(w), "out_stride": out_stride, "bias_stride": 0, "n": p.n}
    values |= {"k_bytes": p.k_bytes, "split_bytes": choice.split_bytes(p), "splits": grid[2]}
    by_row = choice.variant.params["block_m"] <= 16 and grid[2] == 1 and out_stride % 8 == 0
    if adds and w.bias is None and call.multiplier == 1 and (p.m == 1 or (by_row and p.m * out_stride < 2**31)):
        # The residual can be the bias, which is loaded before the main loop and not after it.
        values |= {"bias_stride": out_stride, "bias_kind": values["out_kind"], "accumulate": False}
    sum_splits, device = None, call.x.device
    if grid[2] > 1:
        adder = gpu.manifest.only("sum_splits")
        sum_grid = ceil_div(p.n, adder.params["block_n"]), p.m, 1
        sum_splits = launcher(gpu, adder, sum_grid, ("partials", "out", "bias"), **values)
        values |= {"out_stride": p.n, "bias_kind": 0, "out_kind": gpu.manifest.kinds[torch.float32], "accumulate": 0}
    launch, route = (
        launcher(gpu, choice.variant, grid, _SINGLE_POINTERS, **values),
        Route("linear", "kernel", str(choice)),
    )
    new_output = layout.allocator((*call.x.shape[:-1], p.n), call.dtype(), device)
    new_workspace = layout.allocator((choice.workspace_bytes(p) // 4,), torch.float32, device)

    def run(x: Tensor, weight: Tensor, bias: Any, x_scale: Any, weight_scale: Any, *rest: Any) -> Tensor:
        if recorders:
            take(route, device)
        out = rest[1] if adds else new_output()
        bias_at = bias.data_ptr() if bias is not None else out.data_ptr() if adds else 0
        x_scale_at = 0 if x_scale is None else x_scale.data_ptr()
        weight_scale_at = 0 if weight_scale is None else weight_scale.data_ptr()
        if sum_splits is None:
            launch(x.data_ptr(), weight.data_ptr(), out.data_ptr(), bias_at, x_scale_at, weight_scale_at)
        else:
            partials = new_workspace()
            launch(x.data_ptr(), weight.data_ptr(), partials.data_ptr(), 0, x_scale_at, weight_scale_at)
            sum_splits(partials.data_ptr(), out.data_ptr(), bias_at)
        return out

    return run


def _sources(call: Call) -> dict[str, tuple[int, int]]:
    """For each pointer into the call's own tensors, by its name: that tensor's position, and the bytes into it."""
    sources = {"x": (X, 0)} | ({} if call.norm_weight is None else {"norm_weight": (NORM_WEIGHT, 0)})
    parts = [(w, positions, 0) for w, positions in zip(call.weights, WEIGHT_POSITIONS, strict=False)]
    if call.gate and len(parts) == 1:  # up is the second half of the gate's own tensors
        parts.append((*parts[0][:2], call.widths[0]))
    for i, (w, (data, scales, bias), row) in enumerate(parts):
        data_offset, scales_offset = w.format.offsets(w, row)
        sources[f"weight_{i}"] = data, data_offset
        if w.scales is not None:
            sources[f"{w.format.scales_pointer}_{i}"] = scales, scales_offset
        if w.bias is not None:
            sources[f"bias_{i}"] = bias, row * w.bias.element_size()
    return sources | ({} if call.residual is None else {"out_0": (RESIDUAL, 0)})


def _grouped(gpu: Gpu, call: Call, choice: Choice, values: dict[str, Any]) -> Run:
    """Each block takes rows of one weight, or the same rows of gate and up."""
    w, sizes, device = call.weights[0], [*call.widths, 0, 0], call.x.device
    tiles = [ceil_div(n, choice.block_rows) for n in sizes]
    values |= w.format.strides(w) | {f"n_{i}": sizes[i] for i in range(3)}
    values |= {"first_tile_1": tiles[0], "first_tile_2": tiles[0] + tiles[1], "k": w.k}
    eps, offset = (0.0, 0) if call.norm_weight is None else (call.eps, int(call.norm_offset))
    values |= {"swiglu": call.gate is not None, "gelu": call.gate == "gelu", "eps": eps, "offset": offset}
    widths = call.widths if call.residual is None else []
    new_outputs = [layout.allocator((*call.x.shape[:-1], n), call.dtype(), device) for n in widths]
    by_name = _sources(call)
    in_kernel = [argument.name for argument in choice.variant.arguments]
    names = sorted(by_name, key=in_kernel.index)  # which saves the launcher from reordering them at each call
    sources, several = [by_name[name] for name in names], len(widths) > 1
    grid = sum(tiles), ceil_div(call.m, choice.variant.params["block_m"]), 1
    launch = launcher(gpu, choice.variant, grid, names + [f"out_{i}" for i in range(len(widths))], **values)
    route = Route("linear", "kernel", str(choice))

    def run(*args: Any) -> Any:
        if recorders:
            take(route, device)
        addresses, outputs, out = [], [], None
        for position, offset in sources:
            addresses.append(args[position].data_ptr() + offset)
        for new in new_outputs:
            outputs.append(out := new())
            addresses.append(out.data_ptr())
        launch(*addresses)
        return outputs if several else out

    return run
