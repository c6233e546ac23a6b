"""Checks drafts on the device, so that the next step can be queued before the host knows how many were right."""

import torch
from torch import Tensor

from ...ops.linear.problem import ALIKE_ROWS
from .sampler import Sampler
from .speculation import Speculation


class DraftChecker:
    """For one run of steps. Each token is picked as in a plain step: by the same rules, and with the same noise."""

    def __init__(self, speculation: Speculation, sampler: Sampler, generator: torch.Generator | None) -> None:
        """`generator` is that of the noise, if the sampler takes any."""
        self._speculation, self._sampler, self._generator = speculation, sampler, generator
        kept, (batch, vocabulary) = speculation.kept, sampler.shape
        self._limit = kept.tensor("most steps", (1,), torch.int64).fill_(speculation.stretch.steps)
        # Token i of the stretch takes row i of a ring, which holds the two steps that may be on their way.
        shape = 2 * (ALIKE_ROWS // batch), batch, vocabulary
        wanted = 2 * ALIKE_ROWS * vocabulary
        self._noise = None if generator is None else kept.tensor("noise", shape, torch.float32, wanted)
        self._first, self._before_draws = speculation.count, list[Tensor]()

    def queue(self, ahead: int) -> Tensor:
        """A step, after up to `ahead` tokens that the host has not counted yet.

        Returns a report, (T + 1, 2, B), which lasts until the next step: the sampler's state after each token, and then
        how many of those are right.
        """
        speculation, sampler, noise = self._speculation, self._sampler, self._noise
        stretch, text, kept, tokens = speculation.stretch, speculation.text, speculation.kept, speculation.propose()
        (batch, width), room = tokens.shape, stretch.room
        report = kept.tensor("report", (width + 1, 2, batch), torch.int64, wanted=4 * ALIKE_ROWS)

        def check() -> None:
            rows = None
            if noise is not None:
                places = (room.step + torch.arange(width, device=tokens.device)) % len(noise)
                rows = noise.transpose(0, 1).index_select(1, places)
            states, adopt = sampler.pick_ahead(stretch.look_ahead(tokens), tokens, rows)
            # The picks after a sequence's end took it to be running.
            right = (states[0, :, :-1] == tokens[:, 1:]) & (states[1, :, :-1] == sampler.state[1, :, None])
            count = torch.minimum(right.all(0).cumprod(0).sum() + 1, self._limit - room.step)
            adopt(count - 1)
            text.extend(states[0], count)
            report[:-1], report[-1] = states.permute(2, 0, 1), count

        self._draw_up_to(speculation.count + ahead + width)
        text.replay(("check", sampler, stretch.form, width), check)
        return report

    def _draw_up_to(self, end: int) -> None:
        if self._generator is not None and self._noise is not None:
            for token in range(self._first + len(self._before_draws), end):
                self._before_draws.append(self._generator.get_state())
                self._sampler.draw(self._noise[token % len(self._noise)])
            self._after_draws = self._generator.get_state()

    def unused_draws(self) -> tuple[Tensor, Tensor] | None:
        """The generator's states before and after the draws that no token has taken."""
        unused = self._before_draws[self._speculation.count - self._first :]
        return (unused[0], self._after_draws) if unused else None
