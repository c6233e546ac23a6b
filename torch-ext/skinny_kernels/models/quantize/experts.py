"""A layer's experts with quantised weights."""

from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.torch_private import is_any_autocast_enabled
from .. import hf
from ..experts_layer import through_experts
from ..matching import match, original, witness_of
from .linear import QuantizedLinear

STACKS = ("gate_up_proj", "down_proj")
_GPT_OSS = original("GptOss", "Experts", "gpt_oss")


def is_gpt_oss(module: nn.Module) -> bool:
    """Its stacks are transposed and have biases, and the rows of gate and up alternate."""
    witness = "gate_up_proj_bias" in module._parameters and witness_of(type(module), _GPT_OSS)
    return bool(witness and vars(module).keys().isdisjoint(witness.methods) and hf.has_exact_experts(module))


def can_convert(module: Any) -> bool:
    stacks = [module._parameters.get(name) for name in STACKS]
    return (
        all(type(stack) is nn.Parameter and stack.dim() == 3 for stack in stacks)
        and len(stacks[0]) == getattr(module, "num_experts", None)
        and (is_gpt_oss(module) or (match(module)[0] == "Experts" and hf.has_stock_experts(module)))
    )


def gate_first(alternating: Tensor) -> Tensor:
    """Along the second dimension."""
    return alternating.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def linear_of(n: int, k: int, weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """On the tensors' own memory. Those that need gradients become trainable parameters."""
    linear = nn.Linear(k, n, bias=False, device="meta")
    linear.weight, linear.bias = (t if t is None else nn.Parameter(t, t.requires_grad) for t in (weight, bias))  # type: ignore[assignment]
    return linear


def stand_ins(name: str, module: Any) -> Iterator[tuple[str, nn.Linear]]:
    """The names and sizes of the linear layers that `convert` would make. Their weights share the stacks' memory."""
    for leaf in STACKS:
        stack = module._parameters[leaf]
        count, n, k = stack.mT.shape if is_gpt_oss(module) else stack.shape
        yield f"{name}.{leaf}".removeprefix("."), linear_of(count * n, k, stack.detach())


def _adapter_error(name: str) -> TypeError:
    return TypeError(
        f"{name} is in quantised experts, which take no adapter. Leave them out of the adapter's targets, or keep them "
        "in 16 bits with weights={'experts': None, '*': ...}"
    )


def load_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of transformers' own method, which would only log the tensors for the stacks as unexpected."""
    earlier = set(getattr(model, "peft_config", ()))
    result = type(model).load_adapter(model, *args, **kwargs)
    if unplaced := [key for key in getattr(result, "unexpected_keys", ()) if ".experts." in key]:
        model.delete_adapter(list(set(model.peft_config) - earlier))
        raise _adapter_error(min(unplaced))
    return result


class QuantizedExperts(nn.Module):
    """Each stack is a linear layer of all the experts' rows, so that it is guarded, moved and saved as any other is.

    An expert's gate comes before its up. A stack may stay in 16 bits.
    """

    num_experts: int
    is_clamped: bool  # whether it has gpt-oss's gate, with the next two
    limit: float
    alpha: float

    @classmethod
    def take_over(cls, module: Any) -> dict[str, Tensor]:
        """Turn the module into one of these in place, as yet with no stacks. Returns the parameters that it had."""
        module.is_clamped = is_gpt_oss(module)
        module.__class__, tensors = cls, dict(module._parameters)
        module._parameters.clear()
        module._modules.clear()
        if (slot := hf.forward_slot(module)) == "forward":
            module.__dict__.pop(slot, None)
        else:
            module.__dict__[slot] = MethodType(cls.forward, module)
        return tensors

    @classmethod
    @torch.enable_grad()  # or the rearranged tensors would forget that they need gradients
    def convert(cls, module: Any) -> None:
        """The stacks are still in 16 bits afterwards."""
        linears = {}
        for leaf in STACKS:
            stack, bias = module._parameters[leaf], module._parameters.get(f"{leaf}_bias")
            if bias is not None:
                stack = stack.mT
                if leaf == "gate_up_proj":
                    stack, bias = gate_first(stack), gate_first(bias)
            rows = stack.flatten(0, 1).contiguous()
            linears[leaf] = linear_of(len(rows), rows.shape[1], rows, None if bias is None else bias.flatten())
        cls.take_over(module)
        module._modules.update({leaf: linear.train(module.training) for leaf, linear in linears.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in STACKS and not isinstance(value, nn.Linear):
            raise _adapter_error(name)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """PEFT would leave out an adapter's tensors for the stacks with a mere warning."""
        if adapted := [key for key in state_dict if key.startswith(prefix) and "lora_" in key.removeprefix(prefix)]:
            raise _adapter_error(adapted[0])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def operands(self) -> dict[str, Any]:
        """The arguments of `experts` that are this layer's own."""
        arguments: dict[str, Any] = {}
        if self.is_clamped:
            arguments.update(limit=self.limit, slope=self.alpha, up_offset=1.0)
        count = self.num_experts
        for leaf, name in zip(STACKS, ("gate_up", "down"), strict=True):
            layer: Any = self._modules[leaf]
            if isinstance(layer, QuantizedLinear):
                arguments[name] = layer.quantized_weight().as_stack(count)
            else:
                arguments[name] = layer.weight.unflatten(0, (count, -1))
            arguments[f"{name}_bias"] = None if layer.bias is None else layer.bias.view(count, -1)
        return arguments

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, kind = hidden_states, hidden_states.device.type
        with hf.brought_in(self.children()):
            operands = self.operands()
            if is_any_autocast_enabled() and torch.is_autocast_enabled(kind):
                x = x.to(torch.get_autocast_dtype(kind))
                operands |= {name: value.to(x.dtype) for name, value in operands.items() if isinstance(value, Tensor)}
            y = through_experts(x, top_k_index.long(), top_k_weights, self.num_experts, **operands)
        return y.to(hidden_states.dtype)
