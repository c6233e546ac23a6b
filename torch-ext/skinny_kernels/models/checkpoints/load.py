"""`load`."""

import copy
import os
from typing import Any

import torch

from .. import hf
from ..accelerate import accelerate
from ..decode.drafting import check_speculate
from ..quantize.patterns import Weights, read_rules
from .files import LOCATION, SETTINGS_FIELDS, Checkpoint
from .place import QuantizedLoader
from .refusal import UnsupportedError, inconsistent

_NOT_WITH_SCALES = ("device_mesh", "distributed_config", "tp_plan", "tp_size", "quantization_config", "state_dict")
_CODE = ("code_revision", "gguf_file", "trust_remote_code")  # further arguments that decide which config is read
# An adapter's task_type -> the class that it was trained on, where that is not the one that its base was saved as.
_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


def load(
    model_id: str | os.PathLike[str],
    *,
    weights: Weights = None,
    group_size: int = 128,
    speculate: bool = True,
    **from_pretrained_kwargs: Any,
) -> Any:
    """`from_pretrained` of the class that was saved, and then `accelerate`. It opens quantised checkpoints too.

    Args:
        model_id: a Hub id or a folder, of a model or of a PEFT adapter. Its weights may be 16-bit; or FP8, integers or
            4-bit floats from skinny-kernels, Quark, ModelOpt, compressed-tensors, AutoRound, GPTQ, AWQ, fbgemm,
            gpt-oss or transformers.
        weights, group_size, speculate: as for `accelerate`. Layers that are quantised already stay as they are.
        from_pretrained_kwargs: such as `device_map` and `dtype`. `use_kernels` is off unless asked for.
    """
    read_rules(weights, group_size)
    check_speculate(speculate)
    kwargs = {"use_kernels": "kernel_config" in from_pretrained_kwargs, **from_pretrained_kwargs}
    checkpoint = Checkpoint(model_id, kwargs)
    adapter = checkpoint.read_json("adapter_config.json") if checkpoint.find("config.json") is None else None
    with torch.inference_mode(False):  # inference tensors count no writes, so they could never be static
        model, info = _open(checkpoint) if adapter is None else _open_adapter(checkpoint, adapter)
    accelerate(model, weights=weights, group_size=group_size, speculate=speculate)
    return (model, info) if kwargs.get("output_loading_info") else model


def _open(checkpoint: Checkpoint, auto_class: str | None = None) -> tuple[Any, dict[str, Any]]:
    from transformers import AutoConfig

    kwargs = checkpoint.arguments
    config = kwargs.get("config") or checkpoint.model_id
    if isinstance(config, (str, os.PathLike)):
        source = {key: kwargs[key] for key in (*LOCATION, *_CODE) if key in kwargs}
        config = AutoConfig.from_pretrained(config, **source)
    config, where = copy.deepcopy(config), None
    if index := checkpoint.newer_index():
        config.transformers_weights = index
    settings = None
    if not kwargs.get("gguf_file"):
        settings, where = checkpoint.settings(config) or (checkpoint.implied_settings(config), None)
    if index or settings is not None:
        # Given a config, from_pretrained no longer applies the arguments that override its fields.
        overrides = kwargs.keys() & config.to_dict().keys() - {"dtype", "quantization_config"}
        config.update({key: kwargs[key] for key in overrides})
        kwargs = {key: value for key, value in kwargs.items() if key not in overrides} | {"config": config}
    cls = _model_class(config, auto_class)
    if hasattr(cls, "config_class"):  # only the Auto classes look for code
        kwargs = {key: value for key, value in kwargs.items() if key != "code_revision"}
    try:
        if settings is not None:
            _install_loader(config, QuantizedLoader(settings, where, kwargs.get("key_mapping")), kwargs)
        return cls.from_pretrained(checkpoint.model_id, **kwargs | {"output_loading_info": True})
    except UnsupportedError as error:
        # For any other checkpoint, from_pretrained would drop the scales.
        if where == "config.json's quantization_config" and hf.has_quantizer(settings.get("quant_method")):  # type: ignore[union-attr]
            error.args = (f"{error} Or use transformers' own reader, if it takes this one: from_pretrained.",)
        raise


def _install_loader(config: Any, loader: QuantizedLoader, kwargs: dict[str, Any]) -> None:
    for key in _NOT_WITH_SCALES:
        if kwargs.get(key) is not None:
            raise ValueError(f"{key} cannot be used with a quantised checkpoint; device_map spreads one over GPUs")
    for part in (config, config.get_text_config(decoder=True)):
        for field in SETTINGS_FIELDS:
            vars(part).pop(field, None)
    config.quantization_config = hf.loader_hooks(loader)


def _model_class(config: Any, auto_class: str | None) -> Any:
    """The class that was saved. One that is not transformers' own is found through an Auto class."""
    import transformers

    saved = next(iter(config.architectures or ()), "")
    for auto, reference in (getattr(config, "auto_map", None) or {}).items():
        if auto.startswith("AutoModel") and str(reference).rpartition(".")[2] == saved:
            auto_class = auto_class or auto
    known = getattr(transformers, saved, None)
    if auto_class is None and type(config) is getattr(known, "config_class", None):
        return known
    return getattr(transformers, auto_class or "AutoModelForCausalLM")


def _open_adapter(checkpoint: Checkpoint, adapter: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Its base model, which may be quantised, with the adapter on it and not merged."""
    if not (base := adapter.get("base_model_name_or_path")):
        raise inconsistent("its adapter_config.json names no base model", "Load that, and call its load_adapter")
    kwargs: dict[str, Any] = checkpoint.arguments | {"subfolder": "", "revision": adapter.get("revision") or "main"}
    name = kwargs.pop("adapter_name", "default")
    file = checkpoint.find("adapter_model.safetensors") or checkpoint.find("adapter_model.bin")
    if file is None:
        raise inconsistent("it has an adapter_config.json, but no adapter_model.safetensors")
    model, info = _open(Checkpoint(base, kwargs), _TASKS.get(adapter.get("task_type", "")))
    if unplaced := model.load_adapter(str(file.parent), name).unexpected_keys:
        raise inconsistent(
            f"transformers finds no place for the adapter's {min(unplaced)} in a {type(model).__name__}",
            "Open the model that it was trained on, and pass that to peft.PeftModel.from_pretrained",
        )
    return model, info
