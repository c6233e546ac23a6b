"""The text model inside a multimodal wrapper decodes fused, after a prompt with an image too."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import skinny_kernels as sk
from skinny_kernels.tools import subjects

from .decoding import ALL, EXPERTS, GEMMA4, HYBRID, LONGROPE, SHARING, WINDOWS, assert_same, cache_of
from .test_swap import with_layer_scalars
from .tiny_types import build
from .walk import MOST_ERROR, error

IMAGE, START = 120, 121  # tokens
TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 128, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [4, 2, 2]}}
VIT = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 2}
QWEN_VIT = VIT | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
VIT |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
QWEN = {"image_token_id": IMAGE, "vision_start_token_id": START}
PLACEHOLDERS = {"image_token_id": IMAGE, "video_token_id": 10, "audio_token_id": 33}
SEEING = (
    TEXT | WINDOWS | {"global_head_dim": 32, "use_bidirectional_attention": "vision", "final_logit_softcapping": 2.0}
)
GEMMA4_VIT = VIT | {"pooling_kernel_size": 2, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 4}
PATCHES = {"patch_size": 2, "pooling_kernel_size": 1, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 4}
CONFIGS = {
    "qwen2_5_vl": QWEN | {"text_config": TEXT | SECTIONS, "vision_config": QWEN_VIT},
    "qwen3_vl": QWEN | {"text_config": TEXT | SECTIONS, "vision_config": QWEN_VIT | {"deepstack_visual_indexes": [0]}},
    "qwen3_5": QWEN | {"text_config": TEXT | HYBRID, "vision_config": QWEN_VIT},
    "gemma3": {
        "image_token_index": IMAGE,
        "text_config": TEXT | WINDOWS,
        "vision_config": VIT,
        "mm_tokens_per_image": 4,
    },
    "gemma4": PLACEHOLDERS | {"text_config": SEEING | GEMMA4 | SHARING, "vision_config": GEMMA4_VIT},
    "gemma4_unified": PLACEHOLDERS | {"text_config": SEEING, "vision_config": PATCHES},
    "mistral3": {"image_token_index": IMAGE, "text_config": TEXT, "vision_config": VIT | {"head_dim": 16}},
}
for dense in ("qwen3_vl", "qwen3_5"):
    CONFIGS[f"{dense}_moe"] = CONFIGS[dense] | {"text_config": CONFIGS[dense]["text_config"] | EXPERTS}
wrappers = pytest.mark.parametrize("name", CONFIGS)


def wrapper(name, **text):
    settings = copy.deepcopy(CONFIGS[name])
    settings["text_config"] |= text
    return with_layer_scalars(build(AutoModelForImageTextToText, AutoConfig.for_model(name, **settings)))


def prompt(model, with_images=True):
    """A padded batch, as a processor gives it. Each image is 4 x 4 patches, and becomes four tokens."""
    middle = [START, *[IMAGE] * 4] if with_images else [7, 8, 9, 10, 11]
    tokens, name = torch.tensor([[5, 9, *middle, 31, 8], [0, 0, 14, *middle, 92]]), model.config.model_type
    inputs = {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
    if name != "mistral3":
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (tokens == IMAGE).long()
    if with_images:
        shape = (32, 24) if "qwen" in name else (2, 3, 8, 8)
        if "gemma4" in name:
            side = torch.arange(4 if name == "gemma4" else 2)
            inputs["image_position_ids"] = torch.cartesian_prod(side, side).repeat(2, 1, 1)
            shape = (2, len(side) ** 2, 12)
        inputs["pixel_values"] = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)
        inputs |= {"image_grid_thw": torch.tensor([[1, 4, 4]] * 2)} if "qwen" in name else {}
        inputs |= {"image_sizes": torch.tensor([[8, 8]] * 2)} if name == "mistral3" else {}
    return {key: value.to(model.device) for key, value in inputs.items()}


def accelerated(stock):
    report = sk.accelerate(ours := copy.deepcopy(stock))
    assert report.decoding == "fused", report.unfused
    return ours


@wrappers
@pytest.mark.parametrize("with_images", [False, True])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}], ids=str)
def test_generate_equals_stock(references, monkeypatch, name, with_images, options):
    ours, outputs = accelerated(stock := wrapper(name)), []
    monkeypatch.setattr("skinny_kernels.models.decode.ways.graph_way", None)
    for model in (ours, stock):
        torch.manual_seed(1)
        outputs.append(model.generate(**prompt(model, with_images), max_new_tokens=12, **ALL, **options))
    assert_same(*outputs)
    assert sum(references) == (0 if "num_beams" in options else 11)


@wrappers
def test_a_conversation_continues_after_an_image(references, name):
    def converse(model):
        inputs = prompt(model)
        first = model.generate(**inputs, max_new_tokens=3, **ALL)
        tokens = torch.cat((first.sequences, torch.tensor([[33, 34]] * 2)), 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
        return model.generate(tokens, attention_mask=mask, max_new_tokens=7, **dict([cache_of(first)]), **ALL)

    assert_same(converse(accelerated(stock := wrapper(name))), converse(stock))
    assert sum(references) == 8


@wrappers
@torch.no_grad()
def test_a_call_of_the_model_gives_the_wrappers_own_output(references, name):
    def step(model):
        first = model(**prompt(model), use_cache=True)
        return model(torch.tensor([[3], [4]]), **dict([cache_of(first)]))

    ours, theirs = step(accelerated(stock := wrapper(name))), step(stock)
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=2e-4)


def test_longrope_switches_by_the_positions_that_an_image_has_set_back(references):
    rope = SECTIONS["rope_parameters"] | LONGROPE | {"original_max_position_embeddings": 9}
    stock = wrapper("qwen3_vl", rope_parameters=rope, max_position_embeddings=36)
    assert_same(*(model.generate(**prompt(model), max_new_tokens=7, **ALL) for model in (accelerated(stock), stock)))


def test_the_first_image_keeps_the_replay_under_a_callback(references):
    ours = accelerated(wrapper("mistral3"))
    ours.generate(**prompt(ours), max_new_tokens=4, logits_processor=[lambda input_ids, scores: scores])
    assert sum(references) == 3


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma4"])
def test_tune_finds_the_step_from_a_folder(gpu, tmp_path, name, may_fall_back):
    wrapper(name).config.save_pretrained(tmp_path)
    layer, _ = subjects.steps_from_config(tmp_path, ["bf16"], [1], gpu)
    assert any("attention" in str(problem) for problem in layer) and any("norm" in str(each) for each in layer)


@pytest.mark.parametrize("part", ["model", "model.language_model"])
def test_a_hook_on_the_wrapper_runs_at_every_step(references, part):
    ours, calls = accelerated(wrapper("qwen3_vl")), []
    ours.get_submodule(part).register_forward_hook(lambda *_: calls.append(None))
    ours.generate(**prompt(ours), max_new_tokens=4)
    assert len(calls) == 4


@wrappers
def test_the_error_is_no_more_than_stocks(real_gpu, name, may_fall_back):
    stock = wrapper(name).to(real_gpu, torch.bfloat16)
    exact = copy.deepcopy(stock).float()
    tokens = exact.generate(**prompt(exact), max_new_tokens=24)

    def force(input_ids, scores):
        return torch.zeros_like(scores).scatter_(1, tokens[:, input_ids.shape[1], None], 1)

    expected, theirs, ours = (
        torch.cat(model.generate(**prompt(model), max_new_tokens=24, logits_processor=[force], **ALL).logits)
        for model in (exact, stock, accelerated(stock))
    )
    assert error(ours, expected) <= MOST_ERROR * error(theirs, expected)
