"""Other projects' GEMMs for integer weights, each on symmetric groups of 128, which is the least work for them."""

import functools
import importlib.util
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 128
Layer = Callable[[Tensor], Tensor]


class Sample(NamedTuple):
    bits: int
    values: Tensor  # uint8 (N, K), with the zero point 2**(bits - 1)
    scale: Tensor  # bf16 (N, K / GROUP)
    real: Tensor


class Copy(NamedTuple):
    """A peer's layer, in memory of its own."""

    settings: list[Layer]
    real: Callable[[], Tensor]  # the weight that it multiplies by


def packed_for_torch(s: Sample) -> tuple[Tensor, Tensor]:
    packed = torch._convert_weight_to_int4pack(s.values[:, ::2] << 4 | s.values[:, 1::2], 8)
    return packed, torch.stack((s.scale.t(), torch.zeros_like(s.scale.t())), 2).contiguous()


def _torch(s: Sample) -> Copy:
    packed, terms = packed_for_torch(s)
    return Copy([lambda x: torch._weight_int4pack_mm(x, packed, GROUP, terms)], lambda: s.real)


def _humming(s: Sample) -> Copy:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layer = HummingLayer(*s.real.shape, {"dtype": f"int{s.bits}", "group_size": GROUP}, torch_dtype=torch.bfloat16)
    layer.cuda().load_from_unquantized(s.real.bfloat16())
    real = functools.partial(layer.weight_schema.dequant_tensors, dict(layer.state_dict()))
    layer.transform()

    @functools.cache
    def config(rows: int, pdl: bool) -> str:
        """Humming's own choice. Left to itself it would compile its choices for all row counts."""
        return json.dumps(get_heuristics_config(layer.humming_config, rows) | {"use_pdl": pdl})

    def run(pdl: bool, x: Tensor) -> Tensor:
        return layer(x, tuning_config=config(len(x), pdl))

    return Copy([functools.partial(run, pdl) for pdl in (False, True)], real)


def _gemlite(s: Sample) -> Copy:
    from gemlite import DType, GemLiteLinear

    layer = GemLiteLinear(s.bits, GROUP, s.real.shape[1], s.real.shape[0], DType.BF16, DType.BF16)
    layer.pack(s.values, s.scale.clone(), 2 ** (s.bits - 1))
    return Copy([layer], lambda: s.real)


def installed(bits: int, rows: int) -> Iterator[tuple[str, Callable[[Sample], Copy]]]:
    """GemLite tunes itself for seconds at each size, so it runs only where a target names it."""
    if bits == 4:
        yield "torch", _torch
    if importlib.util.find_spec("humming"):
        yield "Humming", _humming
    if bits in (2, 4) and rows <= 8 and importlib.util.find_spec("gemlite"):
        yield "GemLite", _gemlite
