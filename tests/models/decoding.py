"""Small models of the fused families, and ways to decode with them."""

import copy
from unittest import mock

import torch
from transformers import DynamicCache, LogitsProcessor, StoppingCriteria

import skinny_kernels as sk
from skinny_kernels.models.decode import caches, families, family_reader, graphed, loop

from .test_swap import tiny

LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
TWO_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
    "full_attention": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64, "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
HYBRID |= {"rope_parameters": {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [3, 3, 2]}}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.11, "logits_scaling": 1.7}
DENSE = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
CAPS = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}
GEMMA4 = WINDOWS | {"global_head_dim": 32, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 16}
SHARING = {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 32,
}
MODELS = {
    "llama": ("llama", {}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama, sliding cache": ("llama", {"sliding_window": 8}),
    "llama3 rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **LLAMA3}}),
    "yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}}),
    "dynamic rope": (
        "llama",
        {
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
            "max_position_embeddings": 12,
        },
    ),
    "mistral": ("mistral", {"sliding_window": 8}),
    "mistral, short window": ("mistral", {"sliding_window": 3}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "phi3": ("phi3", {"eos_token_id": 2}),
    "phi3, partial rope": ("phi3", {"eos_token_id": 2, "head_dim": 32, "partial_rotary_factor": 0.5}),
    "phi3, longrope": (
        "phi3",
        {
            "eos_token_id": 2,
            "rope_parameters": LONGROPE,
            "original_max_position_embeddings": 12,
            "max_position_embeddings": 48,
        },
    ),
    "ministral": ("ministral", WINDOWS),
    "smollm3": ("smollm3", WINDOWS | {"use_sliding_window": True, "no_rope_layers": [1, 0], "eos_token_id": 2}),
    "granite": ("granite", GRANITE),
    "granite 4": ("granitemoehybrid", GRANITE | DENSE | {"shared_intermediate_size": 80}),
    "olmo2": ("olmo2", {"eos_token_id": 2}),
    "olmo3": ("olmo3", WINDOWS | {"rope_parameters": TWO_ROPES, "max_position_embeddings": 12, "eos_token_id": 2}),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "mixtral": ("mixtral", {"num_local_experts": 6, "sliding_window": 8}),
    "qwen2_moe": ("qwen2_moe", EXPERTS),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | EXPERTS),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", WINDOWS | CAPS | {"query_pre_attn_scalar": 5, "attn_implementation": "eager"}),
    "gemma3": ("gemma3_text", WINDOWS | {"query_pre_attn_scalar": 24, "final_logit_softcapping": 3.0}),
    "gemma3, wide heads": ("gemma3_text", WINDOWS | {"head_dim": 256}),
    "gemma4": ("gemma4_text", GEMMA4 | SHARING | {"use_double_wide_mlp": True, "final_logit_softcapping": 3.0}),
    "gemma4, wide heads": ("gemma4_text", GEMMA4 | K_AS_V | {"global_head_dim": 512, "hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("gemma4_unified_text", WINDOWS | K_AS_V | {"global_head_dim": 32}),
}
UNFUSED = {name: (name, WINDOWS) for name in ("vaultgemma", "exaone4")}
REPLAY = loop._replay
PROMPTS = torch.tensor([[5, 9, 3, 77, 31, 8], [0, 0, 0, 14, 15, 92], [0, 65, 35, 89, 79, 32]])


def pair(name="llama", device="cpu", dtype=torch.float32):
    """A stock model and an accelerated copy."""
    family, more = copy.deepcopy((MODELS | UNFUSED)[name])
    stock = tiny(family, device, dtype, **more)
    ours = copy.deepcopy(stock)
    with mock.patch.object(loop, "_replay", REPLAY):  # a trial's steps are not counted
        assert sk.accelerate(ours).decoding == ("fused" if name in MODELS else "graph")
    return stock, ours


def read(model):
    """The model's blocks."""
    return family_reader.read_decoder(model, families.family_of(model, type(model).__base__))


def assert_same(got, expected):
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, atol=2e-4, rtol=2e-4)
    torch.testing.assert_close(got.scores, expected.scores, atol=2e-4, rtol=2e-4)
    ours, theirs = cache_of(got)[1], cache_of(expected)[1]
    assert ours.get_seq_length() == theirs.get_seq_length()
    torch.testing.assert_close(states(ours), states(theirs), atol=2e-4, rtol=2e-4)


def states(cache):
    """All that its layers hold, and how many tokens each has seen."""
    names = "keys", "values", "conv_states", "recurrent_states"
    return [
        ({name: vars(layer)[name] for name in names if name in vars(layer)}, getattr(layer, "get_seq_length", int)())
        for layer in cache.layers
    ]


def generate(model, rows=3, prompts=PROMPTS, **options):
    prompts = prompts[:rows].to(model.device)
    options = {"max_new_tokens": 12, "eos_token_id": None, "attention_mask": (prompts != 0).long()} | options
    torch.manual_seed(1)
    return model.generate(prompts, **options)


def is_fused(model, **options):
    with sk.record_paths() as routes, mock.patch.object(graphed.GraphWay, "stretch", return_value=None):
        generate(model, **options)
    return any(route.op == "decode_attention" for route in routes)


def cache_of(output):
    return next((name, output[name]) for name in caches.NAMES if name in output)


ALL = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


class Listener(LogitsProcessor):
    """A streamer, a processor and a stopping rule, which log every call."""

    def __init__(self, fail_at=None):
        self.log, self.fail_at = [], fail_at
        self.options = {"streamer": self, "logits_processor": [self], "stopping_criteria": [Stop(self.log)]}

    def put(self, tokens):
        self.log.append(("put", tokens.tolist()))

    def end(self):
        self.log.append("end")

    def __call__(self, input_ids, scores):
        if input_ids.shape[1] == self.fail_at:
            raise KeyboardInterrupt
        self.log.append(("process", input_ids.tolist()))
        return scores


class Stop(StoppingCriteria):
    def __init__(self, log):
        self.log = log

    def __call__(self, input_ids, scores):
        self.log.append(("stop", input_ids.tolist()))
        return input_ids.shape[1] >= 14 - torch.arange(len(input_ids), device=input_ids.device)


@torch.no_grad()
def step_by_step(model, tokens, first=6):
    """The logits of each step after the first `first` tokens, with the same tokens fed whatever they are."""
    tokens = tokens.to(model.device)
    mask, cache = (tokens != 0).long(), DynamicCache(config=model.config)
    output, logits = model(tokens[:, :first], attention_mask=mask[:, :first], past_key_values=cache), []
    for i in range(first, tokens.shape[1]):
        output = model(tokens[:, i : i + 1], attention_mask=mask[:, : i + 1], **dict([cache_of(output)]))
        logits.append(output.logits.float())
    return torch.cat(logits, 1)


def continued(count):
    return torch.cat((PROMPTS, torch.randint(1, 128, (3, count))), 1)
