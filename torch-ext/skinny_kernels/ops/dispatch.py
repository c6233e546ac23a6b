"""Registers an op with torch, and routes each call to it, around it, or to its differentiable reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._ops import add_op_namespace_prefix, ops
from ..runtime.paths import Route, take

_LIBRARY = torch.library.Library(add_op_namespace_prefix("").removesuffix("::"), "FRAGMENT")
_PLAIN = (Tensor, torch.nn.Parameter)


def _needs_gradient(tensors: tuple[Any, ...]) -> bool:
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _can_run_directly(tensors: tuple[Any, ...]) -> bool:
    """Whether these are ordinary tensors, and nothing (a tracer, a mode, autograd) has to see the call."""
    if _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _get_tracing_state():
        return False
    for t in tensors:
        if t is not None and (type(t) not in _PLAIN or (t.requires_grad and torch.is_grad_enabled())):
            return False
    return forward_ad._current_level < 0


def register(
    schema: str,
    *,
    check: Callable[..., None],
    run: Callable[..., Any],
    reference: Callable[..., Any],
    fake: Callable[..., Any],
) -> Callable[..., Any]:
    """Define an op whose tensor arguments come first, and return the fastest correct way to call it.

    All four functions take the op's arguments. `run` does the work on real tensors, and checks them itself.
    """
    name = schema.partition("(")[0]
    count = schema.partition("->")[0].count("Tensor")
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(ops, name).default

    def differentiable(*args: Any) -> Any:
        if not is_dynamo_compiling():
            take(Route(name, "fallback", "gradients are needed"), args[0].device)
        return reference(*args)

    def checked_fake(*args: Any) -> Any:
        check(*args)
        return fake(*args)

    def autograd_kernel(*args: Any) -> Any:
        if _needs_gradient(args[:count]):
            check(*args)
            return differentiable(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    def call(*args: Any) -> Any:
        if not is_dynamo_compiling() and _can_run_directly(args[:count]):
            return run(*args)  # the dispatcher would cost as much as the launch
        check(*args)
        return differentiable(*args) if _needs_gradient(args[:count]) else op(*args)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd_kernel, "Autograd")
    torch.library.register_fake(add_op_namespace_prefix(name), checked_fake, lib=_LIBRARY)
    return call
