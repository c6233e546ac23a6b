"""`route`: a GEMM for the logits, and then the choice among them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime import devices, layout
from ...runtime.checks import check_matches, check_number, check_rows, check_shape, check_tensor
from ...runtime.launch import launcher
from ...runtime.manifest import Variant
from ...runtime.paths import Route, recorders, take
from ...runtime.plans import Run, named
from ...runtime.register import falling_back, on_copies, register
from ..linear import linear

_NAME = "choose_experts"


def route(
    x: Tensor,
    router_weight: Tensor,
    top_k: int,
    *,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    choice_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Choose each row's `top_k` experts, without waiting for the device. The best comes first; of equals, the lowest.

    Args:
        x: (..., H).
        router_weight, bias: (E, H) of x's dtype, and (E,) as for `linear`.
        scoring: "softmax", of logits that are rounded to x's dtype; or "sigmoid", of fp32 logits.
        renormalize: whether the chosen scores are divided by their sum. That is also a softmax after the choice.
        scale: of the shares.
        choice_bias: (E,), of any floating type: is added to the scores for the choice, and not to the shares.
        groups, top_groups: the experts form equal groups, and only those in the best `top_groups` can be chosen. A
            group counts with the sum of its two best scores.
        norm_weight, eps, norm_offset: of an RMSNorm that x goes through first, as for `linear`.

    Returns:
        (indices, shares), both (..., top_k): int64 and fp32.
    """
    check_rows("x", x)
    check_tensor("router_weight", router_weight)
    check_matches("router_weight", router_weight, x, (*router_weight.shape[:1], x.shape[-1]))
    if torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (x, router_weight, norm_weight)
    ):
        x = x.clone()  # autograd keeps x, which `experts` may then overwrite as its residual
    wide = torch.promote_types(x.dtype, torch.float32) if scoring == "sigmoid" else None
    logits = linear(x, router_weight, bias, out_dtype=wide, norm_weight=norm_weight, eps=eps, norm_offset=norm_offset)
    indices, shares = choose_experts(logits, choice_bias, top_k, scoring, renormalize, scale, groups, top_groups)
    return indices, shares


class RouteCall(NamedTuple):
    logits: Tensor
    choice_bias: Tensor | None
    top_k: int
    scoring: str
    renormalize: bool
    scale: float
    groups: int
    top_groups: int

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.logits.shape[:-1], self.top_k


def _check(*args: Any) -> None:
    c = RouteCall(*args)
    check_rows("logits", c.logits)
    count = c.logits.shape[-1]
    if c.choice_bias is not None:
        check_tensor("choice_bias", c.choice_bias, c.logits.device)
        check_rows("choice_bias", c.choice_bias)
        check_shape("choice_bias", c.choice_bias, (count,))
    for name, number, most in (
        ("top_k", c.top_k, count),
        ("groups", c.groups, count),
        ("top_groups", c.top_groups, c.groups),
    ):
        if not (isinstance(number, (int, torch.SymInt)) and 1 <= number <= most):
            raise ValueError(f"{name} is {number!r}, but it must be an integer from 1 to {most}")
    if c.groups > 1 and (count % c.groups or count < 2 * c.groups):
        raise ValueError(f"groups is {c.groups}, but it must divide the {count} experts into groups of two or more")
    if c.scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring is {c.scoring!r}, but it must be 'softmax' or 'sigmoid'")
    check_number("scale", c.scale)


def _best(values: Tensor, count: int) -> Tensor:
    """`topk`, whose order among equals is not fixed."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count].contiguous()


def exact_choice(*args: Any) -> tuple[Tensor, Tensor]:
    c = RouteCall(*args)
    values = c.logits.to(torch.promote_types(c.logits.dtype, torch.float32))
    scores = values.softmax(-1) if c.scoring == "softmax" else values.sigmoid()
    if c.choice_bias is not None or c.top_groups < c.groups:
        values = scores if c.choice_bias is None else scores + c.choice_bias
    if c.top_groups < c.groups:
        grouped = values.unflatten(-1, (c.groups, values.shape[-1] // c.groups))
        best = _best(grouped.topk(2).values.sum(-1), c.top_groups)
        kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, True)
        values = torch.where(kept[..., None], grouped, -torch.inf).flatten(-2)
    shares = scores.gather(-1, indices := _best(values, c.top_k))
    if c.renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return indices, (shares * c.scale).float()


def chooser_variant(gpu: devices.Gpu, count: int) -> Variant | None:
    listed = [variant for variant in gpu.manifest.variants if variant.kernel == _NAME]
    return next((variant for variant in named(listed) or listed if count <= variant.params["experts"]), None)


def _plan(*args: Any) -> Run:
    c, device = RouteCall(*args), args[0].device
    gpu, count = devices.gpu_of(device), c.logits.shape[-1]
    variant = gpu and chooser_variant(gpu, count)
    kinds = [tensor is None or (gpu and gpu.manifest.kinds.get(tensor.dtype)) for tensor in args[:2]]
    if not (gpu and variant and all(kinds) and 0 < c.logits.numel() < 2**31):
        return falling_back("route", f"no kernel for {count} {c.logits.dtype} logits on {device}", exact_choice)
    if copies := [i for i in (0, 1) if args[i] is not None and not args[i].is_contiguous()]:
        return on_copies(_plan, copies)
    launch = launcher(
        gpu,
        variant,
        (c.logits.numel() // count, 1, 1),
        ("logits", "bias", "indices", "shares"),
        logits_kind=gpu.manifest.kinds[c.logits.dtype],
        bias_kind=0 if c.choice_bias is None else gpu.manifest.kinds[c.choice_bias.dtype],
        experts=count,
        top_k=c.top_k,
        group_size=count // c.groups,
        top_groups=c.top_groups if c.top_groups < c.groups else 0,
        softmax=c.scoring == "softmax",
        renormalize=bool(c.renormalize),
        scale=c.scale,
    )
    taken = Route("route", "kernel", variant.name)
    new_indices, new_shares = (layout.allocator(c.shape, dtype, device) for dtype in (torch.int64, torch.float32))

    def run(logits: Tensor, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
        if recorders:
            take(taken, device)
        indices, shares = new_indices(), new_shares()
        launch(logits.data_ptr(), 0 if bias is None else bias.data_ptr(), indices.data_ptr(), shares.data_ptr())
        return indices, shares

    return run


def _fake(*args: Any) -> tuple[Tensor, ...]:
    c = RouteCall(*args)
    return tuple(c.logits.new_empty(c.shape, dtype=dtype) for dtype in (torch.int64, torch.float32))


choose_experts = register(
    f"{_NAME}(Tensor logits, Tensor? choice_bias, int top_k, str scoring, bool renormalize, float scale, int groups,"
    " int top_groups) -> (Tensor, Tensor)",
    check=_check,
    plan=_plan,
    reference=exact_choice,
    fake=_fake,
)
