"""Finds a checkpoint's files, in a folder or on the Hub, and reads what they say of its format."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import hf
from .config import OWN_VERSIONS, SCALE_NAMES, Settings, own_config
from .refusal import inconsistent
from .storage import VALUE_NAMES

# The arguments of from_pretrained that say where a file is.
LOCATION = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# Where packers put their settings if config.json has none, with the `quant_method` that a file need not state.
SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
SETTINGS_FIELDS = ("quantization_config", "compression_config")
_TELLING_NAMES = {*VALUE_NAMES - {"weight"}, *SCALE_NAMES, "weight_groups"}  # no 16-bit model has such a tensor


class Checkpoint:
    """A Hub id or a folder, with the arguments for `from_pretrained`."""

    def __init__(self, model_id: str | os.PathLike[str], arguments: dict[str, Any]) -> None:
        self.model_id, self.arguments = os.fspath(model_id), arguments
        self.location = {key: arguments[key] for key in LOCATION if key in arguments}

    def find_all(self, names: list[str]) -> list[Path]:
        """Downloads the files side by side. Empty unless all are there, and then `from_pretrained` will say why."""
        try:
            return [Path(path) for path in hf.cached_files(self.model_id, names, **self.location) or ()]
        except OSError:
            return []

    def find(self, name: str) -> Path | None:
        return next(iter(self.find_all([name])), None)

    def read_json(self, name: str) -> Any:
        if (path := self.find(name)) is None:
            return None
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise inconsistent(f"its {name} is not JSON: {error}") from error

    def settings(self, config: Any) -> tuple[Settings, str] | None:
        """The quantisation settings that the checkpoint states, and where."""
        for field in SETTINGS_FIELDS:
            for part in (config, config.get_text_config(decoder=True)):
                if settings := getattr(part, field, None):
                    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
                    return _flattened(settings) if field == "compression_config" else settings, f"config.json's {field}"
        for name, method in SETTINGS_FILES.items():
            if settings := self.read_json(name):
                return {"quant_method": method} | settings if isinstance(settings, dict) else settings, name
        return None

    def implied_settings(self, config: Any) -> Settings | None:
        """For tensors that are quantised though nothing says so. Ours fit every layer that explains itself."""
        weights_only, files = self.arguments.get("weights_only", True), self._weight_files(config)
        headers = {key: t for file in files for key, t in hf.read_headers(file, weights_only).items()}
        leaves: dict[str, set[str]] = {}
        for key in headers:
            leaves.setdefault(key.rpartition(".")[0], set()).add(key.rpartition(".")[2])
        for key, tensor in headers.items():
            module, _, leaf = key.rpartition(".")
            # Codes with nothing beside them were only cast, and "bias" may be an old checkpoint's attention mask.
            has_scales = leaf != "bias" and leaves[module] - {leaf, "bias"}
            if leaf in _TELLING_NAMES or (tensor.dim() > 1 and is_codes(tensor) and has_scales):
                return own_config(OWN_VERSIONS[-1])
        return None

    def newer_index(self) -> str | None:
        """The index of the shards, if a folder has a one-file checkpoint too, which `from_pretrained` would take.

        `save_pretrained` deletes the shards of an earlier checkpoint, but not its single file.
        """
        single, index = self._names("model", "safetensors")
        if not (os.path.isdir(self.model_id) and self.arguments.get("use_safetensors") is not False):
            return None
        old, new = self.find(single), self.find(index)
        if old is None or new is None or not self._shards(index):
            return None
        if old.stat().st_mtime > new.stat().st_mtime:
            raise inconsistent(f"it has both {single} and the shards of {index}", "Delete the ones that are stale")
        return index

    def _names(self, stem: str, suffix: str) -> tuple[str, str]:
        variant = f".{variant}" if (variant := self.arguments.get("variant")) else ""
        return f"{stem}{variant}.{suffix}", f"{stem}.{suffix}.index{variant}.json"

    def _shards(self, index: str) -> list[Path]:
        return self.find_all(sorted(set(self.read_json(index)["weight_map"].values())))

    def _weight_files(self, config: Any) -> list[Path]:
        """Those that `from_pretrained` will read, in its order of preference."""
        safe, named = self.arguments.get("use_safetensors"), getattr(config, "transformers_weights", None)
        names = [
            *(self._names("model", "safetensors") if safe is not False else ()),
            *(self._names("pytorch_model", "bin") if not safe else ()),
        ]
        for name in [named] if named else names:
            if (path := self.find(name)) is not None:
                return self._shards(name) if name.endswith(".json") else [path]
        return []


def _flattened(settings: Settings) -> Settings:
    """Early versions of compressed-tensors nest their settings."""
    nested = settings.get("quantization_config") or {}
    outer = {key: value for key, value in settings.items() if key != "quantization_config"}
    return outer | nested | {"quant_method": "compressed-tensors"}


def is_codes(tensor: Tensor) -> bool:
    """Whether a tensor in the place of real values holds quantised ones. int64 is for indices, and bool for masks."""
    narrow = tensor.element_size() == 1 or not tensor.is_floating_point()
    return narrow and tensor.dtype not in (torch.int64, torch.bool)
