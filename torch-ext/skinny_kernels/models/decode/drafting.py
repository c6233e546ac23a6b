"""Which drafts a call of `generate` gets: those that its options ask for, or else lookup where that changes nothing."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ...ops.linear.problem import ALIKE_ROWS
from . import ways
from .decoder import UnfusableError
from .drafters import Assistant, Lookup
from .fused import FusedWay
from .kept import checked_out
from .session import Session
from .speculation import Speculation, may_be_exact

SPECULATES = "_skinny_speculates"  # on a model: the argument of `accelerate`


def check_speculate(speculate: bool) -> None:
    if type(speculate) is not bool:
        raise TypeError(f"speculate is {speculate!r}, but it must be True or False")


def is_known(input_ids: Tensor, config: Any, options: Mapping[str, Any]) -> bool:
    """Whether our loop can run this call of transformers' assisted one, which has its own errors for bad settings."""
    if len(input_ids) > 1 or ways.other_drafts(config):
        return False
    if (count := config.prompt_lookup_num_tokens) is not None:
        return type(count) is int and count > 0
    way = _assistants_way(options.get("assistant_model"))
    return way is not None and way.device == input_ids.device and options.get("assistant_tokenizer") is None


def _assistants_way(assistant: Any) -> FusedWay | None:
    with contextlib.suppress(UnfusableError):
        if ways.STOCK in vars(type(assistant)) and not ways.other_drafts(assistant.generation_config):
            way = ways.fused_way(assistant, ways.stock_class(assistant))
            return None if way.decoder.deltas else way
    return None


@contextlib.contextmanager
def opened(session: Session, prompts: Tensor, assistant: Any) -> Iterator[Speculation | None]:
    """A delta-net's state cannot step back, and a watched cache must not run ahead."""
    way, kept, lookups = session.way, session.kept, session.config.prompt_lookup_num_tokens
    most_tokens = min(ALIKE_ROWS // max(1, len(prompts)), 1 + (lookups or ALIKE_ROWS))
    if type(way) is not FusedWay or way.decoder.deltas or session.is_watched or most_tokens < 2:
        yield None
    elif not lookups and (helper := _assistants_way(assistant)):
        with checked_out(assistant, helper.device) as own:
            yield Speculation(way.decoder, kept, Assistant(helper, own), most_tokens, True, session.watcher)
    elif lookups or (vars(session.model).get(SPECULATES) and may_be_exact(way.decoder)):
        yield Speculation(way.decoder, kept, Lookup(prompts), most_tokens, bool(lookups), session.watcher)
    else:
        yield None
