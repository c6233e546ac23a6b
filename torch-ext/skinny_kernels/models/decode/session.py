"""One call of `generate`: the way in which its steps run, and what it has of the model's kept graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...layers import stamp
from .. import hf
from ..quantize.guard import plain
from . import caches, static_cache, trees
from .chooser import is_users
from .fixed_step import StepNames
from .kept import Kept, checked_out
from .room import Stretch

Answer = Callable[[dict[str, Any]], Any]
_answers: dict[tuple[int, int], tuple["Session", Answer]] = {}  # by the ids of a model and of a cache


class Way(Protocol):
    device: torch.device
    safe_length: float  # beyond it, a step that nobody needs might index past a table of positions

    def call(self, arguments: dict[str, Any], kept: Kept | None = None, more: int = 0) -> Any:
        """The model's output. Up to `more` steps follow."""

    def stretch(self, arguments: dict[str, Any], kept: Kept, most: int) -> Stretch | None:
        """Up to `most` steps, of which the first has these arguments; None if it cannot be replayed."""


class Session:
    def __init__(
        self, model: Any, way: Way, kept: Kept, config: Any, arguments: dict[str, Any], callbacks: bool, streamer: Any
    ) -> None:
        self.model, self.way, self.kept, self.config = model, way, kept, config
        self.has_callbacks, self._hooks = callbacks, RemovableHandle.next_id
        self.names = StepNames.of(model.config)
        self.cache_name, given = caches.cache_of(arguments)
        self.cache_field = self.cache_name.replace("cache_params", "past_key_values")  # its name in generate's output
        self.is_callers_cache = hf.is_callers_cache(given)  # which the caller's callbacks can reach
        # Whether the caller's code can read the cache between steps, edit it, or keep views of it.
        self.is_watched = self.is_callers_cache and (callbacks or is_users(streamer))
        self.returns_cache = self.is_callers_cache or config.return_dict_in_generate
        self._static = given if static_cache.is_static(given) else None
        if self._static is not None:
            arguments[self.cache_name] = static_cache.to_dynamic(given, model.config)
        self._first_cache = arguments[self.cache_name]

    def admit_hooks(self) -> None:
        """Before the first callback. transformers may have hooked an image encoder in the prompt, to get its states."""
        self._hooks = RemovableHandle.next_id

    def may_have_hooks(self) -> bool:
        """Whether a callback may have hooked the model. From then on, each call of the model finds its own way."""
        return self.has_callbacks and RemovableHandle.next_id != self._hooks

    def watcher(self) -> Callable[[], bool]:
        """Returns a test of whether a callback may since have hooked the model or written a weight."""
        weights = self._weights if self.has_callbacks else []
        stamps = list(map(stamp, weights))
        return lambda: self.may_have_hooks() or None in stamps or list(map(stamp, weights)) != stamps

    @functools.cached_property
    def _weights(self) -> list[Tensor]:
        return list(map(plain, self.model.parameters()))

    @contextlib.contextmanager
    def answering(self, cache: Any, answer: Answer) -> Iterator[None]:
        """Inside, a call of the model on this cache is given to `answer`."""
        try:
            _answers[id(self.model), id(cache)] = self, answer
            yield
        finally:
            _answers.pop((id(self.model), id(cache)), None)

    def follows(self, first: dict[str, Any], second: dict[str, Any], count: int = 1) -> bool:
        """Whether a step's arguments are an earlier one's, with `count` more tokens."""

        def same(name: str, old: Any, new: Any) -> bool:
            if name == self.names.tokens or old is new:
                return True
            if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
                return not (isinstance(old, Tensor) or isinstance(new, Tensor)) and bool(old == new)
            if name == self.names.mask:
                return new.equal(torch.nn.functional.pad(old, (0, count), value=1))
            return name == "cache_position" or new.equal(old + count if name in self.names.positions else old)

        return first.keys() == second.keys() and all(same(name, first[name], second[name]) for name in first)

    def hand_back(self, cache: Any, *, keep: bool = True) -> Any:
        """The cache as the caller gets it, which shares nothing with what is kept."""
        if not self.returns_cache:
            return cache
        if self._static is not None:
            return static_cache.fill(self._static, cache)
        if not (keep and self.kept.is_small()):
            self.kept.empty()
        storages = self.kept.storages()
        for holder, key, value in trees.leaves([cache, self._first_cache]):
            if isinstance(value, Tensor) and holder[key].untyped_storage().data_ptr() in storages:
                with torch.inference_mode(False):  # a later call may update a state in place, outside that mode
                    holder[key] = value.clone(memory_format=torch.contiguous_format)
        return cache

    def fail(self) -> None:
        """Leave the caller's static cache with the tokens so far."""
        if self._static is not None and self.is_callers_cache:
            static_cache.fill(self._static, self._first_cache)


@contextlib.contextmanager
def opened(
    model: Any, way: Way, config: Any, arguments: dict[str, Any], callbacks: bool = False, streamer: Any = None
) -> Iterator[Session]:
    with checked_out(model, way.device) as kept:
        session = Session(model, way, kept, config, arguments, callbacks, streamer)
        try:
            yield session
        except BaseException:
            session.fail()
            raise


def answer_for(model: Any, arguments: dict[str, Any]) -> Answer | None:
    found = _answers.get((id(model), id(caches.cache_of(arguments)[1]))) if _answers else None
    return None if found is None or found[0].may_have_hooks() else found[1]
