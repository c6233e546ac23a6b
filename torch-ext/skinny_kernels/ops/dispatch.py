"""Registers an op with torch, and routes each call to it, around it, or to its differentiable reference."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._ops import add_op_namespace_prefix, ops
from ..runtime.paths import Route, take
from . import inductor

_LIBRARY = torch.library.Library(add_op_namespace_prefix("").removesuffix("::"), "FRAGMENT")
PLAIN = (Tensor, torch.nn.Parameter)


def _is_compiling() -> bool:
    """At any stage. In torch 2.11, `torch.compiler.is_compiling` is true only in the code that Dynamo traces."""
    return TracingContext.try_get() is not None


def needs_gradient(tensors: Sequence[Any]) -> bool:
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def can_run_directly(tensors: Sequence[Any]) -> bool:
    """Whether these are ordinary tensors, and nothing (a tracer, a mode, autograd) has to see the call."""
    if _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _get_tracing_state():
        return False
    for t in tensors:
        if t is not None and (type(t) not in PLAIN or (t.requires_grad and torch.is_grad_enabled())):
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
    An op with optional in-place arguments, which must be adjacent, also gets the overload `pure`, without them:
    Inductor fails on a mutating op that is given nothing to mutate.
    """
    name, listed, result = re.split(r"\((.*)\) -> ", schema)
    parameters = listed.split(", ")
    count = listed.count("Tensor")
    optional = [i for i, parameter in enumerate(parameters) if "!)?" in parameter]
    start, stop = (optional[0], optional[-1] + 1) if optional else (0, 0)

    def differentiable(*args: Any) -> Any:
        if not _is_compiling():
            take(Route(name, "fallback", "gradients are needed"), args[0].device)
        return reference(*args)

    def define(overload: str, positions: Sequence[int]) -> Any:
        full_name = f"{name}.{overload}".removesuffix(".default")
        signature = ", ".join(parameters[i] for i in positions)
        _LIBRARY.define(f"{full_name}({signature}) -> {result}", tags=(torch.Tag.pt2_compliant_tag,))
        op = getattr(getattr(ops, name), overload)

        def completed(given: Sequence[Any]) -> Sequence[Any]:
            if len(given) == len(parameters):
                return given
            args: list[Any] = [None] * len(parameters)
            for i, value in zip(positions, given, strict=True):
                args[i] = value
            return args

        def checked_fake(*given: Any) -> Any:
            check(*completed(given))
            if _is_compiling():
                inductor.call_directly(op, completed)
            return fake(*completed(given))

        def autograd_kernel(*given: Any) -> Any:
            args = completed(given)
            if can_run_directly(args[:count]):
                return run(*args)
            if needs_gradient(args[:count]):
                check(*args)
                return differentiable(*args)
            with torch._C._AutoDispatchBelowAutograd():
                return op(*given)

        _LIBRARY.impl(full_name, lambda *given: run(*completed(given)), "CompositeExplicitAutograd")
        _LIBRARY.impl(full_name, autograd_kernel, "Autograd")
        torch.library.register_fake(add_op_namespace_prefix(full_name), checked_fake, lib=_LIBRARY)
        inductor.prepare(op, run)
        return op

    default = define("default", range(len(parameters)))
    pure = define("pure", [*range(start), *range(stop, len(parameters))]) if optional else None

    def call(*args: Any) -> Any:
        # Dynamo guards, at every call, all that it traced. So it gets the bare op, which checks and differentiates too.
        if not is_dynamo_compiling():
            if can_run_directly(args[:count]):
                return run(*args)  # the dispatcher would cost as much as the launch
            check(*args)
            if needs_gradient(args[:count]):
                return differentiable(*args)
        elif forward_ad._current_level >= 0:  # a level that Dynamo entered does not show in the autograd kernel
            check(*args)
            return reference(*args)
        if pure is not None and not [arg for arg in args[start:stop] if arg is not None]:
            return pure(*args[:start], *args[stop:])
        return default(*args)

    return call
