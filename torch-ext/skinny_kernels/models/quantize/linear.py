"""What the linear layers of a quantised model have in common."""

from abc import abstractmethod
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ... import layers
from ...formats import QuantizedWeight
from ...ops.linear import Weight, linear
from ...runtime.torch_private import is_any_autocast_enabled
from ..hf import forward_slot
from .guard import QuantizedParameter, StoredWeight, guard, plain, unguarded, write_error


class QuantizedLinear(nn.Linear):
    """A quantised weight with 16-bit activations. It runs on `linear` whether accelerated or not.

    It is an `nn.Linear` so that adapters can be put on it. Its `weight` refuses to be used as that class's is.
    """

    format: str
    weight: QuantizedParameter
    compute_dtype: torch.dtype  # what the weight's dtype would be. PEFT gives it to new adapters.
    _stored_dtype: torch.dtype  # of `weight` in a state dict

    @classmethod
    def _take_over(cls, module: Any, weight: Tensor) -> None:
        """Turn an `nn.Linear` into one of these in place, so that its hooks and all references to it stay."""
        if not isinstance(module, QuantizedLinear):
            module.compute_dtype = module.weight.dtype
        module.__class__ = cls
        module._hold_weight(weight)
        if (slot := forward_slot(module)) == "forward":
            module.__dict__.pop(slot, None)
        else:
            module.__dict__[slot] = MethodType(cls.forward, module)

    def _hold_weight(self, weight: Tensor) -> None:
        self._parameters["weight"] = QuantizedParameter(weight)
        self.__dict__.pop(layers.RESIDENT, None)  # the allocator may hand out the stamped address again

    @abstractmethod
    def operands(self) -> tuple[Weight, Tensor | None, Tensor | None]:
        """(weight, bias, weight_scale), as `linear` takes them."""

    def quantized_weight(self) -> QuantizedWeight:
        weight, _, scale = self.operands()
        if isinstance(weight, QuantizedWeight):
            return weight
        assert scale is not None
        return QuantizedWeight(self.format, tuple(weight.shape), self.in_features, weight, scale)

    def _real_weight(self) -> Tensor:
        """(out_features, in_features), in fp32."""
        return self.quantized_weight().dequantize()

    @abstractmethod
    def _tensor_names(self) -> tuple[str, ...]:
        """Of the tensors that make up the weight, and mean nothing apart."""

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """A copy of the real weight, (out_features, in_features). It has the model's dtype, unless one is given."""
        return self._real_weight().to(dtype or self.compute_dtype)

    @property
    def W_q(self) -> Tensor:
        """PEFT calls `dequantize` of a layer that has this attribute, where it needs the real weight, as for DoRA."""
        return self.weight

    def make_native(self) -> None:
        """Convert for the weight's device now, if the format depends on it, so that no call has to."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, scale = self.operands()
        if is_any_autocast_enabled() and torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
            bias = None if bias is None else bias.to(input.dtype)
        if input.dtype.itemsize == 1:
            raise TypeError(f"the input is {input.dtype}; cast it to the layer's compute_dtype, not to its weight's")
        return linear(input, weight, bias, weight_scale=scale, static_weight=layers.is_static(self, weight))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Behind `layer.weight = ...`, by which a loader fills an empty layer."""
        if name == "weight" and param is not self._parameters.get("weight"):
            if param is None or not self._takes(param):
                raise write_error("Setting weight")
            guard(param)
        elif name != "weight" and isinstance(param, QuantizedParameter):  # torch's pruning starts so
            raise write_error(f"Moving weight to {name}")
        super().register_parameter(name, param)

    def _takes(self, param: nn.Parameter) -> bool:
        own = self._parameters.get("weight")
        if own is None or param.dtype != own.dtype:
            return False
        if own.is_meta or not isinstance(own, QuantizedParameter):  # as in load_state_dict
            return True
        # The same codes fit the same scales. PEFT shares a weight so between a layer and its copy.
        return param.device == own.device and plain(param).view(torch.uint8).equal(plain(own).view(torch.uint8))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        """Behind `to`, `half` and the like. Of a cast, all but the bias take only the change of device."""
        kept = {id(tensor) for tensor in (*self.parameters(), *self.buffers()) if tensor is not self.bias}

        def keeping_dtype(tensor: Tensor) -> Tensor:
            if id(tensor) in kept and (sample := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(sample.device)
            return fn(tensor)

        self.compute_dtype = fn(self.weight.new_empty(0, dtype=self.compute_dtype)).dtype
        with unguarded(self.weight):
            super()._apply(keeping_dtype, recurse)
        guard(self.weight)  # it may be another parameter now
        self.make_native()
        return self

    def _stored(self) -> dict[str, Tensor]:
        """The weight, and any other tensor that a checkpoint holds in another form than the layer."""
        return {"weight": self.weight}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, tensor in self._stored().items():
            if not (keep_vars and tensor is getattr(self, name)):
                destination[prefix + name] = StoredWeight(tensor) if name == "weight" else tensor.detach()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """It takes all of the weight's tensors, or none."""
        given = {name: state_dict[prefix + name] for name in self._tensor_names() if prefix + name in state_dict}
        if given:
            self._check_state(given, prefix)
            self.weight.origin = object()  # its earlier copies belong to the earlier scales
            self._make_stored()
        state = state_dict | {prefix + name: plain(tensor).detach() for name, tensor in given.items()}
        with unguarded(self.weight):
            super()._load_from_state_dict(state, prefix, *args, **kwargs)
        self.make_native()

    def _make_stored(self) -> None:
        """The opposite of `make_native`."""

    def _check_state(self, given: dict[str, Tensor], prefix: str) -> None:
        if "weight" in given and given["weight"].dtype != self._stored_dtype:
            raise TypeError(
                f"{prefix}weight is {given['weight'].dtype} in the state dict, but the layer is quantised and takes "
                f"{self._stored_dtype}; load these weights into a 16-bit model, and quantise that"
            )
        shapes = {name: tuple(tensor.shape) for name, tensor in given.items()}
        own = {name: tuple(t.shape) for name in self._tensor_names() if (t := getattr(self, name, None)) is not None}
        if shapes != own:
            raise ValueError(
                f"the state dict has {shapes} for {prefix}weight, but the layer ({self.describe()}) has {own}; "
                "quantise both models alike"
            )

    def describe(self) -> str:
        return self.format

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight={self.describe()}"
