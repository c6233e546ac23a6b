"""`load`."""

import copy
import functools
import os
from typing import Any

import torch

from .checkpoint import prepare_for_checkpoint
from .formats import scale_layouts
from .quantizing import check_format
from .swap import accelerate

# The arguments of from_pretrained that say where the config is.
_SOURCE = (
    "cache_dir",
    "code_revision",
    "force_download",
    "gguf_file",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_SHARDING = ("device_mesh", "distributed_config", "tp_plan", "tp_size")


def load(model_id: str | os.PathLike[str], *, weights: str | None = None, **from_pretrained_kwargs: Any) -> Any:
    """`AutoModelForCausalLM.from_pretrained` and then `accelerate`. It opens FP8 checkpoints too.

    Args:
        model_id: a Hub id or a folder. FP8 may be in the fine-grained, fbgemm or compressed-tensors format.
        weights: as for `accelerate`. An FP8 checkpoint stays as it is.
        from_pretrained_kwargs: such as `device_map` and `dtype`. `use_kernels` is off unless asked for.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    check_format(weights)
    kwargs = {"use_kernels": "kernel_config" in from_pretrained_kwargs, **from_pretrained_kwargs}
    config = kwargs.get("config") or model_id
    if isinstance(config, (str, os.PathLike)):
        source = {key: kwargs[key] for key in _SOURCE if key in kwargs}
        config = AutoConfig.from_pretrained(config, **source)
    if _holder(config) is not None:
        kwargs = _through_our_quantizer(copy.deepcopy(config), kwargs)
    with torch.inference_mode(False):  # inference tensors count no writes, so they could never be static
        model = AutoModelForCausalLM.from_pretrained(model_id, **kwargs)
    accelerate(model, weights=weights)
    return model


def _holder(config: Any) -> Any:
    """The config, or its text part, whichever has the `quantization_config`; None if neither has."""
    parts = config, config.get_text_config(decoder=True)
    return next((part for part in parts if getattr(part, "quantization_config", None) is not None), None)


def _through_our_quantizer(config: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """from_pretrained's arguments, with a config that names our quantizer in place of the format's own."""
    holder = _holder(config)
    stored = dict(holder.quantization_config)
    scale_layouts(stored)  # refuses before the weights are downloaded
    for key in (*_SHARDING, "quantization_config", "state_dict"):
        if kwargs.get(key) is not None:
            raise ValueError(f"{key} cannot be used with an FP8 checkpoint; device_map spreads one over several GPUs")
    holder.quantization_config = {"quant_method": _method(), "stored": stored, "key_mapping": kwargs.get("key_mapping")}
    # Given a config, from_pretrained no longer applies the arguments that override its fields.
    overrides = kwargs.keys() & config.to_dict().keys() - {"dtype", "quantization_config"}
    config.update({key: kwargs[key] for key in overrides})
    return {key: value for key, value in kwargs.items() if key not in overrides} | {"config": config}


@functools.cache
def _method() -> str:
    """Register a quantizer under a name that no other build has. It acts during loading only, and is never saved."""
    from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin

    @register_quantization_config(__name__)
    class Config(QuantizationConfigMixin):
        def __init__(self, quant_method: str, stored: dict[str, Any], key_mapping: Any) -> None:
            self.quant_method, self.stored, self.key_mapping = quant_method, stored, key_mapping

    @register_quantizer(__name__)
    class Quantizer(HfQuantizer):
        is_trainable = False

        def __init__(self, config: Config, **_: Any) -> None:
            # Told otherwise, transformers 5.17 ignores `dtype` for every tensor that it renames.
            super().__init__(config, pre_quantized=False)

        def is_serializable(self) -> bool:
            return True

        def preprocess_model(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
            config = self.quantization_config
            prepare_for_checkpoint(model, checkpoint_files, scale_layouts(config.stored), config.key_mapping)

        def postprocess_model(self, model: Any, **_: Any) -> None:
            del model.hf_quantizer
            for part in (model.config, model.config.get_text_config(decoder=True)):
                vars(part).pop("quantization_config", None)
            model.config.quantization_config = self.quantization_config.stored

    return __name__
