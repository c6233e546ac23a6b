"""Inputs for `gated_delta_step`, and the error of a call on them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..ops.delta import exact_delta_step, gated_delta_step
from ..runtime.devices import Gpu
from ..runtime.manifest import Variant
from . import samples


def make(
    device: torch.device, dtype: str, sizes: tuple[int, ...], taps: int = 4, tokens: int | None = None
) -> list[Tensor]:
    """`sizes` is the batch, key heads, value heads to a key head, and the widths of a key and of a value."""
    batch, key_heads, group, key_dim, value_dim = sizes
    heads, generator = key_heads * group, torch.Generator(device).manual_seed(0)
    channels = 2 * key_heads * key_dim + heads * value_dim
    rows = (batch,) if tokens is None else (batch, tokens)
    shapes = [(*rows, channels), (*rows, heads * value_dim), (*rows, heads), (*rows, heads), (batch, channels, taps)]
    shapes += [(batch, heads, key_dim, value_dim), (channels, taps), (heads,), (heads,), (value_dim,)]
    tensors = [samples.random(generator, dtype, *shape) for shape in shapes]
    tensors[5] = tensors[5].float() * 1.003
    return tensors


def error(tensors: list[Tensor], length: int | None = None) -> float:
    """Of the result and of both states."""
    arguments: list[Any] = [*tensors, 1e-3]
    counted = None if length is None else torch.tensor([length], device=tensors[0].device)
    exact, history, state = exact_delta_step(*tensors, counted, arguments[-1], wide=torch.float64)
    result = gated_delta_step(*arguments, length=counted)
    errors = [samples.error(result, exact, 2.0**-13), samples.error(tensors[4], history, 0.0)]
    return max(*errors, samples.error(tensors[5], state, 2.0**-16))


def cases(gpu: Gpu, variant: Variant, device: torch.device) -> Iterator[float]:
    most = variant.params["state"]
    yield error(make(device, variant.params["dtype"], (1, 2, 2, most, most)))
    yield error(make(device, variant.params["dtype"], (2, 1, 3, most - 16, 48), tokens=3), 2)
