"""Estimates a GEMM's time in microseconds, well enough to rank the ways of running it.

The terms follow the hardware. Their constants are fitted to an H200 (docs/tuning.md); a target's own
bandwidth, latency, compute units and occupancy scale them to other GPUs.
"""

from typing import NamedTuple

from .devices import Gpu
from .launch import ceil_div
from .plans import forced
from .problem import Choice, Problem

_UNIT_BYTES = 36_400  # per microsecond: the yardstick for the work of one compute unit


class _Loop(NamedTuple):
    latency: float  # of one queue's worth of loads, in the target's load latencies
    fp8_work: float  # for a byte of an FP8 weight tile
    widening_work: float  # more, if x is not FP8
    scale_work: float  # more, for block scales at 32 rows
    x_work: float  # for a byte of x's tile
    serial: float  # how far a block's work holds up its next loads
    drain: float  # how much of the work on the first queue is left until after the wait
    x_fetch: float  # the same, for fetching x
    crowding: float  # for leaving the next kernel no room to start early
    late_start: float  # more, when it may not read before the wait
    per_block: float


_DIRECT = _Loop(1.0, 0.146, 0.0136, 0.0, 0.02, 1.69, 0.0609, 0.0932, 0.128, 0.0, 0.0)
_LOOPS = {
    "direct": _DIRECT,
    "sparse": _DIRECT,
    "early": _DIRECT._replace(serial=2.33, drain=0.0126),
    "staged": _Loop(1.291, 0.0, 0.137, 0.178, 0.0662, 2.76, 0.193, 0.0556, 0.302, 0.787, 0.0809),
}


def kernel_time(gpu: Gpu, p: Problem, choice: Choice) -> float:
    v, units = choice.variant.params, gpu.units
    loop, staged = _LOOPS[v["loop"]], v["loop"] == "staged"
    pdl = gpu.manifest.pdl and forced.pdl
    bandwidth = units * gpu.manifest.bandwidth
    n_tiles, m_tiles, splits = choice.grid(p)
    blocks, fit = n_tiles * m_tiles * splits, choice.variant.blocks_per_unit
    per_unit = ceil_div(blocks, units)  # on the busiest one
    waves = ceil_div(per_unit, fit)

    # Bytes of one weight row: a block's share, one step, the queue, and the share with its padding.
    share = choice.split_bytes(p)
    step = v["slice_bytes"] * (16 * v["warps"] // v["block_n"] if staged else v["warps"])
    queue = step * v["depth"]
    padded = ceil_div(share, step) * step if staged else ceil_div(share, queue) * queue
    x_size = 1 if p.dtype == p.weight else 2
    x_rows = min(p.m, v["block_m"]) * x_size
    per_byte = loop.fp8_work * (p.weight == "fp8") + loop.widening_work * (x_size - 1)
    per_byte += loop.scale_work * (v["scales"] == "blocks") * v["block_m"] / 32
    work = (per_byte * v["block_n"] + loop.x_work * v["block_m"] * x_size) * padded / _UNIT_BYTES

    # Four limits, of which the worst counts most: memory, the busiest unit's loads, its work, and latency.
    latency = max(1, share / queue) * loop.latency * gpu.manifest.latency
    limits = (
        (p.n * p.k_bytes * (0.88 + 0.971 * (m_tiles - 1)) + 0.0193 * blocks * x_rows * share) / bandwidth,
        0.381 * per_unit * choice.block_rows * share / _UNIT_BYTES,
        per_unit * work,
        waves * (latency + work * loop.serial * (4 / v["warps"] if staged else 1)),
    )
    time = sum(limit**1.68 for limit in limits) ** (1 / 1.68)

    first_queue = min(1, queue / share)
    time += min(per_unit, fit) * first_queue * (loop.drain * work + loop.x_fetch * x_rows * share / _UNIT_BYTES)
    time += 0.357 * v["block_m"] * v["block_n"] / v["warps"] / 512  # the epilogue
    time += loop.per_block * per_unit + 1.2 * (waves > 1) + 3.65 * (waves - 1) * (fit == 1)
    if splits > 1:
        time += 1.65 * gpu.manifest.latency + 5.7 * choice.workspace_bytes(p) / bandwidth
    if not pdl:
        return time + 2.07 + loop.late_start
    time += 0.502 * (1 - choice.block_rows / v["block_n"]) + 0.0257 * (share > queue)
    if not p.static_weight:
        return time + 1.35 + loop.late_start
    # The next kernel starts early in the room that this one leaves, and best of all on idle units.
    room, idle = (min(max(slots / blocks - 1, 0), 1) for slots in (units * fit, units))
    return time + 0.456 + loop.crowding * (1 - room) + 0.385 * (1 - idle * first_queue)


def vendor_is_faster(gpu: Gpu, p: Problem, choice: Choice) -> bool:
    """Whether torch's GEMM might beat this choice. That is known for cuBLAS only; elsewhere the tuner finds out."""
    if gpu.manifest.target != "sm_90":
        return False
    stream = p.n * p.k_bytes / (gpu.units * gpu.manifest.bandwidth)
    vendor = 2.695 + 1.013 * stream * (1 + 0.002 * p.m) + 0.366 * min(p.k_bytes, 8192) / 1000
    # Both estimates are off by some 10%. The less of a lead the kernels have, the surer they must be.
    lead = 0.95 if p.m <= 8 else 1.0 if p.m <= 32 and p.static_weight else 1.25
    return vendor < lead * kernel_time(gpu, p, choice)
