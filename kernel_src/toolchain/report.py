"""A table of what each binary uses. Its figures come from the compiler, and are not measurements."""

from triton.compiler import CompiledKernel

from ..targets import Target
from .gates import loads
from .occupancy import amd_figure, nvidia_figures
from .recipe import Recipe

_COLUMNS = "Variant", "Registers a thread", "Shared bytes", "Blocks per compute unit", "KiB in flight per compute unit"


def _bytes_in_flight(recipe: Recipe, compiled: CompiledKernel) -> int:
    """What a block asks for before it waits: a GEMM's weights, attention's keys and values, a row kernel's inputs."""
    p = recipe.params
    if "BLOCK_M" in p:
        slices = 16 * recipe.warps if p.get("LOOP") == "staged" else recipe.warps * p["BLOCK_N"]
        in_tiles = p["WEIGHT"] not in ("bf16", "fp16", "fp8")  # the name then ends with the bits of a value
        return slices * (16 * int(p["WEIGHT"][-1]) if in_tiles else p["SLICE_BYTES"]) * p["DEPTH"]
    if "SLOTS" in p:
        return recipe.warps * p["SLOTS"] * p["WIDTH"] * 4
    if "OP" in p:
        return sum(load.size for load in loads(compiled) if load.element in ("bf16", "f16"))
    return 0


def report_row(recipe: Recipe, target: Target, compiled: CompiledKernel, blocks: int) -> tuple[object, ...]:
    registers = amd_figure(compiled, "vgpr_count") if target.backend == "hip" else nvidia_figures(compiled)["REG"]
    in_flight = blocks * _bytes_in_flight(recipe, compiled) // 1024
    return recipe.name, registers, compiled.metadata.shared, blocks, in_flight or ""


def report_page(target: Target, rows: list[tuple[object, ...]]) -> str:
    table = [_COLUMNS, ("---", *["--:"] * (len(_COLUMNS) - 1)), *rows]
    return f"# {target.name}\n\n" + "".join(f"| {' | '.join(map(str, row))} |\n" for row in table)
