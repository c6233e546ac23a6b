"""The one launch path."""

import ctypes
import struct
import threading
from collections.abc import Callable

from .devices import Gpu
from .drivers import Grid
from .manifest import Variant
from .plans import forced

Launch = Callable[..., None]
MOST_BLOCKS = 65535  # along a grid's second and third axes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class _Call(threading.local):
    """Being thread-local, it runs `__init__` again in each thread that uses it, so each has its own buffer."""

    def __init__(self, gpu: Gpu, variant: Variant, grid: Grid, arguments: bytes, pdl: bool) -> None:
        buffer = ctypes.create_string_buffer(arguments, len(arguments))
        # One attribute, because each lookup on a thread-local object has a price.
        self.parts = (buffer, *gpu.driver.prepare(gpu.function(variant), variant, grid, buffer, pdl))


def launcher(gpu: Gpu, variant: Variant, grid: Grid, **values: float) -> Launch:
    """A variant with its grid and every argument but the pointers. Call it with those, in the kernel's order."""
    packed, layout = bytearray(variant.argument_bytes), "="
    for name, code, offset, multiple_of in variant.arguments:
        if code == "Q":
            layout += f"{offset - struct.calcsize(layout)}xQ"
        elif multiple_of > 1 and values[name] % multiple_of:
            raise AssertionError(f"{variant.name} needs {name} to be a multiple of {multiple_of}")
        else:
            struct.pack_into(code, packed, offset, values[name])
    own = _Call(gpu, variant, grid, bytes(packed), gpu.manifest.pdl and forced.pdl)
    pack_into = struct.Struct(layout).pack_into
    index, current_device, current_stream = gpu.index, gpu.current_device, gpu.current_stream

    def launch(*pointers: int) -> None:
        if current_device() != index:
            with gpu.select_device(index):
                return launch(*pointers)
        buffer, function, arguments, stream, _ = own.parts
        pack_into(buffer, 0, *pointers)
        stream.value = current_stream(index)
        if status := function(*arguments):
            if gpu.driver.recover(status):
                status = function(*arguments)
            gpu.driver.check(status, f"Launching {variant.name}")

    launch.__name__ = variant.name
    return launch
