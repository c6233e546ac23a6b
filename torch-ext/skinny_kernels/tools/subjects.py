"""What there is to tune in a model: its layers' shapes, and the problems that its decoding step runs."""

import copy
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..models.accelerate import accelerate
from ..models.decode.decoder import UnfusableError
from ..models.decode.families import family_of
from ..ops.experts.choice import ExpertsProblem
from ..ops.linear.problem import Problem
from ..runtime import paths
from ..runtime.plans import observe
from .samples import HALVES

_PROMPT, _NEW = 2, 3  # tokens; the prompt's calls have other row counts than a step's


def loaded_model(model: Any) -> Any:
    """The model, or a pipeline's; None for an id, a folder or None."""
    if model is None or isinstance(model, (str, os.PathLike)):
        return None
    loaded = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    if not hasattr(loaded, "generate"):
        raise TypeError(f"model is a {type(model).__name__}, but it must be an id, a folder, or have `generate`")
    return loaded


def _from_config(config: Any, **options: Any) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    auto = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
    return auto.from_config(config, **options).eval()


def _on_meta(model_id: str) -> Any:
    from transformers import AutoConfig

    with torch.device("meta"):
        return _from_config(AutoConfig.from_pretrained(model_id))


def linear_shapes(model_id: str) -> list[tuple[int, int]]:
    """The distinct (N, K) of the linear layers of a causal language model, given its id or folder."""
    return sorted({(m.out_features, m.in_features) for m in _on_meta(model_id).modules() if isinstance(m, nn.Linear)})


def _rows(p: Any) -> int:
    return p.m if isinstance(p, Problem) else p.rows if isinstance(p, ExpertsProblem) else p.batch


def steps_of(model: Any, batches: Sequence[int]) -> list[list[Any]]:
    """For each batch size, the problems of a layer in their order; and apart from them, the head's."""
    groups, vocabulary = [], model.config.get_text_config().vocab_size
    for batch in sorted(set(batches)):
        prompt = torch.arange(1, 1 + _PROMPT, device=model.device).repeat(batch, 1)
        options = {"max_new_tokens": _NEW, "min_new_tokens": _NEW, "do_sample": False, "num_beams": 1}
        options |= {"num_return_sequences": 1, "pad_token_id": 0}
        with paths.trial():
            seen = observe(lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options))  # noqa: B023
        step = [p for p in seen if _rows(p) == batch]
        head = [p for p in step if isinstance(p, Problem) and p.n == vocabulary and not (p.gate or p.residual)]
        groups += [group for group in ([p for p in step if p not in head], head) if group]
    if not groups:
        raise ValueError("model runs none of our kernels; call accelerate(model) first, in bf16 or fp16")
    return groups


def steps_from_config(
    model_id: str, formats: Sequence[str], batches: Sequence[int], device: torch.device
) -> Iterator[list[Any]]:
    """`steps_of` a random model that is cut after one layer of each kind, if it would be fused, in each format."""
    whole = _on_meta(model_id)
    try:
        layers = family_of(whole, type(whole)).text_model(whole).layers
    except UnfusableError:
        return
    config = copy.deepcopy(whole.config)
    text = config.get_text_config()
    types = getattr(text, "layer_types", None) or [None] * len(layers)
    kinds = [(kind, *map(type, layer.children())) for kind, layer in zip(types, layers, strict=False)]
    text.num_hidden_layers = 1 + max(map(kinds.index, kinds))
    if types[0]:
        text.layer_types = types[: text.num_hidden_layers]
    if getattr(text, "num_kv_shared_layers", 0):
        text.num_kv_shared_layers = 0
    for dtype, _, weights in (name.partition("-") for name in formats):
        if dtype in HALVES and not weights.endswith("blocks"):
            with torch.random.fork_rng([device.index] if device.type == "cuda" else []), device:
                model = _from_config(config, dtype=HALVES[dtype])
            accelerate(model, weights=weights or None)
            yield from steps_of(model, batches)
