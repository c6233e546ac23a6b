"""How many blocks of a compiled kernel a compute unit holds at once."""

import re
import subprocess
import tempfile

import triton
from triton.compiler import CompiledKernel

from .gates import amd_figure
from .targets import Target

_SIMDS = 4  # in a compute unit, for both vendors


def nvidia_figure(compiled: CompiledKernel, name: str) -> int:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.kernel)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.findall(name + r":(\d+)", usage)[0])


def blocks_per_unit(target: Target, compiled: CompiledKernel) -> int:
    shared = compiled.metadata.shared
    if target.backend == "hip":
        waves, by_memory = amd_figure(compiled, "Occupancy"), target.shared_bytes // max(shared, 1)
    else:
        waves = min(16, 512 // (-(-nvidia_figure(compiled, "REG") // 8) * 8))
        by_memory = (target.shared_bytes + 1024) // (shared + 1024)  # the driver keeps 1 KB a block
    return min(waves * _SIMDS // compiled.metadata.num_warps, by_memory)
