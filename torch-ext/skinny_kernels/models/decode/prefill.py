"""The fused layers on any number of new tokens, with PyTorch's attention. A first prompt runs from a graph."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.attention.rope import rotate_heads
from .. import hf
from . import caches, delta_states, sdpa
from .blocks import Attend, AttentionBlock, Heads, Memory
from .decoder import Decoder
from .kept import Kept
from .room import Room, plan_span, round_up

_MOST_TOKENS = 2048  # of a batch. Beyond it the host keeps up with the GPU, and a graph's temporaries would be large.
# Tokens times a key head's value heads. Our kernel takes them in turn, and transformers' code in chunks.
_MOST_DELTA_TURNS = 2048

_Angles = list[tuple[Tensor, Tensor]]
# Takes a block and its new keys and values, (B, heads, T, head_dim). Returns all that it attends to.
_Extend = Callable[[AttentionBlock, Tensor, Tensor], tuple[Tensor, Tensor]]


def covers(decoder: Decoder, cache: Any, mask: Any, batch: int, length: int) -> bool:
    """For new tokens. Blocks that borrow need only a prompt's end, which transformers exploits."""
    return (
        hf.attention_implementation(decoder.config) == "sdpa"
        and not (batch * length > _MOST_TOKENS and any(block.lends for block in decoder.attentions))
        and all(length * block.group <= _MOST_DELTA_TURNS for block in decoder.deltas)
        and all(block.suits(batch * length) for block in decoder.mixtures)
        and caches.is_dynamic(decoder, cache)
        and (delta_states.is_empty(decoder, cache) or (cache.layers and delta_states.holds(decoder, cache, batch)))
        and (
            mask is None or (type(mask) is Tensor and mask.shape == (batch, caches.length_of(decoder, cache) + length))
        )
    )


def run(decoder: Decoder, inputs: Tensor, angles: _Angles, cache: Any, mask: Tensor | None) -> Tensor:
    """The hidden states before the last norm."""
    (batch, length), mask = inputs.shape[:2], _padding(mask, decoder)
    masks = _Masks(decoder, caches.length_of(decoder, cache), length, mask)
    attend = _attend(angles, masks, lambda block, k, v: cache.update(k, v, block.layer))
    real = masks.real_rows() if decoder.deltas and length > 1 else None  # transformers takes a lone token as it is
    hidden = decoder.run(inputs, Memory(attend, partial(delta_states.states_of, cache, batch), real))
    delta_states.count(decoder, cache, length)
    return hidden


def fits_graph(decoder: Decoder, cache: Any, batch: int, length: int) -> bool:
    """A chat's later turns seldom have a form twice, so a capture would only delay their first token."""
    return (
        batch * length <= _MOST_TOKENS
        and not caches.length_of(decoder, cache)
        and delta_states.is_empty(decoder, cache)
    )


def replay(
    kept: Kept, decoder: Decoder, inputs: Tensor, angles: _Angles, cache: Any, mask: Tensor | None, more: int
) -> Tensor:
    """The last token's logits, (B, 1, V). Up to `more` steps follow.

    The prompt is padded at its end, so that like lengths share a graph. No real token sees the padding.
    """
    (batch, length), mask = inputs.shape[:2], _padding(mask, decoder)
    padded = _padded_length(batch, length)
    caches.initialise(decoder, cache, batch)
    layers = caches.attention_layers(decoder, cache)
    span, reach = plan_span(kept, layers, length, more, trim=True)
    room = Room(kept, layers, 0, range(max(padded, span.stop)), reach)  # so that the steps move nothing
    places = {block.layer: place for block, place in zip(decoder.attentions, room.places, strict=True)}
    counts = delta_states.move_into(kept, decoder, cache, batch)[1]
    states = partial(delta_states.states_of, cache, batch)
    mask = None if mask is None else room.mask(mask, torch.bool)

    def kept_copy(name: str, given: Tensor) -> Tensor:
        shape = len(given), padded, *given.shape[2:]
        copy = kept.tensor(name, shape, given.dtype, wanted=_MOST_TOKENS * 2 * given[0, 0].numel()).zero_()
        copy[:, :length] = given
        return copy

    inputs = kept_copy("prompt", inputs)
    angles = [(kept_copy(f"cos {i}", cos), kept_copy(f"sin {i}", sin)) for i, (cos, sin) in enumerate(angles)]
    count = kept.tensor("prompt length", (1,), torch.int64).fill_(length)
    hides = bool(decoder.deltas) and mask is not None and length > 1
    logits = kept.tensor("first logits", (batch, 1, decoder.head.weight.shape[0]), decoder.dtype)

    def extend(block: AttentionBlock, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        place = places[block.layer]
        place.keys[:, :, :padded], place.values[:, :, :padded] = k, v
        return k, v

    def prefill() -> None:
        masks = _Masks(decoder, 0, padded, mask)
        for state in itertools.chain(*map(states, decoder.deltas)):  # since a capture may run this twice
            state.zero_()
        memory = Memory(_attend(angles, masks, extend), states, masks.real_rows() if hides else None, count)
        logits.copy_(decoder.logits(decoder.run(inputs, memory).index_select(1, count - 1)))

    form = "prefill", inputs.shape, inputs.dtype, angles[0][0].shape, mask is not None and mask.shape, hides
    (kept.replayer(form, prefill) if kept.is_small() else prefill)()
    room.commit(length)
    if counts is not None:
        counts.add_(length)
    return logits


def _padded_length(batch: int, length: int) -> int:
    rows = batch * length
    return round_up(length, max(1, (8 if rows <= 16 else 16 if rows <= 64 else 64 if rows <= 512 else 128) // batch))


def _padding(mask: Tensor | None, decoder: Decoder) -> Tensor | None:
    """The mask as booleans, if it hides anything."""
    return None if mask is None or mask.all() else mask.to(decoder.device, torch.bool)


class _Masks:
    """What `length` tokens that follow `past` others may see of the last `count` keys. Like layers share a bias."""

    def __init__(self, decoder: Decoder, past: int, length: int, padding: Tensor | None) -> None:
        self.length, self._end, self._like, self._padding = length, past + length, decoder.embedding.weight, padding
        self._biases: dict[tuple[int | None, int], Tensor] = {}

    def real_rows(self) -> Tensor | None:
        return None if self._padding is None else self._padding[:, self._end - self.length : self._end, None]

    def is_causal(self, window: int | None, count: int) -> bool:
        return self._padding is None and (window or count) >= count

    def bias(self, window: int | None, count: int) -> Tensor:
        if (window, count) not in self._biases:
            keys = torch.arange(self._end - count, self._end, device=self._like.device)
            queries = keys[None, None, -self.length :, None]
            visible = (keys <= queries) & (keys > queries - window) if window else keys <= queries
            if self._padding is not None:
                visible = visible & self._padding[:, None, None, self._end - count : self._end]
            self._biases[window, count] = sdpa.as_bias(visible, self._like.dtype)
        return self._biases[window, count]


def _attend(angles: _Angles, masks: _Masks, extend: _Extend) -> Attend:
    lent: dict[int, tuple[Tensor, Tensor]] = {}

    def rotated(block: AttentionBlock, heads: Heads, part: int) -> Tensor:
        """q or k, as (B, heads, T, head_dim)."""
        x = heads.k if part else heads.q
        if block.rope is not None or block.head_norms:
            cos, sin = [x.new_empty(1, masks.length, 0)] * 2 if block.rope is None else angles[block.rope]
            x = rotate_heads(x, cos, sin, *(block.head_norms[part][:3] if block.head_norms else (None, 0.0, 0.0)))
        return x.transpose(1, 2)

    def states(block: AttentionBlock, heads: Heads) -> tuple[Tensor, Tensor]:
        v = heads.v
        v = torch.nn.functional.rms_norm(v, v.shape[3:], None, block.head_norms[0].eps) if block.v_norm else v
        pair = extend(block, rotated(block, heads, 1), v.transpose(1, 2))
        return lent.setdefault(block.layer, pair) if block.lends else pair

    def attend(block: AttentionBlock, heads: Heads) -> Tensor:
        keys, values = lent[block.layer] if block.borrows else states(block, heads)
        q, seen = rotated(block, heads, 0), (block.window, keys.shape[2])
        result = sdpa.causal(q, keys, values, block.scale) if masks.is_causal(*seen) else None
        if result is None:
            grouped = q.shape[1] != keys.shape[1]
            result = sdpa.attention(q, keys, values, masks.bias(*seen), scale=block.scale, enable_gqa=grouped)
        result = result.transpose(1, 2)
        return result if heads.gate is None else result * heads.gate.sigmoid()

    return attend
