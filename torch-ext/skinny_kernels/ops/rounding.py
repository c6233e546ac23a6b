"""Chooses each group's scale and zero point from the weights alone."""

import torch
from torch import Tensor

from .packing import round_scale, round_zero


def fit_groups(groups: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """For finite fp32 (..., group size): the integers, and the scale and zero point (..., 1), as a word holds them."""
    top = 2**bits - 1
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scale = round_scale((high / top - low / top).clamp(min=torch.finfo(torch.float32).tiny))
    zero = round_zero(-low / scale)
    return (groups / scale + zero).round().clamp(0, top), scale, zero
