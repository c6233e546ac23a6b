"""transformers' `StaticCache`. Steps run on a `DynamicCache`, and a caller who sees the static one gets it filled."""

from typing import Any

import torch

from . import caches


def is_static(cache: Any) -> bool:
    from transformers import StaticCache

    return type(getattr(cache, "self_attention_cache", cache)) is StaticCache


def _layers(cache: Any) -> list[Any]:
    """Without those that only keep a place, for a block that borrows another's keys and values."""
    return [layer for layer in cache.layers if type(layer).__name__ != "DummyLayer"]


def has_window_of_one(cache: Any) -> bool:
    layers = getattr(cache, "self_attention_cache", cache).layers
    return any(getattr(layer, "is_sliding", False) and layer.max_cache_len == 1 for layer in layers)


def can_fill(cache: Any, length: int) -> bool:
    """Whether it holds only keys and values, and has slots for `length` tokens."""
    from transformers import StaticCache
    from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

    return type(cache) is StaticCache and all(
        type(layer) is StaticSlidingWindowLayer or (type(layer) is StaticLayer and length <= layer.max_cache_len)
        for layer in _layers(cache)
    )


def to_dynamic(cache: Any, config: Any) -> Any:
    from transformers import DynamicCache, EncoderDecoderCache

    dynamic = DynamicCache(config=config.get_text_config(decoder=True))
    if type(cache) is EncoderDecoderCache:
        return EncoderDecoderCache(dynamic, DynamicCache(config=config.get_text_config(decoder=True)))
    for source, layer in zip(_layers(cache), _layers(dynamic), strict=True):
        if getattr(source, "is_initialized", False) and (length := int(source.get_seq_length())):
            layer.lazy_initialization(source.keys, source.values)
            caches.show(layer, source.keys[:, :, :length], source.values[:, :, :length], length)
    return dynamic


def fill(cache: Any, dynamic: Any) -> Any:
    """Make the static cache hold what the dynamic one does, and return it."""
    for layer, source in zip(_layers(cache), _layers(dynamic), strict=True):
        if length := source.get_seq_length():
            dropped = (0, 0, length - source.keys.shape[2], 0)  # no later step attends to those
            keys, values = (torch.nn.functional.pad(states, dropped) for states in (source.keys, source.values))
            layer.reset()
            layer.update(keys, values)
            source.keys = source.values = None
    return cache
