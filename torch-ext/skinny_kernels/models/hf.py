"""Every private name of transformers, `kernels` and `accelerate` that the package relies on.

Nothing is looked up on import. Where a name is missing, the caller gets a way out that it can report.
"""

import contextlib
import dis
import functools
import importlib
import inspect
import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CellType
from typing import Any

from torch import Tensor, nn

# The loop of `generate`.

LOOP = "_sample"  # the method that transformers calls for greedy search and sampling, which we override
BEAM_LOOP, DRAFT_LOOP = "_beam_search", "_assisted_decoding"
_PREFILL, _ADVANCE = "_prefill", "_update_model_kwargs_for_generation"
_CALLERS = "_is_user_defined"
_PARAMETERS = {
    LOOP: ("input_ids", "logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer"),
    _PREFILL: ("input_ids", "generation_config", "model_kwargs"),
    _ADVANCE: ("outputs", "model_kwargs", "is_encoder_decoder", "num_new_tokens"),
}
# Our loop does the work of these for a replayed step.
STEP_METHODS = (_ADVANCE, "prepare_inputs_for_generation")


def missing_loop_method() -> str | None:
    """The first method of `GenerationMixin` that is gone, or no longer takes the arguments that we pass."""
    from transformers import GenerationMixin

    for name, parameters in _PARAMETERS.items():
        method = getattr(GenerationMixin, name, None)
        if method is None or tuple(inspect.signature(method).parameters)[1 : len(parameters) + 1] != parameters:
            return name
    return None


def prefill(model: Any, input_ids: Tensor, config: Any, arguments: dict[str, Any]) -> Any:
    return getattr(model, _PREFILL)(input_ids, config, arguments)


def advance(model: Any, outputs: Any, arguments: dict[str, Any], tokens: int = 1) -> dict[str, Any]:
    """The model's arguments after `tokens` more: a longer mask, later positions, and the cache in `outputs`."""
    method = getattr(model, _ADVANCE)
    if tokens > 1 and _is_inherited(model, _ADVANCE) and arguments.get("token_type_ids") is None:  # it would add one
        return method(outputs, arguments, model.config.is_encoder_decoder, tokens)
    for _ in range(tokens):
        arguments = method(outputs, arguments, is_encoder_decoder=model.config.is_encoder_decoder)
    return arguments


def has_stock_loop(cls: type, name: str) -> bool:
    from transformers import GenerationMixin

    return hasattr(GenerationMixin, name) and getattr(cls, name) is getattr(GenerationMixin, name)


def _is_inherited(model: Any, name: str) -> bool:
    from transformers import GenerationMixin

    return getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name)


def prepares_as_usual(model: Any) -> bool:
    return all(_is_inherited(model, name) for name in STEP_METHODS)


def decoding(model: Any) -> contextlib.AbstractContextManager[Any]:
    """What transformers 5.17 does around its loop: it gives the experts another implementation."""
    has_experts = "grouped_mm" in (getattr(each, "_experts_implementation", None) for each in _configs(model.config))
    return (
        getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()
        if has_experts
        else contextlib.nullcontext()
    )


def has_exact_experts(module: Any) -> bool:
    """Whether the implementation that its config names is one of transformers' exact ones."""
    from transformers.integrations import moe

    name = getattr(module.__dict__.get("config"), "_experts_implementation", "")
    function = moe.ALL_EXPERTS_FUNCTIONS.get(name)
    exact = name in ("auto", "batched_mm", "grouped_mm") and getattr(function, "__globals__", None) is vars(moe)
    return exact or (name in (None, "eager") and function is None)


def has_stock_experts(module: Any) -> bool:
    """The same, with the usual gate and layout."""
    from transformers.integrations import moe

    own = module.__dict__
    gate = getattr(own.get("_apply_gate", getattr(type(module), "_apply_gate", None)), "__globals__", None)
    return (
        has_exact_experts(module)
        and gate is vars(moe)
        and all(own.get(flag) for flag in ("has_gate", "is_concatenated"))
        and not any(own.get(flag) for flag in ("has_bias", "is_transposed", "has_post_expert_norm"))
    )


def _configs(config: Any) -> list[Any]:
    return [config, *(getattr(config, name, None) for name in config.sub_configs)]


def is_callers_cache(cache: Any) -> bool:
    """Whether it was given to `generate`, which marks such a cache. Where it no longer does, any may be."""
    return getattr(cache, _CALLERS, not _marks_callers_caches())


@functools.cache
def _marks_callers_caches() -> bool:
    from transformers import GenerationMixin

    prepare = getattr(GenerationMixin, "_prepare_cache_for_generation", None)
    return prepare is not None and _CALLERS in inspect.unwrap(prepare).__code__.co_names


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """`generate` logs no advice about the settings of this thread's calls."""
    thread = threading.get_ident()

    def is_others(record: logging.LogRecord) -> bool:
        return record.thread != thread

    loggers = [logging.getLogger(f"transformers.generation.{name}") for name in ("utils", "configuration_utils")]
    try:
        for logger in loggers:
            logger.addFilter(is_others)
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_others)


def has_pad_token(generation_config: Any) -> bool:
    """Whether `pad_token` can answer."""
    return hasattr(generation_config, "_pad_token_tensor")


def pad_token(generation_config: Any) -> Tensor:
    return generation_config._pad_token_tensor


def attention_implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def declares_static_cache(model: Any) -> bool:
    """Whether transformers tests this model on a cache of fixed size."""
    return getattr(model, "_can_compile_fullgraph", False)


def is_output_recorder(hook: Callable[..., Any]) -> bool:
    """transformers leaves these hooks on for good. They are idle unless a call asks for attentions or hidden states."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


# Code that wraps a forward.


def _cell(function: Any, name: str) -> CellType | None:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)).get(name)


def forward_slot(module: nn.Module) -> str:
    """The attribute that holds the module's forward. With a `device_map`, `forward` is a wrapper that moves tensors."""
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def is_offloaded(module: nn.Module) -> bool:
    return bool(getattr(module.__dict__.get("_hf_hook"), "offload", False))


@contextlib.contextmanager
def brought_in(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Offloaded modules have their weights, as during their own call."""
    hooks = [(module, module.__dict__["_hf_hook"]) for module in modules if is_offloaded(module)]
    try:
        for module, hook in hooks:
            hook.pre_forward(module)
        yield
    finally:
        for module, hook in hooks:
            hook.post_forward(module, None)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def inner_forward(forward: Any) -> CellType | None:
    """Where tensor parallelism's wrapper keeps the forward that it calls; None if `forward` is no such wrapper.

    When no gradients are needed, the wrapper hands the inner forward this rank's shard, and afterwards does the
    collective and adds a row-wise layer's bias. So only the inner forward may be replaced.
    """
    if getattr(forward, "__qualname__", None) != "TensorParallelLayer.install_forward.<locals>.tp_forward":
        return None
    return _cell(forward, "original_forward")


def kernelizable_function(module: nn.Module) -> Any:
    """The function that `kernels` has turned into this module, so that a Hub kernel can replace it; or None."""
    forward = type(module).forward
    cell = _cell(forward, "func") if inspect.isfunction(forward) and hasattr(module, "kernel_layer_name") else None
    return None if cell is None else cell.cell_contents


def is_built_kernel(package: Any) -> bool:
    """Whether a module is the top of a Hub kernel's build, which has its metadata beside it."""
    file = getattr(package, "__file__", None)
    return file is not None and Path(file).name == "__init__.py" and Path(file).with_name("metadata.json").is_file()


# Checkpoints.


def _loader_name(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"transformers.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"this transformers has no {module}.{name}, which is needed to open a checkpoint; "
            "upgrade skinny-kernels, or install transformers 5.27"
        ) from error


def cached_files(model_id: str, names: list[str], **location: Any) -> list[str] | None:
    return _loader_name("utils.hub", "cached_files")(model_id, names, **location)


def read_headers(file: str | os.PathLike[str], weights_only: bool = True) -> dict[str, Tensor]:
    """The tensors of a checkpoint's file, on the meta device."""
    return _loader_name("modeling_utils", "load_state_dict")(
        os.fspath(file), map_location="meta", weights_only=weights_only
    )


def _conversions(model: Any, kind: str, key_mapping: Any = None) -> list[Any]:
    """The model's `WeightRenaming`s, or the `WeightConverter`s that split, join or transpose its tensors."""
    mapping = _loader_name("conversion_mapping", "get_model_conversion_mapping")(model, key_mapping)
    return [each for each in mapping if isinstance(each, _loader_name("core_model_loading", kind))]


def _without_stacking(conversions: list[Any]) -> list[Any]:
    """Less those that make stacks of experts."""
    converter = _loader_name("core_model_loading", "WeightConverter")
    stacks = re.compile(r"experts\\?\.(gate_up|down)_proj")
    return [c for c in conversions if not (isinstance(c, converter) and any(map(stacks.search, c.target_patterns)))]


def key_renamer(
    model: Any, key_mapping: Any, places: dict[str, Any], stacking: bool
) -> Callable[[str], tuple[str, bool]]:
    """From a checkpoint's key to the one of `places` that the loader gives it, and whether it rearranges the tensor."""
    rename = _loader_name("core_model_loading", "rename_source_key")
    renamings, converters = (_conversions(model, kind, key_mapping) for kind in ("WeightRenaming", "WeightConverter"))
    converters = converters if stacking else _without_stacking(converters)

    def place_of(key: str) -> tuple[str, bool]:
        place, converter = rename(key, renamings, converters, model.base_model_prefix, places)
        return (key, False) if place not in places and key in places else (place, converter is not None)

    return place_of


def save_unconverted(model: Any, keys: list[str]) -> None:
    """`save_pretrained` splits and joins tensors as the family's first checkpoints had them, which would scramble a
    quantised one. If it would touch one of `keys`, make it write the model's own layout."""
    with contextlib.suppress(ImportError, AttributeError):  # quantising still works, and `load` says what is missing
        backwards = [converter.reverse_transform() for converter in _conversions(model, "WeightConverter")]
        if any(converter.rename_source_key(key)[1] is not None for converter in backwards for key in keys):
            model._weight_conversions = []


def save_as_it_is(model: nn.Module) -> None:
    """Neither the model nor a part of it renames or rearranges any tensor in `save_pretrained`."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            module.__dict__["_weight_conversions"] = []


def tied_keys(model: Any) -> set[str]:
    return {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}


def mark_initialized(module: nn.Module) -> None:
    """The loader then leaves the module's tensors alone, once it has read them."""
    module.__dict__["_is_hf_initialized"] = True


def has_quantizer(method: Any) -> bool:
    """Whether `from_pretrained` knows this `quant_method`. If not, it loads the checkpoint without its scales."""
    with contextlib.suppress(ImportError):
        return isinstance(method, str) and method in _loader_name("quantizers.auto", "AUTO_QUANTIZER_MAPPING")
    return False


def loader_hooks(loader: Any) -> dict[str, Any]:
    """A `quantization_config` with which `from_pretrained` calls `loader.before(model, files)` on the empty model, and
    `loader.after(model)` on the full one. The model keeps no trace of it. It stacks experts if `loader.stacking`."""
    return {"quant_method": _register_quantizer(), "loader": loader}


@functools.cache
def _register_quantizer() -> str:
    """Under a name that no other build of the package has."""

    @_loader_name("quantizers", "register_quantization_config")(__name__)
    class HookConfig(_loader_name("utils.quantization_config", "QuantizationConfigMixin")):  # type: ignore[misc]
        def __init__(self, quant_method: str, loader: Any) -> None:
            self.quant_method, self.loader = quant_method, loader

        def to_dict(self) -> dict[str, Any]:
            return {"quant_method": self.quant_method}  # for the config's repr

    @_loader_name("quantizers", "register_quantizer")(__name__)
    class HookQuantizer(_loader_name("quantizers", "HfQuantizer")):  # type: ignore[misc]
        is_trainable = False

        def __init__(self, config: HookConfig, **_: Any) -> None:
            # Told otherwise, transformers 5.17 ignores `dtype` for every tensor that it renames.
            super().__init__(config, pre_quantized=False)

        def is_serializable(self) -> bool:
            return True

        def preprocess_model(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
            self.quantization_config.loader.before(model, checkpoint_files)

        def update_weight_conversions(self, conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
            kept = conversions if self.quantization_config.loader.stacking else _without_stacking(conversions)
            return super().update_weight_conversions(kept, *args, **kwargs)

        def postprocess_model(self, model: Any, **_: Any) -> None:
            del model.hf_quantizer
            for part in (model.config, model.config.get_text_config(decoder=True)):
                vars(part).pop("quantization_config", None)
            self.quantization_config.loader.after(model)

    return __name__


def weights_read_by_parents(model: nn.Module) -> set[nn.Module]:
    """Modules that need a real weight, as code above them says `self.child.weight` or `block.mlp.child.weight`."""
    found: set[nn.Module] = set()
    for module in model.modules():
        if paths := _paths_to_weights(type(module)):  # type: ignore[arg-type]
            children = {child for _, child in paths}
            for name, below in module.named_modules():
                if name in children or tuple(name.split(".")[-2:]) in paths:
                    found.add(below)
    return found


@functools.cache
def _paths_to_weights(cls: type) -> set[tuple[str | None, str]]:
    """The last two attributes that its methods take before `weight`. The first is None if there is only one."""
    bases = [base for base in cls.__mro__ if base.__name__ not in ("Module", "PreTrainedModel", "GenerationMixin")]
    methods = [inspect.unwrap(f) for base in bases for f in vars(base).values() if inspect.isfunction(f)]
    paths: set[tuple[str | None, str]] = set()
    for method in methods:
        # No forward runs these. Qwen2-VL has the two getters, and never calls them.
        if not re.search(r"(^|_)(init|reset)(_|$)|^get_(dtype|device)$", method.__name__):
            names = [each.argval if each.opname == "LOAD_ATTR" else None for each in dis.get_instructions(method)]
            paths |= {(a, b) for a, b, c in zip(names, names[1:], names[2:], strict=False) if b and c == "weight"}
    return paths
