"""What a binary must show before it ships. Triton compiles each of these faults without a word."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from triton.compiler import CompiledKernel

from ..targets import Target
from . import amdgcn
from .occupancy import amd_figure, nvidia_spill_bytes
from .recipe import Recipe

_IR_FP8 = {"fp8e4b8": "f8E4M3FNUZ", "fp8e4nv": "f8E4M3FN"}
_WIDE_LOAD = r"(?:global|buffer)_load_dwordx4"
_LEFT = r"dot_op<\{opIdx = 0|#linear"  # a weight's layouts: the left operand's, and that of packed words
_MATRIX_TYPES = {"bf16": r"bf16(_1k)?", "fp16": r"(?<!b)f16", "fp8": r"fp8_fp8"}  # how the opcodes end


class GateError(Exception):
    """A variant compiled, but to something that must not ship."""


def enforce(recipe: Recipe, target: Target, compiled: CompiledKernel) -> None:
    if problems := [problem for gate in _GATES[target.backend] for problem in gate(recipe, target, compiled)]:
        raise GateError(f"{recipe.name} for {target.name}: {'; '.join(problems)}")


class IrLoad(NamedTuple):
    """A load in Triton's IR, before it is split into instructions."""

    size: int  # bytes, for the whole block
    element: str
    of_weight: bool  # it feeds a matrix instruction's first operand
    buffered: bool  # a buffer load, not a global one


def _count(shape: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", shape)))


def loads(compiled: CompiledKernel) -> list[IrLoad]:
    pattern = r"= (tt\.load|amdg\.buffer_load) .*(?::|->) tensor<((?:\d+x)+)(?:!tt\.ptr<)?([a-z]+(\d+)\w*)(.*)"
    return [
        IrLoad(_count(shape) * int(bits) // 8, element, bool(re.search(_LEFT, layout)), "buffer" in op)
        for op, shape, element, bits, layout in re.findall(pattern, compiled.asm["ttgir"])
    ]


def _instructions(compiled: CompiledKernel, opcode: str) -> list[str]:
    return [match[0] for match in re.finditer(rf"^\t(?:{opcode})(?:_e32|_e64|_sdwa)? .*", compiled.asm["amdgcn"], re.M)]


def _is_gemm(recipe: Recipe) -> bool:
    return recipe.kernel.__name__.startswith("gemm_")


def _fits(recipe: Recipe, target: Target, compiled: CompiledKernel) -> Iterator[str]:
    if compiled.metadata.shared > target.shared_bytes:
        yield f"it needs {compiled.metadata.shared} bytes of shared memory, and a block has {target.shared_bytes}"
    if getattr(compiled.metadata, "global_scratch_size", 0) or compiled.metadata.profile_scratch_size:
        yield "it needs Triton's scratch buffers, which the launcher leaves null"


def _nvidia_spills(recipe: Recipe, target: Target, compiled: CompiledKernel) -> Iterator[str]:
    if size := nvidia_spill_bytes(compiled):
        yield f"it spills, or has a stack: {size} bytes a thread"


def _amd_spills(recipe: Recipe, target: Target, compiled: CompiledKernel) -> Iterator[str]:
    if count := amd_figure(compiled, "vgpr_spill_count") + amd_figure(compiled, "sgpr_spill_count"):
        yield f"it spills {count} registers"
    if size := amd_figure(compiled, "private_segment_fixed_size"):
        yield f"it needs {size} bytes of scratch memory a thread"


def _matrix_cores(recipe: Recipe, target: Target, compiled: CompiledKernel) -> Iterator[str]:
    if _is_gemm(recipe):
        dtype = recipe.params["DTYPE"]
        family = "v_smfmac" if recipe.params.get("LOOP") == "sparse" else "v_mfma"
        if not _instructions(compiled, rf"{family}_\w+{_MATRIX_TYPES.get(dtype, '')}"):
            yield f"it has no {family} instruction for {dtype}"


def _fp8_casts(recipe: Recipe, target: Target, compiled: CompiledKernel) -> Iterator[str]:
    ir = compiled.asm["ttgir"]
    if foreign := set(re.findall(r"f8E\dM\d\w*", ir)) - {_IR_FP8.get(target.fp8 or "")}:
        yield f"it uses {', '.join(sorted(foreign))}, which is not the target's FP8 format"
    casts = re.findall(r"tt\.fp_to_fp (.*) -> (.*)", ir)
    if any("f8E" in result for _, result in casts) and not _instructions(compiled, r"v_cvt_\w*pk_fp8_\w+"):
        yield "its cast to FP8 is emulated"
    if any("f8E" in source for source, _ in casts) and not _instructions(compiled, r"v_cvt_\w*f(16|32)_fp8"):
        yield "its cast from FP8 is emulated"


def _needed(recipe: Recipe, target: Target, bulk: list[IrLoad]) -> int:
    """How many 128-bit instructions these loads make, if all is well. A load of less than that a thread makes none."""
    return sum(load.size // (16 * recipe.warps * target.warp_size) for load in bulk)


def _wide_loads(recipe: Recipe, target: Target, compiled: CompiledKernel) -> Iterator[str]:
    if not recipe.params.get("ALIGNED", True):
        return
    # A GEMM loads its operands as 32-bit words. Its scales, bias and output promise no alignment.
    bulk = [load for load in loads(compiled) if load.element == "i32" or not _is_gemm(recipe)]
    found, needed = len(_instructions(compiled, _WIDE_LOAD)), _needed(recipe, target, bulk)
    if found < max(needed, _is_gemm(recipe)):
        yield f"only {found} of its loads are 128 bits wide, and its aligned data needs {max(needed, 1)}"


def _streamed_weights(recipe: Recipe, target: Target, compiled: CompiledKernel) -> Iterator[str]:
    """A weight is read once, and must not push x out of the caches."""
    if _is_gemm(recipe):
        # A thread then has as few words as a value has bits.
        packed = recipe.params.get("WEIGHT", "").startswith("int")
        lines = _instructions(compiled, r"(?:global|buffer)_load_dword\w*" if packed else _WIDE_LOAD)
        found = sum(bool(re.search(r" (nt|slc)\b", line)) for line in lines)
        weights = [load for load in loads(compiled) if load.of_weight]
        if target.quirks.buffer_loads_stay_temporal:  # only a GEMM's first round needs them
            weights = [load for load in weights if not load.buffered]
        needed = max(1, _needed(recipe, target, weights))
        if found < needed:
            yield f"only {found} of its wide loads are non-temporal, and its weights need {needed}"


def _errata(recipe: Recipe, target: Target, compiled: CompiledKernel) -> Iterator[str]:
    """What `amdgcn.edit` left: inline assembly, which it never touches, and what it had no cure for."""
    if target.quirks.packed_fp32_erratum and (count := amdgcn.count_faulty_packed_fp32(compiled.kernel)):
        yield f"{count} of its packed fp32 instructions take the low lane's second source from a high half (op_sel)"
    if target.quirks.fp8_cast_hazard and (casts := amdgcn.hasty_fp8_casts(compiled.asm["amdgcn"])):
        yield f"it needs a NOP after `{casts[0][0].strip()}`"


_GATES = {
    "cuda": [_fits, _nvidia_spills],
    "hip": [_fits, _amd_spills, _matrix_cores, _fp8_casts, _wide_loads, _streamed_weights, _errata],
}
