"""Puts the fused step behind a model's `forward` and `generate`, by giving the instance a subclass of its class.

`generate` takes its loop from the class, so this leaves the choice of mode, and all preparation, to transformers.
"""

import copyreg
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from . import caches, generation
from .choosing import Chooser
from .decoder import FAMILIES, Decoder, UnfusableError, family_of
from .snapshot import forget

_STOCK = "_skinny_stock_class"  # on our subclasses
_UNDERSTOOD = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "use_cache",
    "logits_to_keep",
    "return_dict",
    *caches.NAMES,
}


def fuse(model: nn.Module) -> str | None:
    """Fuse the model, or those that it wraps. Returns why decoding will not be fused as things are, if it will not."""
    models = [module for module in model.modules() if family_of(type(module))]
    for module in models:
        module.__class__ = _fused_class(type(module))  # type: ignore[arg-type]
    try:
        for module in models:
            Decoder(module)
    except UnfusableError as reason:
        return str(reason)
    return None if models else f"it is not one of {', '.join(f'{family}ForCausalLM' for family in FAMILIES)}"


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if stock := vars(type(module)).get(_STOCK):
            module.__class__ = stock
            forget(module)


@functools.cache
def _fused_class(stock: Any) -> type[nn.Module]:
    cache_name = next(name for name in caches.NAMES if name in inspect.signature(stock.forward).parameters)

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and len(args) + ("input_ids" in kwargs) == 1:
            output = _step(self, cache_name, kwargs | {"input_ids": args[0]} if args else kwargs)
            if output is not None:
                return output
        return stock.forward(self, *args, **kwargs)

    @functools.wraps(stock._sample)
    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **arguments: Any,
    ) -> Any:
        rules = logits_processor, stopping_criteria, generation_config
        try:
            decoder = Decoder(self)
            covered = not synced_gpus and generation.covers(self, decoder, input_ids, generation_config, arguments)
        except UnfusableError:
            covered = False
        if not covered:
            return stock._sample(self, input_ids, *rules, synced_gpus, streamer, **arguments)
        return generation.generate(self, decoder, Chooser(input_ids, *rules, streamer), arguments)

    def reduce(self: Any, protocol: int) -> Any:
        """A pickle or a copy is of the stock class, which can be imported."""
        forget(self)
        return copyreg._reconstructor, (stock, object, None), self.__getstate__()  # type: ignore[attr-defined]

    members = {"forward": forward, "_sample": _sample, "__reduce_ex__": reduce, _STOCK: stock}
    return type(stock.__name__, (stock,), {"__module__": stock.__module__, "__doc__": stock.__doc__, **members})


def _step(model: Any, cache_name: str, arguments: dict[str, Any]) -> Any:
    """The model's output for one new token of each sequence; None for any other call."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    tokens, mask, positions = (arguments.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    given = [arguments[name] for name in caches.NAMES if name in arguments and name in (cache_name, "past_key_values")]
    settings = (
        getattr(model.config, name) if arguments.get(name) is None else arguments[name]
        for name in ("use_cache", "return_dict")
    )
    if (
        not (type(tokens) is Tensor and tokens.shape[1:] == (1,) and len(given) == 1 and all(settings))
        or torch.is_grad_enabled()
        or generation.asks_for_more(model, arguments, _UNDERSTOOD)
        or type(arguments.get("logits_to_keep", 0)) is not int
        or not (positions is None or positions.shape in ((1, 1), tokens.shape))
    ):
        return None
    try:
        decoder = Decoder(model)
    except UnfusableError:
        return None
    if not caches.can_continue(decoder, cache := given[0], len(tokens), mask):
        return None
    if positions is None:
        positions = torch.full((1, 1), cache.get_seq_length(), device=decoder.device)
    cos, sin = decoder.rotary(decoder.embedding.weight, positions)
    grow = functools.partial(caches.grow_by_one, cache, None if mask is None else mask.bool())
    logits = decoder.step(tokens[:, 0], cos[:, 0], sin[:, 0], grow)
    return CausalLMOutputWithPast(logits=logits[:, None], **{cache_name: cache})
