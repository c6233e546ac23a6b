"""The `forward` that `accelerate` gives Mixtral's experts and their copies, which are gated MLPs in two stacks.

It is not among the layers for `kernelize`, since what it may replace depends on transformers' private settings.
"""

from typing import Any

import torch
from torch import Tensor

from .. import layers
from ..ops.experts.op import experts
from . import hf

MOST_ROWS_AN_EXPERT = 8  # in the mean. With more, the loop spends its time on x, and torch's GEMM may be faster.


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x, stacks = hidden_states, (module.gate_up_proj, module.down_proj)
    usual = (
        all(layers.is_ordinary(stack, x) and stack.is_contiguous() and stack.shape[2] % 8 == 0 for stack in stacks)
        and layers.can_skip_silu(module.act_fn, x)
        and top_k_index.dtype is torch.int64
        and top_k_index.numel() <= MOST_ROWS_AN_EXPERT * len(stacks[0])
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *stacks, top_k_weights)))
        and hf.has_stock_experts(module)
    )
    if not usual:
        return type(module).forward(module, x, top_k_index, top_k_weights)
    return through_experts(x, top_k_index, top_k_weights, module.num_experts, gate_up=stacks[0], down=stacks[1])


def through_experts(x: Tensor, indices: Tensor, shares: Tensor, count: int, **operands: Any) -> Tensor:
    """By transformers' convention, an index of `count` is skipped."""
    return experts(x, indices=indices, shares=torch.where(indices == count, 0, shares), **operands)
