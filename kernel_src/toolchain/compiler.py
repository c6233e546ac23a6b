"""Compiles one variant into a binary, and describes it for the manifest."""

import hashlib
import inspect
import os
import struct
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource

from ..arch import arch_of
from ..targets import Target
from . import amdgcn, ptx
from .gates import enforce
from .occupancy import blocks_per_unit, nvidia_spill_bytes, register_cap
from .recipe import Recipe

SOURCES = Path(__file__).parent.parent
_SHARED_SOURCES = "arch/*", "formats/*", "abi.py", "layouts.py", "methods.py", "toolchain/amdgcn.py", "toolchain/ptx.py"


def sources_of(recipe: Recipe) -> list[Path]:
    """The files whose contents we add to Triton's cache key: the shared ones, and the kernel's own file or folder.

    Triton's key covers the functions that a kernel calls by name. It misses what the kernel reaches through an arch or
    a codec, the fields of named tuples, extern functions and their LLVM libraries, and our edits to the assembly.
    """
    own = Path(inspect.getfile(recipe.kernel.fn))
    paths = [path for pattern in _SHARED_SOURCES for path in SOURCES.glob(pattern)]
    paths += own.parent.iterdir() if own.parent.parent == SOURCES else [own]
    return sorted(path for path in paths if path.suffix in (".py", ".ll"))


def _source(recipe: Recipe, target: Target) -> ASTSource:
    """Triton's input. Its hash, which leads to the cache's entry, also covers the target and `sources_of`."""
    defaults = {p.name: p.default for p in recipe.kernel.params if p.has_default}
    constants = {"ARCH": arch_of(target), **defaults, **recipe.params}
    if "DTYPE" in constants:
        constants["DTYPE"] = tl.dtype(target.fp8 if constants["DTYPE"] == "fp8" else constants["DTYPE"])
    arguments = recipe.arguments
    signature = {name: a.triton_type for name, a in arguments.items()} | dict.fromkeys(constants, "constexpr")
    attrs = {(i,): [["tt.divisibility", recipe.multiple_of(a)]] for i, a in enumerate(arguments.values())}
    source = (GluonASTSource if recipe.kernel.is_gluon() else ASTSource)(recipe.kernel, signature, constants, attrs)
    key = hashlib.sha256(f"{source.hash()} {target}".encode())
    for path in sources_of(recipe):
        key.update(path.read_bytes())
    source.hash = key.hexdigest
    return source


def compile_variant(recipe: Recipe, target: Target) -> CompiledKernel:
    compiled = _compile(recipe, target, recipe.options)
    # Without a cap of ours, ptxas may spill to fit one more block.
    may_take_more = target.quirks.borrowed_register_caps or "maxnreg" not in recipe.options
    if target.backend == "cuda" and may_take_more and nvidia_spill_bytes(compiled):
        cap = register_cap(recipe.warps, max(1, blocks_per_unit(target, compiled) - 1))  # for one block fewer an SM
        return _compile(recipe, target, recipe.options | cap)
    return compiled


def _compile(recipe: Recipe, target: Target, options: dict[str, Any]) -> CompiledKernel:
    options = {"num_warps": recipe.warps, "enable_fp_fusion": True, **options}
    if target.backend == "hip":
        gpu, stage, edit = GPUTarget("hip", target.name, target.warp_size), "amdgcn", amdgcn.edit
        # Triton links a library into a kernel that calls a symbol containing its name. The paths are relative so that
        # another checkout finds the same entries in the cache.
        options["extern_libs"] = {path.stem: os.path.relpath(path) for path in sorted(SOURCES.rglob("*.ll"))}
    else:
        gpu, stage, edit = GPUTarget("cuda", int(target.name.removeprefix("sm_")), target.warp_size), "ptx", ptx.edit

    def add_edit(backend: Any = None, stages: dict[str, Any] | None = None, *_: Any) -> tuple[str, str]:
        """Without arguments, Triton asks what to add to its cache's key. `sources_of` has the edits already."""
        if stages is not None:
            generate = stages[stage]
            stages[stage] = lambda source, metadata: edit(generate(source, metadata), target)
        return "", ""

    with triton.knobs.compilation.scope(), triton.knobs.runtime.scope(), triton.knobs.nvidia.scope():
        # For Hopper, Triton would take its other assembler, whose binaries need a driver for CUDA 13.
        triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path
        triton.knobs.runtime.add_stages_inspection_hook = add_edit
        triton.knobs.compilation.disable_line_info = True  # it holds source paths, which differ between builds
        return triton.compile(_source(recipe, target), gpu, options)


def describe(recipe: Recipe, target: Target, compiled: CompiledKernel) -> dict[str, Any]:
    """The variant's entry in the manifest, which it gets only if it passes the build gates."""
    enforce(recipe, target, compiled)
    arguments, layout = [], "@"
    for name, argument in recipe.arguments.items():
        layout += argument.struct_code
        offset = struct.calcsize(layout) - struct.calcsize(argument.struct_code)
        arguments.append([name, argument.struct_code, offset, recipe.multiple_of(argument)])
    return {
        "name": recipe.name,
        "kernel": compiled.metadata.name,
        "file": f"{recipe.name}.{'hsaco' if target.backend == 'hip' else 'cubin'}",
        "sha256": hashlib.sha256(compiled.kernel).hexdigest(),
        "threads": compiled.metadata.num_warps * target.warp_size,  # with any producer warps
        "blocks_per_unit": 1 if recipe.one_block else blocks_per_unit(target, compiled),
        "shared_bytes": compiled.metadata.shared,
        "arguments": arguments,
        "argument_bytes": struct.calcsize(layout + "QQ"),  # Triton appends two scratch pointers, which stay null
        "params": {key.lower(): value for key, value in recipe.params.items()} | {"warps": recipe.warps},
    }
