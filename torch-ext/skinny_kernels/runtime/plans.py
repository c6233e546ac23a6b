"""The cache that makes a repeated call cheap, and the switches that override what goes into it.

An op checks its arguments and chooses its launch once for each combination of shapes, strides, dtypes,
devices and alignments. The result is a plan, which holds no device memory.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

Plan = TypeVar("Plan")
_MOST_PLANS = 4096
plans: dict[Hashable, Any] = {}


def signature(tensor: Tensor | None) -> Hashable:
    """All that a plan may depend on."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15


def remember(key: Hashable, plan: Plan) -> Plan:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


@dataclass
class _Forced:
    variant: str | None = None
    pdl: bool = True


forced = _Forced()


@contextmanager
def force(*, variant: str | None = None, pdl: bool = True) -> Iterator[None]:
    """For checks and benchmarks: in the whole process, prefer a variant wherever it can run, or switch PDL off."""
    before = forced.variant, forced.pdl
    forced.variant, forced.pdl = variant, pdl
    plans.clear()
    try:
        yield
    finally:
        forced.variant, forced.pdl = before
        plans.clear()
