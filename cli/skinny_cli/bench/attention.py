"""`decode_attention` over a long cache, against the floor and against torch's attention."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .common import Bench, Results, Row, require_close, require_right, target

CONTEXT, BATCHES = 32768, (1, 8)
# KV heads, query heads for each, and their width.
HEADS = {
    "Llama 8B, Ministral 8B": (8, 4, 128),
    "Granite 2B": (8, 4, 64),
    "SmolLM3 3B": (4, 4, 128),
    "OLMo 3 7B": (32, 1, 128),
    "Gemma 3 4B": (4, 2, 256),
    "Qwen3.5 4B": (4, 4, 256),
    "Gemma 4": (4, 2, 512),
    "Gemma 3 1B": (1, 4, 256),
    "Gemma 4 E2B": (1, 8, 512),
}


def _measure(bench: Bench, batch: int, kv_heads: int, group: int, width: int) -> Iterator[Row]:
    problem = bench.part("ops.attention.choice").AttentionProblem("bf16", batch, kv_heads, group, width)
    moved = 4 * batch * kv_heads * width * CONTEXT
    copies = -(-bench.timing.ROTATION_BYTES // moved)
    case, calls = bench.samples.Decoding(problem, bench.device, CONTEXT, copies), bench.timing.calls_for(copies, moved)
    require_right("decode_attention", 0 if case.is_right() else torch.inf)
    queries = case.qkv[0].unflatten(1, (kv_heads, group))  # as rows of their KV head, so that no key is copied
    filled = [[cache[:, :, :CONTEXT] for cache in pair] for pair in case.caches]

    def stock(turn: int) -> torch.Tensor:
        return scaled_dot_product_attention(queries, *filled[turn % copies])

    query, keys, values = (tensor[0].float() for tensor in (queries, *filled[0]))
    exact, times = (query @ keys.mT * width**-0.5).softmax(-1) @ values, []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
            result = None
            with contextlib.suppress(RuntimeError):  # it has no kernel for these heads
                result = stock(0)
            if result is not None:
                require_close("torch's attention", result[0], exact, 0.02)
                times.append(bench.timing.graph_time(stock, calls))
    ours = bench.timing.graph_time(case.run, calls)
    yield {"batch": batch, "MB": moved / 1e6, "floor": moved / bench.ceiling, "ours": ours, "torch": min(times)}


def attention_suite(bench: Bench) -> Results:
    """One bf16 token for each sequence, after 32,768 others, in a graph. The floor is the time to read their keys and
    values. Ours also rotates the token, appends it and merges its splits. torch's SDPA only attends, on whichever of
    its backends is fastest.
    """
    cases = {
        f"{name}, batch {batch}": functools.partial(_measure, bench, batch, *heads)
        for name, heads in HEADS.items()
        for batch in BATCHES
    }
    with bench.force():
        rows = bench.measure(cases)
    return Results(rows, [target(row["name"], row["floor"] / row["ours"], 0.8) for row in rows])
