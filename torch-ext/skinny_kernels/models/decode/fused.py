"""The `fused` way: a model's calls answered from its blocks, where they give what transformers' `forward` would."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ...ops.linear.problem import ALIKE_ROWS
from .. import hf
from . import caches, delta_states, media, prefill, sdpa, trees
from .blocks import CacheSlots, Memory, attend_in_step
from .decoder import Decoder
from .fingerprint import describe
from .kept import Kept
from .room import SPAN, Room, Stretch, plan_span

_UNDERSTOOD = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep", *caches.NAMES}
_SWITCHES = ("use_cache", "return_dict")


def understands(config: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether a call has a cache, no argument that the blocks would ignore, and asks for no more than they make."""
    for name, value in arguments.items():
        idle = value is None or (value is False and name.startswith("output_"))
        if not (idle or name in _UNDERSTOOD or name in _SWITCHES):
            return False
    keep = arguments.get("logits_to_keep", 0)
    return (
        sum(name in arguments for name in caches.NAMES) == 1
        and caches.cache_of(arguments)[1] is not None
        and all(getattr(config, name, 0) if arguments.get(name) is None else arguments[name] for name in _SWITCHES)
        and not (config.output_attentions or config.output_hidden_states or torch.is_grad_enabled())
        and not vars(config).get("output_router_logits")
        and type(keep) is int
        and keep >= 0
    )


class FusedWay:
    """It lasts for one call of the model, or of `generate`."""

    safe_length = math.inf

    def __init__(self, decoder: Decoder, forward: Callable[..., Any], cache_name: str, output: Any) -> None:
        self.decoder, self.device = decoder, decoder.device
        self._forward, self.cache_name, self._output = forward, cache_name, output

    @cached_property
    def _fingerprint(self) -> object:
        return describe(self.decoder.replayed)

    def call(self, arguments: dict[str, Any], kept: Kept | None = None, more: int = 0) -> Any:
        """The model's output. In `generate`, which has `kept`, up to `more` steps follow."""
        if (inputs := self._inputs(arguments)) is None:
            return self._own_call(arguments, kept)
        decoder, cache, mask = self.decoder, caches.cache_of(arguments)[1], arguments.get("attention_mask")
        (batch, length), keep = inputs.shape[:2], arguments.get("logits_to_keep", 0)
        # A step's token always sees itself, so one that is padding goes the way of a prompt.
        stepping = self._is_step(inputs, cache, mask) and (mask is None or bool(mask[:, -length:].all()))
        if not (stepping or prefill.covers(decoder, cache, mask, batch, length)):
            return self._own_call(arguments, kept)
        angles = decoder.angles(self._positions(arguments, cache, length))
        if stepping:
            attend = attend_in_step(angles, partial(caches.grow, cache, None if mask is None else mask.bool(), length))
            hidden = decoder.run(inputs, Memory(attend, partial(delta_states.states_of, cache, batch)))
            logits = decoder.logits(hidden[:, -keep:] if 0 < keep < length else hidden)
            delta_states.count(decoder, cache, length)
        elif kept is not None and keep == 1 and prefill.fits_graph(decoder, cache, batch, length):
            kept.serve(self._fingerprint)
            logits = prefill.replay(kept, decoder, inputs, angles, cache, mask, more)
        else:
            logits = decoder.logits(prefill.run(decoder, inputs, angles, cache, mask)[:, -keep:])
        return self._output(logits=logits, **{self.cache_name: cache})

    def stretch(self, arguments: dict[str, Any], kept: Kept, most: int) -> Stretch | None:
        """Up to `most` steps, of which the first has these arguments; None if it cannot be replayed."""
        decoder, cache, mask = self.decoder, caches.cache_of(arguments)[1], arguments.get("attention_mask")
        inputs = self._inputs(arguments)
        if inputs is None or inputs.shape[1:] != (1,) or not self._is_step(inputs, cache, mask):
            return None
        length, positions = caches.length_of(decoder, cache), self._positions(arguments, cache, 1)
        layers = caches.attention_layers(decoder, cache)
        span, reach = plan_span(kept, layers, length, most, trim=True)
        if not (steps := self._steps_alike(length, positions, min(most, span.stop - length))):
            return None
        kept.serve(self._fingerprint)
        room = Room(kept, layers, length, span, reach)
        places = {block.layer: each for block, *each in zip(decoder.attentions, layers, room.places, strict=True)}
        moved, counts = delta_states.move_into(kept, decoder, cache, len(inputs))
        states = partial(delta_states.states_of, cache, len(inputs))
        pairs = decoder.angles(positions + torch.arange(steps, device=self.device))
        parts = [part.transpose(0, 1) for pair in pairs for part in pair]
        widths = [part.shape[2] for part in parts]
        angles = kept.tensor("angles", (SPAN + ALIKE_ROWS, parts[0].shape[1], sum(widths)), parts[0].dtype)
        torch.cat(parts, 2, out=angles[:steps])
        mask = None if mask is None else room.mask(mask, torch.bool)

        def slots(index: int) -> CacheSlots:
            layer, (keys, values, first, slot) = places[index]
            return CacheSlots(keys, values, slot, None if mask is None else mask[:, first:], caches.window_of(layer))

        def look_ahead(tokens: Tensor) -> Tensor:
            runs = angles.unfold(0, tokens.shape[1], 1).movedim(3, 1)  # for each step, those of its tokens
            now = runs.index_select(0, room.step)[0].transpose(0, 1).split(widths, 2)
            attend = attend_in_step(list(zip(now[::2], now[1::2], strict=True)), slots)
            return decoder.logits(decoder.run(tokens, Memory(attend, states)))

        def step(tokens: Tensor) -> Tensor:
            logits = look_ahead(tokens)
            room.counters.add_(1)
            if counts is not None:
                counts.add_(1)
            return logits[:, 0]

        form = room.form, angles.shape, tuple(widths), mask is None
        return Stretch(room, steps, form, step, moved, bool(moved), trees.containers(cache), look_ahead)

    def _own_call(self, arguments: dict[str, Any], kept: Kept | None) -> Any:
        steers = kept is not None and hf.attention_implementation(self.decoder.config) == "sdpa"
        with sdpa.steered(caches.cache_of(arguments)[1] if steers else None):
            return self._forward(**arguments)

    def _inputs(self, arguments: Mapping[str, Any]) -> Tensor | None:
        """The tokens or their embeddings, if the call is one that the blocks can answer."""
        if marks := self.decoder.marks:
            # Without positions, M-RoPE's wrappers find them from what they have kept of their last prompt.
            if media.has_media(arguments, marks) or (self.decoder.rope.axes and arguments.get("position_ids") is None):
                return None
            arguments = media.without_media(arguments)
        tokens, embeddings, positions = map(arguments.get, ("input_ids", "inputs_embeds", "position_ids"))
        inputs = embeddings if tokens is None else tokens
        usable = (
            understands(self.decoder.config, arguments)
            and caches.cache_of(arguments)[0] in (self.cache_name, "past_key_values")
            and (tokens is None or embeddings is None)
            and type(inputs) is Tensor
            and (inputs.dim(), inputs.device) == (2 + (tokens is None), self.device)
            and inputs.numel()
            and (tokens is not None or (inputs.dtype == self.decoder.dtype and self.decoder.layer_inputs is None))
            and (positions is None or self.decoder.rope.takes(positions, *inputs.shape[:2]))
        )
        return inputs if usable else None

    def _is_step(self, inputs: Tensor, cache: Any, mask: Any) -> bool:
        """Whether `decode_attention` suits these tokens. Each reads the cache, so many go the way of a prompt."""
        decoder, (batch, length) = self.decoder, inputs.shape[:2]
        return (
            (length == 1 or batch * length <= ALIKE_ROWS)
            and caches.holds(decoder, cache, batch)
            and delta_states.holds(decoder, cache, batch)
            and caches.is_step_mask(mask, batch, caches.length_of(decoder, cache) + length, self.device)
        )

    def _positions(self, arguments: Mapping[str, Any], cache: Any, count: int) -> Tensor:
        if (positions := arguments.get("position_ids")) is not None:
            return positions
        return torch.arange(seen := caches.length_of(self.decoder, cache), seen + count, device=self.device)[None]

    def _steps_alike(self, length: int, positions: Tensor, steps: int) -> int:
        """How many of these steps share a cache and RoPE's frequencies."""
        decoder, positions = self.decoder, self.decoder.rope.seen(positions)
        if decoder.refills_at is not None and (left := decoder.refills_at - length) >= 0:
            steps = min(steps, left)
        for kind, parameters in decoder.rope.scalings():
            if "dynamic" in kind:  # past this length, every step has frequencies of its own
                steps = min(steps, max(0, decoder.rope.module.original_max_seq_len - int(positions.max())))
            elif kind == "longrope":  # past this length, it has a second set
                left = parameters["original_max_position_embeddings"] - int(positions.max())
                steps = min(steps, left) if left > 0 else steps
        return steps
