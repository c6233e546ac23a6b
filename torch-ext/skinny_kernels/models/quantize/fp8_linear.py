"""The linear layer with an FP8 weight."""

from typing import Any

import torch
from torch import Tensor

from ...formats.fp8 import FN, FNUZ, NEGATIVE_ZERO, to_fn, to_native
from ...runtime import devices
from ..hf import is_offloaded
from .guard import plain, write_error
from .linear import QuantizedLinear


class Float8Linear(QuantizedLinear):
    """Its scales are per tensor, per output channel or per block.

    Its tensors have two forms. The stored form is the checkpoint's, and `state_dict` always gives it: e4m3fn, with
    scales of the dtype they came in. The native form is what `linear` takes on the weight's device: e4m3fnuz on
    gfx942, with fp32 scales. A resident layer holds the native form, and an offloaded one the stored form.
    """

    format = "fp8"
    _stored_dtype = FN
    _scale_name: str
    _stored_scale_dtype: torch.dtype
    _negative_zeros: Tensor | None  # while the weight is e4m3fnuz: where the stored form has them; on the CPU

    @classmethod
    def convert(cls, module: Any, weight: Tensor, scale_name: str, scale: Tensor) -> None:
        cls._take_over(module, weight)
        module._scale_name, module._stored_scale_dtype, module._negative_zeros = scale_name, scale.dtype, None
        module.register_buffer(scale_name, scale)

    def operands(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """They are copies unless the layer is in native form."""
        weight = plain(self.weight)
        if weight.dtype not in (FN, FNUZ):  # `functional_call` can put any tensor there
            raise write_error(f"A weight of {weight.dtype}")
        weight, scale = to_native(weight, getattr(self, self._scale_name))
        if scale.dim() == 4:  # ModelOpt's scales of blocks
            scale = scale[:, 0, :, 0]
        return weight, self.bias, scale if scale.dtype == torch.float32 else scale.float()

    def _tensor_names(self) -> tuple[str, ...]:
        return "weight", self._scale_name

    def forward(self, input: Tensor) -> Tensor:
        if is_offloaded(self) and self.weight.dtype == FNUZ:
            # The hook has cast the stored form to this dtype, by value, which overflows.
            raise RuntimeError("an FP8 model cannot be offloaded once it is on a gfx942; use load(device_map=...)")
        return super().forward(input)

    @torch.inference_mode(False)  # inference tensors count no writes, so they could never be static
    def make_native(self) -> None:
        weight = plain(self.weight)
        if weight.is_meta:
            return
        if weight.dtype == FN and devices.fp8_dtype(weight.device) == FNUZ:
            self._negative_zeros = (weight.view(torch.uint8).flatten() == NEGATIVE_ZERO).nonzero()[:, 0].cpu()
        elif weight.dtype != devices.fp8_dtype(weight.device):
            self._make_stored()
        weight, _, scale = self.operands()
        self._hold(weight, scale)

    def _make_stored(self) -> None:
        weight, scale = self._stored().values()
        self._hold(weight.to(self.weight.device), scale)
        self._negative_zeros = None

    def _hold(self, weight: Tensor, scale: Tensor) -> None:
        if plain(weight) is not plain(self.weight):
            self._hold_weight(weight)
        setattr(self, self._scale_name, scale)

    def _stored(self) -> dict[str, Tensor]:
        weight: Tensor = self.weight
        scale = getattr(self, self._scale_name)
        if weight.dtype == FNUZ:
            weight, scale = to_fn(plain(weight), scale)
            if self._negative_zeros is not None and len(self._negative_zeros) and not weight.is_meta:
                # On the CPU, or saving would need room on the GPU for a second model.
                data = weight.view(torch.uint8).flatten().to("cpu", copy=True)
                data[self._negative_zeros[data[self._negative_zeros] == 0]] = NEGATIVE_ZERO
                weight = data.view(FN).view(weight.shape)
        return {"weight": weight, self._scale_name: scale.to(self._stored_scale_dtype)}
