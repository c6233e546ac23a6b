"""A model's own step with every argument and state in a kept buffer, so that a graph can replay it."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..stock_code import is_from_library
from . import caches, trees
from .capturable import Capturable
from .decoder import UnfusableError
from .fingerprint import SCALARS, describe
from .kept import Kept
from .room import Place, Room, Stretch, plan_span

_POISON = 256.0  # in the values of the slots that a trial step must not attend to


class StepNames(NamedTuple):
    """Of the arguments that change from one step to the next."""

    tokens: str
    mask: str
    positions: tuple[str, ...]  # these count up

    @staticmethod
    def of(config: Any) -> "StepNames":
        prefix = "decoder_" if config.is_encoder_decoder else ""
        return StepNames(f"{prefix}input_ids", f"{prefix}attention_mask", (f"{prefix}position_ids", "cache_position"))


def own_cache(cache: Any) -> Any:
    """Without an encoder-decoder's cross-attention, which is constant."""
    return getattr(cache, "self_attention_cache", cache)


def growing_layers(cache: Any) -> list[Any]:
    """The layers that have a key for each token. All else in a cache is state, and must keep its shape."""
    from transformers.cache_utils import DynamicLayer

    layers = [layer for layer in own_cache(cache).layers if isinstance(layer, DynamicLayer) and layer.is_initialized]
    return [layer for layer in layers if layer.get_seq_length() == layers[0].get_seq_length()]


def require_plain_cache(cache: Any) -> None:
    from transformers import DynamicCache
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    own = own_cache(cache)
    if type(own) is not DynamicCache or own.offloading:
        raise UnfusableError(f"its cache is not a DynamicCache on the GPU, but {type(own).__name__}")
    appends = DynamicLayer.update, DynamicSlidingWindowLayer.update
    if "update" in vars(own) or not all(map(is_from_library, (DynamicCache.update, *appends))):
        raise UnfusableError("other code has replaced its cache's update")
    for layer in own.layers:
        unusual = isinstance(layer, DynamicLayer) and (
            type(layer).update not in appends or caches.window_of(layer) == 1
        )
        if unusual or "update" in vars(layer) or getattr(layer, "record_past", False):
            raise UnfusableError(f"its cache has a {type(layer).__name__} that does more than append")


def outline(arguments: dict[str, Any]) -> tuple[Any, ...]:
    """What a step's course may depend on, sizes apart. One trial serves all steps of one outline."""
    require_plain_cache(cache := caches.cache_of(arguments)[1])
    others = {name: value for name, value in arguments.items() if value is not cache and value is not None}
    leaves = [
        (key, value.dim() if isinstance(value, Tensor) else describe(value)) for _, key, value in trees.leaves(others)
    ]
    layers = [(type(layer), caches.window_of(layer)) for layer in growing_layers(cache)]
    return tuple(leaves), tuple(layers)


class FixedStep:
    """Moves the step's cache into `kept`. Slots that hold no token are zero.

    A trial asks for `spare` slots beyond the span, and then all the empty ones get values that would show.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        arguments: dict[str, Any],
        names: StepNames,
        kept: Kept,
        most: int,
        spare: int = 0,
    ) -> None:
        cache_name, cache = caches.cache_of(arguments)
        tokens, mask, layers = arguments.get(names.tokens), arguments.get(names.mask), growing_layers(cache)
        length = layers[0].get_seq_length() if layers else mask.shape[-1] - 1 if isinstance(mask, Tensor) else 0
        if not (type(tokens) is Tensor and tokens.shape[1:] == (1,)):
            raise UnfusableError("its step does not take one token of each sequence")
        if not caches.is_step_mask(mask, len(tokens), length + 1, kept.device):
            raise UnfusableError("its step takes a mask of its own kind")
        if not all(layer.keys.dim() == 4 and caches.is_whole(layer, length) for layer in layers):
            raise UnfusableError("its cache's keys are not laid out by head and token")
        # The span is never trimmed, since the order of the model's own sums may depend on it.
        span, reach = plan_span(kept, layers, length, most, trim=False)
        room = Room(kept, layers, length, range(span.start, span.stop + spare), reach)
        for layer, place in zip(layers, room.places, strict=True):
            for slots, value in ((place.keys, 0.0), (place.values, _POISON if spare else 0.0)):
                slots[:, :, length - place.first :].fill_(value)
                if dropped := length - layer.keys.shape[2] - place.first:
                    slots[:, :, :dropped].fill_(value)

        indices = [next(i for i, each in enumerate(own_cache(cache).layers) if each is layer) for layer in layers]
        template = trees.copied({name: value for name, value in arguments.items() if name not in names[:2]})
        for index in indices:
            for name in ("keys", "values", "cumulative_length"):
                vars(own_cache(template[cache_name]).layers[index]).pop(name, None)
        buffers, form = _move_into(kept, template)
        states = [(holder, key, buffers[id(each)]) for holder, key, each in trees.leaves(cache) if id(each) in buffers]
        for holder, key, buffer in states:
            holder[key] = buffer
        windows = {caches.window_of(layer) for layer in layers}
        window = windows.pop() if len(windows) == 1 else None
        if mask is None and layers:  # some models would make one, of the cache's length
            mask = tokens.new_ones(len(tokens), 1)
        if mask is not None:
            mask = room.mask(mask, mask.dtype)
        self.used = used = set[int]()  # the ids of the tensors that the last capture used

        def step(tokens: Tensor) -> Tensor:
            inputs = trees.copied(template) | {names.tokens: tokens, "return_dict": True}
            if mask is not None:
                inputs[names.mask] = mask
                if window is not None and window <= room.end:  # the cache slides, even where the model's mask does not
                    inputs[names.mask] = mask * (torch.arange(room.end, device=kept.device) > room.position - window)
            mode = Capturable(room.position[0], used)
            own = own_cache(inputs[cache_name]).layers
            fixed = [_FixedLayer(own[index], place, mode) for index, place in zip(indices, room.places, strict=True)]
            for layer in own:
                vars(layer)["is_compileable"] = True  # or transformers would leave out a mask that it thinks idle
            before = {(id(holder), key): value for holder, key, value in trees.leaves(inputs[cache_name])}
            with mode:
                logits = forward(**inputs).logits[:, -1]
            _write_back(before, inputs[cache_name])
            _require_windows(fixed, window)
            for counter in (room.counters, *filter(torch.is_tensor, map(template.get, names.positions))):
                counter.add_(1)
            return logits

        form = room.form, form, len(tokens), None if mask is None else mask.dtype
        containers = trees.containers(own_cache(cache))
        self.stretch = Stretch(room, min(most, room.end - length), form, step, states, containers=containers)


def _move_into(kept: Kept, template: dict[str, Any]) -> tuple[dict[int, Tensor], Hashable]:
    """Replace each tensor by a copy in `kept`. Returns those by the originals' ids, and the form of all leaves."""
    from transformers import PreTrainedConfig

    buffers: dict[int, Tensor] = {}
    originals: list[Tensor] = []
    form: list[Any] = []

    def move(tensor: Tensor) -> Tensor:
        if tensor.device != kept.device:
            form.append(tuple(tensor.flatten().tolist()))  # a capture takes its values as they are
            return tensor
        if id(tensor) not in buffers:
            originals.append(tensor)
            buffers[id(tensor)] = kept.tensor(("state", len(buffers)), tensor.shape, tensor.dtype)
        form.append(describe(buffers[id(tensor)]))
        return buffers[id(tensor)]

    template.update(trees.copied(template, move))
    # A state that is still in one of the buffers may now belong in another.
    storages = kept.storages()
    sources = [each.clone() if each.untyped_storage().data_ptr() in storages else each for each in originals]
    for buffer, source in zip(buffers.values(), sources, strict=True):
        buffer.copy_(source)
    for _, key, value in trees.leaves(template):
        if not (type(value) in SCALARS or isinstance(value, Tensor | type | PreTrainedConfig)):
            raise UnfusableError(f"its step takes a {type(value).__name__}, which may keep state in Python")
        form.append((key, None if isinstance(value, Tensor) else describe(value)))
    return buffers, tuple(form)


def _write_back(before: dict[tuple[int, Any], Any], cache: Any) -> None:
    """Where the step has replaced a state and not written it, write it."""
    replaced = []
    for holder, key, new in trees.leaves(cache):
        old = before.get((id(holder), key), _write_back)
        if isinstance(old, Tensor) and isinstance(new, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
            replaced += [] if old is new else [(old, new.clone())]
        elif isinstance(old, Tensor) or isinstance(new, Tensor) or old != new:
            raise UnfusableError(f"its step keeps state in Python, in its cache's {key}")
    for old, new in replaced:
        old.copy_(new)


class _FixedLayer:
    """Makes a copy of a cache's layer act as transformers' static layers do, on a room's slots."""

    def __init__(self, layer: Any, place: Place, mode: Capturable) -> None:
        self._place, self._mode, self.appended, self.sized = place, mode, 0, False
        self.slides = layer.is_sliding
        methods = ("update", "get_seq_length", "get_mask_sizes")
        vars(layer).update({name: getattr(self, name) for name in methods}, keys=place.keys, values=place.values)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.appended:
            raise UnfusableError("its step appends to one layer of its cache twice")
        self.appended = 1
        return self._mode.attention.append(self._place, keys, values)

    def get_seq_length(self) -> Tensor:
        return self._mode.length(self.appended)

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        self.sized = True
        return self._place.keys.shape[2], self._place.first


def _require_windows(layers: list[_FixedLayer], common_window: int | None) -> None:
    if not all(layer.appended for layer in layers):
        raise UnfusableError("its step does not append to every layer of its cache")
    sliding = [layer for layer in layers if layer.slides]
    if sliding and common_window is None and not any(layer.sized for layer in sliding):
        raise UnfusableError("some layers of its cache slide, and its masks do not")
