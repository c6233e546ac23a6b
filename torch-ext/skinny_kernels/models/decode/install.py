"""Puts our decoding behind a model's `forward` and `generate`, by giving the instance a subclass of its class.

`generate` takes its loop from the class, so this leaves the choice of mode, and all preparation, to transformers.
"""

import contextlib
import copyreg
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import hf
from . import beams, drafting, fused, kept, loop, session, ways
from .chooser import choose_chooser, has_callbacks
from .decoder import UnfusableError
from .ways import STOCK, TRIALS

_Rules = tuple[Tensor, Any, Any, Any]  # the prompt, processors, stopping criteria and generation config
_ATTRIBUTES = TRIALS, drafting.SPECULATES
# The arguments of transformers' loops that are not the model's.
_LOOPS_OWN = ("streamer", "tokenizer", "inputs_tensor", "assistant_model", "assistant_tokenizer")


def install(model: nn.Module, speculate: bool) -> list[Any]:
    """Returns the modules that can generate, outermost first: the model, or those that it wraps."""
    from transformers import GenerationMixin

    if missing := hf.missing_loop_method():
        raise UnfusableError(f"this version of transformers has changed GenerationMixin.{missing}")
    generators = [module for module in model.modules() if isinstance(module, GenerationMixin)]
    if not generators:
        raise UnfusableError("it has no generate")
    for module in generators:
        module.__class__ = _subclass(ways.stock_class(module))
        module.__dict__.update({TRIALS: {}, drafting.SPECULATES: speculate})
    return generators


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        if stock := vars(type(module)).get(STOCK):
            module.__class__ = stock
            for name in _ATTRIBUTES:
                module.__dict__.pop(name, None)
            kept.discard(module)


def _sample(current: session.Session, stock_loop: Any, rules: _Rules, others: Any, arguments: Any) -> Any:
    chooser = choose_chooser(*rules, others.get("streamer"), current.is_watched)
    with drafting.opened(current, rules[0], others.get("assistant_model")) as chooser.speculation:
        return loop.generate(current, chooser, arguments)


def _search(current: session.Session, stock_loop: Any, rules: _Rules, others: Any, arguments: Any) -> Any:
    new_tokens = current.config.max_length - rules[0].shape[1]
    return beams.search(current, lambda: stock_loop(current.model, *rules, **arguments), arguments, new_tokens)


@functools.cache
def _subclass(stock: Any) -> type[nn.Module]:
    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            if not args and (answer := session.answer_for(self, kwargs)):
                return answer(kwargs)
            arguments = kwargs | {"input_ids": args[0]} if args else kwargs
            # A wrapper's output has fields of its own, so only `generate` fuses one.
            plain = len(args) + ("input_ids" in kwargs) <= 1 and not self.config.sub_configs
            if plain and fused.understands(self.config, arguments) and (way := _or_none(ways.fused_way, self, stock)):
                return way.call(arguments)
        return stock.forward(self, *args, **kwargs)

    def override(name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(getattr(stock, name))
        def method(
            self: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            synced_gpus: bool = False,
            **arguments: Any,
        ) -> Any:
            rules, way = (input_ids, logits_processor, stopping_criteria, generation_config), None
            others = {name: arguments.pop(name) for name in _LOOPS_OWN if name in arguments}
            callbacks = has_callbacks(logits_processor, stopping_criteria)
            knows_drafts = name != hf.DRAFT_LOOP or drafting.is_known(input_ids, generation_config, others)
            if type(self).forward is forward and knows_drafts and not synced_gpus:
                way = _or_none(ways.choose, self, stock, generation_config, arguments, callbacks)
            if way is None or input_ids.device != way.device:
                return getattr(stock, name)(self, *rules, synced_gpus, **others, **arguments)
            with session.opened(self, way, generation_config, arguments, callbacks, others.get("streamer")) as current:
                return ours(current, getattr(stock, name), rules, others, arguments)

        return method

    def reduce(self: Any, protocol: int) -> Any:
        """A pickle or a copy is of the stock class, which can be imported."""
        state = {name: value for name, value in self.__getstate__().items() if name not in _ATTRIBUTES}
        return copyreg._reconstructor, (stock, object, None), state  # type: ignore[attr-defined]

    members = {"forward": forward, "__reduce_ex__": reduce, STOCK: stock}
    for name, ours in ((hf.LOOP, _sample), (hf.DRAFT_LOOP, _sample), (hf.BEAM_LOOP, _search)):
        if hf.has_stock_loop(stock, name):
            members[name] = override(name, ours)
    return type(stock.__name__, (stock,), {"__module__": stock.__module__, "__doc__": stock.__doc__, **members})


def _or_none(choose: Callable[..., Any], *args: Any) -> Any:
    with contextlib.suppress(UnfusableError):
        return choose(*args)
    return None
