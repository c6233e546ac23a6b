"""transformers' `DynamicCache` under the fused step."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..stock_code import is_from_library
from .blocks import AttentionBlock, CacheSlots
from .decoder import Decoder

NAMES = ("cache", "past_key_values", "cache_params")  # of the argument, by version of transformers and by model
SPARE = 32  # slots that a step leaves free when it has to move the cache
_ROOM = "_skinny_room"  # on the keys that a step has left in a layer


def cache_of(arguments: Mapping[str, Any]) -> tuple[str, Any]:
    """The name and the value of the cache among a call's arguments."""
    return next(((name, arguments[name]) for name in NAMES if name in arguments), ("", None))


def is_dynamic(decoder: Decoder, cache: Any) -> bool:
    """Whether it is a plain `DynamicCache`, whose attention layers' `update` a step may skip."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    classes = DynamicLayer, DynamicSlidingWindowLayer
    return (
        type(cache) is DynamicCache
        and not cache.offloading
        and not 0 < len(cache.layers) <= decoder.last_layer
        and all(is_from_library(cls.update) for cls in (DynamicCache, *classes))
        and "update" not in vars(cache)
        # With a window of 1, transformers' slice keeps everything.
        and all(
            type(layer) in classes and "update" not in vars(layer) and window_of(layer) != 1
            for layer in attention_layers(decoder, cache)
        )
        and not any(getattr(layer, "record_past", False) for layer in cache.layers)
    )


def attention_layers(decoder: Decoder, cache: Any) -> list[Any]:
    return [cache.layers[block.layer] for block in decoder.attentions] if cache.layers else []


def length_of(decoder: Decoder, cache: Any) -> int:
    """How many tokens it has seen. A delta-net's layer would count them on the device."""
    return cache.get_seq_length(next(block.layer for block in decoder.blocks if type(block) is AttentionBlock))


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


def is_whole(layer: Any, length: int) -> bool:
    """Whether it holds what it should of that many tokens."""
    return layer.get_seq_length() == length and layer.keys.shape[2] == min(length, (window_of(layer) or length + 1) - 1)


def holds(decoder: Decoder, cache: Any, batch: int) -> bool:
    """Whether the cache holds earlier tokens of such a batch."""
    attentions, wanted = decoder.attentions, (decoder.dtype, decoder.device)
    return (
        is_dynamic(decoder, cache)
        and (length := length_of(decoder, cache)) > 0
        and all(
            is_whole(layer, length)
            and (layer.keys.shape[:2], layer.keys.dtype, layer.keys.device) == ((batch, block.kv_heads), *wanted)
            for layer, block in zip(attention_layers(decoder, cache), attentions, strict=True)
        )
    )


def is_step_mask(mask: Any, batch: int, length: int, device: torch.device) -> bool:
    """Whether it is absent, or covers `length` tokens."""
    return mask is None or (type(mask) is Tensor and mask.shape == (batch, length) and mask.device == device)


def initialise(decoder: Decoder, cache: Any, batch: int) -> None:
    """Give an empty cache the layers and shapes that a prompt would."""
    empty = functools.cache(lambda heads, width: decoder.embedding.weight.new_empty(batch, heads, 0, width))
    for block in decoder.attentions:
        if len(cache.layers) == block.layer:
            cache.layers.append(cache.layer_class_to_replicate())
        layer, states = cache.layers[block.layer], empty(block.kv_heads, block.head_dim)
        layer.lazy_initialization(states, states)
        layer.keys = layer.values = states


def grow(cache: Any, mask: Tensor | None, count: int, index: int) -> CacheSlots:
    """Give a layer `count` last slots for attention to fill, which seldom needs a copy.

    Only the very tensors that the last step left may grow in place, and only once. So a slot is never written twice,
    and a cache that was cropped, reordered, or shares its tensors with another, is moved.
    """
    layer = cache.layers[index]
    keys, values, inference = layer.keys, layer.values, torch.is_inference_mode_enabled()
    spare, partner, form = keys.__dict__.pop(_ROOM, (0, None, None))
    if not (spare >= count and partner is values and form == (keys.stride(), inference)):
        keys, values, spare = _moved(keys, SPARE + count), _moved(values, SPARE + count), SPARE + count
    keys, values = _longer(keys, values, count)
    show(layer, keys, values, layer.get_seq_length() + count)
    layer.keys.__dict__[_ROOM] = spare - count, layer.values, (keys.stride(), inference)
    if mask is not None and mask.shape[1] != keys.shape[2]:
        mask = mask[:, -keys.shape[2] :]
    return CacheSlots(keys, values, None, mask, None)  # it has slid already, and slides again after the call


def _moved(states: Tensor, room: int) -> Tensor:
    """A copy, with `room` free slots after each head's last."""
    batch, heads, kept, width = states.shape
    return states.new_empty(batch, heads, kept + room, width).narrow(2, 0, kept).copy_(states)


def _longer(keys: Tensor, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Views that take in `count` of those free slots."""
    (batch, heads, kept, width), strides = keys.shape, keys.stride()
    shape = batch, heads, kept + count, width
    return keys.as_strided(shape, strides), values.as_strided(shape, strides)


def show(layer: Any, keys: Tensor, values: Tensor, length: int) -> None:
    """Leave the layer as its own `update` would, given all its states, after `length` tokens in all."""
    if layer.is_sliding:
        layer.cumulative_length = length
        if (first := keys.shape[2] - layer.sliding_window + 1) > 0:
            keys, values = keys[:, :, first:], values[:, :, first:]
    layer.keys, layer.values = keys, values
