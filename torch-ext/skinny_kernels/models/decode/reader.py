"""Reads single modules into tensors, if skipping their code would change nothing."""

import functools
import inspect
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ... import layers
from ...runtime import torch_private
from .. import hf, stock_code
from ..matching import MLPS, ORIGINALS, SILUS, MlpParts, original, witness_of
from ..quantize.experts import QuantizedExperts
from ..quantize.linear import QuantizedLinear
from ..stock_code import Original, PatchedError
from ..swaps import may_replace
from .adapters import Adapter
from .blocks import Norm, Projection
from .decoder import Embedding, UnfusableError

_LINEAR = ORIGINALS["Linear"][0]
_OPTIONAL_WEIGHT = ORIGINALS["Gemma4RMSNorm"][0]
# What a norm adds to its weight.
_NORMS = {ORIGINALS[name][0]: 0.0 for name in ("RMSNorm", "OlmoRMSNorm", "Gemma4RMSNorm")}
_NORMS[ORIGINALS["GemmaRMSNorm"][0]] = 1.0
_EMBEDDING = Original("torch.nn.modules.sparse", "Embedding")
_SCALED_EMBEDDING = original("Gemma3", "TextScaledWordEmbedding")
_MLPS = {ORIGINALS[layer][0]: parts for layer, parts in MLPS.items()}
_MLPS[original("GraniteMoeHybrid", "MLP")] = MlpParts(("input_linear",), "activation", "output_linear")
_GELU = Original("transformers.activations", "GELUTanh")
_DROPOUT = Original("torch.nn.modules.dropout", "Dropout")
_IDENTITY = Original("torch.nn.modules.linear", "Identity")
_LORA = Original("peft.tuners.lora.layer", "Linear")
# The inherited methods that its forward calls.
_LORA_METHODS = {
    "_check_forward_args": Original("peft.tuners.lora.layer", "LoraLayer"),
    "_cast_input_dtype": Original("peft.tuners.tuners_utils", "BaseTunerLayer"),
}
_SAME_COLUMNS = "_skinny_same_columns"  # on a tensor: the last that was found equal to it, and both their stamps


def require_unhooked(module: nn.Module) -> None:
    own = module.__dict__
    if own["_forward_pre_hooks"] or (
        own["_forward_hooks"] and not all(map(hf.is_output_recorder, own["_forward_hooks"].values()))
    ):
        raise UnfusableError(f"a {type(module).__name__} has hooks")
    if "forward" in own and not may_replace(module, own["forward"]):
        raise UnfusableError(f"a device_map, tensor parallelism or other code has wrapped a {type(module).__name__}")


class ModuleReader:
    """For one pass over a model whose 16-bit weights must all be like `example`.

    That pass is part of every call, so it judges each class once, and takes children and weights from a module's own
    tables: `nn.Module.__getattr__` would triple its time.
    """

    def __init__(self, example: Tensor) -> None:
        self.dtype, self.device = example.dtype, example.device
        # For each class: what it was held against, the original whose code it has, and the methods that this calls.
        self._admitted: dict[type, tuple[tuple[Original, ...], Original, tuple[str, ...]]] = {}
        self._quantised_classes: set[type] = set()

    def which(self, module: nn.Module, *originals: Original) -> Original:
        """The original whose code calling the module runs, and no more. Raises if there is none."""
        cls = type(module)
        asked, found, methods = self._admitted.get(cls, ((), originals[0], ()))
        if asked != originals:
            found = next((each for each in originals if witness_of(cls, each)), originals[0])
            methods = stock_code.require_same(cls, "forward", found).methods
            if not stock_code.is_from_library(cls.__call__):
                raise PatchedError(f"{cls.__name__}.__call__")
            self._admitted[cls] = originals, found, methods
        for name in methods:
            if name in module.__dict__:
                raise UnfusableError(f"other code has replaced {name} on a {cls.__name__}")
        require_unhooked(module)
        return found

    def require(self, module: nn.Module, *originals: Original) -> dict[str, Any]:
        """The module's children, once `which` has admitted it."""
        self.which(module, *originals)
        return module._modules

    def mlp(self, module: nn.Module) -> tuple[MlpParts, dict[str, Any]]:
        """The names of its children, and those."""
        return _MLPS[self.which(module, *_MLPS)], module._modules

    def gate(self, activation: Any) -> str:
        if self.which(activation, *SILUS, _GELU) is not _GELU:
            return "silu"
        act = activation.act
        is_torchs = type(act) is functools.partial and inspect.isbuiltin(act.func) and not act.args
        if not is_torchs or (act.func.__name__, act.keywords) != ("gelu", {"approximate": "tanh"}):
            raise UnfusableError("its GELU is not torch's own with tanh")
        return "gelu"

    def embedding(self, module: Any) -> Embedding:
        scale = None
        if self.which(module, _EMBEDDING, _SCALED_EMBEDDING) is _SCALED_EMBEDDING:
            stock_code.require_same(type(module).__mro__[1], "forward", _EMBEDDING)
            scale = module.embed_scale
        if module.max_norm is not None or (scale is not None and scale.device != self.device):
            raise UnfusableError("its embedding is not a plain one")
        return Embedding(self.weight(module), scale)

    def weight(self, module: nn.Module, name: str = "weight") -> Tensor:
        weight = module._parameters.get(name)
        if type(weight) is not nn.Parameter or weight.dtype is not self.dtype or weight.device != self.device:
            raise UnfusableError("its weights are not all plain parameters of one dtype on one device")
        return weight

    def factor(self, module: nn.Module, name: str) -> Tensor:
        factor = getattr(module, name)
        if type(factor) is not Tensor or (factor.shape, factor.device) != ((1,), self.device):
            raise UnfusableError(f"its {name} is not one number on its weights' device")
        return factor

    def norm(self, module: Any) -> Norm:
        code, eps = self.which(module, *_NORMS), layers.eps_of(module)
        if eps is None or (code is _OPTIONAL_WEIGHT and not module.with_scale):
            raise UnfusableError(f"a {type(module).__name__} has no weight, or no single eps")
        weight = self.weight(module)
        return Norm(weight, eps, _NORMS[code], layers.is_resident(module, weight))

    def is_weightless_norm(self, module: Any, eps: float) -> bool:
        return (
            self.which(module, *_NORMS) is _OPTIONAL_WEIGHT and not module.with_scale and layers.eps_of(module) == eps
        )

    def projection(self, modules: Sequence[nn.Module], norm: nn.Module | None = None) -> Projection:
        adapters: list[Adapter] = []
        modules = [
            self._base_layer(module, part, adapters) if "lora_A" in module._modules else module
            for part, module in enumerate(modules)
        ]
        operands, static, quantised = [], True, False
        for module in modules:
            if isinstance(module, QuantizedLinear):
                operands.append(self._quantised(module))
                quantised = True
            else:
                self.require(module, _LINEAR)
                operands.append((self.weight(module), module._parameters["bias"], None))
            static = static and layers.is_resident(module, operands[-1][0])
        weight, bias, scale = operands[0] if len(modules) == 1 else zip(*operands, strict=True)
        before = None if norm is None else self.norm(norm)
        static = static and (before is None or before.static_weight)
        columns = _shared_columns(modules) if quantised else None
        return Projection(weight, bias, scale, static, before, columns, tuple(adapters))

    def _base_layer(self, lora: Any, part: int, adapters: list[Adapter]) -> nn.Module:
        """Of one of PEFT's LoRA layers. Appends the adapters that its forward would apply."""
        if type(lora) not in self._admitted:
            for method, code in _LORA_METHODS.items():
                stock_code.require_same(type(lora), method, code)
        parts = self.require(lora, _LORA)
        if not _LORA_METHODS.keys().isdisjoint(lora.__dict__):
            raise UnfusableError("other code has replaced a method of a LoRA layer")
        disabled, merged = lora.disable_adapters, lora.merged
        if disabled and merged:
            raise UnfusableError("PEFT is about to unmerge a disabled adapter")
        for name in () if disabled or merged else lora.active_adapters:
            if name in parts["lora_A"]._modules:
                adapters.append(self._adapter(lora, name, part))
        return parts["base_layer"]

    def _adapter(self, lora: Any, name: str, part: int) -> Adapter:
        if name in lora.lora_variant:
            raise UnfusableError(f"its adapter is a {type(lora.lora_variant[name]).__name__}, not a plain LoRA")
        a, b, dropout = [lora._modules[table]._modules[name] for table in ("lora_A", "lora_B", "lora_dropout")]
        if type(dropout) is nn.Identity:
            self.require(dropout, _IDENTITY)
        else:
            self.require(dropout, _DROPOUT)
            if dropout.training and dropout.p:
                raise UnfusableError("an adapter's dropout is in training mode; call eval()")
        self.require(a, _LINEAR)
        self.require(b, _LINEAR)
        down, up, scale = a._parameters["weight"], b._parameters["weight"], lora.scaling[name]
        plain = type(down) is type(up) is nn.Parameter and down.dtype is up.dtype and a._parameters["bias"] is None
        if not (plain and down.device == up.device == self.device and isinstance(scale, (int, float))):
            raise UnfusableError("an adapter is not two plain parameters of one dtype on the model's device")
        if down.dtype is not self.dtype and not lora.__dict__.get("cast_input_dtype_enabled", True):
            raise UnfusableError("an adapter has another dtype than its input, and PEFT's cast is off")
        return Adapter(part, down, up, b._parameters["bias"], scale)

    def experts(self, module: Any, code: Original) -> dict[str, Any]:
        """The arguments of `experts` that are the layer's own."""
        if isinstance(module, QuantizedExperts):
            self._require_ours(module)
            for stack in module.children():
                self.projection([stack])
            return module.operands()
        parts = self.require(module, code)
        if "act_fn" not in parts:
            raise UnfusableError("its experts are transposed, so they are fused only once they are quantised")
        if not hf.has_stock_experts(module):
            raise UnfusableError("its experts run on an implementation that is not one of transformers' plain ones")
        stacks = {name: self.weight(module, f"{name}_proj") for name in ("gate_up", "down")}
        return {**stacks, "activation": self.gate(parts["act_fn"])}

    def _require_ours(self, module: nn.Module) -> None:
        cls = type(module)
        if cls not in self._quantised_classes:
            if cls.forward.__globals__.get("__package__") != QuantizedLinear.__module__.rpartition(".")[0]:
                raise UnfusableError(f"other code has replaced {cls.__name__}.forward")
            self._quantised_classes.add(cls)
        require_unhooked(module)

    def _quantised(self, module: Any) -> tuple[Any, ...]:
        self._require_ours(module)
        operands = module.operands()
        if operands[0].data.device != self.device:
            raise UnfusableError("its weights are not all on one device")
        return operands


def _shared_columns(modules: Sequence[nn.Module]) -> Tensor | None:
    """The order in which act-order layers take their input."""
    first, *others = (module._parameters.get("weight_columns") for module in modules)
    for other in others:
        if other is not first and (first is None or other is None or not _are_equal(first, other)):
            raise UnfusableError("layers that share an input take its columns in different orders")
    return first


def _are_equal(first: Tensor, other: Tensor) -> bool:
    """Comparing them waits for the GPU, so the answer is kept until either is written."""
    versions = torch_private.version_of(first), torch_private.version_of(other)
    partner, known = other.__dict__.get(_SAME_COLUMNS, (lambda: None, None))
    if None in versions or partner() is not first or known != versions:
        if not first.equal(other):
            return False
        other.__dict__[_SAME_COLUMNS] = weakref.ref(first), versions
    return True
