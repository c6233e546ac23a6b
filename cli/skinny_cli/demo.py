"""Generates text with a model before and after `accelerate`."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from .hub import exported_kernel
from .rocm import wrong_torch
from .tasks import TASKS, inputs_for


def demo(model_id: str, prompt: str, tokens: int) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.bfloat16, use_kernels=False).to(device)
    inputs = inputs_for(tokenizer, prompt).to(device)

    kernel = exported_kernel()
    print(f"Loaded {kernel.__name__} with get_kernel.")
    if device.type == "cuda":
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        print(wrong_torch() or "There is no GPU here.")
        print("The binaries stay unused, and the layers run on PyTorch.")
    stock = model.generate(
        **inputs, max_new_tokens=tokens, do_sample=False, output_scores=True, return_dict_in_generate=True
    )
    before, stock_tokens = _show("Before", model, tokenizer, inputs, tokens)
    print(f"\n{kernel.accelerate(model)}")
    with kernel.record_paths() as routes:  # in the call that warms up, since a later one may only replay its graphs
        model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    after, our_tokens = _show("After", model, tokenizer, inputs, tokens)
    print(f"\n{compare(stock_tokens, our_tokens, stock.scores, tokenizer)}")

    if device.type == "cuda":
        print(f"\nAfter / before: {after / before:.2f}x.")
    if routes:
        print("\nThe calls took these paths. A step that is replayed from a graph counts once.")
    paths: Counter[tuple[str, str, str]] = Counter()
    for route, count in routes.items():
        paths[route.op, route.path, "" if route.path == "kernel" else f" ({route.detail})"] += count
    for (op, path, reason), count in sorted(paths.items()):
        print(f"  {count:7} {op}: {path}{reason}")
    if device.type == "cuda":
        _show_edit(kernel, model, tokenizer, tokens)


def _show_edit(kernel: Any, model: Any, tokenizer: Any, tokens: int) -> None:
    print(f"\nAn answer that repeats its prompt takes several tokens a step:\n{TASKS['rewriting code']}")
    inputs, runs = inputs_for(tokenizer, TASKS["rewriting code"]).to(model.device), []
    for speculate in (False, True):
        kernel.accelerate(model, speculate=speculate)
        model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        runs.append(_show(f"With speculate={speculate}", model, tokenizer, inputs, tokens))
    (plain, expected), (speed, got) = runs
    verdict = "The tokens are the same." if got == expected else "The tokens differ: please report it."
    print(f"\nWith / without: {speed / plain:.2f}x. {verdict}")


def compare(before: list[int], after: list[int], scores: Sequence[torch.Tensor], tokenizer: Any) -> str:
    """Whether the two texts are the same, or why they part. `scores` are the stock model's, for each token."""
    at = next((i for i, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), None)
    if at is None:
        return "The two texts are the same."
    stock, ours = (scores[at][0, tokens[at]].item() for tokens in (before, after))
    words = " and ".join(repr(tokenizer.decode(tokens[at])) for tokens in (before, after))
    text = f"The texts part at token {at + 1}, where the stock model scores {words} {stock:.2f} and {ours:.2f}."
    # Each layer rounds, so two right runs differ by a few units in the last place of a logit.
    if abs(stock - ours) <= 4 * torch.finfo(torch.bfloat16).eps * abs(stock):
        return f"{text} That is a tie within bf16's rounding, and the kernels round in other places."
    return f"{text} That is more than rounding usually explains: run `skinny-kernels check`, and please report it."


def _show(title: str, model: Any, tokenizer: Any, inputs: Any, tokens: int) -> tuple[float, list[int]]:
    start = time.perf_counter()
    new = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    speed = len(new) / (time.perf_counter() - start)
    print(f"\n{title}: {speed:.1f} tokens/s\n{tokenizer.decode(new, skip_special_tokens=True)}")
    return speed, new
