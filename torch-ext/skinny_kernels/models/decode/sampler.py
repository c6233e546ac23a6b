"""transformers' common logits processors and its choice of a token, as one op that a graph can hold."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.sampling.call import END, SEEN, Factors
from ...ops.sampling.op import pick_tokens
from ..stock_code import is_from_library


class Rules(NamedTuple):
    samples: bool = False
    penalty: float = 1.0
    least_length: int = 0  # with the prompt; no end token is picked for a shorter sequence
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    end_tokens: tuple[int, ...] = ()
    pad_token: int = 0

    @property
    def form(self) -> Hashable:
        """All that a captured `Sampler.pick` depends on."""
        return self.samples


# In the order in which the op applies them. Only a sampling call may have those from the temperature on.
_PROCESSORS = (
    "RepetitionPenaltyLogitsProcessor",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "TemperatureLogitsWarper",
    "TopKLogitsWarper",
    "TopPLogitsWarper",
    "MinPLogitsWarper",
)


def read_rules(processors: Any, end_tokens: Tensor | None, pad_token: Tensor | None, do_sample: bool) -> Rules | None:
    """The rules of one `generate` call, or None if the op does not compute what these processors compute."""
    import transformers

    if type(processors) is not transformers.LogitsProcessorList or not is_from_library(type(processors).__call__):
        return None
    ends = _tokens(end_tokens)
    rules = Rules(bool(do_sample), end_tokens=ends, pad_token=(*_tokens(pad_token), *ends, 0)[0])
    allowed = iter(_PROCESSORS if do_sample else _PROCESSORS[:3])  # each search goes on from the last find
    for processor in processors:
        kind = type(processor)
        if kind.__name__ not in allowed or kind is not getattr(transformers, kind.__name__):
            return None
        if not is_from_library(kind.__call__) or (settings := _settings(processor, rules)) is None:
            return None
        rules = rules._replace(**settings)
    return rules


def _tokens(tokens: Tensor | None) -> tuple[int, ...]:
    return () if tokens is None else tuple(map(int, tokens.flatten().tolist()))


def _settings(processor: Any, rules: Rules) -> dict[str, Any] | None:
    """The fields of `Rules` that a processor sets, or None if it has an option that the op lacks."""
    own = vars(processor)
    if own.get("filter_value", -math.inf) != -math.inf:
        return None
    if "top_k" in own:  # which has taken `min_tokens_to_keep` in
        return {"top_k": min(processor.top_k, 2**31 - 1)}
    if own.get("min_tokens_to_keep", 1) != 1 or own.get("prompt_ignore_length") is not None:
        return None
    if "eos_token_id" in own:
        length = own["min_length"] if "min_length" in own else own["prompt_length_to_skip"] + own["min_new_tokens"]
        same_ends = set(_tokens(processor.eos_token_id)) == set(rules.end_tokens)
        return {"least_length": max(length, rules.least_length)} if same_ends else None
    return {name: own[name] for name in ("penalty", "temperature", "top_p", "min_p") if name in own} or None


class Sampler:
    """Fixed buffers for the calls of one form: `start` each call, and then `draw` and `pick` for each token.

    `state` is int64, (2, B). Row 0 holds the picked tokens, with the pad token for sequences that had already stopped.
    Row 1 holds 1 for those that have stopped, and -1 from the step at which a sampled row had no valid distribution.
    """

    def __init__(self, batch: int, vocabulary: int, device: torch.device, form: Hashable) -> None:
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        with torch.inference_mode(False):  # a later call may run outside it
            self.state = zeros(torch.int64, 2, batch)
            # Until the first draw, the noise favours the tokens that top-p keeps first, so equal logits end quickly.
            self._noise = torch.arange(vocabulary, 0, -1, device=device).float().repeat(batch, 1) if form else None
            self._factors = zeros(torch.float32, len(Factors()))
            self._integers = zeros(torch.int64, 2)
            self._countdown = zeros(torch.int64, batch)
            # A spare column takes the marks of tokens that the logits lack.
            self._wide_marks = zeros(torch.uint8, batch, vocabulary + 1)
            self._marks = self._wide_marks[:, :vocabulary]
            self._end_marks = zeros(torch.uint8, vocabulary + 1)
        self.shape = batch, vocabulary
        self._rules: Rules | None = None

    def start(self, rules: Rules, input_ids: Tensor) -> None:
        """Begin a call whose sequences are so far `input_ids`, (B, length). This only queues work on the device."""
        if rules.samples != (self._noise is not None):
            raise ValueError("These rules are of another form than the sampler was built for")
        if (settings := rules._replace(least_length=0)) != self._rules:
            self._rules = None
            self._write(settings)
            self._rules = settings
        self.state.zero_()
        self._countdown.fill_(max(0, rules.least_length - input_ids.shape[1]))
        self._wide_marks.copy_(self._end_marks)
        if rules.penalty != 1:
            columns = len(self._end_marks)
            seen = input_ids.to(self.state.device, torch.int64).clamp(-1, columns - 1) % columns
            self._wide_marks.scatter_(1, seen, self._end_marks[seen] | SEEN)

    def _write(self, rules: Rules) -> None:
        factors = Factors(penalty=rules.penalty, top_p=rules.top_p, min_p=rules.min_p)
        self._factors.copy_(torch.tensor(factors, dtype=torch.float32, device="cpu"), non_blocking=True)
        self._integers.copy_(torch.tensor((rules.top_k, rules.pad_token), device="cpu"), non_blocking=True)
        # On a GPU, torch divides by a number by multiplying with its inverse. These get that inverse's very bits.
        on_device = Factors(*self._factors)
        on_device.inverse_penalty.div_(rules.penalty)
        on_device.inverse_temperature.div_(rules.temperature)
        self._end_marks.zero_()
        for token in rules.end_tokens:
            if 0 <= token < self._marks.shape[1]:
                self._end_marks[token].fill_(END)

    def draw(self, noise: Tensor | None = None) -> None:
        """Take one step's random numbers, as `torch.multinomial` does: it is argmax(probabilities / Exp(1) noise)."""
        if self._noise is not None:
            (self._noise if noise is None else noise).exponential_()

    def pick(self, logits: Tensor) -> None:
        """Choose from `logits`, (B, V), and update `state`. A graph can capture this."""
        pick_tokens(logits, self._noise, self._factors, self._integers, self._marks, self._countdown, self.state)

    def pick_ahead(
        self, logits: Tensor, tokens: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        """Choose from each of `logits`, (B, T, V), as if the picks before it had been `tokens`, (B, T).

        Returns the state after each pick, (2, B, T), and a function that goes on from the pick at an index, (1,).
        """
        width = tokens.shape[1]
        ramp = torch.arange(width, device=tokens.device)
        earlier = tokens.clamp(max=self.shape[1])[:, torch.minimum(ramp, ramp[:, None])]
        marks = self._wide_marks[:, None].repeat(1, width, 1).scatter_(2, earlier, self._end_marks[earlier] | SEEN)
        countdown, states = self._countdown[:, None] - ramp, self.state[:, :, None].repeat(1, 1, width)
        written = marks.flatten(0, 1)[:, :-1], countdown.flatten(), states.flatten(1)
        rows = None if noise is None else noise.flatten(0, 1)
        pick_tokens(logits.flatten(0, 1), rows, self._factors, self._integers, *written)

        def adopt(index: Tensor) -> None:
            for own, each, axis in (
                (self._wide_marks, marks, 1),
                (self._countdown, countdown, 1),
                (self.state, states, 2),
            ):
                torch.index_select(each, axis, index, out=own.unsqueeze(axis))

        return states, adopt
