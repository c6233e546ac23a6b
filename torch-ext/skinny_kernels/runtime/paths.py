"""Which of the three paths a call takes, and the two ways users have of knowing."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

import torch


class Route(NamedTuple):
    op: str
    path: Literal["kernel", "vendor", "fallback"]
    detail: str  # the variant that ran, or the reason why none did


recorders: dict[int, Counter[Route]] = {}
_trial = ContextVar[Counter[Route] | None]("trial", default=None)


@contextmanager
def record_paths() -> Iterator[Counter[Route]]:
    """Count the calls made inside the block, in any thread, by op, path and variant or reason.

    A graph's calls are counted when it is captured, not when it is replayed.
    """
    routes: Counter[Route] = Counter()
    recorders[id(routes)] = routes
    try:
        yield routes
    finally:
        del recorders[id(routes)]


@contextmanager
def trial() -> Iterator[Counter[Route]]:
    """Calls inside the block are the package's own: they are counted here alone, and not held to strict mode."""
    token = _trial.set(routes := Counter[Route]())
    try:
        with record_paths():  # a launch is announced only while somebody listens
            yield routes
    finally:
        _trial.reset(token)


def take(route: Route, device: torch.device) -> None:
    """Announce a call, before it writes anything."""
    if (own := _trial.get()) is not None:
        own[route] += 1
        return
    if route.path == "fallback" and device.type == "cuda" and os.environ.get("SKINNY_KERNELS_STRICT") == "1":
        raise RuntimeError(f"SKINNY_KERNELS_STRICT=1, and {route.op} would fall back to PyTorch: {route.detail}")
    for routes in list(recorders.values()):
        routes[route] += 1
