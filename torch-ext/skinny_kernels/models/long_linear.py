"""What `linear` computes from more rows than its kernels take, for 16-bit weights that the decoder has checked.

The host's time bounds a short prompt, and `linear` spends as much of it on finding torch's GEMM as the GEMM does.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import linear

from ..ops.linear_fused import gated
from ..ops.linear_plan import LONG
from ..ops.norm import rms_norm
from ..runtime.paths import recorders, take


def long_linear(
    x: Tensor,
    parts: Sequence[tuple[Tensor, Tensor | None]],
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    swiglu: bool = False,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """x is (rows, K), and `parts` are weights with their biases."""
    if recorders:
        for _ in parts:
            take(LONG, x.device)
    if norm_weight is not None:
        x = rms_norm(x, norm_weight, eps)
    if residual is not None:
        ((weight, bias),) = parts
        return residual.addmm_(x, weight.t()) if bias is None else residual.add_(linear(x, weight, bias))
    ys = [linear(x, *part) for part in parts]
    if swiglu:
        ys = gated(ys)
    return ys[0] if len(ys) == 1 else tuple(ys)
