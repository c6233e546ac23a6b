"""`load` opens the model that was saved last, as its class, with all of its scales, wherever its settings are."""

import gc
import json
import os
import sys
import weakref

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import skinny_kernels as sk
from skinny_kernels.models.decode.ways import stock_class

from .test_load import FORMATS, UP, write
from .test_quantize import assert_computes, assert_same_bits, quantised, snapshot
from .test_repacking import edit_config
from .test_repacking import write as write_packed
from .test_swap import TOKENS, tiny

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = TEXT | {"vocab_size": 128, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
VISION = TEXT | {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
CLASSES = {
    "LlamaModel": DECODER,
    "LlamaForSequenceClassification": DECODER,
    "BertForMaskedLM": TEXT | {"vocab_size": 128},
    "T5ForConditionalGeneration": {"d_model": 32, "d_ff": 48, "d_kv": 16, "num_layers": 1, "vocab_size": 128},
    "BartForConditionalGeneration": BART | {"vocab_size": 128},
    "LlavaForConditionalGeneration": {"text_config": DECODER, "vision_config": VISION},
    "Gemma3ForConditionalGeneration": {"text_config": DECODER, "vision_config": VISION, "mm_tokens_per_image": 4},
    "Qwen3VLForConditionalGeneration": {
        "text_config": DECODER | ROPE,
        "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0], "patch_size": 2},
    },
    "NomicBertModel": TEXT | {"vocab_size": 128, "head_dim": 16},  # transformers joins its q, k and v on saving
}


@pytest.mark.parametrize("weights", [None, "fp8", "int4"])
@pytest.mark.parametrize("name", CLASSES)
def test_the_class_that_was_saved(tmp_path, name, weights):
    cls = getattr(transformers, name)
    cls(cls.config_class(**CLASSES[name])).bfloat16().save_pretrained(tmp_path)
    model = sk.load(tmp_path, weights=weights)
    model.save_pretrained(tmp_path / "again", max_shard_size="20KB")
    again = sk.load(tmp_path / "again")
    assert type(again) is type(model) and stock_class(again) is cls
    assert bool(quantised(again)) == bool(weights)
    assert_same_bits(snapshot(again), snapshot(model))
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        assert torch.equal(again(TOKENS, **inputs)[0], model(TOKENS, **inputs)[0])


OWN_CODE = """
from transformers import LlamaConfig, LlamaModel


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaModel):
    config_class = OwnConfig
"""


def test_a_class_whose_code_is_in_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    sk.accelerate(model := tiny().model, weights="int4")
    model.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    edit_config(tmp_path, model_type="own", architectures=["OwnModel"], auto_map=classes)
    again = sk.load(tmp_path, trust_remote_code=True)
    assert type(again).__name__ == "OwnModel"
    assert_same_bits(snapshot(again), snapshot(model))


def test_whole_tensors_of_integers_do_not_make_a_model_quantised(tmp_path):
    (model := tiny()).model.register_buffer("table", torch.ones(4, 4, dtype=torch.uint8))
    model.model.register_buffer("lengths", torch.ones(4))
    model.save_pretrained(tmp_path)
    assert not hasattr(sk.load(tmp_path).config, "quantization_config")


@pytest.mark.parametrize("name", ["autoawq-4", "fbgemm"])
def test_loading_leaves_no_cycle(tmp_path, monkeypatch, name):
    monkeypatch.setattr("skinny_kernels.models.checkpoints.load.accelerate", lambda *args, **options: None)
    (write if name in FORMATS else write_packed)(tmp_path, name)
    sk.load(tmp_path)  # the first imports of transformers leave tracebacks, which hold their callers' frames
    gc.collect()
    gc.disable()
    try:
        model = sk.load(tmp_path)
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in model.parameters()]
        del model
        assert not [storage for storage in storages if storage() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize("architectures", [None, ["MyLlama"], ["MistralForCausalLM"]])
def test_a_class_that_is_not_named_rightly_is_a_causal_model(tmp_path, architectures):
    tiny().save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=architectures)
    assert isinstance(sk.load(tmp_path), transformers.LlamaForCausalLM)


@pytest.mark.parametrize("weights", ["fp8", "int4"])
def test_a_model_of_which_only_a_part_was_quantised(tmp_path, weights):
    """The part cannot reach the config that is saved."""
    sk.accelerate((model := tiny()).model, weights=weights)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert_same_bits(snapshot(sk.load(tmp_path)), snapshot(model))


@pytest.mark.parametrize(("first", "second"), [(None, "int4"), ("int4", "int4"), ("fp8", None)])
@pytest.mark.parametrize("sizes", [("1GB", "30KB"), ("30KB", "1GB"), ("20KB", "30KB")], ids=str)
def test_a_model_saved_over_another(tmp_path, first, second, sizes):
    for weights, size in zip((first, second), sizes, strict=True):
        sk.accelerate(model := tiny(), weights=weights)
        model.save_pretrained(tmp_path, max_shard_size=size)
    assert_same_bits(snapshot(again := sk.load(tmp_path)), snapshot(model))
    again.save_pretrained(tmp_path / "again")
    assert_same_bits(snapshot(sk.load(tmp_path / "again")), snapshot(model))


def test_a_single_file_that_is_newer_than_the_shards_beside_it(tmp_path):
    for size in ("1GB", "30KB"):
        tiny().save_pretrained(tmp_path, max_shard_size=size)
    os.utime(tmp_path / "model.safetensors.index.json", (0, 0))
    with pytest.raises(ValueError, match=r"both model\.safetensors and the shards.*Delete"):
        sk.load(tmp_path)


MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}
COMPRESSED = FORMATS["compressed-tensor"][0]
OURS = {"format": "skinny-kernels", "version": 1}
# Where the settings are, in config.json or as a file -> the settings
PLACES = [
    ("hf_quant_config.json", MODELOPT),
    ("quantization_config", MODELOPT),
    ("quantization_config", {"quant_algo": "FP8"}),
    ("quantization_config.json", COMPRESSED),
    ("compression_config", COMPRESSED),
    ("compression_config", {"quantization_config": COMPRESSED, "sparsity_config": {"format": "dense"}}),
]


def put_settings(folder, place, settings):
    edit_config(folder, **{"quantization_config": None} | ({} if place.endswith(".json") else {place: settings}))
    if place.endswith(".json"):
        (folder / place).write_text(json.dumps(settings))


@pytest.mark.parametrize(("place", "settings"), [*PLACES, ("quantization_config", None)])
def test_scales_are_used_wherever_the_settings_are(tmp_path, place, settings):
    tensors, twin = write(tmp_path / "inner", "compressed-tensor")
    put_settings(tmp_path / "inner", place, settings)
    assert_computes(model := sk.load(tmp_path, subfolder="inner"), twin)
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(snapshot(sk.load(tmp_path / "again")), tensors)


@pytest.mark.parametrize("place", ["hf_quant_config.json", "quantization_config"])
def test_a_hub_id(tmp_path, place):
    """From the cache, as it is after a download."""
    repository, commit = tmp_path / "models--someone--model", "0" * 40
    _, twin = write(repository / "snapshots" / commit, "static")
    put_settings(repository / "snapshots" / commit, place, MODELOPT if place.endswith(".json") else None)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    model = sk.load("someone/model", cache_dir=tmp_path, local_files_only=True)
    assert ("producer" in model.config.quantization_config) == place.endswith(".json")
    assert_computes(model, twin)


@pytest.mark.parametrize(("place", "settings"), [*PLACES, ("quantization_config", OURS)])
def test_a_format_that_is_announced_must_be_there(tmp_path, place, settings):
    (model := tiny()).save_pretrained(tmp_path)
    put_settings(tmp_path, place, settings)
    with pytest.raises(ValueError, match=f"{place} announces quantised weights, but the files hold none"):
        sk.load(tmp_path)
    (tmp_path / place).unlink() if place.endswith(".json") else edit_config(tmp_path, **{place: None})
    assert_same_bits(snapshot(sk.load(tmp_path)), snapshot(model))


def test_settings_for_the_kv_cache_alone(tmp_path):
    (model := tiny()).save_pretrained(tmp_path)
    put_settings(tmp_path, "hf_quant_config.json", {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}})
    assert_same_bits(snapshot(sk.load(tmp_path)), snapshot(model))


@pytest.mark.parametrize("announced", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}.weight": torch.ones(96, 64)}, "the weight that this would scale is not quantised"),
        ({f"{UP}.pre_quant_scale": torch.ones(64)}, "pre_quant_scale"),
        ({f"{UP}.weight_scale_2": torch.ones(1)}, "weight_scale_2"),
        ({f"{UP}.input_quantizer._pre_quant_scale": torch.ones(64)}, "no place for .*_pre_quant_scale"),
        ({"lm_head.input_rotation": torch.eye(64)}, "no place for lm_head.input_rotation"),
        ({"model.embed_tokens.weight_scale": torch.ones(1)}, "embed_tokens.weight_scale"),
        ({f"{UP}.weight": torch.ones(96, 64, dtype=torch.int8)}, "up_proj (is packed|holds packed)"),
    ],
)
def test_a_scale_that_would_be_dropped_is_refused(tmp_path, announced, changes, message):
    write(tmp_path, "fbgemm", edit=lambda tensors: tensors.update(changes))
    if not announced:
        edit_config(tmp_path, quantization_config=None)
    with pytest.raises(ValueError, match=message):
        sk.load(tmp_path)


@pytest.mark.parametrize("text", ['{"quantization": ', "[1]", '{"quantization": {}}', '{"quantization": 3}'])
def test_a_damaged_settings_file_is_refused(tmp_path, text):
    write(tmp_path, "static")
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / "hf_quant_config.json").write_text(text)
    with pytest.raises(ValueError, match=r"is not JSON|malformed"):
        sk.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "advised"), [({"quant_method": "hqq"}, True), ({"quant_algo": "W4A8_AWQ"}, False)]
)
def test_from_pretrained_is_advised_only_where_it_has_a_reader(tmp_path, settings, advised):
    AutoConfig.for_model("llama", quantization_config=settings).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="open the 16-bit model with load") as caught:
        sk.load(tmp_path)
    assert ("from_pretrained" in str(caught.value)) == advised


@pytest.mark.parametrize("settings", [None, {"quant_method": "modelopt", "quant_algo": "FP8"}])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_accelerate_notices_dropped_scales(tmp_path, settings, dtype):
    def recode(tensors):
        tensors |= {k: (t.float() / 4).to(dtype) for k, t in tensors.items() if t.element_size() == 1}

    write(tmp_path, "static", edit=recode)
    edit_config(tmp_path, quantization_config=settings)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)
    with pytest.raises(ValueError, match=r"q_proj\.weight holds the codes.*skinny_kernels\.load"):
        sk.accelerate(model)


def test_a_renamed_private_name_of_transformers_is_reported(tmp_path, monkeypatch):
    write(tmp_path, "fbgemm")
    monkeypatch.delattr(sys.modules["transformers.conversion_mapping"], "get_model_conversion_mapping")
    with pytest.raises(ImportError, match=r"no conversion_mapping\.get_model_conversion_mapping"):
        sk.load(tmp_path)
    assert len(sk.accelerate(tiny(), weights="int4").quantised) == 14
