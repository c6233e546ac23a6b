"""What a model keeps from one `generate` call to the next: graphs, and the buffers whose addresses they hold."""

import contextlib
import math
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import graphs, plans
from ...runtime.paths import Route, record_paths, take
from ...runtime.workspace import workspace_cap
from ..quantize.guard import plain
from .sampler import Sampler

MOST_GRAPHS = 48
# Each is a number of bytes or a share of the weights' bytes, whichever is more.
MOST_KEPT = 256 << 20, 1 / 16
MOST_SPARE = 16 << 20, 1 / 32  # of KV cache that is allocated before it is needed


class Kept:
    """One call at a time has it. It holds no weight, only the fingerprint of the model that its graphs compute."""

    def __init__(self, device: torch.device, weight_bytes: int = 0) -> None:
        self.device, self.weight_bytes = device, weight_bytes
        self.most_bytes, self.spare_bytes = (max(n, int(share * weight_bytes)) for n, share in (MOST_KEPT, MOST_SPARE))
        self.watched: list[weakref.ref[Any]] = []  # the weights' storages
        self.verdicts: dict[Hashable, Any] = {}  # of trials; they last as long as the fingerprint
        self._fingerprint: object = None
        self._stream: object = None
        self._set = graphs.GraphSet(device)
        self._graphs: OrderedDict[Hashable, tuple[graphs.Graph, Counter[Route]]] = OrderedDict()
        self._buffers: dict[Hashable, Tensor] = {}
        self._samplers = weakref.WeakValueDictionary[tuple[int, int, Hashable], Sampler]()

    def serve(self, fingerprint: object) -> None:
        """Drop the graphs unless they were captured from this model, with the same choices of kernels."""
        fingerprint = fingerprint, plans.generation, workspace_cap()
        if fingerprint != self._fingerprint:
            self._graphs.clear()
            self.verdicts.clear()
            self._fingerprint = fingerprint

    def buffer(self, name: Hashable, dtype: torch.dtype, least: int, wanted: int = 0) -> Tensor:
        """A flat tensor of `least` or more elements, or else a new one of `wanted`. It holds anything."""
        buffer = self._buffers.get((name, dtype))
        if buffer is None or buffer.numel() < least:
            if buffer is not None:
                self._graphs.clear()
            with torch.inference_mode(False):  # a later call may run outside it
                buffer = self._buffers[name, dtype] = torch.empty(max(least, wanted), dtype=dtype, device=self.device)
        return buffer

    def tensor(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype, wanted: int = 0) -> Tensor:
        size = math.prod(shape)
        return self.buffer(name, dtype, size, wanted)[:size].view(shape)

    def sampler(self, batch: int, vocabulary: int, form: Hashable) -> Sampler:
        """It lasts as long as a graph has it in its form."""
        key = batch, vocabulary, form
        return self._samplers.get(key) or self._samplers.setdefault(key, Sampler(batch, vocabulary, self.device, form))

    def graph(self, form: Hashable, function: Callable[[], object]) -> graphs.Graph:
        """`function` is captured if `form` is new. It may use weights and this object's buffers, and nothing else."""
        if form in self._graphs:
            self._graphs.move_to_end(form)
            for route in self._graphs[form][1].elements():
                take(route, self.device)
        else:
            with record_paths() as routes:
                self._graphs[form] = self._set.capture(function), routes
            if len(self._graphs) > MOST_GRAPHS:
                self._graphs.popitem(last=False)
        return self._graphs[form][0]

    def replayer(self, form: Hashable, function: Callable[[], object]) -> Callable[[], object]:
        try:
            return self.graph(form, function).replay
        except RuntimeError as error:  # no memory for a graph, or another thread has synchronised the device meanwhile
            take(Route("graph", "fallback", str(error).partition("\n")[0]), self.device)
            return function

    def is_small(self) -> bool:
        """Whether the buffers and graphs will outlive this call."""
        samplers = sum(5 * batch * vocabulary for batch, vocabulary, _ in self._samplers)
        return samplers + sum(buffer.nbytes for buffer in self._buffers.values()) <= self.most_bytes

    def storages(self) -> set[int]:
        return {buffer.data_ptr() for buffer in self._buffers.values()}

    def empty(self) -> None:
        self._graphs.clear()
        self._buffers.clear()
        self._samplers.clear()

    def begin_call(self) -> None:
        # torch's allocator keeps a tensor safe only on the stream that made it.
        stream = torch.cuda.current_stream(self.device).cuda_stream if self.device.type == "cuda" else None
        if stream != self._stream:
            self.empty()
            self._stream = stream


class Replays:
    """Runs functions from their graphs, and looks each up only once. No buffer may grow while it lasts."""

    def __init__(self, kept: Kept) -> None:
        self.kept, self._replayers = kept, dict[Hashable, Callable[[], object]]()

    def __call__(self, form: Hashable, function: Callable[[], object]) -> None:
        (self._replayers.get(form) or self._replayers.setdefault(form, self.kept.replayer(form, function)))()


_shelves: dict[int, list[Kept]] = {}  # by the model's id; empty while a call has the model's


@contextlib.contextmanager
def checked_out(model: nn.Module, device: torch.device) -> Iterator[Kept]:
    """The model's own, unless another call has it. A call that fails leaves its buffers to its cache.

    It goes as soon as any weight does: when the model is moved, cast, quantised or offloaded.
    """
    if (shelf := _shelves.get(key := id(model))) is None:
        shelf = _shelves.setdefault(key, [])
        weakref.finalize(model, _forget, key).atexit = False
    try:
        kept = shelf.pop()
    except IndexError:
        kept = None
    if kept is None or kept.device != device:
        weights = list(map(plain, model.parameters()))
        kept = Kept(device, sum(weight.nbytes for weight in weights))
        kept.watched = [weakref.ref(weight.untyped_storage(), lambda _: _clear(key)) for weight in weights]
        del weights
    kept.begin_call()
    yield kept
    if not kept.is_small():
        kept.empty()
    shelf[:] = [kept]


def discard(model: nn.Module) -> None:
    _clear(id(model))


def _clear(key: int) -> None:
    if shelf := _shelves.get(key):
        shelf.clear()
        graphs.release_memory()


def _forget(key: int) -> None:
    _shelves.pop(key, None)
    graphs.release_memory()
