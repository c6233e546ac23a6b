"""A stock model with random weights, and copies of it."""

import copy
import functools
from typing import Any

import torch
from torch import nn

from .request import END, Request
from .shapes import ModelShape


class Subject:
    """`stock` is the reference for its copies, and is never accelerated."""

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
        take_real_values(reference := self.copy(), model, names)
        return reference

    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.stock.parameters())


def take_real_values(stock: Any, model: Any, names: list[str]) -> None:
    """New parameters for `stock`, in its own layout, from `model`'s quantised layers of these names."""
    for name in names:
        parent, _, leaf = name.rpartition(".")
        owner = stock.get_submodule(parent)
        owner, leaf = (owner, leaf) if leaf in owner._parameters else (getattr(owner, leaf), "weight")
        old = getattr(owner, leaf)
        real = model.get_submodule(name).dequantize(old.dtype)
        if getattr(owner, "is_transposed", False):
            real = real.view(old.mT.shape)
            alternate = leaf == "gate_up_proj" and not owner.is_concatenated
            real = (real.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if alternate else real).mT.contiguous()
        setattr(owner, leaf, nn.Parameter(real.view(old.shape)))


def step_bytes(model: Any) -> int:
    """Of the weights and scales that one sequence's decoding step multiplies by."""

    def size(module: nn.Module) -> int:
        return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))

    modules = {*model.get_decoder().modules(), model.lm_head}
    total = 0
    for block in [module for module in modules if "experts" in module._modules]:
        router = next(child for child in block.children() if hasattr(child, "top_k"))
        total += size(router) + size(block.experts) * router.top_k // len(router.weight)
        modules -= set(block.experts.modules())
    return total + sum(size(module) for module in modules if isinstance(module, nn.Linear))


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
