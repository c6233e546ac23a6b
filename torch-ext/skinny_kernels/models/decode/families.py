"""The model families whose decoding is fused, and the multimodal wrappers that may hold one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .. import stock_code
from ..matching import original
from ..stock_code import Original, PatchedError
from .decoder import UnfusableError

_GENERATOR = "ForConditionalGeneration"
_UNKNOWN = "its code is not that of a family that is fused"
_Row = TypeVar("_Row", "Family", "Wrapper")


def _config_window(config: Any, index: int) -> int | None:
    return config.sliding_window


def _layer_type_window(config: Any, index: int) -> int | None:
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None


class Wrapper(NamedTuple):
    """Its `model.language_model` decodes, once a prompt has taken in the images."""

    name: str
    folder: str
    marks: str = "token_type_ids"  # the argument that marks an image's tokens, which see one another
    placeholders: tuple[str, ...] = ()  # of its config: tokens that it embeds as padding
    caps_logits: bool = False  # as its text model's own head would

    def original(self, part: str) -> Original:
        return original(self.name, part, self.folder)


class LayerNorms(NamedTuple):
    """The attributes of a layer that hold its norms. One that is after a block comes before that block's add."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


class Mixture(NamedTuple):
    """A block with a router and `experts`."""

    renormalize: str | None = None  # of the router: whether it does, where it does not always
    shared: bool = False  # whether it also has `shared_expert` and `shared_expert_gate`
    router: str = "gate"
    router_bias: bool = False


class Family(NamedTuple):
    """A model belongs to a family if its classes have the same code as that family's, whatever their names.

    Strings name attributes. Which kind of embedding, norm and MLP it has is read from those modules' own code.
    """

    name: str  # with which its classes' names start in transformers
    window: Callable[[Any, int], int | None] = lambda config, index: None  # of a layer's mask
    folder: str | None = None  # in transformers.models, unless it is the name in lower case
    parts: Mapping[str, str] = {}  # the ends of its classes' names, where they are not Llama's
    norms: LayerNorms = LayerNorms()
    mlp: str = "mlp"
    experts: Mixture | None = None  # which that may be
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    head_norms: tuple[str, ...] = ()  # of q and k, over each head
    row_norms: tuple[str, ...] = ()  # of q and k, over all heads
    v_norm: str | None = None  # which has no weight
    shares_kv: bool = False  # whether a layer may take an earlier one's keys and values, or its own keys as values
    dropouts: tuple[str, ...] = ()
    gated: bool = False  # whether attention's result is
    delta_net: str | None = None  # of a layer of the type "linear_attention"
    rope_switch: str | None = None  # of an attention: whether it has RoPE
    rope_by_layer_type: bool = False
    rope_axes: int = 0  # M-RoPE's positions have one for time, height and width
    halved_angles: bool = False
    score_cap: str | None = None  # of an attention, as is the next
    sinks: str | None = None
    input_scale: str | None = None  # of the model below the head
    block_scale: str | None = None  # of a layer, as are the next three
    layer_scale: str | None = None  # a tensor
    input_switch: str | None = None  # whether it has an input of its own
    unfused_parts: tuple[str, ...] = ()  # which must be off, or absent
    logit_divisor: str | None = None  # of the config, as are the next two
    logit_cap: str | None = None
    refills_at: str | None = None  # the length at which `generate` recomputes the cache
    output: str = "CausalLMOutputWithPast"  # the class that its head returns
    wrapper: Wrapper | None = None  # `family_of` fills it in

    def original(self, part: str) -> Original:
        return original(self.name, self.parts.get(part, part), self.folder)

    @property
    def top(self) -> Original:
        """The class that generates."""
        return self.original("ForCausalLM") if self.wrapper is None else self.wrapper.original(_GENERATOR)

    def text_model(self, model: Any) -> Any:
        return model.model if self.wrapper is None else model.model.language_model


_QK, _TEXT_MODEL = ("q_norm", "k_norm"), {"Model": "TextModel"}
_TEXT_PARTS = _TEXT_MODEL | {"RotaryEmbedding": "TextRotaryEmbedding"}
_AFTER = LayerNorms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
_AROUND = _AFTER._replace(before_attention="input_layernorm", before_mlp="pre_feedforward_layernorm")
_MOE = "MoeCausalLMOutputWithPast"
_QWEN3_5 = Family("Qwen3_5", parts=_TEXT_PARTS, head_norms=_QK, gated=True, delta_net="linear_attn", rope_axes=3)
_GRANITE = Family(
    "Granite", input_scale="embedding_multiplier", block_scale="residual_multiplier", logit_divisor="logits_scaling"
)
_GEMMA = Family("", _layer_type_window, norms=_AROUND, logit_cap="final_logit_softcapping")
_GEMMA3 = _GEMMA._replace(name="Gemma3", parts=_TEXT_MODEL, head_norms=_QK, rope_by_layer_type=True)
_GEMMA4 = _GEMMA3._replace(
    parts={part: f"Text{part}" for part in ("Model", "RotaryEmbedding", "DecoderLayer", "Attention")},
    v_norm="v_norm",
    shares_kv=True,
    layer_scale="layer_scalar",
)
_GEMMA4_MEDIA = "mm_token_type_ids", ("image_token_id", "video_token_id", "audio_token_id"), True
FAMILIES = (
    Family("Llama"),
    Family("Mistral", _config_window),
    Family("Ministral", _layer_type_window),
    Family("Qwen2", _layer_type_window),
    Family("Qwen3", _layer_type_window, head_norms=_QK),
    Family("Qwen2_5_VL", _layer_type_window, parts=_TEXT_MODEL, rope_axes=3),
    Family("Qwen3VLText", folder="qwen3_vl", head_norms=_QK, rope_axes=3),
    _QWEN3_5,
    Family("Mixtral", _config_window, experts=Mixture(), output=_MOE),
    Family("Qwen2Moe", _layer_type_window, "qwen2_moe", experts=Mixture("norm_topk_prob", shared=True), output=_MOE),
    Family("Qwen3Moe", _config_window, "qwen3_moe", head_norms=_QK, experts=Mixture("norm_topk_prob"), output=_MOE),
    Family("Qwen3VLMoeText", folder="qwen3_vl_moe", head_norms=_QK, rope_axes=3, experts=Mixture()),
    _QWEN3_5._replace(name="Qwen3_5Moe", folder="qwen3_5_moe", experts=Mixture(shared=True), output=_MOE),
    Family(
        "GptOss",
        _layer_type_window,
        "gpt_oss",
        {"SparseMoeBlock": "MLP"},
        experts=Mixture(router="router", router_bias=True),
        halved_angles=True,
        sinks="sinks",
        output=_MOE,
    ),
    Family(
        "Phi3",
        _config_window,
        qkv=("qkv_proj",),
        dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
        refills_at="original_max_position_embeddings",
    ),
    Family("SmolLM3", _layer_type_window, rope_switch="use_rope"),
    _GRANITE,
    _GRANITE._replace(
        name="GraniteMoeHybrid",
        mlp="shared_mlp",
        output=_MOE,
        unfused_parts=("has_experts", "mamba"),
    ),
    Family("Olmo2", norms=_AFTER, row_norms=_QK),
    Family("Olmo3", _layer_type_window, norms=_AFTER, row_norms=_QK, rope_by_layer_type=True),
    Family("Gemma"),
    _GEMMA._replace(name="Gemma2", score_cap="attn_logit_softcapping"),
    _GEMMA3,
    _GEMMA4._replace(
        name="Gemma4",
        output="Gemma4CausalLMOutputWithPast",
        input_switch="hidden_size_per_layer_input",
        unfused_parts=("enable_moe_block",),
    ),
    _GEMMA4._replace(name="Gemma4Unified", output="Gemma4UnifiedCausalLMOutputWithPast", folder="gemma4_unified"),
)
WRAPPERS = (
    Wrapper("Qwen2_5_VL", "qwen2_5_vl"),
    Wrapper("Qwen3VL", "qwen3_vl"),
    Wrapper("Qwen3_5", "qwen3_5"),
    Wrapper("Qwen3VLMoe", "qwen3_vl_moe"),
    Wrapper("Qwen3_5Moe", "qwen3_5_moe"),
    Wrapper("Gemma3", "gemma3"),
    Wrapper("Gemma4", "gemma4", *_GEMMA4_MEDIA),
    Wrapper("Gemma4Unified", "gemma4_unified", *_GEMMA4_MEDIA),
    Wrapper("Mistral3", "mistral3"),
)


def first_attention(text_model: Any) -> Any:
    return next((layer.self_attn for layer in text_model.layers if "self_attn" in layer._modules), None)


def family_of(model: Any, cls: type) -> Family:
    """`cls` is the model's class without our subclass."""
    try:
        base, wrapper, parts = model.model, None, {"ForCausalLM": cls}
        if "language_model" in base._modules:
            wrapper = _row_for(WRAPPERS, {_GENERATOR: cls, "Model": type(base)})
            base, parts = base.language_model, {}
        parts |= {"Model": type(base), "Attention": type(first_attention(base))}
    except (AttributeError, TypeError):
        raise UnfusableError(_UNKNOWN) from None
    return _row_for(FAMILIES, parts)._replace(wrapper=wrapper)


def _row_for(rows: Sequence[_Row], parts: Mapping[str, type]) -> _Row:
    """The one that has these classes' code. That with their names goes first, and says best why it does not."""
    reason, name = _UNKNOWN, parts["Model"].__name__
    for row in sorted(rows, key=lambda row: row.original("Model").name != name):
        try:
            for part, each in parts.items():
                stock_code.require_same(each, "forward", row.original(part))
            return row
        except PatchedError as patched:
            if all(each.__name__ == row.original(part).name for part, each in parts.items()):
                reason = f"{patched} is not transformers' own code"
    raise UnfusableError(reason)
