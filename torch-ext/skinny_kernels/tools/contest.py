"""Times the ways of running one problem, among the calls that run before and after it."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..ops.attention.choice import AttentionProblem
from ..ops.experts.choice import ExpertsProblem
from ..ops.linear.choice import VENDOR
from ..ops.linear.problem import Problem
from ..runtime.launch import ceil_div
from ..runtime.paths import record_paths
from ..runtime.plans import force, observe
from ..runtime.tuning_file import Runner, runner_of
from . import timing
from .experts_cases import Routed, bytes_read
from .samples import Decoding, Gemm

MARGIN = 0.03  # of an average call's time, that a rival must save
_FINALISTS = 3
_REPLAYS = 9  # of each finalist
LENGTHS = (192, 768, 3072)  # of the KV cache. One partition serves all lengths, so it is timed at these.
_MOST_TURNS = 64  # through a layer's weights; a model that needs more to overflow the GPU's cache fits in it
AnyProblem = Problem | AttentionProblem | ExpertsProblem
Sample = Gemm | Decoding | Routed


class Layer(NamedTuple):
    """Calls that run back to back, `turns` times over, each time on other weights so that those come from memory."""

    samples: Sequence[Sample]
    turns: int

    def run(self, turn: int = 0) -> None:
        for sample in self.samples:
            sample.run(turn)

    def times(self, problem: Any, ways: Sequence[Any], others: dict[Any, Any], replays: int) -> list[float]:
        """Microseconds for a turn, with each of these ways for the problem. `others` are the other problems' ways."""
        graphs = []
        for way in ways:
            with force(ways=others | {problem: way}):
                graphs.append(timing.capture(self.run, self.turns))
        return timing.replay_times(graphs, self.turns, replays)


class Inputs:
    """Random inputs for problems that run one after another. They are made only if one of them has to be timed."""

    def __init__(self, problems: Sequence[AnyProblem], device: torch.device) -> None:
        self.problems, self.device = problems, device

    def sample(self, p: AnyProblem, copies: int = 1, length: int = 0) -> Sample:
        if isinstance(p, Problem):
            return Gemm.make(p, self.device, total_bytes=copies * p.n * p.k_bytes)
        if isinstance(p, ExpertsProblem):
            return Routed(p, self.device, copies)
        length = length or LENGTHS[0]
        copies = min(copies, ceil_div(timing.ROTATION_BYTES, _cache_bytes(p, length)))
        return Decoding(p, self.device, length, copies)

    @functools.cached_property
    def calls(self) -> list[AnyProblem]:
        """Those that are no part of another, as q is of (q, k, v) when each weight has its own launch."""
        fused = [p for p in self.problems if isinstance(p, Problem) and p.parts]
        parts = {part for p in fused for part in observe(self.sample(p).run) if part != p}
        return [p for p in self.problems if p not in parts]

    @functools.cached_property
    def layer(self) -> Layer:
        size = max(1, sum(map(_weight_bytes, self.calls)))
        copies = ceil_div(timing.ROTATION_BYTES, size)
        if len(self.problems) == 1 and size > 1:
            return Layer([self.sample(self.calls[0], copies)], timing.calls_for(copies, size))
        copies = min(copies, _MOST_TURNS)
        return Layer([self.sample(p, copies) for p in self.calls], copies * ceil_div(8, copies))

    def for_timing(self, p: AnyProblem) -> tuple[Sample, list[Layer]]:
        """The sample to check a way on, and the layers to time it in."""
        (members, turns), layers = self.layer, [self.layer]
        sample = next((each for each in members if each.problem == p), None) or self.sample(p)
        if isinstance(p, AttentionProblem):
            for length in (length for length in LENGTHS[1:] if _cache_bytes(p, length) <= 2 * timing.ROTATION_BYTES):
                sample = self.sample(p, turns, length)
                layers.append(Layer([sample if each.problem == p else each for each in members], turns))
        return sample, layers


def _weight_bytes(p: AnyProblem) -> int:
    return p.n * p.k_bytes if isinstance(p, Problem) else bytes_read(p) if isinstance(p, ExpertsProblem) else 0


def _cache_bytes(p: AttentionProblem, length: int) -> int:
    return 4 * p.batch * p.kv_heads * length * p.head_dim


@dataclass
class Outcome:
    times: dict[Any, float] = field(default_factory=dict)  # of each way that gave the right result
    winner: Any = None  # the way that is to replace the default, if any
    wrong: list[Any] = field(default_factory=list)

    @property
    def condemned(self) -> set[Runner]:
        """A binary that is wrong once is not trusted with other settings."""
        return set(map(runner_of, self.wrong))


def heats(sample: Sample, ways: Sequence[Any], layers: Sequence[Layer], replays: int = 1) -> Outcome:
    """Check each way on the sample, and time those that are right. With several layers, a time is their mean."""
    outcome, p, others = Outcome(), sample.problem, observe(layers[0].run)
    for way in ways:
        if way == VENDOR and not _has_vendor(sample):
            continue
        with force(ways={p: way}):
            right = sample.is_right()
        if right:
            outcome.times[way] = statistics.geometric_mean(each.times(p, [way], others, replays)[0] for each in layers)
        elif way != VENDOR:
            outcome.wrong.append(way)
    outcome.times = {way: time for way, time in outcome.times.items() if runner_of(way) not in outcome.condemned}
    return outcome


def _has_vendor(sample: Sample) -> bool:
    with force(variant=VENDOR), record_paths() as routes:
        sample.run()
    return any(route.path == "vendor" for route in routes)


def contest(sample: Sample, default: Any, rivals: Sequence[Any], layers: Sequence[Layer]) -> Outcome:
    """A rival wins if it beats the default by the margin on average, and is slower in none of the layers."""
    outcome = heats(sample, list(dict.fromkeys([default, *rivals])), layers)
    times, others = outcome.times, observe(layers[0].run)
    # One replay is enough to lose by, but not to win by.
    finalists = [way for way in sorted(times, key=times.__getitem__) if way != default][:_FINALISTS]
    ways = finalists + [default] * (default in times)
    if not ways:
        return outcome
    in_layers = [layer.times(sample.problem, ways, others, _REPLAYS) for layer in layers]
    finals = dict(zip(ways, zip(*in_layers, strict=True), strict=True))
    times |= {way: statistics.geometric_mean(each) for way, each in finals.items()}
    margin = MARGIN / len(layers[0].samples)

    def wins(way: Any) -> bool:
        if default not in times:
            return True
        never_slower = all(a <= b * (1 + margin / 3) for a, b in zip(finals[way], finals[default], strict=True))
        return never_slower and times[way] <= times[default] * (1 - margin)

    outcome.winner = min(filter(wins, finalists), key=times.__getitem__, default=None)
    return outcome
