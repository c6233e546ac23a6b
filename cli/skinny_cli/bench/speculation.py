"""Decoding with drafts, over the same model's plain decoding."""

import contextlib
import functools
import statistics
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..tasks import MODEL, TASKS, inputs_for
from . import shapes
from .common import Bench, Results, Row, require_right, target, timed
from .subject import Subject, subject_of

NEW, CONTEXTS, _TURNS = 160, (1024, 16384), 5
_MUST = {"rewriting code": 2.2, "answering from a text": 2.2, "summarising": 1.4}  # any other task must not lose
_EDIT, _WRONG = "rewriting code", 0.2


def _row(what: str, ours: float, plain: float) -> Row:
    return {"what": what, "decoding": "fused", "unit": "ms", "ours": ours, "against": plain}


def _over_plain(bench: Bench, subject: Subject, prompt: Tensor, must: float, **options: Any) -> Iterator[Row]:
    """The two take turns, after a call that warms each up, and must give the same tokens."""
    bench.kernel.accelerate(drafting := subject.copy())
    bench.accelerate(plain := subject.copy())
    common = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": NEW, "do_sample": False}
    calls = functools.partial(drafting.generate, prompt, **common, **options), lambda: plain.generate(prompt, **common)
    rounds = [[timed(call, bench.device) for call in calls] for _ in range(1 + _TURNS)]
    for (_, ours), (_, expected) in rounds:
        require_right("the text with drafts", 0 if torch.equal(ours, expected) else torch.inf)
    new = expected.shape[1] - prompt.shape[1]
    times = [statistics.median(results[i][0] for results in rounds[1:]) / new for i in (0, 1)]
    what = f"a token of {new}, with the prefill"
    yield _row(what, *times) | target(f"{what}: speed over plain decoding", times[1] / times[0], must)


@functools.cache
def _real(device: torch.device) -> tuple[Subject, dict[str, Tensor]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    stock = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, use_kernels=False).to(device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return Subject(stock), {name: inputs_for(tokenizer, task).input_ids.to(device) for name, task in TASKS.items()}


def _task(bench: Bench, name: str) -> Iterator[Row]:
    subject, prompts = _real(bench.device)
    return _over_plain(bench, subject, prompts[name], _MUST.get(name, 0.97))


def _real_edit(bench: Bench) -> tuple[Tensor, Tensor]:
    """The prompt, and the same with the real model's answer."""
    subject, prompts = _real(bench.device)
    bench.accelerate(model := subject.copy())
    return prompts[_EDIT], model.generate(prompts[_EDIT], min_new_tokens=NEW, max_new_tokens=NEW, do_sample=False)


@contextlib.contextmanager
def _scripted(bench: Bench, scripts: dict[int, Tensor]) -> Iterator[None]:
    """Every replayed step does its whole work, and then favours the next token of its model's script.

    `scripts` is by the address of a model's embedding.
    """
    way, loop = bench.part("models.decode.fused").FusedWay, bench.part("models.decode.loop")
    real, padded = way.stretch, {key: torch.nn.functional.pad(script[0], (0, 16)) for key, script in scripts.items()}

    def stretch(self: Any, *args: Any) -> Any:
        steps, script = real(self, *args), padded[self.decoder.embedding.weight.data_ptr()]

        def favour(logits: Tensor, first: int) -> Tensor:
            places = steps.room.position + torch.arange(first, first + logits.shape[1], device=logits.device)
            return logits.scatter_(2, script[places][None, :, None], 1e4)

        return steps._replace(
            step=lambda tokens: favour(steps.step(tokens)[:, None], 0)[:, 0],  # which has moved the position on
            look_ahead=lambda tokens: favour(steps.look_ahead(tokens), 1),
        )

    real_generate = loop.generate

    def generate(*args: Any) -> Any:  # and so not the trial of `accelerate`
        with mock.patch.object(way, "stretch", stretch):
            return real_generate(*args)

    with mock.patch.object(loop, "generate", generate):
        yield


def _address(subject: Subject) -> int:
    return subject.stock.get_input_embeddings().weight.data_ptr()


def _large_edit(bench: Bench) -> Iterator[Row]:
    (prompt, script), subject = _real_edit(bench), subject_of(shapes.LLAMA_8B, bench.device)
    with _scripted(bench, {_address(subject): script}):
        yield from _over_plain(bench, subject, prompt, 3)


def _assisted(bench: Bench) -> Iterator[Row]:
    small, subject = subject_of(shapes.LLAMA_1B, bench.device), subject_of(shapes.LLAMA_8B, bench.device)
    script = subject.request(1, 2 * NEW, 0).prompt
    wrong = torch.rand(script.shape, generator=torch.Generator().manual_seed(0)).to(script.device) < _WRONG
    bench.accelerate(assistant := small.copy())
    with _scripted(bench, {_address(subject): script, _address(small): script + wrong}):
        yield from _over_plain(bench, subject, script[:, :NEW], 1.5, assistant_model=assistant)


def _wide_step(bench: Bench, context: int) -> Iterator[Row]:
    from transformers import DynamicCache

    subject = subject_of(shapes.LLAMA_8B, bench.device)
    bench.accelerate(model := subject.copy())
    prompt, tokens = subject.request(1, context + 8, 0).prompt.split((context, 8), 1)
    way, kept = bench.part("models.decode.ways").fused_way(model, type(subject.stock)), bench.part("models.decode.kept")
    arguments = {way.cache_name: DynamicCache(config=model.config), "use_cache": True, "return_dict": True}
    vocabulary = model(prompt, logits_to_keep=1, **arguments).logits.shape[-1]
    stretch = way.stretch(arguments | {"input_ids": tokens[:, :1]}, buffers := kept.Kept(bench.device), 8)
    replay = kept.Replays(buffers)

    def steps(width: int) -> Tensor:
        return [stretch.logits_ahead(replay, tokens[:, :width], vocabulary) for _ in range(NEW // 8)][-1][:, 0].clone()

    rounds = [[timed(functools.partial(steps, width), bench.device) for width in (8, 1)] for _ in range(1 + _TURNS)]
    require_right("a token's logits among 8", 0 if all(a.equal(b) for (_, a), (_, b) in rounds) else torch.inf)
    wide, plain = (statistics.median(results[i][0] for results in rounds[1:]) / (NEW // 8) for i in (0, 1))
    what = "a step of 8 tokens, over a step of 1"
    yield _row(what, wide, plain) | target(what, wide / plain, 1.12, at_most=True)


def speculation_suite(bench: Bench) -> Results:
    """Greedy calls at batch 1 in bf16, by the wall clock, against the same model with `speculate=False`, whose tokens
    they must equal. The tasks run on the real weights of SmolLM2-135M-Instruct. 8B and 1B are Llama's shapes with
    random weights, whose logits are raised after each step so that they follow a script: SmolLM2's rewriting of the
    code, or random tokens of which the assistant has 80%.
    """
    cases = {f"{name}, 135M": functools.partial(_task, bench, name) for name in TASKS}
    cases |= {f"{context} tokens of context, 8B": functools.partial(_wide_step, bench, context) for context in CONTEXTS}
    cases[f"{_EDIT}, 8B"] = functools.partial(_large_edit, bench)
    cases["a 1B assistant, 8B"] = functools.partial(_assisted, bench)
    try:
        with bench.force():
            rows = bench.measure(cases)
    finally:
        _real.cache_clear()
    return Results(rows, [target("figures that miss their target", sum(row.get("met") is False for row in rows))])
