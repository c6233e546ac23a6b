"""Who guesses the next tokens. A wrong guess costs time, and changes no result."""

import itertools
import sys
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ...ops.linear.problem import ALIKE_ROWS
from . import caches
from .fused import FusedWay
from .kept import Kept, Replays
from .room import Room, Stretch
from .step_cost import StepCost

_CONTEXT = 8  # of the last tokens, that a lookup compares
_LEAST_REPEAT = 2  # tokens that must have occurred before, for a lookup to be worth a step
_ASSISTANTS_GRACE, _ASSISTANTS_WAIT = 3, 16  # the debt at which it pauses, and for about how many tokens


class Text:
    """The sequences on the device, by position. The last token, which the cache lacks, is at the room's position."""

    def __init__(self, kept: Kept, room: Room, sequences: Tensor, position: int, vocabulary: int) -> None:
        shape = len(sequences), _CONTEXT - 1 + room.end + ALIKE_ROWS
        self.room, self.vocabulary, self.replay = room, vocabulary, Replays(kept)
        self._padded = kept.tensor("text", shape, torch.int64, wanted=4 * shape[0] * shape[1]).zero_()
        self.tokens = self._padded[:, _CONTEXT - 1 :]
        known = sequences[:, -1 - position :]  # a prompt of embeddings has no tokens, and an image's may be no index
        self.tokens[:, position + 1 - known.shape[1] : position + 1] = known.clamp(0, vocabulary - 1)

    def contexts(self) -> Tensor:
        """The tokens that end at each position, (B, positions, _CONTEXT)."""
        return self._padded.unfold(1, _CONTEXT, 1)

    def extend(self, tokens: Tensor, count: Tensor | int) -> None:
        """Add the first `count` of the tokens, (B, T), and move the room's counters on."""
        places = self.room.position + torch.arange(1, 1 + tokens.shape[1], device=tokens.device)
        self.tokens.index_copy_(1, places, tokens)
        self.room.counters.add_(count)


class Drafter(ABC):
    """It lasts for one call of `generate`."""

    @abstractmethod
    def hear(self, tokens: list[int]) -> None:
        """Each sequence's new token, once the host has it."""

    @abstractmethod
    def is_promising(self, debt: float) -> bool:
        """Whether to draft, although drafts have lately lost the time of `debt` plain steps."""

    @abstractmethod
    def propose(self, text: Text, tokens: Tensor) -> None:
        """Queue the work that fills `tokens`, (B, T), with the last token and T - 1 drafts."""

    def begin(self, sequences: Tensor, count: int, steps: int) -> bool:
        """Whether it can draft up to `steps` tokens in a row, in a room that has taken `count`."""
        return True

    def note(self, count: int) -> None:  # noqa: B027
        """A step of its drafts has added that many tokens."""

    def cost(self, width: int) -> float:
        """Of proposing that many tokens, as `StepCost` counts."""
        return 0


class Lookup(Drafter):
    """Proposes what followed the last tokens where they were last seen."""

    def __init__(self, prompts: Tensor) -> None:
        self._heard = [_as_string(prompt) for prompt in prompts.tolist()]

    def hear(self, tokens: list[int]) -> None:
        self._heard = [heard + new for heard, new in zip(self._heard, _as_string(tokens), strict=True)]

    def is_promising(self, debt: float) -> bool:
        """Each step of debt doubles the repeat that it waits for, so no text can lose more than a few steps."""
        repeat = int(_LEAST_REPEAT * 2**debt)
        return all(heard.rfind(heard[-repeat:], 0, -1) >= 0 for heard in self._heard)

    def propose(self, text: Text, tokens: Tensor) -> None:
        text.replay(("lookup", text.tokens.shape, tokens.shape), lambda: look_up(text, tokens))


def _as_string(tokens: list[int]) -> str:
    """Python searches strings quickly."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


def look_up(text: Text, tokens: Tensor) -> None:
    """The longest match wins, and then the latest. What it copies repeats once it reaches the text's end."""
    contexts, position = text.contexts(), text.room.position
    ramp = torch.arange(-1, contexts.shape[1], device=tokens.device)
    places = ramp[1:]
    scores = ((contexts == contexts.index_select(1, position)) * (len(places) << places[:_CONTEXT])).sum(2)
    after = torch.where(places < position, scores + places, -1).argmax(1, keepdim=True) + 1
    torch.gather(text.tokens, 1, after + ramp[: tokens.shape[1]] % (position + 1 - after), out=tokens)


class Assistant(Drafter):
    """Proposes a smaller model's greedy tokens, from graphs and a cache of its own."""

    def __init__(self, way: FusedWay, kept: Kept) -> None:
        from transformers import DynamicCache

        self._way, self._kept, self._cache = way, kept, DynamicCache(config=way.decoder.config)
        self._stretch: Stretch | None = None
        self._made = self._waited = 0  # tokens since `begin`, and since its last drafts
        self._origin: Tensor  # its room's counters, less the other room's step

    def hear(self, tokens: list[int]) -> None:
        self._waited += 1

    def is_promising(self, debt: float) -> bool:
        return self._waited >= _ASSISTANTS_WAIT * (2 ** (debt - _ASSISTANTS_GRACE) - 1)

    def note(self, count: int) -> None:
        self._made, self._waited = self._made + count, 0

    def cost(self, width: int) -> float:
        decoder = self._way.decoder
        return width * StepCost(decoder, self._kept, caches.attention_layers(decoder, self._cache))(1)

    def begin(self, sequences: Tensor, count: int, steps: int) -> bool:
        way, kept = self._way, self._kept
        if self._stretch is not None:
            self._stretch.room.commit(min(self._made, self._stretch.steps))
        self._stretch, self._made, self._replay = None, 0, Replays(kept)
        new = sequences[:, caches.length_of(way.decoder, self._cache) :].clamp(0, len(way.decoder.embedding.weight) - 1)
        if new.shape[1] > 1:
            way.call(self._arguments(new[:, :-1]), kept, steps)
        self._stretch = way.stretch(self._arguments(new[:, -1:]), kept, steps)
        if self._stretch is not None:
            self._origin = self._stretch.room.counters - count
        return self._stretch is not None

    def _arguments(self, tokens: Tensor) -> dict[str, Any]:
        options = {"use_cache": True, "return_dict": True, "logits_to_keep": 1}
        return {"input_ids": tokens, self._way.cache_name: self._cache, **options}

    def propose(self, text: Text, tokens: Tensor) -> None:
        stretch = self._stretch
        assert stretch is not None
        own = self._kept.tensor("drafts", (ALIKE_ROWS + 1, len(tokens), 1), torch.int64)[: tokens.shape[1] + 1]

        def draft() -> None:  # its last step only fills the cache, in case every draft is right
            for token, following in itertools.pairwise(own):
                torch.argmax(stretch.step(token)[:, : text.vocabulary], 1, keepdim=True, out=following)

        torch.add(self._origin, text.room.step, out=stretch.room.counters)
        tokens[:, :1] = text.tokens.index_select(1, text.room.position)
        torch.clamp(tokens[:, :1], max=len(self._way.decoder.embedding.weight) - 1, out=own[0])
        self._replay(("drafts", stretch.form, own.shape, text.vocabulary), draft)
        tokens[:, 1:] = own[1:-1, :, 0].T
