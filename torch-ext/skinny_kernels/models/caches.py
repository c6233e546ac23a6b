"""transformers' `DynamicCache` under the fused step."""

from typing import Any

import torch
from torch import Tensor

from ..ops.linear_plan import MOST_ROWS
from .decoder import Decoder, Slots

NAMES = ("cache", "past_key_values")  # of the argument and of the output's field, by version


def is_dynamic(cache: Any, layers: int) -> bool:
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    return (
        type(cache) is DynamicCache
        and not cache.offloading
        and len(cache.layers) in (0, layers)
        and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
        and not any(getattr(layer, "record_past", False) for layer in cache.layers)
    )


def can_continue(decoder: Decoder, cache: Any, batch: int, mask: Any) -> bool:
    """Whether the cache holds earlier tokens of this batch, and the mask covers those and one more."""
    if not (is_dynamic(cache, len(decoder.layers)) and 0 < batch <= MOST_ROWS and cache.get_seq_length()):
        return False
    if mask is not None and not (
        type(mask) is Tensor and mask.shape == (batch, cache.get_seq_length() + 1) and mask.device == decoder.device
    ):
        return False
    wanted = (batch, decoder.cache_heads), decoder.dtype, decoder.device
    return all(
        layer.is_initialized and (layer.keys.shape[:2], layer.keys.dtype, layer.keys.device) == wanted
        for layer in cache.layers
    )


def grow_by_one(cache: Any, mask: Tensor | None, index: int, k: Tensor, v: Tensor) -> Slots:
    """The cache makes a last slot in its own way, and attention writes the finished key over it."""
    keys, values = cache.update(k[:, :, None], v[:, :, None], index)
    return Slots(keys, values, None, None if mask is None else mask[:, -keys.shape[2] :])


class Reserved:
    """The cache moved into buffers with room for `steps` tokens, so that a graph can append to it."""

    def __init__(self, cache: Any, mask: Tensor | None, steps: int) -> None:
        self.cache, self.kept = cache, [layer.keys.shape[2] for layer in cache.layers]
        # The step's number, then a position for each length that the layers have: sliding ones keep less.
        starts = [0, *set(self.kept)]
        self.counters = torch.zeros(len(starts), dtype=torch.int64, device=cache.layers[0].keys.device)
        for i, start in enumerate(starts):
            self.counters[i].fill_(start)  # a list would be copied, which waits for the GPU
        if mask is not None:
            mask = torch.nn.functional.pad(mask.bool(), (0, steps - 1), value=True)
        self.slots = []
        for layer, kept in zip(cache.layers, self.kept, strict=True):
            keys, values = _with_room(layer.keys, steps), _with_room(layer.values, steps)
            layer.keys, layer.values = keys[:, :, :kept], values[:, :, :kept]  # frees the old ones at once
            position = self.counters[starts.index(kept, 1)][None]
            self.slots.append(Slots(keys, values, position, None if mask is None else mask[:, -kept - steps :]))

    def commit(self, count: int) -> None:
        """Show the cache its first `count` new tokens."""
        for layer, kept, slots in zip(self.cache.layers, self.kept, self.slots, strict=True):
            first = 0
            if layer.is_sliding:
                first = max(0, kept + count - layer.sliding_window + 1)
                layer.cumulative_length += count
            layer.keys, layer.values = (buffer[:, :, first : kept + count] for buffer in slots[:2])


def _with_room(states: Tensor, steps: int) -> Tensor:
    batch, heads, kept, width = states.shape
    buffer = states.new_empty(batch, heads, kept + steps, width)
    buffer[:, :, :kept] = states
    return buffer
