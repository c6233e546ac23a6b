"""The registers and wait counters of many waves. An instruction acts on those that are `live`."""

import numpy as np

from .assembly import EXEC
from .faults import Fault

LANES = 64
# NaN as fp32, fp16, bf16 and e4m3fn, and far out of range as an index.
POISON = 0x7FFF7FFF


def unpack_mask(low, high):
    """Two scalar registers (waves, 1) as one bool a lane."""
    words = np.concatenate((low, high), axis=1)
    return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)


class Queue:
    """The operations of one kind that each wave has issued, and how many of them it has waited for."""

    def __init__(self, waves):
        self.issued = np.zeros(waves, np.int64)
        self.done = np.zeros(waves, np.int64)
        self.loads = []  # the destination's names, and its place in each wave's queue


class Waves:
    def __init__(self, count, vgprs, agprs, memory, lds):
        self.count, self.memory, self.lds = count, memory, lds
        self.files = {
            "v": np.full((vgprs, count, LANES), POISON, np.uint32),
            "a": np.full((agprs, count, LANES), POISON, np.uint32),
            "s": np.full((128, count, 1), POISON, np.uint32),  # the last axis broadcasts over lanes
        }
        self.scc = np.ones((count, 1), bool)
        self.fp16_overflow = np.zeros((count, 1), bool)  # MODE.FP16_OVFL
        self.queues = {name: Queue(count) for name in ("global", "lds", "scalar")}
        self.pending = set()  # registers that some wave is still loading
        self.last_lds_write = np.zeros(count, np.int64)
        self.select(np.ones(count, bool))

    def select(self, live):
        self.live = live
        self.scalar_where = True if live.all() else live[:, None]
        self._lanes = None

    @property
    def lanes(self):
        """(waves, lanes): EXEC, in the live waves."""
        if self._lanes is None:
            self._lanes = unpack_mask(*self.files["s"][EXEC : EXEC + 2]) & self.live[:, None]
            self._every_lane = bool(self._lanes.all())
        return self._lanes

    def write(self, registers, words, where=None):
        """Store one array of 32-bit words a register. `where` narrows the lanes that EXEC enables."""
        if registers.file == "s":
            where = self.scalar_where
            if registers.first + registers.count > EXEC:
                self._lanes = None
        elif where is None:
            lanes = self.lanes
            where = True if self._every_lane else lanes
        else:
            where = where & self.lanes
        file = self.files[registers.file]
        for i in range(registers.count):
            np.copyto(file[registers.first + i], words[i], where=where)

    def issue(self, kind, destination=frozenset()):
        """Count a memory operation. Its data is in place at once, but to touch it before the wait is a fault."""
        queue = self.queues[kind]
        queue.issued += self.live
        if destination:
            queue.loads.append((destination, queue.issued * self.live))
            self.pending |= destination

    def wait(self, kind, leave):
        queue = self.queues[kind]
        np.maximum(queue.done, (queue.issued - leave) * self.live, out=queue.done)
        queue.loads = [load for load in queue.loads if (load[1] > queue.done).any()]
        self.pending = set().union(*(names for q in self.queues.values() for names, _ in q.loads))

    def check_ready(self, names, ignore=None):
        for kind, queue in self.queues.items():
            for destination, place in queue.loads if kind != ignore else ():
                if not destination.isdisjoint(names) and ((place > queue.done) & self.live).any():
                    raise Fault(f"{min(destination & names)} is used before an s_waitcnt for its {kind} load")
