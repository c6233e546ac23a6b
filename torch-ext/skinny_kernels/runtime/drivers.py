"""The few HIP and CUDA driver calls that load and launch a binary, through ctypes."""

import ctypes
import os
from abc import ABC, abstractmethod
from ctypes import Structure, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from .manifest import Variant

Grid = tuple[int, int, int]
_CAPTURE_MODE_RELAXED = 2


class Call(NamedTuple):
    """A prepared launch: set `stream.value`, then `function(*arguments)` returns the driver's status."""

    function: Any
    arguments: tuple[Any, ...]
    stream: c_void_p
    keep_alive: Any  # memory that the arguments point to


class Driver(ABC):
    """One device's view of the driver library. That device must be torch's current one during every call."""

    prefix: str
    end_of_extra: int

    def __init__(self, library: Any) -> None:
        self.library = library

    def load(self, variant: Variant) -> c_void_p:
        """Load a binary for the life of the process, and return its kernel."""
        image, module, function = variant.read(), c_void_p(), c_void_p()
        # A stream capture, in any thread, forbids some calls unless this thread opts out.
        mode = c_int(_CAPTURE_MODE_RELAXED)
        self._call("ThreadExchangeStreamCaptureMode", byref(mode))
        try:
            self._call("ModuleLoadData", byref(module), c_char_p(image))
            self._call("ModuleGetFunction", byref(function), module, c_char_p(variant.kernel.encode()))
        finally:
            self._call("ThreadExchangeStreamCaptureMode", byref(mode))
        return function

    @abstractmethod
    def prepare(self, function: c_void_p, variant: Variant, grid: Grid, buffer: Any, pdl: bool) -> Call:
        """A launch whose kernel arguments are whatever `buffer` holds when it is made."""

    @abstractmethod
    def describe(self, status: int) -> str: ...

    def recover(self, status: int) -> bool:
        """Mend what made a launch fail, if that can be done, and say whether to try again."""
        return False

    def check(self, status: int, action: str) -> None:
        if status:
            raise RuntimeError(f"{action} failed: {self.describe(status)} (error {status})")

    def _call(self, name: str, *arguments: Any) -> None:
        self.check(getattr(self.library, self.prefix + name)(*arguments), self.prefix + name)

    def _extra(self, buffer: Any) -> tuple[Any, c_size_t]:
        size = c_size_t(len(buffer))
        return (c_void_p * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), self.end_of_extra), size


class HipDriver(Driver):
    prefix, end_of_extra = "hip", 3

    @staticmethod
    def loaded_library() -> ctypes.CDLL:
        """The copy that torch loaded. A second copy would know nothing of torch's streams and memory."""
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "/libamdhip64" in line:
                return ctypes.CDLL(line[line.index("/") :], mode=os.RTLD_NOLOAD)
        raise RuntimeError("torch has not loaded libamdhip64, so this is not a working ROCm build of torch")

    def prepare(self, function: c_void_p, variant: Variant, grid: Grid, buffer: Any, pdl: bool) -> Call:
        extra, size = self._extra(buffer)
        stream = c_void_p()
        sizes = map(c_uint, (*grid, variant.threads, 1, 1, variant.shared_bytes))
        return Call(self.library.hipModuleLaunchKernel, (function, *sizes, stream, None, extra), stream, size)

    def describe(self, status: int) -> str:
        self.library.hipGetLastError()  # clears it, or torch would report it again as its own
        self.library.hipGetErrorString.restype = c_char_p
        return self.library.hipGetErrorString(c_int(status)).decode()


class _LaunchAttribute(Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _LaunchConfig(Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class CudaDriver(Driver):
    prefix, end_of_extra = "cu", 0
    _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
    _MAX_DYNAMIC_SHARED_BYTES, _PREFERRED_CARVEOUT = 8, 9
    _LEAST_CARVEOUT, _PERCENT_BYTES = 28, 2335  # of Hopper's shared memory; L1 has what a kernel leaves
    _WRONG_CONTEXT = (201, 400)  # invalid context, invalid handle

    def __init__(self, library: Any, index: int, pdl: bool) -> None:
        super().__init__(library)
        self._pdl = pdl
        device, self._context = c_int(), c_void_p()
        self._call("DeviceGet", byref(device), c_int(index))
        self._call("DevicePrimaryCtxRetain", byref(self._context), device)

    def load(self, variant: Variant) -> c_void_p:
        self._call("CtxSetCurrent", self._context)
        function = super().load(variant)
        self._call("FuncSetAttribute", function, c_int(self._MAX_DYNAMIC_SHARED_BYTES), c_int(variant.shared_bytes))
        if self._pdl:
            # Unless it states a wish, a kernel that starts early keeps the last one's split of L1 and shared memory.
            # Loads in flight need L1, so the direct loop would then run at half speed after the staged one.
            needed = variant.blocks_per_unit * (variant.shared_bytes + 1024) // self._PERCENT_BYTES + 1
            percent = min(100, max(needed, self._LEAST_CARVEOUT))
            self._call("FuncSetAttribute", function, c_int(self._PREFERRED_CARVEOUT), c_int(percent))
        return function

    def prepare(self, function: c_void_p, variant: Variant, grid: Grid, buffer: Any, pdl: bool) -> Call:
        wanted = []
        if pdl:
            wanted.append(_LaunchAttribute(self._PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
        if (cluster := variant.params.get("cluster", 1)) > 1:
            wanted.append(_LaunchAttribute(self._CLUSTER_DIMENSION, 0, (cluster, 1, 1)))
        attributes = (_LaunchAttribute * len(wanted))(*wanted)
        config = _LaunchConfig(grid, (variant.threads, 1, 1), variant.shared_bytes, None, attributes, len(wanted))
        extra, size = self._extra(buffer)
        stream = c_void_p.from_buffer(config, _LaunchConfig.stream.offset)
        return Call(self.library.cuLaunchKernelEx, (byref(config), function, None, byref(extra)), stream, size)

    def describe(self, status: int) -> str:
        text = c_char_p()
        self.library.cuGetErrorString(c_int(status), byref(text))
        return (text.value or b"unknown error").decode()

    def recover(self, status: int) -> bool:
        # A thread has no context until torch calls CUDA in it, and a cached allocation makes no such call.
        if status in self._WRONG_CONTEXT:
            self._call("CtxSetCurrent", self._context)
        return status in self._WRONG_CONTEXT
