"""The one launch path."""

import ctypes
import struct
import threading

from .devices import Gpu
from .drivers import Grid
from .manifest import Variant
from .plans import forced

MOST_BLOCKS = 65535  # along a grid's second and third axes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Launch(threading.local):
    """A variant with its grid and every argument but the pointers. Call it with those, in the kernel's order.

    Being thread-local, it runs `__init__` again in each thread that uses it, so each has its own buffer.
    """

    def __init__(self, gpu: Gpu, variant: Variant, grid: Grid, **values: float) -> None:
        buffer = ctypes.create_string_buffer(variant.argument_bytes)
        layout = "="
        for name, code, offset, multiple_of in variant.arguments:
            if code == "Q":
                layout += f"{offset - struct.calcsize(layout)}xQ"
            elif multiple_of > 1 and values[name] % multiple_of:
                raise AssertionError(f"{variant.name} needs {name} to be a multiple of {multiple_of}")
            else:
                struct.pack_into(code, buffer, offset, values[name])
        self.gpu, self.variant = gpu, variant
        self.call = gpu.driver.prepare(gpu.function(variant), variant, grid, buffer, gpu.manifest.pdl and forced.pdl)
        # One attribute, because each lookup on a thread-local object has a price.
        self.hot = (gpu, struct.Struct(layout).pack_into, buffer, *self.call[:3])

    def __call__(self, *pointers: int) -> None:
        gpu, pack_into, buffer, function, arguments, stream = self.hot
        if gpu.current_device() != gpu.index:
            with gpu.select_device(gpu.index):
                return self(*pointers)
        pack_into(buffer, 0, *pointers)
        stream.value = gpu.current_stream(gpu.index)
        if status := function(*arguments):
            if gpu.driver.recover(status):
                status = function(*arguments)
            gpu.driver.check(status, f"Launching {self.variant.name}")
