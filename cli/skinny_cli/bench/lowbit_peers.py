"""Other projects' GEMMs for integer weights, each on symmetric groups of 128, which is the least work for them."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 128


class Sample(NamedTuple):
    bits: int
    values: Tensor  # uint8 (N, K), with the zero point 2**(bits - 1)
    scale: Tensor  # bf16 (N, K / GROUP)
    real: Tensor


# A new copy of a layer, in memory of its own, and the real weight that it multiplies by.
Peer = Callable[[Sample], tuple[Callable[[Tensor], Tensor], Tensor]]


def _torch(s: Sample) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    packed = torch._convert_weight_to_int4pack(s.values[:, ::2] << 4 | s.values[:, 1::2], 8)
    terms = torch.stack((s.scale.t(), torch.zeros_like(s.scale.t())), 2).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, terms), s.real


def _humming(s: Sample) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    from humming.layer import HummingLayer

    layer = HummingLayer(*s.real.shape, {"dtype": f"int{s.bits}", "group_size": GROUP}, torch_dtype=torch.bfloat16)
    layer.cuda().load_from_unquantized(s.real.bfloat16())
    real = layer.weight_schema.dequant_tensors(layer.state_dict())
    layer.transform()
    return layer, real


def _gemlite(s: Sample) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    from gemlite import DType, GemLiteLinear

    layer = GemLiteLinear(s.bits, GROUP, s.real.shape[1], s.real.shape[0], DType.BF16, DType.BF16)
    layer.pack(s.values, s.scale.clone(), 2 ** (s.bits - 1))
    return layer, s.real


def installed(bits: int) -> Iterator[tuple[str, Peer]]:
    if bits == 4:
        yield "torch", _torch
    if importlib.util.find_spec("humming"):
        yield "Humming", _humming
    if bits in (2, 4) and importlib.util.find_spec("gemlite"):
        yield "GemLite", _gemlite
