"""Instructions that move data between the lanes of a wave."""

import re

import numpy as np

from .faults import Unsupported
from .operands import reader, register_operand
from .waves import LANES

_LANE = np.arange(LANES)
_ROW, _IN_ROW = _LANE & 48, _LANE & 15


def _quad(picks):
    return (_LANE & ~3) + np.array([int(digit) for digit in re.findall(r"\d", picks)])[_LANE & 3]


# The lane that each lane reads; a negative number where there is none.
_DPP = {
    "quad_perm": _quad,
    "row_shl": lambda n: np.where(_IN_ROW + int(n) < 16, _LANE + int(n), -1),
    "row_shr": lambda n: np.where(_IN_ROW - int(n) >= 0, _LANE - int(n), -1),
    "row_ror": lambda n: _ROW + (_IN_ROW - int(n)) % 16,
    "row_mirror": lambda _: _LANE ^ 15,
    "row_half_mirror": lambda _: _LANE ^ 7,
    "row_bcast": lambda n: {"15": _ROW - 1, "31": np.where(_LANE >= 32, 31, -1)}[n],
    "row_newbcast": lambda n: _ROW + int(n),
    "wave_shl": lambda _: np.where(_LANE < 63, _LANE + 1, -1),
    "wave_shr": lambda _: _LANE - 1,
    "wave_rol": lambda _: (_LANE + 1) % LANES,
    "wave_ror": lambda _: (_LANE - 1) % LANES,
}


def _whole(waves, bits):
    return np.broadcast_to(bits, (waves.count, LANES))


def data_parallel(line):
    """DPP: what moves the first input between lanes, and what says which lanes are written."""
    control = next((name for name in _DPP if name in line.modifiers), None)
    if control is None:
        raise Unsupported("this DPP control")
    source = _DPP[control](line.take(control))
    rows, banks = line.number("row_mask", 15), line.number("bank_mask", 15)
    chosen = (rows >> (_LANE >> 4) & banks >> (_IN_ROW >> 2) & 1).astype(bool)
    reads_zero = line.flag("bound_ctrl")  # otherwise a lane whose source is missing or disabled is not written

    def found(waves):
        return (source >= 0) & waves.lanes[:, source]

    def select(waves, bits):
        return _whole(waves, bits)[:, source] * found(waves)

    return select, lambda waves: chosen if reads_zero else chosen & found(waves)


def _read_lane(line):
    destination, source, *lane = line.plain()
    to, read, lane = register_operand(destination, 1), reader(source, "u32"), [reader(x, "u32") for x in lane]

    def step(waves):
        index = lane[0](waves) & 63 if lane else waves.lanes.argmax(axis=1, keepdims=True)
        waves.write(to, [np.take_along_axis(_whole(waves, read(waves)), index, axis=1)])

    return step


def _write_lane(line):
    destination, source, lane = line.plain()
    to, read, lane = register_operand(destination, 1), reader(source, "u32"), reader(lane, "u32")

    def step(waves):  # whatever EXEC is
        where = (lane(waves) & 63 == _LANE) & waves.live[:, None]
        np.copyto(waves.files[to.file][to.first], read(waves), where=where)

    return step


def _swap(line):
    """Exchange two registers: lane by lane, or the first's odd runs of 16 or 32 lanes with the second's even ones."""
    first, second = (register_operand(operand, 1) for operand in line.plain())
    run = {"v_swap_b32": 0, "v_permlane16_swap_b32": 16, "v_permlane32_swap_b32": 32}[line.opcode]

    def step(waves):
        if run and not waves.lanes[waves.live].all():
            raise Unsupported("a swap between lanes while some are disabled")
        a, b = (waves.files["v"][register.first][:, _LANE ^ run] for register in (first, second))
        waves.write(first, [b], _LANE & run == run)
        waves.write(second, [a], _LANE & run == 0)

    return step


def _pull(destination, source, index):
    """These go through the LDS unit without touching its memory. A disabled lane gives 0."""
    to, read = register_operand(destination, 1), reader(source, "u32")

    def step(waves):
        waves.write(to, [np.take_along_axis(read(waves) * waves.lanes, _whole(waves, index(waves)), axis=1)])
        waves.issue("lds", to.names())

    return step


def _backward_permute(line):
    destination, address, source = line.plain()
    read, offset = reader(address, "u32"), line.number("offset")
    return _pull(destination, source, lambda waves: (read(waves) + offset) >> 2 & 63)


def _swizzle(line):
    mode, _, argument = line.take("offset", "").removeprefix("swizzle(").removesuffix(")").partition(",")
    if mode == "SWAP":
        source = _LANE ^ int(argument)
    elif mode == "REVERSE":
        source = _LANE ^ (int(argument) - 1)
    elif mode == "QUAD_PERM":
        source = _quad(argument)
    elif mode == "BROADCAST":
        size, lane = map(int, argument.split(","))
        source = (_LANE & -size) + lane
    elif mode == "BITMASK_PERM":  # a letter for each of five bits: 0, 1, preserve or invert
        keep, one, flip = (int("".join(str(int(c in cs)) for c in argument.strip('"')), 2) for cs in ("pi", "1", "i"))
        source = (_LANE & (32 | keep) | one) ^ flip
    else:
        raise Unsupported(f"the swizzle {mode}")
    return _pull(*line.plain(), lambda waves: source)


DECODERS = {
    "v_readlane_b32": _read_lane,
    "v_readfirstlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    **dict.fromkeys(("v_swap_b32", "v_permlane16_swap_b32", "v_permlane32_swap_b32"), _swap),
    "ds_bpermute_b32": _backward_permute,
    "ds_swizzle_b32": _swizzle,
}
