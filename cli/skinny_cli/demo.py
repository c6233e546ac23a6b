"""Generates text with a model before and after `accelerate`."""

import time
from collections import Counter
from typing import Any

import torch

from .hub import exported_kernel


def demo(model_id: str, prompt: str, tokens: int) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.bfloat16, use_kernels=False).to(device)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    inputs = inputs.to(device)

    kernel = exported_kernel()
    print(f"Loaded {kernel.__name__} with get_kernel.")
    if device.type == "cuda":
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        print("There is no GPU here, so the binaries stay unused and the ops take their PyTorch path.")
    before = _show("Before", model, tokenizer, inputs, tokens)
    print(f"\n{kernel.accelerate(model)}")
    after = _show("After", model, tokenizer, inputs, tokens)
    with kernel.record_paths() as routes:
        model.generate(**inputs, max_new_tokens=tokens, do_sample=False)

    if device.type == "cuda":
        print(f"\nAfter / before: {after / before:.2f}x.")
    print("\nThe calls took these paths. A step that is replayed from a graph counts once.")
    paths: Counter[tuple[str, str, str]] = Counter()
    for route, count in routes.items():
        paths[route.op, route.path, "" if route.path == "kernel" else f" ({route.detail})"] += count
    for (op, path, reason), count in sorted(paths.items()):
        print(f"  {count:7} {op}: {path}{reason}")


def _show(title: str, model: Any, tokenizer: Any, inputs: Any, tokens: int) -> float:
    model.generate(**inputs, max_new_tokens=tokens, do_sample=False)  # stock attention is slow at each new length
    start = time.perf_counter()
    new = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    speed = len(new) / (time.perf_counter() - start)
    print(f"\n{title}: {speed:.1f} tokens/s\n{tokenizer.decode(new, skip_special_tokens=True)}")
    return speed
