"""Puts one of our layers in place of a module's forward, and takes it out again."""

import copy
import weakref
from collections.abc import Callable
from types import CellType, MethodType
from typing import Any

import torch
from torch import nn

from .. import layers
from ..runtime import paths
from . import experts_layer, hf
from .matching import ACTIVATIONS, ORIGINALS, SILUS, witness_of
from .stock_code import Witness, is_equivalent

_REPLACED = "_skinny_replaced_forward"  # on a swapped module: the function of its own earlier forward, or None
_TOLERANCE = 0.05  # a dozen roundings of bf16


class Override:
    """A method for one instance's `__dict__`, which calls the class's own whenever `witness` no longer holds.

    A bound method there would be a reference cycle, and `del model` would then free no weight.
    """

    __slots__ = ("_function", "_module", "_name", "_witness")  # so that `functools.wraps` has nothing to copy
    is_skinny_override = True  # by which one build knows those of another

    def __init__(self, module: nn.Module, name: str, function: Callable[..., Any], witness: Witness) -> None:
        self._module, self._name, self._function, self._witness = weakref.ref(module), name, function, witness

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, witness = self._module(), self._witness
        if module is None:
            raise ReferenceError(f"this {self._name} belongs to a module that is gone; use deepcopy to copy a module")
        if witness.holds() and not (witness.methods and [name for name in witness.methods if name in module.__dict__]):
            return self._function(module, *args, **kwargs)
        return getattr(type(module), self._name)(module, *args, **kwargs)

    def belongs_to(self, module: nn.Module) -> bool:
        return self._module() is module

    def __deepcopy__(self, memo: dict[int, Any]) -> "Override":
        return Override(copy.deepcopy(self._module(), memo), self._name, self._function, self._witness)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle gets the class's method, and so opens without us."""
        return getattr, (self._module(), self._name)


def is_ours(forward: Any) -> bool:
    return hasattr(type(forward), "is_skinny_override")


def may_replace(module: nn.Module, forward: Any) -> bool:
    """Whether an instance's own forward, if it has one, is known to compute what its class does."""
    ours = type(forward) is Override or is_ours(forward)
    return forward.belongs_to(module) if ours else forward is None or is_equivalent(module, forward)


def _own_forward(module: nn.Module) -> tuple[Any, CellType | None]:
    """The instance's forward inside any wrapper that stays, or None; and the cell that holds it, if one does."""
    outer = module.__dict__.get(hf.forward_slot(module))
    cell = hf.inner_forward(outer)
    return outer if cell is None else cell.cell_contents, cell


def can_swap(module: nn.Module) -> bool:
    return may_replace(module, _own_forward(module)[0])


def _forward_of(layer: str) -> Callable[..., Any]:
    return experts_layer.forward if layer == "Experts" else getattr(layers, layer).forward


def swap(module: nn.Module, layer: str) -> None:
    earlier, cell = _own_forward(module)
    witnesses = [witness_of(type(module), *ORIGINALS[layer])]
    if layer in ACTIVATIONS:
        witnesses.append(witness_of(type(getattr(module, ACTIVATIONS[layer])), *SILUS))
    witness = Witness(*(sum(parts, ()) for parts in zip(*filter(None, witnesses), strict=True)))
    ours = Override(module, "forward", _forward_of(layer), witness)
    module.__dict__[_REPLACED] = getattr(earlier, "__func__", None)
    if cell is None:
        module.__dict__[hf.forward_slot(module)] = ours
    else:
        cell.cell_contents = ours


def unswap(module: nn.Module) -> None:
    if _REPLACED not in module.__dict__:
        return
    earlier, (current, cell), slot = module.__dict__.pop(_REPLACED), _own_forward(module), hf.forward_slot(module)
    if not is_ours(current):  # someone else has replaced it since
        return
    original = MethodType(earlier or type(module).forward, module)
    if cell is not None:
        cell.cell_contents = original
    elif earlier is None and slot == "forward":
        del module.__dict__[slot]
    else:
        module.__dict__[slot] = original


def _main_weight(module: nn.Module) -> Any:
    return module._parameters.get("weight", module._parameters.get("gate_up_proj"))


@torch.no_grad()
@paths.trial()
def refute(plan: dict[nn.Module, str]) -> str | None:
    """Try the smallest layer of each kind, device and dtype both ways. Returns how one differs, if any does."""
    smallest: dict[tuple[Any, ...], Any] = {}
    for module, layer in plan.items():
        weight = _main_weight(module)
        if layer in ORIGINALS and type(weight) is nn.Parameter and weight.numel() and layers.has_kernels(weight):
            rival = smallest.setdefault(kind := (layer, weight.device, weight.dtype), module)
            smallest[kind] = module if weight.numel() < _main_weight(rival).numel() else rival
    for (layer, device, dtype), module in smallest.items():
        width = _main_weight(module).shape[-1]
        x = torch.arange(width, dtype=torch.float32, device="cpu").cos()[None].to(dtype).to(device)
        inputs = [x, x] if layer == "GatedRMSNorm" else [x]
        if layer == "Experts":  # one row to the first, and one to the last
            if not hf.has_stock_experts(module):
                continue
            chosen = torch.tensor([[0], [len(module.gate_up_proj) - 1]], device=device)
            inputs = [torch.cat((x, -x)), chosen, torch.ones_like(chosen, dtype=dtype)]
        try:
            ours = _forward_of(layer)(module, *inputs).cpu().double()
        except RuntimeError as error:
            return f"a trial of our {layer} raised {type(error).__name__}: {error}"
        expected = type(module).forward(module, *inputs).cpu().double()
        if expected.isfinite().all() and not (ours - expected).norm() <= _TOLERANCE * expected.norm():
            return f"in a trial, our {layer} was {(ours - expected).norm() / expected.norm():.0%} away from PyTorch's"
    return None
