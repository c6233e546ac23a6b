"""The HIP entry points that the package calls, as C function pointers with the simulator behind them."""

import ctypes
import hashlib
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import NamedTuple

import numpy as np

from . import code_object, program
from .dispatch import dispatch
from .faults import Fault
from .memory import GlobalMemory
from .waves import LANES, POISON

_LDS_BYTES = {"gfx90a": 64 << 10, "gfx942": 64 << 10, "gfx950": 160 << 10}
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3


class Kernel(NamedTuple):
    sha256: str
    metadata: dict
    program: program.Program


def _entry_point(function, *argument_types):
    """An exception cannot cross C, so it is carried round and raised when the call returns."""
    carried = threading.local()

    def guarded(*arguments):
        try:
            function(*arguments)
        except BaseException as error:
            carried.error = error
        return 0

    def raise_carried(status, *_):
        if error := vars(carried).pop("error", None):
            raise error
        return status

    pointer = ctypes.CFUNCTYPE(c_int, *argument_types)(guarded)
    pointer.errcheck = raise_carried
    return pointer


def _argument_segment(kernel, passed, grid, threads, lds_bytes):
    """The caller's bytes, then the hidden arguments, each where the metadata puts it. The gaps are poisoned."""
    last = code_object.explicit_arguments(kernel)[-1]
    if len(passed) != last[".offset"] + last[".size"]:
        raise Fault(f"{len(passed)} bytes of arguments, for a kernel that takes {last['.offset'] + last['.size']}")
    hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": lds_bytes}
    for axis, blocks, size in zip("xyz", grid, (threads, 1, 1), strict=True):
        hidden |= {f"hidden_block_count_{axis}": blocks, f"hidden_group_size_{axis}": size}
        hidden |= {f"hidden_remainder_{axis}": 0, f"hidden_global_offset_{axis}": 0}
    segment = np.full(-(-kernel[".kernarg_segment_size"] // 16) * 4, POISON, np.uint32).view(np.uint8)
    for argument in kernel[".args"]:
        at, size, kind = argument[".offset"], argument[".size"], argument[".value_kind"]
        value = hidden[kind].to_bytes(size, "little") if kind in hidden else passed[at : at + size]
        segment[at : at + len(value)] = list(value)
    return segment


class SimulatedHip:
    """Stands where `libamdhip64` would. A launch has ended when the call returns.

    `find_allocation(address)` gives the (start, size) around a pointer argument, or None. Those allocations are all
    that the launch may touch. `on_launch(sha256, arguments)` is told of each launch that ran to its end.
    """

    def __init__(self, target, find_allocation, on_launch, order=None, edit_assembly=None):
        self.target, self.find_allocation, self.on_launch = target, find_allocation, on_launch
        self.order, self.edit_assembly = order, edit_assembly or (lambda text: text)
        self._kernels = {}  # by handle; a module holds one kernel, and shares its handle
        self.hipThreadExchangeStreamCaptureMode = _entry_point(lambda mode: None, POINTER(c_int))
        self.hipModuleLoadData = _entry_point(self._load, POINTER(c_void_p), c_void_p)
        self.hipModuleGetFunction = _entry_point(self._get_function, POINTER(c_void_p), c_void_p, c_char_p)
        self.hipModuleLaunchKernel = _entry_point(
            self._launch, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)
        )

    def _load(self, module, address):
        header = ctypes.string_at(address, code_object.ELF_HEADER_BYTES)
        image = ctypes.string_at(address, code_object.image_size(header))
        metadata = code_object.metadata(image)
        if not metadata["amdhsa.target"].endswith(self.target):
            raise Fault(f"a binary for {metadata['amdhsa.target']} on {self.target}")
        decoded = program.load(self.edit_assembly(code_object.assembly_of(image)))
        kernel = Kernel(hashlib.sha256(image).hexdigest(), *metadata["amdhsa.kernels"], decoded)
        self._kernels[id(kernel)] = kernel
        module[0] = id(kernel)

    def _get_function(self, function, module, name):
        if self._kernels[module].metadata[".name"] != name.decode():
            raise Fault(f"the module has no kernel {name.decode()}")
        function[0] = module

    def _launch(self, function, x, y, z, threads, threads_y, threads_z, dynamic_lds, stream, parameters, extra):
        sha256, kernel, decoded = self._kernels[function]
        grid, lds_bytes = (x, y, z), dynamic_lds + kernel[".group_segment_fixed_size"]
        if parameters or (extra[0], extra[2], extra[4]) != (_BUFFER_POINTER, _BUFFER_SIZE, _END):
            raise Fault("the arguments are not one buffer in `extra`")
        if (threads, threads_y, threads_z) != (kernel[".max_flat_workgroup_size"], 1, 1) or threads % LANES:
            raise Fault(f"a block of {threads} threads, for a kernel built for {kernel['.max_flat_workgroup_size']}")
        if min(grid) < 1 or x * threads >= 2**32 or max(y, z) > 65535:
            raise Fault(f"the grid {grid} is outside HIP's limits")
        if lds_bytes > _LDS_BYTES[self.target]:
            raise Fault(f"{lds_bytes} bytes of LDS is more than {self.target} has")
        passed = ctypes.string_at(extra[1], c_size_t.from_address(extra[3]).value)
        segment = _argument_segment(kernel, passed, grid, threads, dynamic_lds)
        allocations = {(segment.ctypes.data, segment.nbytes)}
        for argument in code_object.explicit_arguments(kernel):
            if argument[".value_kind"] == "global_buffer":
                allocations.add(self.find_allocation(int.from_bytes(passed[argument[".offset"] :][:8], "little")))
        memory = GlobalMemory(allocations - {None})
        dispatch(decoded, grid, threads, lds_bytes, segment.ctypes.data, memory, self.order)
        self.on_launch(sha256, passed)
