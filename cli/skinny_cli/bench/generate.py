"""Eager `generate` on random weights of published shapes, before and after `accelerate`."""

import statistics
import time
from typing import Any

import torch
from rich.progress import track

from .common import Bench, Results, Row, target

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
MODELS = {
    "Llama 8B": ("llama", (4096, 14336, 32, 32, 128256), {}),
    "Qwen3 0.6B": ("qwen3", (1024, 3072, 28, 16, 151936), {"head_dim": 128, "tie_word_embeddings": True}),
}
PROMPT, NEW = 128, 32


def _milliseconds(model: Any, prompt: torch.Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(prompt, max_new_tokens=NEW, min_new_tokens=NEW, do_sample=False, pad_token_id=0)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / NEW


def generate_suite(bench: Bench) -> Results:
    """Milliseconds a token at batch 1, prefill included."""
    from transformers import AutoConfig, AutoModelForCausalLM

    rows: list[Row] = []
    for name, (family, sizes, more) in track(MODELS.items(), "generate"):
        config = AutoConfig.for_model(family, **dict(zip(_SIZES, sizes, strict=True)), num_key_value_heads=8, **more)
        with bench.device:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(1, config.vocab_size, (1, PROMPT), device=bench.device)
        stock, ours = [], []
        for _ in range(4):  # the first turn warms up
            bench.kernel.restore(model)
            stock.append(_milliseconds(model, prompt))
            bench.kernel.accelerate(model)
            ours.append(_milliseconds(model, prompt))
        read = sum(m.weight.nbytes for m in model.modules() if isinstance(m, torch.nn.Linear))
        row: Row = {"model": name, "floor": read / bench.ceiling / 1000}
        row["stock"], row["ours"] = statistics.median(stock[1:]), statistics.median(ours[1:])
        rows.append(row | {"ratio": row["stock"] / row["ours"]})
    return Results(rows, [target(f"{row['model']}: x stock", row["ratio"], 1) for row in rows])
