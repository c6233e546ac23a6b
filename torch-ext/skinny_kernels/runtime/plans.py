"""The cache that makes a repeated call cheap, and the switches that override what goes into it.

An op checks its arguments and chooses its launch once for each combination of shapes, strides, dtypes,
devices and alignments. The result is a plan: a function of those arguments, which holds no device memory.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

Run = Callable[..., Any]
_MOST_PLANS = 8192
plans: dict[Hashable, Any] = {}


def _form(argument: Any) -> Hashable:
    """All that a plan may depend on."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.device, argument.data_ptr() & 15
    return tuple(argument) if type(argument) is list else argument


def remember(key: Hashable, value: Any) -> Any:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = value
    return value


def planned(plan: Callable[..., Run], *args: Any) -> Run:
    """`plan(*args)`, or what that gave for arguments of the same form."""
    key = (plan, *map(_form, args))
    return plans.get(key) or remember(key, plan(*args))


@dataclass
class Overrides:
    variant: str | None = None  # taken wherever it can run
    block_rows: int | None = None  # with that variant
    pdl: bool = True
    vendor: bool = True  # whether torch's GEMM may take calls that it is faster at
    tuned: bool = True  # whether the tuning file is used


forced = Overrides()


@contextmanager
def force(**overrides: Any) -> Iterator[None]:
    """For checks, tuning and benchmarks: set fields of `Overrides`, in the whole process."""
    before = replace(forced)
    vars(forced).update(vars(replace(forced, **overrides)))
    plans.clear()
    try:
        yield
    finally:
        vars(forced).update(vars(before))
        plans.clear()
