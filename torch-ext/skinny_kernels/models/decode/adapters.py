"""LoRA adapters that are not merged, as plain tensors and numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.linear import linear
from ...ops.rows.norm import rms_norm


class Adapter(NamedTuple):
    """Adds (x @ down.T @ up.T + bias) * scale to the result of one of the linear layers that share x."""

    part: int  # which of those layers
    down: Tensor  # (rank, K), which PEFT calls A
    up: Tensor  # (N, rank), which PEFT calls B
    bias: Tensor | None
    scale: float


def add_adapters(
    results: Sequence[Tensor],
    adapters: Sequence[Adapter],
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
) -> None:
    """Adds to each part's dense result in place. x is taken through the norm, if there is one.

    The adapters' own weights are read at each call, so a replayed graph follows their training.
    """
    x = x.reshape(-1, x.shape[-1])
    if x.dtype is torch.bfloat16 or all(adapter.down.dtype is x.dtype for adapter in adapters):
        down, ups = _joined(adapters, x.dtype)
        narrow = linear(x, down, norm_weight=norm_weight, eps=eps, norm_offset=offset).split(
            [up.shape[1] for up in ups], 1
        )
        for (part, _, _, _, scale), low, up in zip(adapters, narrow, ups, strict=True):
            results[part].view(-1, len(up)).addmm_(low, up.t(), alpha=scale)
    else:  # fp16 may lack the range for an adapter that was trained in a wider type
        x = (x if norm_weight is None else rms_norm(x, norm_weight, eps, offset=offset)).float()
        for part, down, up, _, scale in adapters:
            results[part].view(-1, len(up)).add_(x @ down.t().float() @ up.t().float(), alpha=scale)
    for part, _, _, bias, scale in adapters:
        if bias is not None:
            results[part].add_(bias, alpha=scale)


def _joined(adapters: Sequence[Adapter], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """Every `down` as one weight, and each `up`, in `dtype`. It takes two launches at most, however many there are."""
    downs, ups = [adapter.down for adapter in adapters], [adapter.up for adapter in adapters]
    if len(adapters) == 1:
        return downs[0].to(dtype), [ups[0].to(dtype)]
    if all(down.dtype is dtype for down in downs):
        return torch.cat(downs), ups
    flat = torch.cat([weight.flatten() for weight in (*downs, *ups)]).to(dtype)
    down, *rest = flat.split([sum(down.numel() for down in downs), *(up.numel() for up in ups)])
    return down.view(-1, downs[0].shape[1]), [each.view(up.shape) for each, up in zip(rest, ups, strict=True)]
