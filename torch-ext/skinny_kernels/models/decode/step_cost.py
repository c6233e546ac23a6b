"""A rough time for a fused step of several tokens, as the bytes that would take as long to read."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .decoder import Decoder
from .kept import Kept

_LAUNCH = 8e6  # 2 us at 4 TB/s
_LAUNCHES_A_BLOCK = 2.5
_DRAFTING_LAUNCHES = 50  # that propose, pick and accept


class StepCost:
    def __init__(self, decoder: Decoder, kept: Kept, layers: Sequence[Any]) -> None:
        """`layers` are the KV cache's."""
        self._cache = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
        self._stacks = [
            (block.top_k / len(block.router), _bytes(block.operands["gate_up"]) + _bytes(block.operands["down"]))
            for block in decoder.mixtures
        ]
        dense = kept.weight_bytes - sum(size for _, size in self._stacks)
        self._fixed = dense + _LAUNCH * _LAUNCHES_A_BLOCK * len(decoder.blocks)
        self._drafting = _LAUNCH * (len(decoder.attentions) + _DRAFTING_LAUNCHES)  # attention appends in a launch more

    def __call__(self, width: int) -> float:
        """Each token reads the cache, and may choose other experts."""
        experts = sum(min(1, width * share) * size for share, size in self._stacks)
        return self._fixed + width * self._cache + experts + self._drafting * (width > 1)


def _bytes(stack: Any) -> int:
    return stack.nbytes if isinstance(stack, Tensor) else stack.data.nbytes + stack.scales.nbytes
