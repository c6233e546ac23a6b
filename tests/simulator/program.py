"""Decodes a kernel's assembly into basic blocks of steps. All of it is decoded, whether or not it will run."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from . import assembly, lanes, matrix, packed, scalar, transfers, vector
from .assembly import EXEC, VCC, Line, names_in
from .faults import Unsupported

DECODERS = {name: f for unit in (scalar, vector, packed, lanes, matrix, transfers) for name, f in unit.DECODERS.items()}


def _is_zero(first):
    return lambda waves: (waves.files["s"][first] | waves.files["s"][first + 1]) == 0


# The instructions that end a basic block, and the waves in which each jumps.
_JUMPS = {
    "s_branch": lambda waves: waves.scc | True,
    "s_cbranch_scc0": lambda waves: ~waves.scc,
    "s_cbranch_scc1": lambda waves: waves.scc,
    "s_cbranch_vccz": _is_zero(VCC),
    "s_cbranch_vccnz": lambda waves: ~_is_zero(VCC)(waves),
    "s_cbranch_execz": _is_zero(EXEC),
    "s_cbranch_execnz": lambda waves: ~_is_zero(EXEC)(waves),
}
# The only settings of the descriptor that the tables model: denormals kept, rounding to nearest, IEEE NaN rules.
_MODES = {
    "float_round_mode_32": 0,
    "float_round_mode_16_64": 0,
    "float_denorm_mode_32": 3,
    "float_denorm_mode_16_64": 3,
    "ieee_mode": 1,
    "fp16_overflow": 0,
    "private_segment_fixed_size": 0,
    "user_sgpr_dispatch_ptr": 0,
    "user_sgpr_queue_ptr": 0,
}


class Instruction(NamedTuple):
    text: str
    step: Callable
    touches: frozenset[str]  # registers that no load may still be writing
    loads: frozenset[str]  # the destination of a load that returns in order, which may follow another of its `queue`
    queue: str | None


class Block(NamedTuple):
    instructions: list[Instruction]
    end: str | None  # the opcode that closes it, if any does
    taken: Callable | None
    target: int | None


class Program(NamedTuple):
    blocks: list[Block]
    descriptor: dict[str, int]


@functools.cache
def decode(text, target):
    line = Line(text, target)
    try:
        if line.opcode not in DECODERS:
            raise Unsupported(f"unknown opcode {line.opcode}")
        step = DECODERS[line.opcode](line)
        if line.modifiers:
            raise Unsupported(f"unknown modifier {', '.join(line.modifiers)}")
    except Unsupported as error:
        raise Unsupported(f"{error}, in `{text}` for {target}") from None
    if re.match(r"(global|buffer)_load|ds_(read|bpermute|swizzle)", line.opcode):
        queue = "lds" if line.opcode.startswith("ds_") else "global"
        return Instruction(text, step, names_in(line.operands[1:]), names_in(line.operands[:1]), queue)
    return Instruction(text, step, names_in(line.operands), frozenset(), None)


@functools.cache
def load(text):
    target, lines, labels, descriptor = assembly.parse(text)
    for name, value in _MODES.items():
        if descriptor.get(name, value) != value:
            raise Unsupported(f".amdhsa_{name} {descriptor[name]}")
    ends = {i + 1 for i, line in enumerate(lines) if line.split()[0] in (*_JUMPS, "s_barrier", "s_endpgm")}
    starts = sorted({0, len(lines), *labels.values(), *ends})
    blocks = []
    for start, stop in itertools.pairwise(starts):
        body = lines[start:stop]
        end, *label = body.pop().split() if stop in ends else (None,)
        jump = starts.index(labels[label[0]]) if end in _JUMPS else None
        blocks.append(Block([decode(line, target) for line in body], end, _JUMPS.get(end), jump))
    return Program(blocks, descriptor)
