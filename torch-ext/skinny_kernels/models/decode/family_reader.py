"""Reads a model of a known family into blocks."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.attention.op import has_kernel
from ...ops.delta import delta_variant
from ...ops.experts import op as experts
from ...ops.experts.route import chooser_variant
from ...runtime import devices, torch_private
from ...runtime.plans import planned
from .. import hf, stock_code
from ..stock_code import Original, PatchedError
from .blocks import AttentionBlock, Block, DeltaBlock, ExpertsBlock, InputBlock, MlpBlock, Norm, Projection
from .decoder import Decoder, LayerInputs, Rope, UnfusableError
from .families import Family, Mixture, Wrapper, first_attention
from .reader import ModuleReader

_CONVOLUTION = Original("torch.nn.modules.conv", "Conv1d")
_DROPOUT = Original("torch.nn.modules.dropout", "Dropout")
# attn_implementation -> the function that transformers has for it
_ATTENTIONS = {
    "eager": None,
    "sdpa": "sdpa_attention_forward",
    "flex_attention": "flex_attention_forward",
    "flash_attention_2": "flash_attention_forward",
    "flash_attention_3": "flash_attention_forward",
}


def require_kernels(device: torch.device, dtype: torch.dtype, head_dim: int, rotary_dim: int) -> None:
    gpu = devices.gpu_of(device)
    if gpu is None or not has_kernel(gpu, dtype, head_dim, rotary_dim):
        raise UnfusableError(f"there is no attention kernel for {dtype} heads of width {head_dim} on {device}")


def require_delta_kernel(device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int, taps: int) -> None:
    gpu = devices.gpu_of(device)
    if gpu is None or delta_variant(gpu, dtype, key_dim, value_dim, taps) is None:
        raise UnfusableError(f"there is no delta-net kernel for states of {key_dim} x {value_dim} and {taps} taps")


def require_experts_kernels(router: Tensor, operands: dict[str, Any]) -> None:
    if (gpu := devices.gpu_of(router.device)) is None or not (
        planned(experts.has_kernels, gpu, *experts.call_of(router, **operands)) and chooser_variant(gpu, len(router))
    ):
        raise UnfusableError(
            f"there are no kernels for experts of shape {tuple(operands['down'].shape)} and that layout"
        )


def require_plain_thread() -> None:
    """Raises if this thread's calls are watched or changed, which neither blocks nor a replay would heed."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise UnfusableError("there are global forward hooks")
    if torch_private.has_users_modes():
        raise UnfusableError("a torch function mode or dispatch mode is active")
    if torch_private.is_any_autocast_enabled():
        raise UnfusableError("autocast is on")


def read_decoder(model: Any, family: Family) -> Decoder:
    """Raises unless the blocks compute what the model's modules would, as things are now."""
    try:
        return _FamilyReader(model, family).decoder()
    except PatchedError as patched:
        raise UnfusableError(f"{patched} is not the code that {family.name} has in transformers") from None
    except (AttributeError, KeyError, IndexError) as missing:
        raise UnfusableError(f"it lacks a part that {family.name} has: {missing}") from None


def _setting(owner: Any, name: str | None, default: Any = None) -> Any:
    """A number that only some families name."""
    if name is None:
        return default
    value = getattr(owner, name)
    if not (isinstance(value, int | float) or value is default is None):
        raise UnfusableError(f"its {name} is not a plain number")
    return value


class _FamilyReader:
    def __init__(self, model: Any, family: Family) -> None:
        self.model, self.family, self.base = model, family, family.text_model(model)
        self.config, self.read = self.base.config, ModuleReader(self.base.embed_tokens.weight)
        self.layer_class, self.attention_class = map(family.original, ("DecoderLayer", "Attention"))
        self.layer_types = sorted(set(self.config.layer_types)) if family.rope_by_layer_type else []
        self.lenders: dict[str, AttentionBlock] = {}  # by the type of layer

    def decoder(self) -> Decoder:
        base, config, read, family = self.base, self.config, self.read, self.family
        layers = list(base.layers)[: config.num_hidden_layers]
        rope = Rope(base.rotary_emb, self.layer_types, family.rope_axes, family.halved_angles)
        if rope.module is None:
            raise UnfusableError("it has no RoPE")
        attention = first_attention(base)
        require_kernels(read.device, read.dtype, attention.head_dim, 0)
        self._require_settings(type(attention))
        read.require(base, family.original("Model"))
        read.require(rope.module, family.original("RotaryEmbedding"))
        wrapper = family.wrapper
        decoder = Decoder(
            {} if wrapper is None else self._stand_ins(wrapper),
            read.embedding(base.embed_tokens),
            _setting(base, family.input_scale, 1),
            self._layer_inputs() if _setting(base, family.input_switch) else None,
            [block for index, layer in enumerate(layers) for block in self._blocks(index, layer)],
            read.projection([self.model.lm_head], base.norm),
            _setting(config, family.logit_divisor, 1) if wrapper is None else 1,
            _setting(config, family.logit_cap) if wrapper is None or wrapper.caps_logits else None,
            rope,
            config,
            getattr(config, family.refills_at, None) if family.refills_at else None,
            wrapper and wrapper.marks,
        )
        for head_dim, angles in {(block.head_dim, block.rope) for block in decoder.attentions}:
            require_kernels(read.device, read.dtype, head_dim, rope.width(angles or 0))
        if deltas := [layer._modules[family.delta_net] for layer in layers if family.delta_net in layer._modules]:
            self._require_silu(type(deltas[0].norm))
        if not decoder.attentions:
            raise UnfusableError("none of its layers has attention")
        return decoder

    def _require_silu(self, norm: Any) -> None:
        """A delta-net looks its activation up by name at each call."""
        if self.read.gate(stock_code.global_of(norm.forward, "ACT2FN")["silu"]) != "silu":
            raise UnfusableError("other code has replaced transformers' SiLU")

    def _stand_ins(self, row: Wrapper) -> dict[int, int]:
        """Raises unless the wrapper does nothing else to text."""
        wrapper, base = self.model.model, self.base
        self.read.require(wrapper, row.original("Model"))
        if wrapper.get_input_embeddings() is not base.embed_tokens or len(base.layers) != self.config.num_hidden_layers:
            raise UnfusableError("its text model is not set up as its config says")
        if row.placeholders:
            tokens = {_setting(wrapper.config, name) for name in row.placeholders} - {None}
            return dict.fromkeys(sorted(tokens), _setting(wrapper.config.text_config, "pad_token_id", 0))
        if wrapper.config.image_token_id >= getattr(wrapper, "vocab_size", math.inf):
            raise UnfusableError("its image token is outside its vocabulary")
        return {}

    def _layer_inputs(self) -> LayerInputs:
        base, read = self.base, self.read
        return LayerInputs(
            read.embedding(base.embed_tokens_per_layer),
            read.projection([base.per_layer_model_projection]),
            _setting(base, "per_layer_model_projection_scale", 1),
            read.norm(base.per_layer_projection_norm),
            _setting(base, "per_layer_input_scale", 1),
        )

    def _require_settings(self, attention: Any) -> None:
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

        implementation = hf.attention_implementation(self.config)
        if implementation not in _ATTENTIONS or (self.family.sinks and implementation != "eager"):
            raise UnfusableError(f"its attention is {implementation}")
        function = stock_code.global_of(attention.forward, "ALL_ATTENTION_FUNCTIONS").get(implementation)
        if function is not None:
            stock_code.require_function(function, _ATTENTIONS[implementation] or "eager attention")
        masking = ALL_MASK_ATTENTION_FUNCTIONS[implementation]
        stock_code.require_function(masking, getattr(masking, "__name__", "the function that makes masks"))
        both_ways = getattr(self.config, "use_bidirectional_attention", None) not in (None, False, "vision")
        if both_ways or not getattr(self.config, "is_causal", True):
            raise UnfusableError("its attention is not causal")
        if self.model.training:
            raise UnfusableError("it is in training mode; call eval()")
        require_plain_thread()

    def _blocks(self, index: int, layer: nn.Module) -> list[Block]:
        parts = self.read.require(layer, self.layer_class)
        for name in self.family.unfused_parts:
            if getattr(layer, name):
                raise UnfusableError(f"layer {index} has {name} set, and such layers are not fused")
        for name in self.family.dropouts:
            self.read.require(parts[name], _DROPOUT)
            if parts[name].training and parts[name].p:
                raise UnfusableError("a dropout is in training mode; call eval()")
        before_attention, after_attention, before_mlp, after_mlp = [name and parts[name] for name in self.family.norms]
        scale = _setting(layer, self.family.block_scale, 1)
        factor = None if self.family.layer_scale is None else self.read.factor(layer, self.family.layer_scale)
        first: Block
        if self.family.delta_net in parts:
            if not layer.block_type == self.config.layer_types[index] == "linear_attention":
                raise UnfusableError(f"layer {index} is not set up as its config says")
            first = self._delta_net(index, parts[self.family.delta_net], before_attention)
        else:
            out = self._last_projection(parts["self_attn"]._modules["o_proj"], after_attention, scale)
            first = self._attention(index, parts["self_attn"], before_attention, out)
        mlp = parts[self.family.mlp]
        if self.family.experts is not None and "experts" in mlp._modules:
            return [first, self._experts(mlp, before_mlp, self.family.experts)]
        if not _setting(layer, self.family.input_switch):
            return [first, self._mlp(mlp, before_mlp, after_mlp, scale, factor)]
        if self.read.gate(parts["act_fn"]) != "gelu":
            raise UnfusableError("its layers' own inputs are not gated by GELU")
        gate = self.read.projection([parts["per_layer_input_gate"]])
        out = self._last_projection(parts["per_layer_projection"], parts["post_per_layer_input_norm"], 1, factor)
        return [first, self._mlp(mlp, before_mlp, after_mlp, scale, None), InputBlock(index, gate, out)]

    def _delta_net(self, index: int, net: Any, before: Any) -> DeltaBlock:
        read = self.read
        parts = read.require(net, self.family.original("GatedDeltaNet"))
        convolution, norm = parts["conv1d"], parts["norm"]
        read.require(convolution, _CONVOLUTION)
        read.require(norm, self.family.original("RMSNormGated"))
        if net.layer_idx != index or convolution.bias is not None or {net.activation, norm.activation} != {"silu"}:
            raise UnfusableError(f"the delta-net of layer {index} is not a plain one with SiLU")
        taps, shape = read.weight(convolution).squeeze(1), (net.num_v_heads, net.head_k_dim, net.head_v_dim)
        require_delta_kernel(read.device, read.dtype, *shape[1:], taps.shape[1])
        return DeltaBlock(
            index,
            read.projection([parts["in_proj_qkv"], parts["in_proj_z"]], before),
            read.projection([parts["in_proj_a"], parts["in_proj_b"]], before),
            read.projection([parts["out_proj"]]),
            (taps, read.weight(net, "A_log"), read.weight(net, "dt_bias"), read.weight(norm)),
            norm.variance_epsilon,
            shape,
        )

    def _attention(self, index: int, attention: Any, before: Any, out: Projection) -> AttentionBlock:
        read, config, family = self.read, self.config, self.family
        parts, window = read.require(attention, self.attention_class), family.window(config, index)
        if attention.training and attention.attention_dropout:
            raise UnfusableError("an attention is in training mode; call eval()")
        # Flash attention takes the window from the module, and the others from the mask.
        ordinary = attention.layer_idx == index and attention.is_causal and attention.config is config
        own = attention.__dict__
        ordinary = ordinary and (not family.shares_kv or attention.layer_type == config.layer_types[index])
        if not ordinary or own.get("sliding_window", window) != window:
            raise UnfusableError(f"the attention of layer {index} is not set up as its config says")
        if family.shares_kv and attention.is_kv_shared_layer:
            lender = self.lenders[attention.layer_type]
            norms = self._head_norms(attention, read.norm(parts[family.head_norms[0]]), lender.head_norms[1])
            changes = {"qkv": read.projection([parts["q_proj"]], before), "scale": attention.scaling}
            return lender._replace(out=out, head_norms=norms, borrows=True, lends=False, **changes)
        norms = self._head_norms(attention, *(read.norm(parts[name]) for name in family.head_norms))
        if family.v_norm and not read.is_weightless_norm(parts[family.v_norm], norms[0].eps):
            raise UnfusableError("the norm of v has a weight, or another eps than that of q")
        qkv = family.qkv[:2] if family.shares_kv and attention.v_proj is None else family.qkv
        rope = self.layer_types.index(config.layer_types[index]) if self.layer_types else 0
        cap = _setting(attention, family.score_cap)
        block = AttentionBlock(
            index,
            read.projection([parts[name] for name in qkv], before),
            out,
            own.get("num_key_value_heads") or parts["k_proj"].out_features // attention.head_dim,
            attention.head_dim,
            attention.scaling,
            window,
            rope if _setting(attention, family.rope_switch, True) else None,
            norms,
            [read.norm(parts[name]) for name in family.row_norms],
            None if cap is None or hf.attention_implementation(config) == "sdpa" else cap,  # which has no caps
            family.gated,
            family.v_norm is not None,
            lends=bool(family.shares_kv and attention.store_full_length_kv and config.num_kv_shared_layers),
            sinks=None if family.sinks is None else read.weight(attention, family.sinks),
        )
        if block.lends:
            self.lenders[attention.layer_type] = block
        return block

    def _head_norms(self, attention: Any, *norms: Norm) -> tuple[Norm, ...]:
        if norms:
            q, k = norms
            if (q.eps, q.offset) != (k.eps, k.offset) or not q.weight.shape == k.weight.shape == (attention.head_dim,):
                raise UnfusableError("the norms of q and k differ in eps or in kind, or are not over one head")
        return norms

    def _mlp(self, mlp: nn.Module, before: Any, after: Any, scale: float, factor: Tensor | None) -> MlpBlock:
        (gate_up, activation, down), parts = self.read.mlp(mlp)
        return MlpBlock(
            self.read.projection([parts[name] for name in gate_up], before),
            self._last_projection(parts[down], after, scale, factor),
            self.read.gate(parts[activation]),
        )

    def _experts(self, block: nn.Module, before: Any, kind: Mixture) -> ExpertsBlock:
        read, code = self.read, self.family.original
        parts = read.require(block, code("SparseMoeBlock"))
        router, stack = parts[kind.router], parts["experts"]
        read.require(router, code("TopKRouter"))
        operands, weight = read.experts(stack, code("Experts")), read.weight(router)
        if block.training or not stack.num_experts == operands["down"].shape[0] == len(weight):
            raise UnfusableError("its experts are in training mode, or are not all on this device")
        if router.top_k not in range(1, len(weight) + 1) or type(router.top_k) is not int:
            raise UnfusableError(f"its router takes {router.top_k!r} of {len(weight)} experts")
        require_experts_kernels(weight, operands)
        return ExpertsBlock(
            read.norm(before),
            weight,
            read.weight(router, "bias") if kind.router_bias else None,
            router.top_k,
            bool(_setting(router, kind.renormalize, True)),
            operands,
            self._mlp(parts["shared_expert"], before, None, 1, None) if kind.shared else None,
            read.projection([parts["shared_expert_gate"]], before) if kind.shared else None,
        )

    def _last_projection(self, linear: nn.Module, after: Any, scale: float, factor: Tensor | None = None) -> Projection:
        projection = self.read.projection([linear])
        if after is not None:
            return projection._replace(norm_after=self.read.norm(after), sum_factor=factor)
        return projection if scale == 1 else projection._replace(multiplier=scale)
