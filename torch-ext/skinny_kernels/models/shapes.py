"""A model's GEMM shapes, from its config alone."""

import torch
from torch import nn


def linear_shapes(model_id: str) -> list[tuple[int, int]]:
    """The distinct (N, K) of the linear layers of a causal language model, given its id or folder."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(model_id)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    return sorted({(m.out_features, m.in_features) for m in model.modules() if isinstance(m, nn.Linear)})
