"""`experts`: up to four launches, which group the rows by expert, multiply twice, and sum."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import devices, layout
from ...runtime.launch import MOST_BLOCKS, Launch, ceil_div, launcher
from ...runtime.manifest import Variant
from ...runtime.paths import Route, recorders, take
from ...runtime.plans import Run, planned
from ...runtime.register import falling_back, on_copies, register
from ...runtime.torch_private import increment_version
from ...runtime.workspace import workspace_cap
from ..rows.norm import rms_norm
from .call import ExpertsCall, check, reference
from .choice import ExpertsProblem, choose_tiles

_RESIDUAL = ExpertsCall._fields.index("residual")
_BY_ROW = [ExpertsCall._fields.index(name) for name in ("x", "indices", "shares", "shared", "shared_gate", "residual")]


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    indices: Tensor,
    shares: Tensor,
    *,
    activation: str = "silu",
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Take each row through its experts, which are gated MLPs, and sum their results times their shares, in that order.

    Args:
        x: (..., H). The kernels are made for 1 to 64 rows.
        gate_up, down: (E, 2 * I, H) with the gate first, and (E, H, I), of x's dtype, as transformers stores them.
        indices, shares: (..., top_k), int64 and of any floating type, as `route` gives them. An index outside the
            experts reads nothing, and gives NaN in its row unless its share is 0.
        activation: of the gate: "silu", or "gelu" in its form with tanh.
        norm_weight, eps, norm_offset: of an RMSNorm that x goes through first, as for `linear`.
        shared: (..., H): a shared expert's result, which is added; with `shared_gate`, (..., 1), times its sigmoid.
        residual: (..., H). The result is added to it in place, and it is returned.

    Returns:
        (..., H).
    """
    tensors = x, gate_up, down, indices, shares, norm_weight, shared, shared_gate
    if residual is None:
        return _op(*tensors, activation, eps, norm_offset)
    _add_op(*tensors, residual, activation, eps, norm_offset)
    return residual


def has_kernels(gpu: devices.Gpu, gate_up: Tensor, down: Tensor) -> bool:
    """Whether they can read these weights where they lie."""
    return gate_up.dtype in layout.KERNEL_DTYPES and all(
        0 < min(weight.shape) <= max(weight.shape) < 16 * MOST_BLOCKS
        and weight.stride(0) % 8 == 0
        and layout.rows_aligned(weight[0])
        and layout.within_reach(gpu.manifest.tile_reach, weight[0])
        for weight in (gate_up, down)
    )


def _plan(*args: Any) -> Run:
    c, gpu = ExpertsCall(*args), devices.gpu_of(args[0].device)
    if gpu is None or not has_kernels(gpu, c.gate_up, c.down) or c.shares.dtype not in gpu.manifest.kinds:
        return falling_back("experts", f"no kernel for {c.x.dtype} weights of that layout on {c.x.device}", reference)
    norm = c.norm_weight
    folds = norm is not None and norm.dtype == c.x.dtype and layout.rows_aligned(norm) and c.norm_offset in (0, 1)
    sizes = math.prod(c.x.shape[:-1]), c.indices.shape[-1], *c.down.shape
    p = ExpertsProblem(layout.KERNEL_DTYPES[c.x.dtype], *sizes, folds)  # type: ignore[call-arg,arg-type]
    tiles = choose_tiles(gpu, p)
    fits = p.pairs <= gpu.manifest.only("group_pairs").params["pairs"]
    fits = fits and p.workspace_bytes(tiles[0].params["block_m"]) <= workspace_cap()
    if not p.pairs or (p.rows == 1 and not fits):
        return falling_back("experts", "a row has no experts, or needs more than the workspace cap", reference)
    usable = {i: args[i] is None or args[i].is_contiguous() for i in _BY_ROW}
    usable[0] = layout.rows_aligned(c.x) and c.x.is_contiguous()
    if not all(usable.values()):
        return on_copies(_plan, [i for i, ok in usable.items() if not ok], [_RESIDUAL])
    return _launching(gpu, c, p, *tiles) if fits else _by_halves(c, p.rows)


def _by_halves(c: ExpertsCall, rows: int) -> Run:
    shape, adds = c.x.shape, c.residual is not None

    def run(*args: Any) -> Tensor | None:
        results = []
        for part in (slice(rows // 2), slice(rows // 2, rows)):
            some = [arg.view(rows, -1)[part] if i in _BY_ROW and arg is not None else arg for i, arg in enumerate(args)]
            results.append(planned(_plan, *some)(*some))
        return None if adds else torch.cat(results).view(shape)

    return run


def _launching(gpu: devices.Gpu, c: ExpertsCall, p: ExpertsProblem, first: Variant, second: Variant) -> Run:
    tile, device, dtype = first.params["block_m"], c.x.device, c.x.dtype
    jobs, folds, eps, offset = p.jobs(tile), first.params["norm"], c.eps, c.norm_offset
    common: dict[str, Any] = {"experts": p.experts, "top_k": p.top_k}

    def gemm(variant: Variant, weight: Tensor, n: int) -> Launch:
        grid = jobs, ceil_div(n, variant.params["block_n"] >> variant.params["gated"]), 1
        values = {"n": n, "k": weight.shape[2], "x_stride": 2 * weight.shape[2], "gelu": c.activation == "gelu"}
        values |= {"weight_stride": 2 * (layout.row_stride(weight[0]) or 0), "expert_stride": 2 * weight.stride(0)}
        norm = {"eps": eps, "offset": int(offset)} if folds else {"eps": 0.0, "offset": 0}
        pointers = "x", "norm_weight", "weight", "indices", "jobs", "out"
        return launcher(gpu, variant, grid, pointers, **common, **values, **norm)

    grouping = {"pairs": p.pairs, "job_count": jobs, "tile_shift": tile.bit_length() - 1}
    group = p.rows > 1 and launcher(
        gpu, gpu.manifest.only("group_pairs"), (1, 1, 1), ("indices", "jobs"), **common, **grouping
    )
    gate_up_launch, down_launch = gemm(first, c.gate_up, p.inner), gemm(second, c.down, p.width)
    adder = gpu.manifest.only("sum_experts", dtype=p.dtype)
    add = launcher(
        gpu,
        adder,
        (ceil_div(p.width, adder.params["block"]), p.rows, 1),
        ("results", "indices", "shares", "shared", "shared_gate", "out"),
        width=p.width,
        shares_kind=gpu.manifest.kinds[c.shares.dtype],
        accumulate=c.residual is not None,
        **common,
    )
    # One workspace: the second GEMM's results, the first's, and the jobs.
    inner_at = 4 * p.pairs * p.width
    jobs_at = inner_at + 2 * p.pairs * p.inner
    new_workspace = layout.allocator((jobs_at + 4 * jobs * (2 + tile),), torch.uint8, device)
    new_output = layout.allocator(c.x.shape, dtype, device)
    route = Route("experts", "kernel", f"{first.name}, then {second.name}")

    def run(*args: Any) -> Tensor | None:
        x, gate_up, down, indices, shares, norm_weight, shared, shared_gate, residual = args[: _RESIDUAL + 1]
        if norm_weight is not None and not folds:
            x, norm_weight = rms_norm(x, norm_weight, eps, offset=offset), None
        if recorders:
            take(route, device)
        workspace, out = new_workspace(), new_output() if residual is None else residual
        start, indices_at = workspace.data_ptr(), indices.data_ptr()
        table = start + jobs_at if group else 0
        if group:
            group(indices_at, table)
        gate_up_launch(x.data_ptr(), _address(norm_weight), gate_up.data_ptr(), indices_at, table, start + inner_at)
        down_launch(start + inner_at, 0, down.data_ptr(), indices_at, table, start)
        add(start, indices_at, shares.data_ptr(), _address(shared), _address(shared_gate), out.data_ptr())
        if residual is None:
            return out
        increment_version((residual,))
        return None

    return run


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _guarded(*args: Any) -> Run:
    """The sum writes some rows of the residual while it, or the other half of the rows, has yet to read its inputs."""
    run, residual = _plan(*args), args[_RESIDUAL]
    others = [i for i in _BY_ROW if i != _RESIDUAL and args[i] is not None]
    overlaps = [(i, layout.overlap(args[i], residual)) for i in others]
    same_rows = args[0].stride() == residual.stride()

    def guarded(*args: Any) -> None:
        at = args[_RESIDUAL].data_ptr()
        inside = [i for i, overlap in overlaps if args[i].data_ptr() - at in overlap]
        if inside == [0] and same_rows and args[0].data_ptr() == at:  # the usual case: a row is read, and then written
            inside = []
        (on_copies(_plan, inside) if inside else run)(*args)

    return guarded


def _without_residual(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*args[:_RESIDUAL], None, *args[_RESIDUAL:])


_TENSORS = (
    "Tensor x, Tensor gate_up, Tensor down, Tensor indices, Tensor shares, Tensor? norm_weight, Tensor? shared,"
    " Tensor? shared_gate"
)
_OPTIONS = "str activation, float eps, float norm_offset"
_op = register(
    f"experts({_TENSORS}, {_OPTIONS}) -> Tensor",
    check=_without_residual(check),
    plan=lambda *args: _without_residual(_without_residual(_plan)(*args)),
    reference=_without_residual(reference),
    fake=lambda x, *args: x.new_empty(x.shape),
    key_argument=1,
)
_add_op = register(
    f"experts_add({_TENSORS}, Tensor(a!) residual, {_OPTIONS}) -> ()",
    check=check,
    plan=_guarded,
    reference=reference,
    fake=lambda *args: None,
    key_argument=1,
)
