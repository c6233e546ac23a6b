"""Turns each step's logits into tokens, by the rules of transformers' greedy and sampling loop."""

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import hf
from ..stock_code import is_from_library
from .draft_checker import DraftChecker
from .kept import Kept
from .room import SPAN, Stretch
from .sampler import Rules, Sampler, read_rules
from .speculation import Speculation


def choose_chooser(
    input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, watched: bool
) -> "Chooser":
    """`watched` says that the caller's code may edit the cache, which takes back a step that has been queued."""
    from transformers import EosTokenCriteria, MaxLengthCriteria

    limits = [rule for rule in criteria if type(rule) is MaxLengthCriteria and _is_transformers_own(rule)]
    most = min((rule.max_length for rule in limits), default=sys.maxsize)
    stops = [rule for rule in criteria if not any(rule is limit for limit in limits)]
    ends = [rule for rule in stops if type(rule) is EosTokenCriteria and _is_transformers_own(rule)][:1]
    pad = hf.pad_token(config) if any(hasattr(rule, "eos_token_id") for rule in criteria) else None
    rules = None
    if not (config.return_dict_in_generate and config.output_scores) and (pad is not None or not ends):
        rules = read_rules(processors, ends[0].eos_token_id if ends else None, pad, config.do_sample)
    # A graph's noise is drawn a step early, before a streamer could draw numbers of its own.
    needs_host = (config.return_dict_in_generate and config.output_logits) or (config.do_sample and is_users(streamer))
    if rules is not None and stops == ends and not (needs_host or watched):
        return GraphChooser(input_ids, most, streamer, rules)
    return HostChooser(input_ids, most, streamer, rules, processors, stops, pad, config)


def has_callbacks(processors: Any, criteria: Any) -> bool:
    """Whether the user's own code runs between the steps, to change scores or to stop."""
    return not all(map(_is_transformers_own, (*processors, *criteria)))


def is_users(streamer: Any) -> bool:
    return streamer is not None and not is_from_library(getattr(type(streamer), "put", None))


def _is_transformers_own(rule: Any) -> bool:
    """Some of its processors only call a function or a model that the user gave them."""
    return is_from_library(type(rule).__call__) and not any(map(callable, vars(rule).values()))


class Chooser(ABC):
    """Adding a token only queues work on the device. `finished` waits for the last one that was added."""

    scores: Any = None
    logits: Any = None
    speculation: Speculation | None = None

    def __init__(self, input_ids: Tensor, most: int, streamer: Any, rules: Rules | None) -> None:
        self.streamer, self._sequences, self._rules = streamer, input_ids, rules
        self._steps_left, self._vocabulary = max(1, most - input_ids.shape[1]), 0
        self._sampler: Sampler | None = None
        self._on_its_way: Callable[[], Tensor] | None = None

    @property
    def steps_left(self) -> int:
        return self._steps_left

    @property
    def sequences(self) -> Tensor:
        return self._sequences

    def add(self, logits: Tensor, kept: Kept) -> None:
        """Add a token from the logits, (B, V), of a step that no graph ran."""
        if not self._vocabulary and self._rules is not None:
            self._sampler = kept.sampler(*logits.shape, self._rules.form)  # type: ignore[call-arg]
            self._sampler.start(self._rules, self._sequences)
        self._vocabulary = logits.shape[1]
        self._choose(logits)

    @abstractmethod
    def _choose(self, logits: Tensor) -> None: ...

    @abstractmethod
    def stepper(self, stretch: Stretch, kept: Kept) -> Callable[[], None]:
        """A function that queues the stretch's next step. `accept` or `reject` follows each call."""

    @abstractmethod
    def accept(self) -> None:
        """Add the token of the step that was queued."""

    @abstractmethod
    def reject(self) -> None:
        """Leave no trace of the step that was queued."""

    @abstractmethod
    def speculate(self, speculation: Speculation) -> Iterator[None]:
        """Add tokens from steps with drafts, for as long as those are due. It yields before it adds each."""

    def _send(self, state: Tensor, copy: Tensor) -> None:
        """Start to copy a token and its flags, laid out as `Sampler.state`, to the host."""
        self._on_its_way = _fetch(state, copy)
        self._steps_left -= 1

    def _pinned(self, *rows: int) -> Tensor:
        shape = *rows, 2, len(self._sequences)
        return torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=self._sequences.is_cuda)

    def finished(self) -> bool:
        if self._on_its_way is not None:
            wait, self._on_its_way = self._on_its_way, None
            self._receive(wait())
        return self._steps_left == 0

    def _receive(self, state: Tensor) -> None:
        tokens, flags = state.tolist()
        if min(flags) < 0:
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        if all(flags):
            self._steps_left = 0
        if self.speculation is not None:
            self.speculation.drafter.hear(tokens)
        if self.streamer is not None:
            self.streamer.put(state[0].clone())  # out of pinned memory, since the streamer may keep it


def _fetch(tensor: Tensor, copy: Tensor) -> Callable[[], Tensor]:
    """Start to copy it to the host. Returns a function that waits for the copy."""
    backend = torch.get_device_module(tensor.device)
    copy.copy_(tensor, non_blocking=True)
    arrived = backend.Event()
    arrived.record(backend.current_stream(tensor.device))

    def wait() -> Tensor:
        arrived.synchronize()
        return copy

    return wait


class GraphChooser(Chooser):
    """The sampler is part of each step's graph, and hands its token to the next step on the device."""

    _sampler: Sampler

    def __init__(self, input_ids: Tensor, most: int, streamer: Any, rules: Rules) -> None:
        super().__init__(input_ids, most, streamer, rules)
        self._history, self._new = self._pinned(SPAN), 0  # of the tokens that `_sequences` still lacks
        device = input_ids.device
        self._generator = torch.cuda.default_generators[device.index] if input_ids.is_cuda else torch.default_generator
        self._drawn: tuple[Tensor, Tensor] | None = None  # the generator's states before and after the last draw

    @property
    def sequences(self) -> Tensor:
        if self._new:
            new = self._history[: self._new].to(self._sequences.device, non_blocking=True)
            self._sequences, self._new = torch.cat((self._sequences, new[:, 0].T), 1), 0
        return self._sequences

    def _choose(self, logits: Tensor) -> None:
        self._sampler.draw()
        self._sampler.pick(logits)
        self.accept()

    def stepper(self, stretch: Stretch, kept: Kept) -> Callable[[], None]:
        sampler, step = self._sampler, stretch.step
        replay = kept.replayer((sampler, stretch.form), lambda: sampler.pick(step(sampler.state[0, :, None])))

        def sampled_step() -> None:
            before = self._generator.get_state()
            sampler.draw()
            self._drawn = before, self._generator.get_state()
            replay()

        return sampled_step if self._rules and self._rules.samples else replay  # type: ignore[return-value]

    def accept(self) -> None:
        if self._new == len(self._history):
            self._sequences = self.sequences
        self._send(self._sampler.state, self._history[self._new])
        self._new += 1

    def reject(self) -> None:
        if self._drawn is not None and self._generator.get_state().equal(self._drawn[1]):
            self._generator.set_state(self._drawn[0])

    def speculate(self, speculation: Speculation) -> Iterator[None]:
        samples = self._rules is not None and self._rules.samples
        checker = DraftChecker(speculation, self._sampler, self._generator if samples else None)
        queued = deque[tuple[int, Callable[[], Tensor]]]()  # each step's width, and its report

        def queue() -> None:
            report = checker.queue(sum(width for width, _ in queued))
            queued.append((len(report) - 1, _fetch(report, self._pinned(len(report)))))

        queue()
        while not self.finished() and queued:
            if speculation.is_paying and speculation.left > queued[0][0]:
                queue()  # so that the GPU never waits for the host
            width, wait = queued.popleft()
            *states, counts = wait()
            count = int(counts[0, 0])
            for state in states[:count]:
                yield
                self._history[self._new] = state  # which has room, since `begin` has read `sequences`
                self._new, self._steps_left = self._new + 1, self._steps_left - 1
                self._receive(state)
            speculation.note(width, count)
            if not queued and self._steps_left and speculation.is_due(speculation.left):
                queue()
        self._drawn = checker.unused_draws()
        self.reject()


class HostChooser(Chooser):
    """Calls processors and stopping rules between the steps. The sampler stands in for the processors if it can."""

    def __init__(
        self,
        input_ids: Tensor,
        most: int,
        streamer: Any,
        rules: Rules | None,
        processors: Any,
        stops: list[Any],
        pad: Tensor | None,
        config: Any,
    ) -> None:
        super().__init__(input_ids, most, streamer, rules)
        self._processors, self._stops, self._samples = processors, stops, config.do_sample
        self._pad = None if pad is None else pad.to(input_ids.device)
        self.scores = () if config.return_dict_in_generate and config.output_scores else None
        self.logits = () if config.return_dict_in_generate and config.output_logits else None
        self._stopped = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        self._queued: list[Tensor] = []

    def _choose(self, logits: Tensor) -> None:
        logits = logits.to(torch.float32, copy=True)
        if self.logits is not None:
            self.logits += (logits,)
        if self._sampler is not None:
            self._sampler.draw()
            self._sampler.pick(logits)
            tokens = self._sampler.state[0]
        else:
            scores = self._processors(self._sequences, logits)
            if self.scores is not None:
                self.scores += (scores,)
            tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._samples else scores.argmax(-1)
        if self._pad is not None:
            tokens = torch.where(self._stopped, self._pad, tokens)
        self._sequences = torch.cat((self._sequences, tokens[:, None]), -1)
        for rule in self._stops:
            self._stopped = self._stopped | rule(self._sequences, self.scores)
        if self._stopped.dtype != torch.bool:  # a rule gave integers, of which transformers heeds the lowest bit
            self._stopped = (self._stopped & 1).bool()
        flags = self._stopped.long()
        if self._sampler is not None:
            flags = flags.masked_fill_(self._sampler.state[1] < 0, -1)
        self._send(torch.stack((tokens, flags)), self._pinned())

    def stepper(self, stretch: Stretch, kept: Kept) -> Callable[[], None]:
        step = stretch.replayer(kept, len(self._sequences), self._vocabulary)
        return lambda: self._queued.append(step(self._sequences[:, -1:]))

    def accept(self) -> None:
        self._choose(self._queued.pop())

    def reject(self) -> None:
        self._queued.clear()

    def speculate(self, speculation: Speculation) -> Iterator[None]:
        while True:
            tokens, is_changed = speculation.propose(), speculation.watcher()
            logits = speculation.stretch.logits_ahead(speculation.text.replay, tokens, self._vocabulary)
            if self.finished():
                return
            for count, drafts in enumerate([*tokens.T.tolist()[1:], None][: speculation.left], 1):
                yield
                self._choose(logits[:, count - 1])
                if self.finished():
                    return
                if self._sequences[:, -1].tolist() != drafts or is_changed():  # a stopping rule may have edited them
                    break
            speculation.text.extend(self._sequences[:, -count:], count)
            speculation.note(tokens.shape[1], count)
            if is_changed() or not speculation.is_due(speculation.left):
                return
