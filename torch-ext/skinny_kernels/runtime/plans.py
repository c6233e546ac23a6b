"""The cache that makes a repeated call cheap, and the switches that override what goes into it.

An op checks its arguments and chooses its launch once for each combination of shapes, strides, dtypes,
devices and alignments. The result is a plan, which holds no device memory.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
