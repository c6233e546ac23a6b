"""Runs a grid: sets up waves as the hardware does, and schedules them between branches and barriers."""

import math
import random

import numpy as np

from .assembly import EXEC
from .faults import Fault, Unsupported
from .memory import Lds
from .waves import LANES, Waves

_BATCH_WAVES = 256  # enough to hide Python's cost a step, and few enough to stay in the CPU's cache
_MOST_STEPS = 2_000_000  # of one batch


def _start(program, blocks, grid, threads, lds_bytes, arguments_at, memory):
    """The waves of these blocks, with the registers that the descriptor asks for and poison in the rest."""
    asks, per_block = program.descriptor, threads // LANES
    vgprs = asks["accum_offset"]
    agprs = max(0, asks["next_free_vgpr"] - vgprs)
    waves = Waves(len(blocks) * per_block, vgprs, agprs, memory, Lds(len(blocks), lds_bytes, per_block))
    s = waves.files["s"]
    s[EXEC : EXEC + 2] = 0xFFFFFFFF
    # Arguments are not preloaded into registers. The kernel's first instructions load them, as on older firmware.
    first = 4 * asks.get("user_sgpr_private_segment_buffer", 0)
    s[first], s[first + 1] = arguments_at & 0xFFFFFFFF, arguments_at >> 32
    ids = np.unravel_index(np.repeat(blocks, per_block), grid, order="F")
    wanted = [ids[i] for i, axis in enumerate("xyz") if asks[f"system_sgpr_workgroup_id_{axis}"]]
    for register, values in enumerate(wanted, asks["user_sgpr_count"]):
        s[register, :, 0] = values
    waves.files["v"][0] = np.tile(np.arange(threads).reshape(-1, LANES), (len(blocks), 1))
    return waves


def _execute(block, waves):
    for text, step, touches, loads, queue in block.instructions:
        try:
            if not waves.pending.isdisjoint(touches):
                waves.check_ready(touches)
            if not waves.pending.isdisjoint(loads):
                waves.check_ready(loads, ignore=queue)
            step(waves)
        except (Fault, Unsupported) as error:
            raise type(error)(f"{error}, in `{text}`") from None


def _run(program, waves, pick):
    at = np.zeros(waves.count, np.intp)  # each wave's basic block
    running, ended = np.ones(waves.count, bool), np.zeros(waves.count, bool)
    steps = 0
    while steps < _MOST_STEPS:
        if not running.any():
            if ended.all():
                return
            waves.lds.barrier()
            running = ~ended
        live = pick(running, at)
        if (live != waves.live).any():
            waves.select(live)
        index = at[live.argmax()]
        block = program.blocks[index]
        _execute(block, waves)
        steps += len(block.instructions) + 1
        at[live] = index + 1
        if block.taken:
            at[live & block.taken(waves)[:, 0]] = block.target
        elif block.end == "s_barrier":
            if (live & (waves.last_lds_write > waves.queues["lds"].done)).any():
                raise Fault("a wave reaches s_barrier before an s_waitcnt for its LDS write")
            running &= ~live
        elif block.end == "s_endpgm":
            running &= ~live
            ended |= live
    raise Fault(f"the kernel has not ended after {_MOST_STEPS} instructions")


def _together(running, at):
    """The waves that are furthest behind, so that those which a branch parted meet again."""
    return running & (at == at[running].min())


def _shuffled(items, order):
    items = list(items)
    return items[::-1] if order == "reverse" else random.Random(order).sample(items, len(items))


def _one_by_one(ranking):
    """One wave runs as far as its barrier before the next starts."""
    return lambda running, at: np.arange(len(running)) == next(wave for wave in ranking if running[wave])


def dispatch(program, grid, threads, lds_bytes, arguments_at, memory, order=None):
    """With `order` None, many blocks run in lockstep. "reverse" or a seed runs blocks and waves singly, and slowly."""
    blocks, per_block = range(math.prod(grid)), threads // LANES
    if order is None:
        size, pick = _BATCH_WAVES // per_block, _together
    else:
        blocks, size, pick = _shuffled(blocks, order), 1, _one_by_one(_shuffled(range(per_block), order))
    with np.errstate(all="ignore"):
        for first in range(0, len(blocks), size):
            batch = blocks[first : first + size]
            _run(program, _start(program, batch, grid, threads, lds_bytes, arguments_at, memory), pick)
