"""A model as it is at one call: its blocks, and what goes before and after them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .blocks import AttentionBlock, Block, DeltaBlock, ExpertsBlock, Memory, Norm, Projection


class UnfusableError(Exception):
    """Says why the fused step would not compute what the model does now."""


class Rope(NamedTuple):
    """The model's own module, which makes the angles."""

    module: Any
    layer_types: Sequence[str]  # if each has frequencies of its own
    axes: int  # of M-RoPE's positions, or 0
    halved: bool  # whether it gives each angle once, and not for both halves of a head

    def width(self, index: int) -> int:
        """Of one set of angles."""
        return 2 * len(getattr(self.module, "_".join((*self.layer_types[index : index + 1], "inv_freq"))))

    def scalings(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The type and the parameters of each set of frequencies."""
        types, parameters = self.module.rope_type, self.module.config.rope_parameters
        yield from [(types[name], parameters[name]) for name in self.layer_types] or [(types, parameters)]

    def takes(self, positions: Tensor, batch: int, length: int) -> bool:
        first_sizes = [(), (1,), (self.axes,), (self.axes + 1,)] if self.axes else [()]
        return positions.shape[-2:] in ((1, length), (batch, length)) and positions.shape[:-2] in first_sizes

    def seen(self, positions: Tensor) -> Tensor:
        """As the module takes them. A first row that is one too many is the text's own, which only masks take."""
        if not self.axes:
            return positions
        return (positions[-self.axes :] if positions.dim() == 3 else positions).expand(self.axes, -1, -1)

    def angles(self, like: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each set's cos and sin, (B, T, width)."""
        positions = self.seen(positions)
        pairs = [self.module(like, positions, name) for name in self.layer_types] or [self.module(like, positions)]
        if self.halved:
            pairs = [(cos.tile(2), sin.tile(2)) for cos, sin in pairs]
        return [(cos.to(like.dtype).contiguous(), sin.to(like.dtype).contiguous()) for cos, sin in pairs]


class Embedding(NamedTuple):
    weight: Tensor
    scale: Tensor | None  # of its rows

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = nn.functional.embedding(tokens, self.weight)
        return rows if self.scale is None else rows.mul_(self.scale.to(rows.dtype))


class LayerInputs(NamedTuple):
    """Each layer's own input: a second embedding, plus a normalised projection of the first."""

    embedding: Embedding
    projection: Projection
    projection_scale: float
    norm: Norm
    scale: float

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens).unflatten(-1, (-1, len(self.norm.weight)))

    def __call__(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        rows, projected = self.embed(tokens), self.projection(hidden).mul_(self.projection_scale)
        return self.norm.added(projected.view(rows.shape), rows).mul_(self.scale)


class Decoder(NamedTuple):
    """One is read for each call and never kept, since hooks, patches, adapters and weights come and go."""

    stand_ins: dict[int, int]  # for tokens that only keep a place, those that are embedded instead
    embedding: Embedding
    input_scale: float  # of its rows, and of embeddings that the caller gives
    layer_inputs: LayerInputs | None
    blocks: list[Block]
    head: Projection  # with the last norm
    logit_divisor: float
    logit_cap: float | None
    # A step's graph holds nothing of those that follow.
    rope: Rope
    config: Any
    refills_at: int | None  # the length at which the model recomputes its cache
    marks: str | None  # in a multimodal wrapper, the argument that marks tokens which see one another

    @property
    def replayed(self) -> tuple[Any, ...]:
        """All that a graph of it depends on."""
        return self[: self._fields.index("rope")]

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.weight.dtype

    @property
    def attentions(self) -> list[AttentionBlock]:
        """Those that own a layer of the cache."""
        return [block for block in self.blocks if type(block) is AttentionBlock and not block.borrows]

    @property
    def deltas(self) -> list[DeltaBlock]:
        return [block for block in self.blocks if type(block) is DeltaBlock]

    @property
    def mixtures(self) -> list[ExpertsBlock]:
        return [block for block in self.blocks if type(block) is ExpertsBlock]

    @property
    def last_layer(self) -> int:
        """Of those that it has in the cache."""
        return max([block.layer for block in self.attentions] + [block.layer for block in self.deltas])

    def angles(self, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        return self.rope.angles(self.embedding.weight, positions)

    def run(self, inputs: Tensor, memory: Memory) -> Tensor:
        """The hidden states before the last norm, (B, T, width), from tokens (B, T) or their embeddings."""
        if inputs.dim() == 2:
            for token, other in self.stand_ins.items():
                inputs = torch.where(inputs == token, other, inputs)
        hidden = self.embedding(inputs) if inputs.dim() == 2 else inputs.clone(memory_format=torch.contiguous_format)
        if self.input_scale != 1:
            hidden.mul_(self.input_scale)
        if self.layer_inputs is not None:
            memory = memory._replace(inputs=self.layer_inputs(inputs, hidden))
        for block in self.blocks:
            hidden = block(hidden, memory)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        if self.logit_divisor != 1:
            logits.div_(self.logit_divisor)
        return logits if self.logit_cap is None else logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)
