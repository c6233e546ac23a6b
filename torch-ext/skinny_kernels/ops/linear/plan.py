"""The one planner. It picks a way to run a call, or rewrites the call into simpler ones and plans those.

A plan takes the call's tensors where `call` says they are, and ignores any other arguments. It returns the result, a
list if there are several, or None if it adds to a residual.
"""

from typing import Any

import torch
from torch import Tensor

from ...formats.base import Matrix
from ...runtime import devices, layout
from ...runtime.devices import Gpu
from ...runtime.plans import Run
from ...runtime.register import falling_back
from ...runtime.torch_private import increment_version
from ...runtime.workspace import workspace_cap
from ..rows.activation import GATES
from ..rows.norm import rms_norm
from . import vendor
from .call import RESIDUAL, WEIGHT_POSITIONS, X_SCALE, Call, X, product
from .choice import Way, choose, fits
from .launch import launching
from .problem import ALIKE_ROWS, MOST_ROWS, Choice, problem_of

_MOST_KERNEL_ROWS = 2**19 - 8  # what a grid reaches with tiles of 8 rows


def plan(call: Call) -> Run:
    gpu = devices.gpu_of(call.x.device)
    if call.is_fused:
        return _plan_fused(gpu, call)
    many_rows, (w,) = call.m > MOST_ROWS, call.weights
    if many_rows and call.residual is not None and not call.round_once:
        return (gpu and vendor.adding(call)) or _residual_apart(call)
    if reason := _why_no_kernel(gpu, call):
        return _on_reference(call, reason)
    assert gpu
    native = vendor.native(call)
    if many_rows and native:
        return native
    if reason := w.format.unreadable(gpu, w):
        return _on_reference(call, reason)
    if copies := _to_copy(gpu, call):
        return _on_copies(call, copies)
    if many_rows and (sliced := vendor.dequantizing(gpu, call)):
        return sliced
    if call.m > _MOST_KERNEL_ROWS:
        return _on_reference(call, f"no kernel for {call.m} rows")
    out_stride = w.n if call.residual is None else layout.row_stride(call.residual) or 0
    if call.residual is not None and call.residual.data_ptr() % 16:
        out_stride = 1  # which rules out the variants that store 16 bytes at a time
    way = _choose(gpu, call, out_stride, None if w.format.packed else call.split_k, native is not None)
    if not isinstance(way, Choice):
        assert native
        return native
    return launching(gpu, call, way) if call.residual is None else _in_place(call, launching(gpu, call, way))


def _choose(gpu: Gpu, call: Call, *options: Any) -> Way:
    """A few tokens of each sequence, (B, T, K), run as one would, and so get its bits."""
    p = problem_of(call)
    if call.x.dim() > 2 and p.m <= ALIKE_ROWS:
        way = choose(gpu, p._replace(m=p.m // call.x.shape[-2]), *options)
        if not isinstance(way, Choice) or way.splits == 1 or fits(way, p, workspace_cap()):
            return way
    return choose(gpu, p, *options)


def _plan_fused(gpu: Gpu | None, call: Call) -> Run:
    if gpu and _may_share_a_launch(gpu, call):
        copies = _to_copy(gpu, call)
        # A dense weight has a kernel of its own that is as fast, so it is not worth a copy.
        if not copies or call.weights[0].format.packed:
            way = _choose(gpu, call)
            if isinstance(way, Choice):
                return _on_copies(call, copies) if copies else launching(gpu, call, way)
    return _weights_apart(call) if call.norm_weight is None else _norm_apart(call)


def _why_no_kernel(gpu: Gpu | None, call: Call) -> str | None:
    if gpu is None:
        return f"no binaries for {call.x.device}"
    w, m, n = call.weights[0], call.m, max(w.n for w in call.weights)
    if (
        call.x.dtype not in layout.KERNEL_DTYPES
        or call.dtype() not in gpu.manifest.kinds
        or not gpu.manifest.select(weight=w.format.name)
        or m * n * w.k == 0
        or max(n, w.k) >= 2**30  # what 32-bit indices reach
    ):
        weight = w.format.name if w.format.packed else w.data.dtype
        return f"no kernel for {call.x.dtype} x {weight} -> {call.dtype()}, {m}x{n}x{w.k}"
    return None


def _may_share_a_launch(gpu: Gpu, call: Call) -> bool:
    """Whether the tensors allow one launch for a fused call. Whether a variant does is for `choose` to say."""
    first, norm = call.weights[0], call.norm_weight
    if _why_no_kernel(gpu, call) or call.residual is not None or call.m > MOST_ROWS or min(call.widths) == 0:
        return False
    if norm is not None and not (norm.dtype == call.x.dtype and layout.rows_aligned(norm)):
        return False
    if norm is not None and call.norm_offset not in ((0,) if first.format.packed else (0, 1)):
        return False
    if any(w.format is not first.format or w.format.unreadable(gpu, w) for w in call.weights):
        return False
    # The kernel has one set of strides, and one type of bias, for all its weights.
    forms = {(*w.format.strides(w).values(), w.bias is not None and w.bias.dtype) for w in call.weights}
    if first.format.packed:
        whole_tiles = not call.gate or len(call.weights) > 1 or call.widths[0] % first.format.tile_rows == 0
        return len(forms) == 1 and whole_tiles
    plain = call.x_scale is None and call.out_dtype is None and call.split_k is None
    outer = not any(w.format.scales_along_k(w) for w in call.weights)
    return len(forms) == 1 and plain and outer and call.m * max(call.widths) < 2**30


def _to_copy(gpu: Gpu, call: Call) -> list[int]:
    """The positions of the tensors whose strides the kernels cannot follow. A weight is never copied."""
    x, residual = call.x, call.residual
    readable = {
        X: layout.rows_aligned(x) and (layout.within_reach(gpu.manifest.tile_reach, x) or x.is_contiguous()),
        X_SCALE: layout.scale_strides(call.x_scale, x) is not None,
    }
    for w, (_, scales, bias) in zip(call.weights, WEIGHT_POSITIONS, strict=False):
        readable |= {scales: w.format.scale_strides(w) is not None, bias: layout.row_stride(w.bias) is not None}
    if residual is not None:
        strided = layout.row_stride(residual) is not None and residual.data_ptr() % 16 == 0
        readable[RESIDUAL] = residual.is_contiguous() if call.weights[0].format.packed else strided
    return [position for position, ok in readable.items() if not ok]


def _on_reference(call: Call, reason: str) -> Run:
    (format, _, _, _, *sizes), dtype, adds = call.weights[0], call.dtype(), call.residual is not None
    multiplier = call.multiplier

    def run(x: Tensor, data: Tensor, bias: Any, x_scale: Any, scales: Any, *rest: Any) -> Tensor | None:
        y = product(
            x, x_scale, Matrix(format, data, scales, bias, *sizes), dtype, rest[1] if adds else None, multiplier
        )
        return None if adds else y

    return falling_back("linear", reason, run, 2)


def _in_place(call: Call, launch: Run) -> Run:
    """Guards a launch that adds to the residual: a block may write it while another still reads an x that it holds."""
    assert call.residual is not None
    overlap = layout.overlap(call.x, call.residual)
    on_copy = launch if call.x.is_contiguous() else plan(call._replace(x=_like(call.x)))

    def run(*args: Any) -> None:
        x, residual = args[X], args[RESIDUAL]
        if x.data_ptr() - residual.data_ptr() in overlap:
            on_copy(layout.dense_copy(x), *args[1:])
        else:
            launch(*args)
        increment_version((residual,))

    return run


def _like(tensor: Any) -> Tensor:
    """Stands for a dense tensor of this shape that a plan will make."""
    return tensor.new_empty(tensor.shape)


def _norm_apart(call: Call) -> Run:
    rest = plan(call._replace(x=_like(call.x), norm_weight=None))
    eps, offset, static = call.eps, call.norm_offset, call.static_weight

    def run(x: Tensor, data: Tensor, bias: Any, x_scale: Any, scales: Any, norm_weight: Tensor, *more: Any) -> Any:
        x = rms_norm(x, norm_weight, eps, offset=offset, static_weight=static)
        return rest(x, data, bias, x_scale, scales, None, *more)

    return run


def _weights_apart(call: Call) -> Run:
    alone = (plan(call._replace(weights=(w,), gate=None)) for w in call.weights)
    steps = list(zip(alone, WEIGHT_POSITIONS, strict=False))
    gate = call.gate and GATES[call.gate][len(steps) - 1]

    def run(*args: Any) -> Any:
        x, x_scale = args[X], args[X_SCALE]
        ys = [step(x, args[data], args[bias], x_scale, args[scales]) for step, (data, scales, bias) in steps]
        return gate(*ys) if gate else ys

    return run


def _residual_apart(call: Call) -> Run:
    rest, multiplier = plan(call._replace(residual=None)), call.multiplier

    def run(*args: Any) -> None:
        args[RESIDUAL].add_(rest(*args), alpha=multiplier)

    return run


def _on_copies(call: Call, positions: list[int]) -> Run:
    """Dense copies of those tensors. That of x is padded to whole 16-byte loads, as a packed weight is already."""
    padding = -call.x.shape[-1] % 8
    k = call.x.shape[-1] + padding

    def planned(position: int, tensor: Any) -> Any:
        return _like(tensor) if position in positions else tensor

    weights = tuple(
        w._replace(scales=planned(scales, w.scales), bias=planned(bias, w.bias), k=k)
        for w, (_, scales, bias) in zip(call.weights, WEIGHT_POSITIONS, strict=False)
    )
    x = call.x.new_empty((*call.x.shape[:-1], k)) if X in positions else call.x
    residual = planned(RESIDUAL, call.residual)
    rest = plan(call._replace(x=x, x_scale=planned(X_SCALE, call.x_scale), weights=weights, residual=residual))

    def run(*args: Any) -> Any:
        dense = list(args)
        for i in positions:
            pads = i == X and padding
            dense[i] = (
                torch.nn.functional.pad(args[i], (0, padding)).contiguous() if pads else layout.dense_copy(args[i])
            )
        result = rest(*dense)
        if RESIDUAL in positions:
            args[RESIDUAL].copy_(dense[RESIDUAL])
        return result

    return run
