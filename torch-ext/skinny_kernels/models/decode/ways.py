"""Chooses the best way that is provably right for a call: `fused`, `graph` or `eager`."""

import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ...runtime import devices
from .. import hf, stock_code
from . import caches, fused, media, proof, static_cache
from .decoder import UnfusableError
from .families import family_of
from .family_reader import read_decoder, require_plain_thread
from .fingerprint import require_replayable
from .fixed_step import require_plain_cache
from .fused import FusedWay
from .graphed import GraphWay
from .reader import require_unhooked

STOCK = "_skinny_stock_class"  # on our subclasses
TRIALS = "_skinny_trials"  # on a model: for each device and dtype, what `proof.refute` found
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample", "assisted_generation")
_OTHER_DRAFTS = ("use_mtp", "assistant_early_exit", "assistant_ensemble_weight", "speculation_type")
_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window", "hybrid_chunked")  # the last three are static too


class RefutedError(UnfusableError):
    """The model's code is known, and yet a fused step gave other logits."""


def stock_class(module: Any) -> Any:
    return vars(type(module)).get(STOCK, type(module))


@functools.cache
def _cache_name(stock: Any) -> str:
    return next(name for name in caches.NAMES if name in inspect.signature(stock.forward).parameters)


def fused_way(model: Any, stock: Any) -> FusedWay:
    from transformers.modeling_outputs import CausalLMOutputWithPast

    decoder, forward = read_decoder(model, family := family_of(model, stock)), functools.partial(stock.forward, model)
    output = CausalLMOutputWithPast if family.wrapper else stock_code.global_of(stock.forward, family.output)
    way = FusedWay(decoder, forward, _cache_name(stock), output)
    trials, place = model.__dict__.setdefault(TRIALS, {}), (decoder.device, decoder.dtype)
    if place not in trials:
        trials[place] = proof.refute(way, forward, _cache_name(stock))
        if trials[place]:
            warnings.warn(f"skinny-kernels does not fuse this {stock.__name__}: {trials[place]}", stacklevel=2)
    if trials[place]:
        raise RefutedError(trials[place])
    return way


def graph_way(model: Any, stock: Any) -> GraphWay:
    require_graphs(model.device)
    require_plain_thread()
    if model.config.output_attentions or model.config.output_hidden_states:
        raise UnfusableError("its config asks for attentions or hidden states")
    implementation = hf.attention_implementation(model.config.get_text_config(decoder=True))
    if implementation not in ("sdpa", "eager"):
        raise UnfusableError(f"its attention is {implementation}, which takes no cache of fixed size; use sdpa")
    modules = require_replayable(model)
    return GraphWay(modules, list(map(stock_class, modules)), functools.partial(stock.forward, model), model.device)


def require_graphs(device: torch.device) -> None:
    if devices.gpu_of(device) is None:
        raise UnfusableError(f"there are no binaries for {device}")


def choose(model: Any, stock: Any, config: Any, arguments: Mapping[str, Any], callbacks: bool) -> FusedWay | GraphWay:
    """For a call of `generate`, as its loop gets it. Raises if transformers' own loop has to run it."""
    require_replayable_settings(config)
    require_replayable_cache(config, arguments, callbacks)
    require_known_preparation(model, stock)
    try:
        if fused.understands(model.config, {"return_dict": True, **media.without_media(arguments)}):
            _require_familys_preparation(model, stock)
            return fused_way(model, stock)
    except UnfusableError:
        pass
    return graph_way(model, stock)


def require_replayable_settings(config: Any) -> None:
    """Raises for a generation config that transformers' own loops have to run."""
    if config.output_attentions or config.output_hidden_states:
        raise UnfusableError("generation asks for attentions or hidden states")
    if config.use_cache is False:
        raise UnfusableError("generation has use_cache=False")
    if config.cache_implementation not in _CACHES:
        raise UnfusableError(f"generation has cache_implementation={config.cache_implementation!r}")
    if config.is_assistant or (mode := config.get_generation_mode().value) not in _MODES:
        raise UnfusableError(f"generation's mode is {'assisting' if config.is_assistant else mode}")
    if mode == "assisted_generation" and (name := other_drafts(config)):
        raise UnfusableError(f"generation has {name}")


def other_drafts(config: Any) -> str | None:
    """The setting that asks for drafts which only transformers' loop makes."""
    return next((name for name in _OTHER_DRAFTS if getattr(config, name, None) not in (None, False)), None)


def require_replayable_cache(config: Any, arguments: Mapping[str, Any], callbacks: bool = False) -> None:
    cache = caches.cache_of(arguments)[1]
    if cache is None or not arguments.get("use_cache") or not hf.has_pad_token(config):
        raise UnfusableError("it decodes without one of transformers' caches")
    if static_cache.is_static(cache):
        if callbacks and hf.is_callers_cache(cache):
            raise UnfusableError("the caller's rules may read its static cache, which is filled only at the end")
        if static_cache.has_window_of_one(cache):
            raise UnfusableError("it has a window of one token, which transformers' dynamic cache does not heed")
        seen = hf.is_callers_cache(cache) or config.return_dict_in_generate
        if seen and not static_cache.can_fill(cache, config.max_length - 1):
            raise UnfusableError("the caller sees its static cache, which holds more than keys and values")
    else:
        require_plain_cache(cache)


def require_known_preparation(model: Any, stock: Any) -> None:
    """A replayed step calls neither the model, nor transformers' loop, nor the methods that prepare its inputs."""
    require_unhooked(model)
    if not hf.has_stock_loop(stock, hf.LOOP):
        raise UnfusableError("it has a generation loop of its own")
    loops = {name: getattr(stock, name, None) for name in (hf.LOOP, hf.BEAM_LOOP, hf.DRAFT_LOOP)}
    for name, method in (loops | {name: getattr(model, name) for name in ("__call__", *hf.STEP_METHODS)}).items():
        if method is not None and not stock_code.is_known(method):
            raise UnfusableError(f"other code has replaced {name}")


def _require_familys_preparation(model: Any, stock: Any) -> None:
    reference = family_of(model, stock).top
    for name in hf.STEP_METHODS:
        if stock_code.defines(reference, name):
            try:
                stock_code.require_same(type(model), name, reference)
            except stock_code.PatchedError as patched:
                raise UnfusableError(f"other code has replaced {patched}") from None
