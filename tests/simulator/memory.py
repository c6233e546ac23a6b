"""Global memory and LDS. Every access is checked against their bounds, and LDS also for races."""

import bisect
import ctypes

import numpy as np

from .faults import Fault
from .waves import POISON


def _windows(buffer, size):
    """A view whose element i is bytes i ... i + size - 1, so that one index moves a whole access."""
    return np.ndarray((len(buffer) - size + 1,), f"V{size}", buffer, strides=(1,))


def _gather(buffer, at, size):
    return _windows(buffer, size)[at].view(np.uint8).reshape(-1, size)


def _scatter(buffer, at, data):
    size = data.shape[1]
    _windows(buffer, size)[at] = np.ascontiguousarray(data).view(f"V{size}")[:, 0]


class GlobalMemory:
    """The (start, size) ranges of this process's memory that a launch may touch."""

    def __init__(self, allocations):
        allocations = sorted(allocations)
        self.starts = [start for start, _ in allocations]
        self.buffers = [np.frombuffer((ctypes.c_char * size).from_address(at), np.uint8) for at, size in allocations]

    def _find(self, addresses, size, verb):
        """The one allocation that holds all of these accesses, and the offsets into it."""
        low, high = int(addresses.min()), int(addresses.max())
        index = bisect.bisect_right(self.starts, low) - 1
        if index < 0:
            raise Fault(f"out of bounds: {verb} {size} bytes at {low:#x}, below every allocation")
        start, buffer = self.starts[index], self.buffers[index]
        if high + size > start + len(buffer):
            raise Fault(f"out of bounds: {verb} {size} bytes at offset {high - start} of {len(buffer)} allocated")
        return buffer, (addresses - np.uint64(start)).view(np.int64)

    def _runs(self, at, lanes):
        """`at[lanes]` and their indices, cut between waves that start in different allocations. A wave keeps to one."""
        addresses = at[lanes]
        if len({bisect.bisect_right(self.starts, int(end)) for end in (addresses.min(), addresses.max())}) == 1:
            return [(addresses, slice(None))]
        lowest = np.where(lanes, at, np.iinfo(np.uint64).max).min(1)
        owners = np.searchsorted(np.array(self.starts, np.uint64), lowest, "right")[lanes.nonzero()[0]]
        return [(addresses[owners == owner], owners == owner) for owner in np.unique(owners)]

    def read(self, at, lanes, size):
        data = np.empty((np.count_nonzero(lanes), size), np.uint8)
        for addresses, which in self._runs(at, lanes):
            data[which] = _gather(*self._find(addresses, size, "reading"), size)
        return data

    def write(self, at, lanes, data):
        for addresses, which in self._runs(at, lanes):
            _scatter(*self._find(addresses, data.shape[1], "writing"), data[which])


_SEVERAL = 255


def _differing(a, b):
    """By byte. fp32 NaNs count as equal: lanes that add the same two in another order get another sign."""
    differ = a != b
    if a.shape[1] % 4 == 0 and differ.any():
        first, second = (np.isnan(np.ascontiguousarray(side).view(np.float32)) for side in (a, b))
        differ &= ~np.repeat(first & second, 4, axis=1)
    return differ


class Lds:
    """The LDS of several blocks.

    Each byte remembers which wave read it and which wrote it since the last barrier, so a missing barrier
    is found in whatever order the waves run. Waves may write the same value to the same place.
    """

    def __init__(self, blocks, size, waves_per_block):
        self.size, self.waves_per_block = size, waves_per_block
        self.data = np.full(-(-blocks * size // 4), POISON, np.uint32).view(np.uint8)
        self.readers = np.zeros_like(self.data)  # 0, a wave's number from 1, or _SEVERAL
        self.writers = np.zeros_like(self.data)

    def barrier(self):
        self.readers[:] = self.writers[:] = 0

    def _locate(self, waves, addresses, size):
        if int(addresses.max()) + size > self.size:
            raise Fault(f"out of bounds: {size} bytes at LDS address {addresses.max()} of {self.size} allocated")
        block, wave = np.divmod(waves, self.waves_per_block)
        return block * self.size + addresses, np.repeat((wave + 1).astype(np.uint8)[:, None], size, axis=1)

    @staticmethod
    def _by_others(marks, at, me):
        seen = _gather(marks, at, me.shape[1])
        return (seen != 0) & (seen != me)

    def _mark(self, marks, at, me):
        shared = self._by_others(marks, at, me)
        _scatter(marks, at, me)
        shared |= self._by_others(marks, at, me)  # within this very access
        if shared.any():
            access, byte = np.nonzero(shared)
            marks[at[access] + byte] = _SEVERAL

    def read(self, waves, addresses, size):
        at, me = self._locate(waves, addresses, size)
        if self._by_others(self.writers, at, me).any():
            raise Fault("LDS race: a wave reads what another wrote, with no barrier between them")
        self._mark(self.readers, at, me)
        return _gather(self.data, at, size)

    def write(self, waves, addresses, data):
        size = data.shape[1]
        at, me = self._locate(waves, addresses, size)
        used = self._by_others(self.readers, at, me) | self._by_others(self.writers, at, me)
        if used.any() and (used & _differing(_gather(self.data, at, size), data)).any():
            raise Fault("LDS race: a wave overwrites what another read or wrote, with no barrier between them")
        _scatter(self.data, at, data)
        if _differing(_gather(self.data, at, size), data).any():
            raise Fault("LDS race: two threads write different values to one address")
        self._mark(self.writers, at, me)
