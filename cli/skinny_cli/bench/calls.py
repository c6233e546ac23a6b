"""The calls of `generate` that people make, and the models that they make them of, through `accelerate` alone."""

import functools
import importlib.util
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from . import shapes
from .common import BASELINE, Bench, Results, Row, release_memory, target
from .request import Request, per_token, race
from .shapes import ModelShape
from .subject import Subject, step_bytes, subject_of, take_real_values

PROMPT = 128
# A step's time is the difference between a short answer and a longer one, which takes the prefill out.
SHORT, FEW_STEPS, STEPS = 4, 8, 64
_SLOW_STEP = 15  # milliseconds, above which a few steps say enough
_SMALL_BYTES = 3e9  # a smaller model feels the host's jitter, so it gets more steps and turns
_SAMPLING = {
    "top-k 20, top-p 0.95 and a penalty": ({"top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}, 1.1),
    "top-p 0.95 alone": ({"top_k": 0, "top_p": 0.95, "repetition_penalty": 1.0}, 1.25),
}
_MOST_SECONDS = 12  # for the many calls


class _Trial:
    """A subject, and the accelerated copy that its cases share."""

    def __init__(self, bench: Bench, subject: Subject, weights: dict[str, str] | None = None) -> None:
        self.bench, self.subject, self.model = bench, subject, subject.copy()
        report = bench.accelerate(self.model, weights=weights)
        take_real_values(subject.stock, self.model, list(report.quantised))  # in place: a third model would not fit
        self.decoding = getattr(report, "decoding", "eager" if report.unfused else "fused")
        self.steps, self.turns = (2 * STEPS, 7) if subject.weight_bytes() < _SMALL_BYTES else (STEPS, 2)

    @functools.cached_property
    def builds(self) -> dict[str, Any]:
        """Our model, and the baseline's if there is one."""
        if BASELINE not in self.bench.builds:
            return {"ours": self.model}
        self.bench.builds[BASELINE].accelerate(other := self.subject.copy())
        return {"ours": self.model, "the baseline": other}

    def step_times(self, *calls: tuple[int, dict[str, Any]]) -> list[float]:
        """Milliseconds a step, for each batch size and its options."""

        def measure(steps: int, turns: int) -> list[float]:
            rivals = {
                f"call {i + 1}, {new} tokens": (self.model, self.subject.request(batch, PROMPT, new, **options))
                for i, (batch, options) in enumerate(calls)
                for new in (SHORT, SHORT + steps)
            }
            times = list(race(rivals, self.subject.stock, turns).values())
            return [(long - short) / steps for short, long in zip(times[::2], times[1::2], strict=True)]

        rough = measure(FEW_STEPS, 1)
        return rough if max(rough) > _SLOW_STEP else measure(self.steps, self.turns)

    def row(self, what: str, ours: float, against: float | None = None, unit: str = "ms") -> Row:
        return {"what": what, "decoding": self.decoding, "unit": unit, "ours": ours, "against": against}

    def cost(self, what: str, ours: float, against: float, most: float, unit: str = "ms") -> Row:
        return self.row(what, ours, against, unit) | target(what, ours / against, most, at_most=True)


def _floor(trial: _Trial, must: float | None = None) -> Iterator[Row]:
    (step,) = trial.step_times((1, {}))
    floor, what = step_bytes(trial.model) / trial.bench.ceiling / 1000, "a step's share of the floor"
    yield trial.row(what, step, floor) | target(what, floor / step, must)


def _family(trial: _Trial, must: float | None, batches: tuple[int, ...] = (1, 8)) -> Iterator[Row]:
    yield from _floor(trial, must)
    for batch in batches:
        yield from _as_served(trial, batch)


def _sampling(trial: _Trial) -> Iterator[Row]:
    greedy, *sampled = trial.step_times((1, {}), *((1, o | {"do_sample": True}) for o, _ in _SAMPLING.values()))
    for (name, (_, most)), step in zip(_SAMPLING.items(), sampled, strict=True):
        yield trial.cost(f"a step with {name}, over a greedy one", step, greedy, most)


def _over_plain(trial: _Trial, what: str, most: float, **options: Any) -> Iterator[Row]:
    step, plain = trial.step_times((1, options), (1, {}))
    yield trial.cost(f"a step with {what}, over a plain one", step, plain, most)


def _batches(trial: _Trial, larger: int, smaller: int) -> Iterator[Row]:
    step, other = trial.step_times((larger, {}), (smaller, {}))
    yield trial.cost(f"a step at batch {larger}, over one at {smaller}", step, other, 1.6)


def _whole(trial: _Trial, batch: int, prompt: int, new: int, turns: int, must: float | None = None) -> Iterator[Row]:
    request = trial.subject.request(batch, prompt, new)
    times = race({name: (model, request) for name, model in trial.builds.items()}, trial.subject.stock, turns)
    what, ours = f"a call of {new} tokens after {prompt}, batch {batch}", times["ours"]
    if other := times.get("the baseline"):
        yield trial.row(what, ours, other) | target(f"{what}: speed over the baseline's", other / ours, must)
    else:
        yield trial.row(what, ours)


def _as_served(trial: _Trial, batch: int) -> Iterator[Row]:
    """As a serving engine's figures are given."""
    times = per_token({"ours": trial.model}, trial.subject.request(batch, PROMPT, PROMPT), trial.subject.stock, 1)
    yield trial.row(f"a token of {PROMPT} at batch {batch}, with the prefill", times["ours"])


def _prefill(trial: _Trial, prompt: int) -> Iterator[Row]:
    request, stock = trial.subject.request(1, prompt, 1), trial.subject.stock
    times = race({"ours": (trial.model, request), "stock": (stock, request)}, stock, 3)
    yield trial.cost("the first token, over stock's", times["ours"], times["stock"], 1)


class _Stopwatch:
    """A streamer that notes when the prompt comes, and then each token."""

    def __init__(self) -> None:
        self.start, self.milliseconds = time.perf_counter(), list[float]()

    def put(self, tokens: Tensor) -> None:
        self.milliseconds.append((time.perf_counter() - self.start) * 1000)

    def end(self) -> None:
        pass


def _chat(trial: _Trial, context: int, messages: tuple[int, ...], answer: int) -> Iterator[Row]:
    """Every turn has lengths that the process has not met, so nothing warms it up but the turns before it."""
    history, waits = trial.subject.request(1, 0, 0).prompt, []
    cache: dict[str, Any] = {}  # under the name that this version of transformers gives it
    for length in (context, *messages):
        request = Request(torch.cat((history, trial.subject.request(1, length, 0).prompt), 1), answer, {})
        watch = _Stopwatch()
        _, output = request.run(trial.model, streamer=watch, return_dict_in_generate=True, **cache)
        history, cache = output.sequences, {name: value for name, value in output.items() if name != "sequences"}
        request.check("a chat's turn", history, trial.subject.stock)
        waits.append(watch.milliseconds[1])
    for name, wait in (("median", statistics.median(waits[1:])), ("worst", max(waits[1:]))):
        what = f"the first token of a next turn, after {context} tokens: the {name} of {len(messages)}"
        yield trial.row(what, wait) | target(what, wait, 60, at_most=True)


def _lora(trial: _Trial) -> Iterator[Row]:
    """PEFT's defaults, which keep the adapter in fp32. It is large enough that the check fails without it."""
    if not importlib.util.find_spec("peft"):
        print("peft is not installed, so no adapter is timed.")
        return
    from peft import LoraConfig, get_peft_model

    config = LoraConfig("CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    with trial.bench.device:
        stock = get_peft_model(trial.subject.copy(), config).eval()
    adapted = _Trial(trial.bench, Subject(stock))
    (step,), (base,) = adapted.step_times((1, {})), trial.step_times((1, {}))
    yield adapted.cost("a step with an unmerged rank-16 LoRA on every linear layer, over the base's", step, base, 2)


def _peak(trial: _Trial, batch: int, prompt: int) -> Iterator[Row]:
    subject, request = trial.subject, trial.subject.request(batch, prompt, FEW_STEPS)

    def mebibytes(name: str, prepare: Callable[[Any], object]) -> float:
        release_memory()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        prepare(model := subject.copy())
        results = [request.run(model)[1] for _ in range(2)]
        peak = torch.cuda.max_memory_allocated() - before + subject.weight_bytes()
        for tokens in results:
            request.check(name, tokens, subject.stock)
        return peak / 2**20

    stock, ours = mebibytes("stock", lambda _: None), mebibytes("ours", trial.bench.accelerate)
    yield trial.cost(f"peak memory at batch {batch}, prompt {prompt}, over stock's", ours, stock, 1.05, "MiB")


def _many(trial: _Trial, calls: int, longest: int) -> Iterator[Row]:
    """Reserved memory takes in the graphs' pools. The results are checked at the end, so the check does not count."""
    release_memory()
    meters = {"allocated": torch.cuda.memory_allocated, "reserved": torch.cuda.memory_reserved}
    others = {name: meter() - trial.subject.weight_bytes() for name, meter in meters.items()}
    draw, deadline = random.Random(0).randint, time.perf_counter() + _MOST_SECONDS
    made: list[tuple[tuple[int, int, int], Tensor, dict[str, int]]] = []
    while len(made) < 2 or (len(made) < calls and time.perf_counter() < deadline):
        sizes = draw(1, 4), draw(1, longest), draw(1, 2 * FEW_STEPS)
        tokens = trial.subject.request(*sizes).run(trial.model)[1].cpu()
        made.append((sizes, tokens, {name: meter() - others[name] for name, meter in meters.items()}))
    for sizes, tokens, _ in made:
        trial.subject.request(*sizes).check(f"a call of {sizes}", tokens.to(trial.bench.device), trial.subject.stock)
    for name in meters:
        held, half = [each[name] / 2**20 for _, _, each in made], len(made) // 2
        what = f"memory {name} between {len(made)} calls of varied lengths: the second half's most over the first's"
        yield trial.cost(what, max(held[half:]), max(held[:half]), 1.05, "MiB")


_TWO_LAYERS = replace(shapes.QWEN3, name="0.6B cut to 2 layers", sizes=(1024, 3072, 2, 16, 8, 151936))
_STATIC = {"cache_implementation": "static", "disable_compile": True}  # if transformers' loop runs, it need not compile
# The name, the model, the function and its arguments. Neighbours share their model.
Case = tuple[str, ModelShape, Callable[..., Iterator[Row]], dict[str, Any]]
CASES: list[Case] = [
    ("sampling", shapes.QWEN3, _sampling, {}),
    ("short answer", shapes.QWEN3, _whole, {"batch": 1, "prompt": 128, "new": 16, "turns": 15, "must": 1.8}),
    ("peak memory", shapes.QWEN3, _peak, {"batch": 1, "prompt": 128}),
    ("batch 96", shapes.LLAMA_1B, _batches, {"larger": 96, "smaller": 64}),
    ("chat", shapes.LLAMA_8B, _chat, {"context": 1000, "messages": (23, 41, 9, 150, 35), "answer": 16}),
    ("static cache", shapes.LLAMA_8B, _over_plain, {"what": "a static cache", "most": 1.05, **_STATIC}),
    ("beams", shapes.LLAMA_8B, _over_plain, {"what": "4 beams", "most": 1.4, "num_beams": 4}),
    ("batch 256", shapes.LLAMA_8B, _as_served, {"batch": 256}),
    ("peak memory", shapes.LLAMA_8B, _peak, {"batch": 8, "prompt": 1024}),
    ("LoRA", shapes.LLAMA_8B, _lora, {}),
    ("many calls", _TWO_LAYERS, _many, {"calls": 1000, "longest": 600}),
    ("unseen, tiny", shapes.QWEN2, _whole, {"batch": 3, "prompt": 5, "new": 3, "turns": 9}),
    ("unseen, long", shapes.QWEN2, _whole, {"batch": 1, "prompt": 7001, "new": 300, "turns": 2}),
    ("unseen, wide", shapes.QWEN2, _whole, {"batch": 200, "prompt": 37, "new": 11, "turns": 2}),
    *(("family", shape, _family, {"must": 0.62}) for shape in (shapes.SMOLLM3, shapes.OLMO3, shapes.QWEN3_VL)),
    *(("family", shape, _family, {"must": 0.62}) for shape in (shapes.GRANITE, shapes.MINISTRAL)),
    *(("family", shape, _family, {"must": 0.62}) for shape in (shapes.GEMMA2, shapes.GEMMA3_4B)),
    ("family", shapes.GEMMA3, _family, {"must": 0.45}),
    ("family", shapes.GEMMA4, _family, {"must": 0.5}),
    ("family", shapes.QWEN3_5, _family, {"must": 0.6}),
    ("family", shapes.GLM4, _floor, {"must": 0.45}),
    *(("unseen family", shape, _floor, {}) for shape in shapes.UNSEEN_MODELS),
]
EXPERTS_CASES: list[Case] = [
    ("steps", shapes.MIXTRAL, _family, {"must": 0.85}),
    ("steps", shapes.QWEN3_MOE, _family, {"must": None, "batches": (1, 8, 32)}),
    *((f"prompt of {length}", shapes.QWEN3_MOE, _prefill, {"prompt": length}) for length in (128, 4096)),
    *(("steps", shape, _family, {"must": None, "batches": (1,)}) for shape in (*shapes.QUANTISED_MOE, shapes.GPT_OSS)),
    ("unseen", shapes.QWEN3_5_MOE, _floor, {}),
]


def calls_suite(bench: Bench) -> Results:
    """Random weights of published shapes, in bf16, with `speculate=False` and torch's default settings. 0.6B is
    Qwen3, and 1B and 8B are Llama. Unless a line says otherwise, a call is greedy, at batch 1, after a prompt of 128
    tokens. A step is the difference between a long answer and a short one, by the wall clock. Every token is checked
    against the stock model's logits, and sampled ones against its draws for the same seed. Nothing is fitted to the
    unseen cases.
    """
    return _run(bench, CASES)


def experts_suite(bench: Bench) -> Results:
    """As in suite `calls`. The floor counts the experts that one token takes. The routers are random too, and so spread
    a batch more evenly than trained ones do.
    """
    return _run(bench, EXPERTS_CASES)


def _run(bench: Bench, listed: list[Case]) -> Results:
    trials: dict[ModelShape, _Trial] = {}

    def trial(shape: ModelShape) -> _Trial:
        if shape not in trials:
            trials.clear()  # first, since the GPU may not hold two models
            subject_of.cache_clear()
            release_memory()
            trials[shape] = _Trial(bench, subject_of(shape, bench.device), shape.weights)
        return trials[shape]

    def measure(shape: ModelShape, function: Callable[..., Iterator[Row]], arguments: dict[str, Any]) -> Iterator[Row]:
        return function(trial(shape), **arguments)

    cases = {f"{name}, {shape.name}": functools.partial(measure, shape, f, given) for name, shape, f, given in listed}
    with bench.force(), mock.patch.dict(os.environ, SKINNY_KERNELS_STRICT="0"):  # a user's call may fall back
        rows = bench.measure(cases)
    return Results(rows, [target("figures that miss their target", sum(row.get("met") is False for row in rows))])
