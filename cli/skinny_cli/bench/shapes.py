"""The shapes of published models."""

from dataclasses import dataclass, field, replace
from typing import Any

_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
_TIED = {"tie_word_embeddings": True}
_MULTIPLIERS = {"embedding_multiplier": 12.0, "attention_multiplier": 1 / 64, "residual_multiplier": 0.22}


@dataclass(frozen=True)
class ModelShape:
    name: str
    family: str
    sizes: tuple[int, ...]  # as `_SIZES` names them
    more: dict[str, Any] = field(default_factory=dict, hash=False)  # of the text model's config
    vision: dict[str, Any] | None = field(default=None, hash=False)  # a multimodal model's other config
    weights: dict[str, str] | None = field(default=None, hash=False)  # for `accelerate`

    def config(self) -> Any:
        from transformers import AutoConfig

        text: dict[str, Any] = dict(zip(_SIZES.split(), self.sizes, strict=True))
        text |= {"max_position_embeddings": 8192, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
        if self.vision is None:
            return AutoConfig.for_model(self.family, **text, **self.more)
        return AutoConfig.for_model(self.family, text_config=text | self.more, vision_config=self.vision, **_TIED)


LLAMA_8B = ModelShape("8B", "llama", (4096, 14336, 32, 32, 8, 128256))
LLAMA_1B = ModelShape("1B", "llama", (2048, 8192, 16, 32, 8, 128256), _TIED)
QWEN3 = ModelShape("0.6B", "qwen3", (1024, 3072, 28, 16, 8, 151936), _TIED | {"head_dim": 128})
QWEN2 = ModelShape("Qwen2.5 0.5B", "qwen2", (896, 4864, 24, 14, 2, 151936), _TIED)
GLM4 = ModelShape("GLM-4 9B", "glm4", (4096, 13696, 40, 32, 2, 151552))
OLMO3 = ModelShape("OLMo 3 7B", "olmo3", (4096, 11008, 32, 32, 32, 100278))
SMOLLM3 = ModelShape("SmolLM3 3B", "smollm3", (2048, 11008, 36, 16, 4, 128256), _TIED)
GRANITE = ModelShape("Granite 2B", "granite", (2048, 8192, 40, 32, 8, 49159), _TIED | _MULTIPLIERS)
GEMMA2 = ModelShape("Gemma 2 2B", "gemma2", (2304, 9216, 26, 8, 4, 256000), _TIED)
GEMMA3 = ModelShape("Gemma 3 1B", "gemma3_text", (1152, 6912, 26, 4, 1, 262144), _TIED | {"sliding_window": 512})
GEMMA3_4B = ModelShape("Gemma 3 4B", "gemma3", (2560, 10240, 34, 8, 4, 262208), {"sliding_window": 1024}, {})
GEMMA4 = ModelShape("Gemma 4, the default config", "gemma4_text", (2304, 9216, 30, 8, 4, 262144), _TIED)
MINISTRAL = ModelShape("Ministral 8B", "ministral", (4096, 12288, 36, 32, 8, 131072), {"head_dim": 128})
_A3B = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3_MOE = ModelShape("Qwen3-30B-A3B", "qwen3_moe", (2048, 6144, 48, 32, 4, 151936), _A3B | {"norm_topk_prob": True})
QUANTISED_MOE = [replace(QWEN3_MOE, name=f"Qwen3-30B-A3B in {name}", weights={"*": name}) for name in ("fp8", "int4")]
GPT_OSS = ModelShape(
    "gpt-oss-20b", "gpt_oss", (2880, 2880, 24, 64, 8, 201088), {"num_local_experts": 32}, None, {"experts": "mxfp4"}
)
QWEN3_5_MOE = ModelShape("Qwen3.5's default MoE", "qwen3_5_moe_text", (2048, 512, 40, 16, 2, 248320))
MIXTRAL = ModelShape("Mixtral cut to 8 layers", "mixtral", (4096, 14336, 8, 32, 8, 32000))
QWEN3_5 = ModelShape("Qwen3.5 4B", "qwen3_5_text", (2560, 9216, 32, 16, 4, 248320), _TIED)
QWEN3_VL = ModelShape(
    "Qwen3-VL 4B",
    "qwen3_vl",
    (2560, 9728, 36, 32, 8, 151936),
    vision={
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "out_hidden_size": 2560,
        "deepstack_visual_indexes": [5, 11, 17],
    },
)

_E2B = {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}
_E2B_LAYERS = {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
_GRANITE4 = {"layer_types": ["attention"] * 28, "num_local_experts": 0, "shared_intermediate_size": 2048}
# A second size of each family, to which nothing is fitted.
UNSEEN_MODELS = (
    ModelShape("Gemma 2B", "gemma", (2048, 16384, 18, 8, 1, 256000), _TIED),
    ModelShape("Gemma 2 9B", "gemma2", (3584, 14336, 42, 16, 8, 256000), _TIED),
    ModelShape("Gemma 4 E2B", "gemma4_text", (1536, 6144, 35, 8, 1, 262144), _TIED | _E2B | _E2B_LAYERS),
    ModelShape(
        "Granite 4 350M",
        "granitemoehybrid",
        (1024, 2048, 28, 16, 4, 100352),
        _TIED | _MULTIPLIERS | _GRANITE4 | {"position_embedding_type": "rope"},
    ),
    ModelShape("OLMo 2 1B", "olmo2", (2048, 8192, 16, 16, 16, 100352)),
    ModelShape("Qwen3.5 0.8B", "qwen3_5_text", (1024, 3584, 24, 8, 2, 248320), _TIED | {"linear_num_value_heads": 16}),
)
