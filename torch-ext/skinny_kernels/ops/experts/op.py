"""`experts`: up to four launches, which group the rows by expert, multiply twice, and sum."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...formats import QuantizedWeight
from ...runtime import devices, layout
from ...runtime.launch import Launch, ceil_div, launcher
from ...runtime.manifest import Variant
from ...runtime.paths import Route, recorders, take
from ...runtime.plans import Run, planned
from ...runtime.register import falling_back, on_copies, register
from ...runtime.torch_private import increment_version
from ...runtime.workspace import workspace_cap
from ..linear import Weight
from ..rows.norm import rms_norm
from .call import ExpertsCall, check, reference
from .choice import ExpertsProblem, Tiles, choose_tiles
from .stack import Stack

_RESIDUAL = ExpertsCall._fields.index("residual")
_BIASES = [ExpertsCall._fields.index(name) for name in ("gate_up_bias", "down_bias")]
_BY_ROW = [ExpertsCall._fields.index(name) for name in ("x", "indices", "shares", "shared", "shared_gate", "residual")]


def experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    indices: Tensor,
    shares: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    slope: float = 1.0,
    up_offset: float = 0.0,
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
            Either may be a `QuantizedWeight` of that shape.
        indices, shares: (..., top_k), int64 and of any floating type, as `route` gives them. An index outside the
            experts reads nothing, and gives NaN in its row unless its share is 0.
        gate_up_bias, down_bias: (E, 2 * I) and (E, H), of x's dtype.
        activation: of the gate: "silu", or "gelu" in its form with tanh.
        limit, slope, up_offset: gate is cut off at `limit`, and up at plus or minus that. SiLU becomes
            gate * sigmoid(slope * gate), and it multiplies up + up_offset. gpt-oss has 7.0, 1.702 and 1.0.
        norm_weight, eps, norm_offset: of an RMSNorm that x goes through first, as for `linear`.
        shared: (..., H): a shared expert's result, which is added; with `shared_gate`, (..., 1), times its sigmoid.
        residual: (..., H). The result is added to it in place, and it is returned.

    Returns:
        (..., H).
    """
    (first, second), forms = _flattened(gate_up, down)
    tensors = x, first[0], second[0], indices, shares, first[1], second[1], gate_up_bias, down_bias, norm_weight
    options = *forms, activation, limit, slope, up_offset, eps, norm_offset
    if residual is None:
        return _op(*tensors, shared, shared_gate, *options)
    _add_op(*tensors, shared, shared_gate, residual, *options)
    return residual


def _flattened(gate_up: Weight, down: Weight) -> tuple[list[tuple[Any, Any]], tuple[str, list[int]]]:
    """Each one's data and scales; and the op's `formats` and `sizes`."""
    tensors: list[tuple[Any, Any]] = []
    formats, sizes = [], []
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, QuantizedWeight):
            tensors.append((weight, None))
            formats.append("")
        elif len(weight.shape) != 3:
            raise ValueError(f"{name} has shape {weight.shape}, but it must be a stack; make it one with .as_stack(E)")
        else:
            tensors.append((weight.data, weight.scales))
            formats.append(weight.format)
            sizes += [*weight.shape, weight.group_size]
    return tensors, (",".join(formats), sizes)


def call_of(x: Any, gate_up: Weight, down: Weight, **given: Any) -> ExpertsCall:
    """From the arguments of `experts`."""
    ((gate_up, gate_up_scales), (down, down_scales)), (formats, sizes) = _flattened(gate_up, down)
    given |= {"gate_up_scales": gate_up_scales, "down_scales": down_scales, "formats": formats, "sizes": sizes}
    return ExpertsCall(x, gate_up, down, **{"indices": None, "shares": None, **(experts.__kwdefaults__ or {}), **given})


def has_kernels(gpu: devices.Gpu, *args: Any) -> bool:
    """Whether they can read the weights of this call where they lie."""
    c = ExpertsCall(*args)
    gate_up, down = c.stacks()
    return c.x.dtype in layout.KERNEL_DTYPES and gate_up.has_kernel(gpu, 2) and down.has_kernel(gpu, 1)


def _plan(*args: Any) -> Run:
    c, gpu = ExpertsCall(*args), devices.gpu_of(args[0].device)
    if gpu is None or not has_kernels(gpu, *c) or c.shares.dtype not in gpu.manifest.kinds:
        return falling_back(
            "experts", f"no kernel for {c.x.dtype} and weights of that layout on {c.x.device}", reference
        )
    norm = c.norm_weight
    folds = norm is not None and norm.dtype == c.x.dtype and layout.rows_aligned(norm) and c.norm_offset in (0, 1)
    sizes = math.prod(c.x.shape[:-1]), c.indices.shape[-1], *c.stacks()[1].shape
    kinds = tuple(stack.kind for stack in c.stacks())
    p = ExpertsProblem(layout.KERNEL_DTYPES[c.x.dtype], *sizes, folds, kinds)  # type: ignore[call-arg,arg-type]
    tiles = choose_tiles(gpu, p)
    fits = p.pairs <= gpu.manifest.only("group_pairs").params["pairs"]
    fits = fits and tiles.workspace_bytes(p) <= workspace_cap()
    if not p.pairs or (p.rows == 1 and not fits):
        return falling_back("experts", "a row has no experts, or needs more than the workspace cap", reference)
    usable = {i: args[i] is None or args[i].is_contiguous() for i in _BY_ROW + _BIASES}
    usable[0] = layout.rows_aligned(c.x) and c.x.is_contiguous()
    if not all(usable.values()):
        return on_copies(_plan, [i for i, ok in usable.items() if not ok], [_RESIDUAL])
    return _launching(gpu, c, p, tiles) if fits else _by_halves(c, p.rows)


def _by_halves(c: ExpertsCall, rows: int) -> Run:
    shape, adds = c.x.shape, c.residual is not None

    def run(*args: Any) -> Tensor | None:
        results = []
        for part in (slice(rows // 2), slice(rows // 2, rows)):
            some = [arg.view(rows, -1)[part] if i in _BY_ROW and arg is not None else arg for i, arg in enumerate(args)]
            results.append(planned(_plan, *some)(*some))
        return None if adds else torch.cat(results).view(shape)

    return run


def _launching(gpu: devices.Gpu, c: ExpertsCall, p: ExpertsProblem, tiles: Tiles) -> Run:
    tile, device, dtype = tiles.variant.params["block_m"], c.x.device, c.x.dtype
    jobs, folds, eps, offset = p.jobs(tile), tiles.variant.params["norm"], c.eps, c.norm_offset
    common: dict[str, Any] = {"experts": p.experts, "top_k": p.top_k}

    def gemm(variant: Variant, stack: Stack, gated: bool) -> Launch:
        n, k, kinds = stack.shape[1] >> gated, stack.shape[2], gpu.manifest.kinds
        values = {
            "n": n,
            "k": k,
            "x_stride": 2 * k,
            "gated": gated,
            "out_kind": kinds[dtype if gated else torch.float32],
        }
        values |= stack.strides() | {"bias_kind": 0 if stack.bias is None else kinds[dtype]}
        gate = {"gelu": c.activation == "gelu", "slope": c.slope, "up_offset": c.up_offset}
        gate |= {"limit": math.inf if c.limit is None else c.limit}
        norm = {"eps": eps, "offset": int(offset)} if folds else {"eps": 0.0, "offset": 0}
        pointers = "x", "norm_weight", "weight", "scales", "bias", "indices", "jobs", "out"
        grid = jobs, ceil_div(n, variant.params["block_n"] >> gated), 1
        return launcher(gpu, variant, grid, pointers, **common, **values, **gate, **norm)

    grouping = {"pairs": p.pairs, "job_count": jobs, "tile_shift": tile.bit_length() - 1}
    group = p.rows > 1 and launcher(
        gpu, gpu.manifest.only("group_pairs"), (1, 1, 1), ("indices", "jobs"), **common, **grouping
    )
    gate_up_launch, down_launch = map(gemm, tiles, c.stacks(), (True, False))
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
    route = Route("experts", "kernel", str(tiles))

    def run(*args: Any) -> Tensor | None:
        x, gate_up, down, indices, shares, *terms, norm_weight, shared, shared_gate, residual = args[: _RESIDUAL + 1]
        if norm_weight is not None and not folds:
            x, norm_weight = rms_norm(x, norm_weight, eps, offset=offset), None
        if recorders:
            take(route, device)
        workspace, out = new_workspace(), new_output() if residual is None else residual
        start, indices_at = workspace.data_ptr(), indices.data_ptr()
        table = start + jobs_at if group else 0
        if group:
            group(indices_at, table)
        first_terms, second_terms, inner = map(_address, terms[::2]), map(_address, terms[1::2]), start + inner_at
        gate_up_launch(x.data_ptr(), _address(norm_weight), gate_up.data_ptr(), *first_terms, indices_at, table, inner)
        down_launch(inner, 0, down.data_ptr(), *second_terms, indices_at, table, start)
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
    "Tensor x, Tensor gate_up, Tensor down, Tensor indices, Tensor shares, Tensor? gate_up_scales, Tensor? down_scales,"
    " Tensor? gate_up_bias, Tensor? down_bias, Tensor? norm_weight, Tensor? shared, Tensor? shared_gate"
)
_OPTIONS = (
    "str formats, SymInt[] sizes, str activation, float? limit, float slope, float up_offset, float eps,"
    " float norm_offset"
)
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
