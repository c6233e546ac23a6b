"""`generate` on random weights of published shapes, against transformers' static cache with `torch.compile`."""

import importlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from rich.progress import track

from ..hub import exported_kernel
from .common import Bench, Results, Row, require_right, target

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "8B": ("llama", (4096, 14336, 32, 32, 128256), {}),
    "1B": ("llama", (2048, 8192, 16, 32, 128256), {"tie_word_embeddings": True}),
    "0.6B": ("qwen3", (1024, 3072, 28, 16, 151936), {"head_dim": 128, "tie_word_embeddings": True}),
    "small": ("llama", (1536, 8960, 4, 24, 32000), {}),  # for the suite `interfaces`
}
NEW, EAGER_STEPS = 128, 16
_JOB_BYTES = 22e9  # of GPU memory for one case


class Case(NamedTuple):
    model: str
    batch: int
    prompt: int
    must: float  # times the compiled speed
    must_without_pdl: float | None = None
    must_quantised: tuple[tuple[str, float], ...] = ()  # for each format

    def __str__(self) -> str:
        return f"{self.model}, batch {self.batch}, prompt {self.prompt}"


CASES = (
    Case("0.6B", 1, 128, 3.5),
    Case("1B", 1, 128, 2.5, 2),
    Case("8B", 1, 128, 1.7, 1.5, (("fp8", 2.5), ("int4", 3.3))),
    Case("8B", 8, 128, 1.3),
    Case("8B", 32, 128, 1.3),
    Case("8B", 1, 4096, 1.3),
)


def _milliseconds(call: Callable[[], object], turns: int = 1) -> float:
    times = []
    for _ in range(turns):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


class Subject:
    def __init__(self, case: Case) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        family, sizes, more = MODELS[case.model]
        sizes_by_name = dict(zip(_SIZES, sizes, strict=True))
        config = AutoConfig.for_model(
            family, **sizes_by_name, num_key_value_heads=8, max_position_embeddings=8192, **more
        )
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            self.prompt = torch.randint(3, config.vocab_size, (case.batch, case.prompt))

    def generate(self, new: int = NEW, **options: Any) -> Any:
        options |= {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "pad_token_id": 0}
        return self.model.generate(self.prompt, attention_mask=torch.ones_like(self.prompt), **options)

    def per_token(self, turns: int = 3, **options: Any) -> float:
        return _milliseconds(lambda: self.generate(**options), turns) / NEW

    def second_logits(self) -> torch.Tensor:
        """Those of a decoding step, on a token that does not depend on rounding."""
        forced = [lambda input_ids, scores: torch.zeros_like(scores)]
        return self.generate(2, logits_processor=forced, return_dict_in_generate=True, output_logits=True).logits[1]

    def eager_step(self) -> float:
        output = self.model(self.prompt, logits_to_keep=1)
        cache = {name: value for name, value in output.items() if name != "logits"}
        return _milliseconds(lambda: self.model(self.prompt[:, :1], **cache), EAGER_STEPS)


def _work(case: Case, ceiling: float, all_warm: Any, turn: Any) -> Row:
    """Cases compile side by side, each in its own process, and are then timed one at a time."""
    try:
        kernel, subject = exported_kernel(), Subject(case)
        subject.generate(cache_implementation="static")
    finally:
        all_warm.wait()
    with turn:
        return _measure(kernel, case, subject, ceiling)


@torch.no_grad()
def _measure(kernel: Any, case: Case, subject: Subject, ceiling: float) -> Row:
    model, held = subject.model, sum(p.nbytes for p in subject.model.parameters())
    force = importlib.import_module(f"{kernel.__name__}.runtime.plans").force
    read = sum(m.weight.nbytes for m in model.modules() if isinstance(m, torch.nn.Linear))
    row: Row = {"case": str(case), "floor": read / ceiling / 1000}
    row["compiled"] = subject.per_token(cache_implementation="static")
    expected, other = subject.second_logits(), torch.cuda.memory_allocated() - held
    torch.cuda.reset_peak_memory_stats()
    row["eager"], peak = subject.per_token(1), torch.cuda.max_memory_allocated() - other
    prefill, step = _milliseconds(lambda: subject.generate(1), 5), subject.eager_step()

    with force(tuned=False):
        torch.cuda.reset_peak_memory_stats()
        first = _milliseconds(lambda: (kernel.accelerate(model), subject.generate()))
        row["ours"] = subject.per_token()
        row["memory / stock"] = (torch.cuda.max_memory_allocated() - other) / peak
        # Two right bf16 runs of a deep random model differ by some percent, and a wrong one by over 100.
        row["logits apart"] = ((subject.second_logits() - expected).norm() / expected.norm()).item()
        require_right(str(case), row["logits apart"] / 0.25)
        row["prefill / stock"] = _milliseconds(lambda: subject.generate(1), 5) / prefill
        row["first call, s"] = (first - row["ours"] * NEW) / 1000
        row["stock step"], row["our step"] = step, subject.eager_step()
        if case.must_without_pdl:
            with force(pdl=False):
                row["no PDL"] = subject.per_token()
        for weights, _ in case.must_quantised:
            row |= _quantised(kernel, Subject(case), weights, prefill)
    return row


def _quantised(kernel: Any, subject: Subject, weights: str, stock_prefill: float) -> Row:
    seconds = _milliseconds(lambda: kernel.accelerate(subject.model, weights=weights)) / 1000
    row = {weights: subject.per_token(), f"{weights}: quantising, s": seconds}
    return row | {f"{weights}: prefill / stock": _milliseconds(lambda: subject.generate(1), 5) / stock_prefill}


def generate_suite(bench: Bench) -> Results:
    """Milliseconds a token, prefill included."""
    torch.cuda.empty_cache()
    jobs = max(1, int(torch.cuda.mem_get_info()[0] // _JOB_BYTES))
    context, rows = multiprocessing.get_context("spawn"), []
    for first in track(range(0, len(CASES), jobs), "generate"):
        cases = CASES[first : first + jobs]
        with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
            shared = bench.ceiling, manager.Barrier(len(cases)), manager.Lock()
            rows += [future.result() for future in [pool.submit(_work, case, *shared) for case in cases]]
    return Results(rows, _summary(rows))


def _summary(rows: list[Row]) -> list[Row]:
    summary = []
    for case, row in zip(CASES, rows, strict=True):
        for name, must in (("ours", case.must), ("no PDL", case.must_without_pdl), *case.must_quantised):
            if must:
                summary.append(target(f"{case}, {name}: x compiled", row["compiled"] / row[name], must))
    summary.append(target("an eager step: worst x stock", min(r["stock step"] / r["our step"] for r in rows), 2))
    for name, must in (("first call, s", 3), ("prefill / stock", 1.05), ("memory / stock", 1.05)):
        summary.append(target(f"{name}: worst", max(row[name] for row in rows), must, at_most=True))
    return summary
