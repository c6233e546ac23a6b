"""The facts of each GPU target. This file imports no Triton, so that `make targets` needs none."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Quirks:
    """Where a target, or Triton on it, departs from the rest of its arch."""

    buffer_loads_stay_temporal: bool = False  # Triton drops their cache modifier
    no_fp8_to_fp16_cast: bool = False
    borrowed_register_caps: bool = False  # they were fitted to another target, so a variant may spill under its own
    # toolchain/amdgcn.py describes these two.
    packed_fp32_erratum: bool = False
    fp8_cast_hazard: bool = False


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    arch: str  # its instruction set, in arch/
    tiles: str  # its tile set, in catalogue/
    quirks: Quirks = Quirks()
    family: tuple[str, ...] = ()  # other architectures that load its binaries; the limits are the least of all

    backend: str  # Triton's name for its compiler: "hip" or "cuda"
    vendor_gemm: str  # the library behind torch's GEMM
    warp_size: int
    mma_version: int  # of the per-warp matrix instruction, as Triton counts them
    one_bit_mma: bool = False  # whether a matrix instruction counts the ones of an AND
    fp8: str | None = None  # Triton's name for the native FP8 type
    fp8_limit: float = 0.0  # where casts to it saturate
    pdl: bool = False  # programmatic dependent launch

    shared_bytes: int  # the most that one block may use
    reserved_shared_bytes: int = 0  # what the driver takes on top, for each block
    threads: int = 2048  # the most that a compute unit holds
    tile_reach: int = 2**62  # how many bytes a GEMM block's rows may span
    bandwidth: float  # of memory, in bytes a microsecond for each compute unit of the target's main product
    latency: float  # of a load while memory is busy, in microseconds

    @property
    def unit_shared_bytes(self) -> int:
        return self.shared_bytes + self.reserved_shared_bytes

    def facts(self) -> dict[str, Any]:
        """What the manifest tells the runtime, which never infers anything from a target's name."""
        return {name: getattr(self, name) for name in _SHARED_FACTS} | {"fp8": self.fp8 and _TORCH_FP8[self.fp8]}


_SHARED_FACTS = (
    "arch",
    "family",
    "warp_size",
    "unit_shared_bytes",
    "fp8_limit",
    "one_bit_mma",
    "vendor_gemm",
    "pdl",
    "bandwidth",
    "latency",
    "tile_reach",
)
_TORCH_FP8 = {"fp8e4b8": "float8_e4m3fnuz", "fp8e4nv": "float8_e4m3fn"}

_GFX90A = Target(
    name="gfx90a",
    arch="cdna",
    tiles="cdna",
    quirks=Quirks(buffer_loads_stay_temporal=True),
    backend="hip",
    vendor_gemm="hipblas",
    warp_size=64,
    mma_version=2,
    shared_bytes=64 * 1024,
    tile_reach=2**30,
    bandwidth=1.6e6 / 104,  # one die of an MI250
    latency=2.0,  # assumed, at well above Hopper's: too high a guess only keeps more loads in flight than needed
)
_GFX942 = replace(
    _GFX90A,
    name="gfx942",
    tiles="cdna3",
    quirks=Quirks(no_fp8_to_fp16_cast=True, fp8_cast_hazard=True),
    mma_version=3,
    fp8="fp8e4b8",
    fp8_limit=224.0,  # e4m3fnuz reaches 240, but vLLM stops at 224, and its scales must mean the same here
    bandwidth=5.3e6 / 304,  # MI300X
)
_GFX950 = replace(
    _GFX90A,
    name="gfx950",
    quirks=Quirks(packed_fp32_erratum=True, fp8_cast_hazard=True),
    mma_version=4,
    fp8="fp8e4nv",
    fp8_limit=448.0,
    shared_bytes=160 * 1024,
    bandwidth=8e6 / 256,  # MI355X
)
_SM_80 = Target(
    name="sm_80",
    arch="nvidia",
    tiles="ampere",
    quirks=Quirks(borrowed_register_caps=True),
    family=("sm_86", "sm_89"),  # not sm_87: Jetson's GPUs load only binaries that were built for them
    backend="cuda",
    vendor_gemm="cublas",
    warp_size=32,
    mma_version=2,
    one_bit_mma=True,
    shared_bytes=99 * 1024,
    reserved_shared_bytes=1024,
    threads=1536,
    bandwidth=2e6 / 108,  # A100 80GB
    latency=1.5,  # assumed
)
_SM_90 = replace(
    _SM_80,
    name="sm_90",
    tiles="hopper",
    quirks=Quirks(),
    family=(),
    fp8="fp8e4nv",
    fp8_limit=448.0,
    pdl=True,
    shared_bytes=227 * 1024,
    threads=2048,
    bandwidth=4.8e6 / 132,  # H200
    latency=1.18,
)
TARGETS = {target.name: target for target in (_GFX90A, _GFX942, _GFX950, _SM_80, _SM_90)}
DEFAULT_TARGET = "gfx942"
_TARGET_OF = {gpu: name for name, target in TARGETS.items() for gpu in (name, *target.family)}


def wanted_targets() -> list[str]:
    """Those that SKINNY_KERNELS_TARGETS names, which may be `all`; else this machine's GPUs; else the default."""
    names = re.findall(r"[^,;\s]+", os.environ.get("SKINNY_KERNELS_TARGETS", ""))
    choices = [*_TARGET_OF, "all"]
    if unknown := [name for name in names if name not in choices]:
        raise ValueError(f"SKINNY_KERNELS_TARGETS names {', '.join(unknown)}; the choices are {', '.join(choices)}")
    if "all" in names:
        return sorted(TARGETS)
    return sorted({_TARGET_OF[gpu] for gpu in names or _installed_gpus() if gpu in _TARGET_OF} or {DEFAULT_TARGET})


def _installed_gpus(amd_nodes: Path = Path("/sys/class/kfd/kfd/topology/nodes")) -> set[str]:
    """Asks the kernel drivers, since a build environment has no torch."""
    found = set()
    for node in amd_nodes.glob("*/properties"):
        with contextlib.suppress(PermissionError):  # a GPU that this container was not given
            for version in map(int, re.findall(r"gfx_target_version ([1-9]\d*)", node.read_text())):
                found.add(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, check=False).stdout
        found |= {f"sm_{major}{minor}" for major, minor in re.findall(r"^(\d+)\.(\d)$", answer, re.MULTILINE)}
    return found


if __name__ == "__main__":
    print(json.dumps(list(TARGETS)))  # for the workflow's matrix
