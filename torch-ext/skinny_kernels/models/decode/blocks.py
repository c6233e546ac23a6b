"""A decoder as plain tensors and numbers, which know nothing of transformers.

Each block adds to the hidden states, (B, T, width), in place if it can, and returns them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...ops.attention.op import attention_op
from ...ops.delta import gated_delta_step
from ...ops.experts.op import experts
from ...ops.experts.route import route
from ...ops.linear import linear
from ...ops.rows.activation import GATES, gelu_mul
from ...ops.rows.norm import add_normed, rms_norm
from ..experts_layer import MOST_ROWS_AN_EXPERT
from .adapters import Adapter, add_adapters


class Norm(NamedTuple):
    """The fields are `rms_norm`'s."""

    weight: Tensor
    eps: float
    offset: float
    static_weight: bool

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, offset=self.offset, static_weight=self.static_weight)

    def added(self, x: Tensor, addend: Tensor, factor: Tensor | None = None) -> Tensor:
        if factor is None or factor.dtype is x.dtype:
            return add_normed(x, addend, *self, factor)
        return add_normed(x, addend, *self, None).mul_(factor)


class Projection(NamedTuple):
    """Up to three linear layers that share an input, and the norm before them. The first fields are `linear`'s."""

    weight: Any
    bias: Any
    weight_scale: Any
    static_weight: bool
    norm: Norm | None
    columns: Tensor | None  # the order in which act-order weights take their input
    adapters: tuple[Adapter, ...] = ()
    multiplier: float = 1  # of a result that is added to the residual as it is
    norm_after: Norm | None = None  # of one that is not
    sum_factor: Tensor | None = None  # of the sum with that norm's result

    def __call__(self, x: Tensor, *, gate: str | None = None, residual: Tensor | None = None) -> Any:
        """`gate` is "silu" or "gelu". What `linear` cannot do in its own launch goes before or after it."""
        weight, bias, weight_scale, static_weight, norm, columns, adapters, multiplier, norm_after, sum_factor = self
        if norm is not None and columns is not None:
            x, norm = norm(x), None
        norm_weight, eps, offset = (None, 0.0, 0.0) if norm is None else norm[:3]
        at_once = not adapters and norm_after is None
        y = linear(
            x if columns is None else x.index_select(-1, columns),
            weight,
            bias,
            weight_scale=weight_scale,
            static_weight=static_weight,
            norm_weight=norm_weight,
            eps=eps,
            norm_offset=offset,
            swiglu=at_once and gate == "silu",
            geglu=at_once and gate == "gelu",
            residual=residual if at_once else None,
            multiplier=multiplier if at_once else 1,
        )
        if at_once:
            return y
        parts = y if isinstance(y, tuple) else (y,)
        if adapters:
            add_adapters(parts, adapters, x, norm_weight, eps, offset)
        if gate is not None:
            return GATES[gate][len(parts) - 1](*parts)
        if residual is None:
            return y
        # Adding an adapter's term to the residual would save a launch, but round the largest values twice.
        return residual.add_(y, alpha=multiplier) if norm_after is None else norm_after.added(y, residual, sum_factor)


class Heads(NamedTuple):
    """Each is (B, T, heads, head_dim)."""

    q: Tensor
    k: Any = None  # None in a block that borrows
    v: Any = None
    gate: Tensor | None = None


# It applies head norms, RoPE and the gate, and owns the cache.
Attend = Callable[["AttentionBlock", Heads], Tensor]


class Memory(NamedTuple):
    """What blocks have besides the hidden states."""

    attend: Attend
    states: Callable[["DeltaBlock"], Sequence[Tensor]]  # its `conv_state` and `state`
    real: Tensor | None = None  # for those: which tokens are not padding, (B, T, 1)
    length: Tensor | None = None  # and how many tokens of a sequence count at all
    inputs: Any = None  # of each layer: (B, T, layers, width)


class CacheSlots(NamedTuple):
    """A layer's KV cache, as `decode_attention` takes it."""

    keys: Tensor
    values: Tensor
    position: Tensor | None
    mask: Tensor | None
    window: int | None  # if the cache itself slides


class AttentionBlock(NamedTuple):
    layer: int  # its index in the KV cache
    qkv: Projection  # without v, if that is k before its norm
    out: Projection
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None  # of the model's mask
    rope: int | None  # which of the model's sets of angles it takes, if any
    head_norms: Sequence[Norm]  # none, or those of q and k
    row_norms: Sequence[Norm]  # the same over all heads at once
    soft_cap: float | None
    gated: bool  # whether each head of q is followed by a gate for that head's result
    v_norm: bool  # whether v's heads have a norm with no weight, and the others' eps
    borrows: bool = False  # whether it has only q, and attends to the keys and values of the block that owns `layer`
    lends: bool = False
    sinks: Tensor | None = None

    def __call__(self, hidden: Tensor, memory: Memory) -> Tensor:
        # No result is named, so that a long prompt's tensors are freed as soon as they have been used.
        return self.out(memory.attend(self, self._heads(self.qkv(hidden))).flatten(2), residual=hidden)

    def _heads(self, qkv: Any) -> Heads:
        if self.row_norms:
            qkv = self.row_norms[0](qkv[0]), self.row_norms[1](qkv[1]), qkv[2]
        shape = *(qkv[0] if isinstance(qkv, tuple) else qkv).shape[:2], -1, self.head_dim
        if isinstance(qkv, tuple):
            q, *others = (part.view(shape) for part in qkv)
            k, v = others[0], others[-1]
        elif self.borrows:
            return Heads(qkv.view(shape))
        else:
            q, k, v = qkv.view(shape).tensor_split((-2 * self.kv_heads, -self.kv_heads), 2)
        return Heads(q[:, :, ::2], k, v, q[:, :, 1::2]) if self.gated else Heads(q, k, v)


class DeltaBlock(NamedTuple):
    """A gated delta-net."""

    layer: int
    qkv_z: Projection
    a_b: Projection
    out: Projection
    weights: tuple[Tensor, Tensor, Tensor, Tensor]  # `gated_delta_step`'s, from `conv_weight` on
    eps: float
    state_shape: tuple[int, int, int]  # of one sequence

    def __call__(self, hidden: Tensor, memory: Memory) -> Tensor:
        x, states = hidden if memory.real is None else hidden * memory.real, memory.states(self)
        a_b, qkv_z = self.a_b(x), self.qkv_z(x)
        arguments: list[Any] = [*qkv_z, *a_b, *states, *self.weights, self.eps]
        return self.out(gated_delta_step(*arguments, length=memory.length), residual=hidden)

    @property
    def group(self) -> int:
        """Value heads to a key head."""
        heads, key_dim, value_dim = self.state_shape
        return 2 * heads * key_dim // (len(self.weights[0]) - heads * value_dim)

    def state_shapes(self, batch: int) -> tuple[tuple[int, ...], ...]:
        return (batch, *self.weights[0].shape), (batch, *self.state_shape)


class MlpBlock(NamedTuple):
    gate_up: Projection
    down: Projection
    gate: str

    def __call__(self, hidden: Tensor, memory: Memory) -> Tensor:
        return self.down(self.gate_up(hidden, gate=self.gate), residual=hidden)


class ExpertsBlock(NamedTuple):
    norm: Norm
    router: Tensor
    router_bias: Tensor | None
    top_k: int
    renormalize: bool
    operands: dict[str, Any]  # of `experts`: the stacks, and their biases and gate
    shared: MlpBlock | None  # an expert for every row, with this block's norm
    shared_gate: Projection | None

    def __call__(self, hidden: Tensor, memory: Memory) -> Tensor:
        options: dict[str, Any] = dict(zip(("norm_weight", "eps", "norm_offset"), self.norm, strict=False))
        indices, shares = route(
            hidden, self.router, self.top_k, bias=self.router_bias, renormalize=self.renormalize, **options
        )
        options["shared"] = self.shared and self.shared.down(self.shared.gate_up(hidden, gate=self.shared.gate))
        options["shared_gate"] = self.shared_gate and self.shared_gate(hidden)
        return experts(hidden, indices=indices, shares=shares, residual=hidden, **self.operands, **options)

    def suits(self, rows: int) -> bool:
        """torch has no GEMM for quantised stacks, however many rows there are."""
        dense = all(isinstance(self.operands[name], Tensor) for name in ("gate_up", "down"))
        return not dense or rows * self.top_k <= MOST_ROWS_AN_EXPERT * len(self.router)


class InputBlock(NamedTuple):
    """Takes in its layer's own input, which the hidden states gate."""

    layer: int
    gate: Projection
    out: Projection

    def __call__(self, hidden: Tensor, memory: Memory) -> Tensor:
        return self.out(gelu_mul(self.gate(hidden), memory.inputs[:, :, self.layer]), residual=hidden)


Block = AttentionBlock | DeltaBlock | MlpBlock | ExpertsBlock | InputBlock


def attend_in_step(angles: Sequence[tuple[Tensor, Tensor]], slots: Callable[[int], CacheSlots]) -> Attend:
    """For a few new tokens of each sequence. `angles` are pairs of cos and sin, and `slots` takes a layer's index.

    A block that borrows appends its lender's tokens again, to the same slots.
    """
    lent: dict[int, tuple[Heads, CacheSlots]] = {}

    def attend(block: AttentionBlock, heads: Heads) -> Tensor:
        own, place = lent[block.layer] if block.borrows else (heads, slots(block.layer))
        if block.lends:
            lent[block.layer] = own, place
        keys, values, position, mask, window = place
        window = min(window, block.window) if window and block.window else window or block.window
        cos, sin = [heads.q.new_empty(1, heads.q.shape[1], 0)] * 2 if block.rope is None else angles[block.rope]
        q_norm, eps, offset = block.head_norms[0][:3] if block.head_norms else (None, 0.0, 0.0)
        k_norm = block.head_norms[1].weight if block.head_norms else None
        tensors = heads.q, own.k, own.v, keys, values, cos, sin, position, mask, q_norm, k_norm, heads.gate, block.sinks
        return attention_op(*tensors, window, eps, block.scale, offset, block.soft_cap, block.v_norm)

    return attend
