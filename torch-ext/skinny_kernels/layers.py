"""Stateless layers for `kernels.kernelize`. Each is only a `forward`, which runs on the module that it replaces.

Whatever an op would compute differently (autocast, mixed dtypes, DTensors or quantised weights), or has no kernel
for, goes to that module's own forward.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .formats import QuantizedWeight
from .ops.linear import Weight
from .ops.linear.registered import linear_plain
from .ops.rows.activation import silu_mul, silu_mul_apart
from .ops.rows.norm import rms_norm
from .runtime import devices, torch_private
from .runtime.register import PLAIN
from .runtime.torch_private import is_any_autocast_enabled

RESIDENT = "_skinny_resident_weight"  # where `accelerate` keeps a weight's stamp, on its module
_SILUS = (("torch.nn.modules.activation", "SiLU"), ("transformers.activations", "SiLUActivation"))
_HALVES = (torch.bfloat16, torch.float16)


def stamp(weight: Weight) -> tuple[int, ...] | None:
    """What changes when a weight is moved or written; None for tensors that keep no count of writes."""
    if isinstance(weight, QuantizedWeight):
        data, scales = stamp(weight.data), stamp(weight.scales)
        return None if data is None or scales is None else data + scales
    version = torch_private.version_of(weight)
    return None if version is None else (weight.data_ptr(), version)


def is_resident(module: nn.Module, weight: Weight) -> bool:
    """Whether nothing has written the weight since `accelerate` waited for the GPU."""
    return RESIDENT in module.__dict__ and module.__dict__[RESIDENT] == (stamp(weight) or ())


def is_static(module: nn.Module, weight: Weight) -> bool:
    return not is_compiling() and is_resident(module, weight)  # a compiled graph might write it


@torch_private.constant_when_compiled
def _has_binaries(device: torch.device) -> bool:
    return devices.gpu_of(device) is not None


def has_kernels(x: Tensor) -> bool:
    """Where there are none, a module's own code is faster than an op's reference."""
    return x.dtype in _HALVES and _has_binaries(x.device)


def is_ordinary(weight: Tensor, x: Tensor) -> bool:
    # During a tensor-parallel call, the weight is the rank's shard, as a plain tensor.
    return type(weight) in PLAIN and weight.dtype is x.dtype and has_kernels(x) and not is_any_autocast_enabled()


def can_skip_silu(activation: nn.Module, gate: Tensor) -> bool:
    cls, forward = type(activation), activation.__dict__.get("forward")
    return (
        (cls.__module__, cls.__name__) in _SILUS
        and (forward is None or getattr(forward, "__func__", None) is cls.forward)
        and not (activation._forward_hooks or activation._forward_pre_hooks)
        and type(gate) is Tensor
        and has_kernels(gate)
    )


def eps_of(norm: nn.Module) -> float | None:
    """Copies of one norm differ in its name, and so do releases. None if it has none, or two."""
    own = norm.__dict__
    eps = own.get("variance_epsilon", own.get("eps"))
    return eps if eps == own.get("eps", eps) else None


def _normed(norm: nn.Module, x: Tensor, weight: Tensor | None, offset: float = 0.0) -> Tensor | None:
    """In x's dtype. None where the norm's own code must run."""
    if not has_kernels(x) or is_any_autocast_enabled():
        return None
    if (eps := eps_of(norm)) is None or norm.__dict__.get("group_size"):
        return None
    if weight is None:  # our kernels need one, and torch has a single kernel for this
        return nn.functional.rms_norm(x, x.shape[-1:], None, eps)
    if type(weight) not in PLAIN or weight.dtype not in (x.dtype, torch.float32) or weight.shape != x.shape[-1:]:
        return None
    return rms_norm(x, weight, eps, offset=offset, static_weight=is_static(norm, weight))


class RMSNorm(nn.Module):
    """For Llama's and T5's RMSNorm and their copies, whose result has the dtype of `weight` if that is wider."""

    has_backward = True
    can_torch_compile = True
    weight: Tensor

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        y = _normed(self, hidden_states, weight) if weight.dtype is hidden_states.dtype else None
        return type(self).forward(self, hidden_states) if y is None else y


class OlmoRMSNorm(nn.Module):
    """For OLMo 2's RMSNorm and its copies, which apply `weight` in fp32."""

    has_backward = True
    can_torch_compile = True
    weight: Tensor

    def forward(self, hidden_states: Tensor) -> Tensor:
        y = _normed(self, hidden_states, self.weight)
        return type(self).forward(self, hidden_states) if y is None else y


class GemmaRMSNorm(nn.Module):
    """For Gemma's RMSNorm and its copies, which multiply by 1 + `weight`."""

    has_backward = True
    can_torch_compile = True
    weight: Tensor

    def forward(self, x: Tensor) -> Tensor:
        y = _normed(self, x, self.weight, 1.0)
        return type(self).forward(self, x) if y is None else y


class Gemma4RMSNorm(nn.Module):
    """For Gemma 4's RMSNorm and its copies, which have a `weight` only `with_scale`."""

    has_backward = True
    can_torch_compile = True
    weight: Tensor
    with_scale: bool

    def forward(self, hidden_states: Tensor) -> Tensor:
        y = _normed(self, hidden_states, self.weight if self.with_scale else None)
        return type(self).forward(self, hidden_states) if y is None else y


class WeightlessRMSNorm(nn.Module):
    """For NanoChat's RMSNorm and its copies."""

    has_backward = True
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        y = _normed(self, x, None)
        return type(self).forward(self, x) if y is None else y


class TorchRMSNorm(nn.Module):
    """For `nn.RMSNorm`."""

    has_backward = True
    can_torch_compile = True
    weight: Tensor | None
    normalized_shape: tuple[int, ...]

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        fits = weight is not None and weight.dtype is x.dtype and self.normalized_shape == x.shape[-1:]
        y = _normed(self, x, weight) if fits else None
        return type(self).forward(self, x) if y is None else y


class GatedRMSNorm(nn.Module):
    """For Qwen3-Next's gated RMSNorm and its copies, which multiply by an `activation` of the gate."""

    has_backward = True
    can_torch_compile = True
    weight: Tensor
    activation: str

    def forward(self, hidden_states: Tensor, gate: Tensor) -> Tensor:
        y = _normed(self, hidden_states, self.weight) if gate.shape == hidden_states.shape else None
        if y is None:
            return type(self).forward(self, hidden_states, gate)
        return y.mul_(sys.modules["transformers.activations"].ACT2FN[self.activation](gate.float()))


class Linear(nn.Module):
    """For `nn.Linear`."""

    has_backward = True
    can_torch_compile = True
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        own: Any = self._parameters  # a module's `__getattr__` costs as much as all that we add to torch's GEMM
        weight, bias = (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (self.weight, self.bias)
        if not is_ordinary(weight, input):
            return type(self).forward(self, input)
        return linear_plain(input, weight, bias, None, None, "", (), None, is_static(self, weight), None)


class SwiGLUMLP(nn.Module):
    """For Llama's MLP and its copies. It calls the three projections, so their hooks, adapters and swaps apply."""

    has_backward = True
    can_torch_compile = True
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module
    act_fn: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        gate, up, activation = self.gate_proj(x), self.up_proj(x), self.act_fn
        if can_skip_silu(activation, gate) and gate.dtype == up.dtype:
            return self.down_proj(silu_mul_apart(gate, up))
        return self.down_proj(activation(gate) * up)


class PackedSwiGLUMLP(nn.Module):
    """For Phi-3's MLP and its copies, where one projection gives the gate and then `up`."""

    has_backward = True
    can_torch_compile = True
    gate_up_proj: nn.Module
    down_proj: nn.Module
    activation_fn: nn.Module

    def forward(self, hidden_states: Tensor) -> Tensor:
        gate_up, activation = self.gate_up_proj(hidden_states), self.activation_fn
        if can_skip_silu(activation, gate_up):
            return self.down_proj(silu_mul(gate_up))
        gate, up = gate_up.chunk(2, -1)
        return self.down_proj(up * activation(gate))
