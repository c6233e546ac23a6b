"""The layers of transformers' `DynamicCache` that hold a delta-net's states, under the fused step."""

from typing import Any

import torch
from torch import Tensor

from ..stock_code import is_from_library
from .blocks import DeltaBlock
from .decoder import Decoder
from .kept import Kept

_METHODS = ("update_conv_state", "update_recurrent_state", "get_recurrent_state")  # where a version has them
_COUNT = "cumulative_length_linear"  # of tokens, on the device; older versions of transformers have none


def holds(decoder: Decoder, cache: Any, batch: int) -> bool:
    """Whether each delta-net has the states of such a batch, and a step may skip the cache's methods for them."""
    from transformers.cache_utils import LinearAttentionLayer

    dtypes, deltas = (decoder.dtype, torch.float32), decoder.deltas
    for block in deltas:
        if type(layer := cache.layers[block.layer]) is not LinearAttentionLayer or not layer.has_previous_state[0]:
            return False
        found = [state is not None and (state.shape, state.dtype, state.device) for state in _states(layer)]
        wanted = [(*form, decoder.device) for form in zip(block.state_shapes(batch), dtypes, strict=True)]
        if found != wanted or not _has_stock_methods(layer):
            return False
    return not deltas or _has_stock_methods(cache)


def is_empty(decoder: Decoder, cache: Any) -> bool:
    """Whether it has a new layer for each delta-net, whose methods a prompt may skip."""
    from transformers.cache_utils import LinearAttentionLayer

    layers = [cache.layers[block.layer] if cache.layers else None for block in decoder.deltas]
    return (not layers or _has_stock_methods(cache)) and all(
        type(layer) is LinearAttentionLayer
        and _states(layer)[0] is _states(layer)[1] is None
        and _has_stock_methods(layer)
        for layer in layers
    )


def states_of(cache: Any, batch: int, block: DeltaBlock) -> tuple[Tensor, Tensor]:
    """An empty layer gets the states of no tokens."""
    if _states(layer := cache.layers[block.layer])[0] is None:
        (inputs, state), like = block.state_shapes(batch), block.weights[0].new_empty(())
        layer.lazy_initialization(like.expand(inputs), like.new_empty(state, dtype=torch.float32))
        layer.has_previous_state[0] = True
    return _states(layer)


def _has_stock_methods(owner: Any) -> bool:
    methods = [getattr(owner, name) for name in _METHODS if hasattr(owner, name)]
    return all(is_from_library(getattr(method, "__func__", None)) for method in methods)


def _states(layer: Any) -> tuple[Any, Any]:
    return layer.conv_states[0], layer.recurrent_states[0]


def _counting(decoder: Decoder, cache: Any) -> list[dict[str, Any]]:
    return [own for block in decoder.deltas if _COUNT in (own := vars(cache.layers[block.layer]))]


def count(decoder: Decoder, cache: Any, tokens: int) -> None:
    for own in _counting(decoder, cache):
        own[_COUNT].add_(tokens)


def move_into(
    kept: Kept, decoder: Decoder, cache: Any, batch: int
) -> tuple[list[tuple[Any, Any, Tensor]], Tensor | None]:
    """Put the states in kept buffers. Returns them as a stretch lists them, and the layers' counts in one tensor."""
    moved: list[tuple[Any, Any, Tensor]] = []
    for block in decoder.deltas:
        layer, states = cache.layers[block.layer], states_of(cache, batch, block)
        for kind, holder in enumerate((layer.conv_states, layer.recurrent_states)):
            moved.append((holder, 0, kept.tensor(("delta", block.layer, kind), states[kind].shape, states[kind].dtype)))
    counts = None
    if counting := _counting(decoder, cache):
        counts = kept.tensor("delta counts", (len(counting),), torch.int64)
        moved += [(own, _COUNT, count) for own, count in zip(counting, counts, strict=True)]
    for holder, key, buffer in moved:
        holder[key] = buffer.copy_(holder[key])
    return moved, counts
