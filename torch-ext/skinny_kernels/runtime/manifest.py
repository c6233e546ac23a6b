"""Reads what the compile step wrote: the binaries of a target, and how to call each."""

import hashlib
import json
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .checksum import is_intact

FORMAT = 1
# Not resolved: in the Hub's cache every file is a symlink into a folder of blobs.
BINARIES = Path(__file__).parent.parent / "binaries"
_REBUILD = "Reinstall skinny-kernels, or download the kernel again."


class Argument(NamedTuple):
    name: str
    code: str  # as the struct module has it
    offset: int
    multiple_of: int


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    kernel: str
    path: Path
    sha256: str
    threads: int
    shared_bytes: int
    blocks_per_unit: int
    arguments: tuple[Argument, ...]
    argument_bytes: int
    params: dict[str, Any]

    def read(self) -> bytes:
        """The binary. Drivers trust what they are given, so it is checked first."""
        if not self.path.is_file():
            raise RuntimeError(f"{self.path} is missing. {_REBUILD}")
        image = self.path.read_bytes()
        if hashlib.sha256(image).hexdigest() != self.sha256:
            raise RuntimeError(f"{self.path} does not match its manifest. {_REBUILD}")
        return image


@dataclass(frozen=True, eq=False)
class Manifest:
    target: str
    arch: str  # the instruction set: "nvidia" or "cdna"
    family: list[str]  # other architectures that load these binaries
    warp_size: int
    unit_shared_bytes: int  # shared memory, or LDS, of one compute unit
    fp8: torch.dtype | None  # the format of the FP8 kernels, if there are any
    fp8_limit: float  # where their casts saturate
    one_bit_mma: bool  # whether a matrix instruction counts the ones of an AND
    vendor_gemm: str  # the library behind torch's GEMM: "cublas" or "hipblas"
    pdl: bool  # programmatic dependent launch
    bandwidth: float  # bytes a microsecond, for each compute unit
    latency: float  # of a load, in microseconds
    tile_reach: int  # how many bytes a GEMM block's rows may span
    kinds: dict[torch.dtype, int]  # the codes by which kernels know element types
    variants: tuple[Variant, ...]

    @cached_property
    def _selections(self) -> dict[tuple[Any, ...], list[Variant]]:
        return {}

    def select(self, **params: Any) -> list[Variant]:
        """The variants that were compiled with all of these parameters."""
        if (key := tuple(params.items())) not in self._selections:
            self._selections[key] = [variant for variant in self.variants if params.items() <= variant.params.items()]
        return list(self._selections[key])

    def only(self, kernel: str, **params: Any) -> Variant:
        (variant,) = (variant for variant in self.select(**params) if variant.kernel == kernel)
        return variant


def built_targets() -> list[str]:
    return sorted(path.parent.name for path in BINARIES.glob("*/manifest.json"))


def manifest_for(architecture: str) -> Manifest | None:
    """That of the binaries which such a GPU loads, if they were built."""
    if architecture in built_targets():
        return read_manifest(architecture)
    return next((each for each in map(read_manifest, built_targets()) if architecture in each.family), None)


def read_manifest(target: str) -> Manifest:
    path = BINARIES / target / "manifest.json"
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']}, and this package reads format {FORMAT}")
        if not is_intact(data):
            raise ValueError("it does not match its own checksum")
        if data["target"] != target:
            raise ValueError(f"it is for {data['target']}")
        variants = []
        for entry in data["variants"]:
            entry["arguments"] = tuple(Argument(*argument) for argument in entry["arguments"])
            entry["path"] = path.parent / entry.pop("file")
            variants.append(Variant(**entry))
        data["variants"] = tuple(variants)
        data["kinds"] = {getattr(torch, name): code for name, code in data["kinds"].items()}
        data["fp8"] = data["fp8"] and getattr(torch, data["fp8"])
        return Manifest(**{field.name: data[field.name] for field in fields(Manifest)})
    except (ValueError, KeyError, TypeError) as error:
        raise RuntimeError(f"Cannot read {path}: {error!r}. {_REBUILD}") from error
