"""Steps that check drafted tokens: when to take one, how wide it is, and whether it has a plain step's bits."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...ops.linear.problem import ALIKE_ROWS
from ...runtime import paths
from .blocks import Projection
from .decoder import Decoder
from .drafters import Drafter, Text
from .kept import Kept
from .room import Stretch
from .step_cost import StepCost

_WIDTHS = (2, 4, ALIKE_ROWS)  # tokens in a step: the last one, and drafts
_MOST_CREDIT = 3  # in plain steps
_MEMORY = 0.8  # the weight that the earlier steps keep in the rate of right drafts
_WIDER = 0.02  # a bonus for each token, since each width that is used needs a capture


class Pace:
    """What drafts have lately gained. Times are in plain steps."""

    def __init__(self) -> None:
        self.debt = 0.0  # the time that they have lost; below 0 while they pay
        self._right, self._wrong = 3.0, 1.0

    def best_width(self, costs: dict[int, float]) -> int:
        rate = self._right / (self._right + self._wrong)
        return max(costs, key=lambda width: sum(rate**i for i in range(width)) * (1 + _WIDER * width) / costs[width])

    def note(self, width: int, count: int, cost: float) -> None:
        self.debt = max(-_MOST_CREDIT, self.debt + cost - count)
        self._right, self._wrong = _MEMORY * self._right + count - 1, _MEMORY * self._wrong + (count < width)


def may_be_exact(decoder: Decoder) -> bool:
    """Experts and adapters order their sums by the number of rows."""
    parts = decoder.head, *(part for block in decoder.blocks for part in block)
    return not (decoder.mixtures or any(type(part) is Projection and part.adapters for part in parts))


class Speculation:
    """For one call of `generate`. In a stretch, `begin` starts each run of steps with drafts.

    Unless the caller has `asked` for drafts, there are none where they could change a bit.
    """

    stretch: Stretch
    text: Text
    count: int  # of the stretch's tokens that the host knows of

    def __init__(
        self,
        decoder: Decoder,
        kept: Kept,
        drafter: Drafter,
        most_tokens: int,
        asked: bool,
        watcher: Callable[[], Callable[[], bool]],
    ) -> None:
        """`watcher` returns a test of whether the caller's code has changed the model since."""
        self.kept, self.drafter, self.watcher = kept, drafter, watcher
        self._decoder, self._asked, self._pace = decoder, asked, Pace()
        self._widths = sorted({min(width, most_tokens) for width in _WIDTHS})
        self._costs: dict[int, float] = {}
        self._is_possible = True

    @property
    def left(self) -> int:
        return self.stretch.steps - self.count

    @property
    def is_paying(self) -> bool:
        return self._pace.debt < 0

    def is_due(self, left: int) -> bool:
        return left > 1 and self._is_possible and (self.is_paying or self.drafter.is_promising(self._pace.debt))

    def begin(self, stretch: Stretch, sequences: Tensor, count: int) -> bool:
        """After `count` of the stretch's steps. Returns whether drafts can follow."""
        left, room = stretch.steps - count, stretch.room
        if not self._asked and (form := ("exact drafts", len(sequences))) not in self.kept.verdicts:
            if left < self._widths[-1]:
                return False
            self.kept.verdicts[form] = _has_plain_bits(stretch, sequences[:, -1:].repeat(1, self._widths[-1]))
        self._is_possible = (self._asked or self.kept.verdicts[form]) and self.drafter.begin(sequences, count, left)
        if not self._is_possible:
            return False
        self.stretch, self.count = stretch, count
        self.text = Text(self.kept, room, sequences, room.length + count, len(self._decoder.embedding.weight))
        cost = StepCost(self._decoder, self.kept, room.layers)
        self._costs = {width: (cost(width) + self.drafter.cost(width)) / cost(1) for width in self._widths}
        return True

    def end(self) -> None:
        """Or the room would keep the cache's old buffers while the next room is filled."""
        del self.stretch, self.text

    def propose(self) -> Tensor:
        """Queue the drafts. Returns the step's tokens, (B, T), which last until the next."""
        shape = len(self.text.tokens), self._pace.best_width(self._costs)
        self.drafter.propose(self.text, tokens := self.kept.tensor("drafted", shape, torch.int64, wanted=ALIKE_ROWS))
        return tokens

    def note(self, width: int, count: int) -> None:
        """A step of `width` tokens has added `count`."""
        self.count += count
        self._pace.note(width, count, self._costs[width])
        self.drafter.note(count)


def _has_plain_bits(stretch: Stretch, tokens: Tensor) -> bool:
    """Whether the last of these tokens gets the same kernels and logits alone. It writes only slots that are unused."""
    counters, drafts = stretch.room.counters, tokens.shape[1] - 1
    with paths.trial() as among_others:
        first = stretch.look_ahead(tokens)[:, -1]
    counters.add_(drafts)
    with paths.trial() as alone:
        second = stretch.look_ahead(tokens[:, -1:])[:, 0]
    counters.sub_(drafts)
    return (
        among_others.keys() == alone.keys()
        and all(route.path == "kernel" for route in alone)
        and torch.equal(first.view(torch.uint8), second.view(torch.uint8))
    )
