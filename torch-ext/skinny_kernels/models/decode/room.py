"""A `DynamicCache` in kept buffers, where a graph can append to it."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.linear.problem import ALIKE_ROWS
from . import caches
from .kept import Kept, Replays

SPAN = 256  # The steps from one multiple of this to the next share a graph.
_GRAIN = 64  # And so do the reorderings of beams.


class Place(NamedTuple):
    """A layer's slots for the positions from `first` on, and the index of the one that the next token takes."""

    keys: Tensor
    values: Tensor
    first: int
    slot: Tensor


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def span_of(length: int) -> range:
    """The positions that share a graph with the one after `length` tokens."""
    return range(start := length // SPAN * SPAN, start + SPAN)


def plan_span(kept: Kept, layers: Sequence[Any], length: int, more: int, *, trim: bool) -> tuple[range, int]:
    """For up to `more` tokens after `length`: the next room's span, and up to which position a new buffer reaches.

    With `trim` the span ends with the text, where its other slots would waste much memory.
    """
    shapes = [(states.shape, states.itemsize) for layer in layers for states in (layer.keys, layer.values)]
    spare = kept.spare_bytes // max(1, sum(batch * heads * width * size for (batch, heads, _, width), size in shapes))
    span, final = span_of(length), length + max(more, 1)
    if trim and span.stop - final > spare:
        span = range(span.start, final)
    return span, min(span_of(final - 1).stop, length + spare)


class Room:
    """Moves attention layers that have seen `length` tokens to where they can take those at the positions of `span`.

    A layer shows its new tokens after `commit`. A buffer that has to grow gets slots up to position `reach`.
    """

    def __init__(self, kept: Kept, layers: Sequence[Any], length: int, span: range, reach: int) -> None:
        self.layers, self.length, self.end, self._kept = layers, length, span.stop, kept
        windows = [caches.window_of(layer) for layer in layers]
        firsts = [max(0, span.start - window + 1) if window else 0 for window in windows]
        # The step's number, its position, and its slot in each kind of layer that has dropped some.
        origins = [length, 0, *sorted(set(firsts) - {0})]
        self.counters = kept.tensor("counters", (len(origins),), torch.int64, wanted=8)
        counters = [self.counters[i : i + 1].fill_(length - origin) for i, origin in enumerate(origins)]
        self.step, self.position = counters[:2]
        slots = dict(zip(origins[1:], counters[1:], strict=True))
        self.places = []
        for index, (layer, window, first) in enumerate(zip(layers, windows, firsts, strict=True)):
            wanted = min(reach, window - 1 + SPAN) if window else reach
            keys = self._slots((index, "keys"), layer.keys, self.end - first, wanted)
            values = self._slots((index, "values"), layer.values, self.end - first, wanted)
            self.places.append(Place(keys, values, first, slots[first]))
            if held := layer.keys.shape[2]:  # the old tensors are freed before the next layer gets its buffers
                start = length - held - first
                layer.keys, layer.values = _placed(layer.keys, keys, start), _placed(layer.values, values, start)
        self.form: Hashable = span, tuple(windows), tuple(place.keys.shape for place in self.places)
        self._shown = self._tensors()

    def _slots(self, name: Hashable, like: Tensor, count: int, wanted: int) -> Tensor:
        batch, heads, _, width = like.shape
        size = batch * heads * width
        buffer = self._kept.buffer(name, like.dtype, size * count, size * wanted)
        head = buffer.numel() // max(size, 1) * width
        return buffer.as_strided((batch, heads, count, width), (heads * head, head, width, 1))

    def mask(self, given: Tensor, dtype: torch.dtype) -> Tensor:
        """A padding mask for every position of the room, in which those still to come are ones."""
        mask = self._kept.tensor("mask", (len(given), self.end), dtype, wanted=4 * len(given) * self.end)
        mask.fill_(1)[:, : given.shape[1]] = given
        return mask

    def commit(self, count: int) -> None:
        """Show the layers their first `count` new tokens."""
        length = self.length + count
        for layer, (keys, values, first, _) in zip(self.layers, self.places, strict=True):
            caches.show(layer, keys.narrow(2, 0, length - first), values.narrow(2, 0, length - first), length)
        self._shown = self._tensors()

    def reorder(self, order: Tensor, positions: range) -> None:
        """Give each sequence the keys and values that sequence `order[i]` has at these positions, or a few more."""
        start, stop = positions.start // _GRAIN * _GRAIN, round_up(positions.stop, _GRAIN)
        rows = self._kept.tensor("order", order.shape, torch.int64).copy_(order)

        def move() -> None:
            for keys, values, first, _ in self.places:
                for slots in (keys, values):
                    part = slots[:, :, max(0, start - first) : stop - first]
                    part.copy_(part[rows])

        self._kept.replayer(("reorder", self.form, start, stop), move)()

    def is_current(self) -> bool:
        """Whether nobody has cropped, reordered or replaced the layers' tensors since they were last shown."""
        return all(map(operator.is_, self._tensors(), self._shown))

    def _tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in (layer.keys, layer.values)]


def _placed(states: Tensor, slots: Tensor, start: int) -> Tensor:
    """The states, in the slots from `start` on."""
    strides = slots.stride()
    if states.data_ptr() == slots.data_ptr() + start * strides[2] * slots.itemsize and states.stride() == strides:
        return states
    overlaps = states.untyped_storage().data_ptr() == slots.untyped_storage().data_ptr()
    return slots.narrow(2, start, states.shape[2]).copy_(states.clone() if overlaps else states)


class Stretch(NamedTuple):
    """Steps that share a graph."""

    room: Room
    steps: int
    form: Hashable
    step: Callable[[Tensor], Tensor]  # from tokens (B, 1) to logits (B, V); it counts itself in the room's counters
    states: Sequence[tuple[Any, Any, Tensor]] = ()  # the cache's other tensors: `holder[key]` is in a kept buffer
    overwrites: bool = False  # whether a step changes those, and so cannot be thrown away
    containers: Sequence[tuple[Any, Any, Any]] = ()  # where the layers have those holders
    look_ahead: Any = None  # in the fused way, from tokens (B, T) to logits (B, T, V); it counts nothing

    def replayer(self, kept: Kept, batch: int, vocabulary: int) -> Callable[[Tensor], Tensor]:
        """`step` from a graph. Its logits are fp32, and last until the next."""
        tokens = kept.tensor("tokens", (batch, 1), torch.int64)
        logits = kept.tensor("logits", (batch, vocabulary), torch.float32)
        replay = kept.replayer(("logits", self.form), lambda: logits.copy_(self.step(tokens)))

        def step(given: Tensor) -> Tensor:
            tokens.copy_(given)
            replay()
            return logits

        return step

    def logits_ahead(self, replay: Replays, tokens: Tensor, vocabulary: int) -> Tensor:
        """`look_ahead` from a graph, on kept tokens. Its logits are fp32, and last until the next."""
        logits = replay.kept.tensor("logits ahead", (*tokens.shape, vocabulary), torch.float32, ALIKE_ROWS * vocabulary)
        replay(("ahead", self.form, tokens.shape), lambda: logits.copy_(self.look_ahead(tokens)))
        return logits

    def load_states(self) -> None:
        for holder, key, buffer in self.states:
            if holder[key] is not buffer:
                holder[key] = buffer.copy_(holder[key])

    def is_current(self) -> bool:
        places = *self.states, *self.containers
        return self.room.is_current() and all(holder[key] is value for holder, key, value in places)
