"""`linear` on weights that stay as they are, so that a call reads only the form of x. The host bounds an eager step."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from ..runtime.plans import signature
from .dispatch import can_run_directly
from .gemm_add import run_residual
from .linear_fused import run_fused


@functools.cache
def _token(*forms: Hashable) -> object:
    """Quick to hash, and shared by layers of one form."""
    return object()


def bind(
    general: Callable[..., Any],
    parts: Sequence[tuple[Tensor, Tensor | None]],
    gain: Tensor | None,
    eps: float,
    static: bool,
) -> Callable[..., Any]:
    """A quicker `general`, which is `linear` with these 16-bit weights and biases, and this norm before it.

    It takes `swiglu`; or `residual`, for one weight and no norm. Bind again if a tensor's shape, strides, type or
    address changes.
    """
    weights, biases = zip(*parts, *[(None, None)] * (3 - len(parts)), strict=True)
    tensors: Any = gain, *weights, *biases, None, None, None
    given = [tensor for tensor in tensors if tensor is not None]
    token = _token(*map(signature, tensors), eps, static)

    def call(x: Tensor, swiglu: bool = False, residual: Tensor | None = None) -> Any:
        if not can_run_directly((x, *given)):
            return general(x, swiglu=swiglu, residual=residual)
        key = token, signature(x), swiglu, residual is not None and signature(residual)
        if residual is not None:
            run_residual(x, parts[0][0], residual, parts[0][1], None, None, static, None, key=key)
            return residual
        ys = run_fused(x, *tensors, eps, swiglu, static, key=key)
        return ys[0] if len(ys) == 1 else tuple(ys)

    return call
