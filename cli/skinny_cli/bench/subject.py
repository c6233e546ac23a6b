"""A stock model with random weights, and copies of it."""

import copy
import functools
from typing import Any

import torch
from torch import nn

from .request import END, Request
from .shapes import ModelShape


class Subject:
    """`stock` is never changed. It is the reference for its copies."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def request(self, batch: int, prompt: int, new: int, **options: Any) -> Request:
        """The prompt is random, and from the lower half of the vocabulary, where no token stands for an image."""
        tokens = self.stock.get_input_embeddings().num_embeddings
        generator = torch.Generator().manual_seed(prompt)
        ids = torch.randint(END + 1, tokens // 2, (batch, prompt), generator=generator)
        return Request(ids.to(self.stock.device), new, options)

    def copy(self) -> Any:
        """Another model on the same memory."""
        return copy.deepcopy(self.stock, {id(p): nn.Parameter(p.data) for p in self.stock.parameters()})

    def dequantised(self, model: Any, names: list[str]) -> Any:
        """A stock model with the values that `model`'s quantised layers of these names stand for."""
        reference = self.copy()
        for name in names:
            weight, _, scale = model.get_submodule(name).operands()
            real = weight.dequantize() if scale is None else weight.float() * scale.reshape(-1, 1)
            reference.get_submodule(name).weight = nn.Parameter(real.bfloat16())
        return reference

    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.stock.parameters())

    def step_bytes(self) -> int:
        """Of the weights that one sequence's decoding step multiplies by."""
        modules = (*self.stock.get_decoder().modules(), self.stock.lm_head)
        dense = sum(module.weight.nbytes for module in modules if isinstance(module, nn.Linear))
        blocks = [(each.gate, each.experts) for each in modules if "experts" in each._modules]
        chosen = (router.top_k * sum(stack[0].nbytes for stack in experts.parameters()) for router, experts in blocks)
        return dense + sum(chosen) + sum(router.weight.nbytes for router, _ in blocks)


@functools.lru_cache(1)
def subject_of(shape: ModelShape, device: torch.device) -> Subject:
    """In bf16. Cases that follow each other share it."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    auto = AutoModelForCausalLM if shape.vision is None else AutoModelForImageTextToText
    with device:
        stock = auto.from_config(shape.config(), dtype=torch.bfloat16).eval()
    for module in stock.modules():
        # Gemma 4 learns its scores' scale in these weights. With ones, two right runs would share no token.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data.fill_(module.head_dim**-0.5)
    stock.lm_head.weight.data[END] = 0  # so `generate` looks for the end token, and does not find it
    return Subject(stock)
