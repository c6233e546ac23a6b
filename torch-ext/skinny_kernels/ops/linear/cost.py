"""Estimates a GEMM's time in microseconds, well enough to rank the ways of running it.

The terms follow the hardware, and `python -m cost_model.fit` fits their constants to timings. A target's own
bandwidth, latency, compute units and occupancy scale them to other GPUs.
"""

from typing import Any, NamedTuple

from ...formats.fp8 import FP8
from ...runtime.devices import CYCLES_A_MICROSECOND, SIMDS, Gpu
from ...runtime.launch import ceil_div
from ...runtime.manifest import Variant
from ...runtime.plans import forced
from .problem import Choice, Problem, queue_bytes

_UNIT_BYTES = 36_400  # per microsecond: the yardstick for the work of one compute unit


class Loop(NamedTuple):
    """What differs between the main loops."""

    latency: float  # of one queue's worth of loads, in the target's load latencies
    x_work: float  # for a byte of x's tile
    fp8_work: float = 0.0  # for a byte of an FP8 weight tile
    widening_work: float = 0.0  # more, if x is not FP8
    scale_work: float = 0.0  # more, for block scales at 32 rows
    product_work: float = 0.0  # for an element of the weight tile at 32 rows
    serial: float = 0.0  # how far a block's work holds up its next loads
    drain: float = 0.0  # how much of the work on the first queue is left until after the wait for earlier kernels
    x_fetch: float = 0.0  # the same, for fetching x
    crowding: float = 0.0  # for leaving the next kernel no room to start early
    thin: float = 0.0  # for tiles that are not full, and so read less before the wait
    per_block: float = 0.0


class Launch(NamedTuple):
    """What the main loops share."""

    stream: float = 0.793  # of the weight's time at peak bandwidth
    stream_again: float = 0.756  # the same, for each further tile of x's rows
    unit_loads: float = 0.424  # for a byte that the busiest compute unit loads
    overlap: float = 1.75  # the norm that joins the four limits: 1 adds them, and infinity takes the worst
    epilogue: float = 0.649  # for 512 results of a warp
    second_wave: float = 1.1
    lone_wave: float = 3.65  # for each further wave of blocks that fill their compute unit
    sum_launch: float = 1.39  # of split-K's second kernel, in load latencies
    sum_traffic: float = 7.5  # of the workspace's time at peak bandwidth
    without_pdl: float = 1.68
    x_behind_weights: float = 1.0  # without PDL, the staged loop's x waits behind a whole queue of static weights
    refill: float = 0.0556  # for a block whose share is longer than its queue
    not_static: float = 0.963
    static: float = 0.0568
    no_idle_units: float = 0.256  # on which the next kernel could start


class Packed(NamedTuple):
    """The kernel for packed weights. Up to `norm`, these are a warp's cycles for 128 values of K."""

    unpack: float = 58  # for 16 rows of the weight
    unpack_bit: float = 13  # more, for each bit of a value
    products: float = 47  # for those rows and 8 of x
    group_scales: float = 12  # more, for each group
    sums: float = 21  # for 8 rows of x
    norm: float = 101  # the same
    setup: float = 115  # cycles, once for a warp
    first_wait: float = 0.81  # in load latencies, like the next two
    step_wait: float = 0.92
    lone_start: float = 0.47  # a block that fills its compute unit cannot start while the one before it ends
    depth_gain: float = 0.76  # the power of the queue's depth by which waits shrink
    overlap: float = 3.0  # as in `Launch`
    start: float = 0.3  # microseconds


class Cublas(NamedTuple):
    start: float = 2.295  # in load latencies
    stream: float = 1.013  # of the weight's time at peak bandwidth
    per_row: float = 0.0018  # a share more of that, for each row of x
    long_k: float = 0.363  # microseconds for 1000 bytes of a weight's row, up to 8192


FITTED: dict[str, Any] = {
    "direct": Loop(1.0, 0.02, fp8_work=0.118, serial=0.529, drain=0.857, x_fetch=0.334, crowding=0.209, thin=0.737),
    "early": Loop(0.932, 0.02, fp8_work=0.575, x_fetch=0.264, crowding=0.237, thin=0.293),
    "staged": Loop(
        latency=1.12,
        x_work=0.074,
        widening_work=0.174,
        scale_work=0.194,
        serial=1.76,
        drain=0.571,
        x_fetch=0.0391,
        crowding=0.636,
        thin=1.08,
        per_block=0.184,
    ),
    # Widening and multiplying hardly overlap, so these tiles are bound by their work.
    "staged, widening": Loop(
        latency=1.6,
        x_work=0.106,
        widening_work=0.215,
        scale_work=0.0652,
        product_work=0.0514,
        serial=0.771,
        drain=0.021,
        x_fetch=0.0506,
        crowding=0.0719,
        thin=2.51,
    ),
    "launch": Launch(),
    "packed": Packed(),
    "cublas": Cublas(),
}


def _joined(limits: tuple[float, ...], power: float) -> float:
    return float(sum(limit**power for limit in limits) ** (1 / power))


def kernel_time(gpu: Gpu, p: Problem, choice: Choice) -> float:
    v, units = choice.variant.params, gpu.units
    staged = v["loop"] == "staged"
    widens = staged and p.dtype != p.weight and v["block_m"] > 8
    loop: Loop = FITTED["staged, widening" if widens else v["loop"].replace("sparse", "direct")]
    launch: Launch = FITTED["launch"]
    bandwidth = units * gpu.manifest.bandwidth
    n_tiles, m_tiles, splits = choice.grid(p)
    blocks, resident = n_tiles * m_tiles * splits, choice.variant.blocks_per_unit
    per_unit = ceil_div(blocks, units)  # on the busiest one
    waves = ceil_div(per_unit, resident)

    # Bytes of one weight row: a block's share, the queue, and the share with its padding.
    share, queue = choice.split_bytes(p), queue_bytes(choice.variant)
    grain = queue // v["depth"] if staged else queue
    padded = ceil_div(share, grain) * grain
    x_size = 1 if p.dtype == p.weight else 2 * p.k // p.k_bytes  # bytes of x, for one of the weight
    x_rows = min(p.m, v["block_m"]) * x_size
    per_byte = loop.fp8_work * (p.format is FP8) + loop.widening_work * (x_size // 2)
    per_sum = loop.scale_work * (v.get("scales") == "blocks") + loop.product_work
    per_byte += per_sum * v["block_m"] / 32 * max(1, x_size / 2)
    work = (per_byte * v["block_n"] + loop.x_work * v["block_m"] * x_size) * padded / _UNIT_BYTES

    # Four limits, of which the worst counts most: memory, the busiest unit's loads, its work, and latency.
    latency = max(1, share / queue) * loop.latency * gpu.manifest.latency
    limits = (
        p.n * p.k_bytes * (launch.stream + launch.stream_again * (m_tiles - 1)) / bandwidth,
        launch.unit_loads * per_unit * choice.block_rows * share / _UNIT_BYTES,
        per_unit * work,
        waves * (latency + work * loop.serial * (4 / v["warps"] if staged else 1)),
    )
    time = _joined(limits, launch.overlap)

    first_queue = min(1, queue / share)
    time += min(per_unit, resident) * first_queue * (loop.drain * work + loop.x_fetch * x_rows * share / _UNIT_BYTES)
    time += launch.epilogue * v["block_m"] * v["block_n"] / v["warps"] / 512
    time += loop.per_block * per_unit + launch.second_wave * (waves > 1)
    time += launch.lone_wave * (waves - 1) * (resident == 1)
    if splits > 1:
        time += launch.sum_launch * gpu.manifest.latency + launch.sum_traffic * choice.workspace_bytes(p) / bandwidth
    if not (gpu.manifest.pdl and forced.pdl):
        return time + launch.without_pdl + launch.x_behind_weights * staged * p.static_weight
    time += loop.thin * (1 - choice.block_rows / v["block_n"]) + launch.refill * (share > queue)
    if not p.static_weight:
        return time + launch.not_static
    # The next kernel starts early in the room that this one leaves, and best of all on idle units.
    room, idle = (min(max(places / blocks - 1, 0), 1) for places in (units * resident, units))
    return time + launch.static + loop.crowding * (1 - room) + launch.no_idle_units * (1 - idle * first_queue)


def packed_time(gpu: Gpu, p: Problem, variant: Variant) -> float:
    """On the busiest compute unit, whose instructions, waits for memory and bandwidth overlap in part."""
    c: Packed = FITTED["packed"]
    v, facts, halves = variant.params, gpu.manifest, 2 if p.gate else 1
    bits, tiles, latency = p.format.bits, v["block_n"] / 16, facts.latency
    blocks = sum(ceil_div(n * halves, v["block_n"]) for n in p.widths) * ceil_div(p.m, v["block_m"])
    per_unit, steps = ceil_div(blocks, gpu.units), ceil_div(p.k, 128 * v["warps"])
    for_8_rows = tiles * (c.products + c.group_scales * 128 / v["group"]) + c.sums + c.norm * v["norm"]
    cycles = tiles * (c.unpack + c.unpack_bit * bits) + v["block_m"] / 8 * for_8_rows
    work = per_unit * v["warps"] / SIMDS * (c.setup + steps * cycles) / CYCLES_A_MICROSECOND
    waves = ceil_div(per_unit, variant.blocks_per_unit)
    waits = waves * (c.first_wait + c.step_wait * steps / v["depth"] ** c.depth_gain) * latency
    stream = p.n * p.k * (bits + 0.25) / 8 / (facts.bandwidth * gpu.units)  # with a word for each 128 values
    starts = c.lone_start * latency * per_unit * (variant.blocks_per_unit == 1)
    return _joined((work, waits, stream), c.overlap) + starts + c.start


def _stream_time(gpu: Gpu, p: Problem) -> float:
    return p.n * p.k_bytes / (gpu.units * gpu.manifest.bandwidth)


def cublas_time(gpu: Gpu, p: Problem) -> float:
    c: Cublas = FITTED["cublas"]
    stream = c.stream * _stream_time(gpu, p) * (1 + c.per_row * p.m)
    return c.start * gpu.manifest.latency + stream + c.long_k * min(p.k_bytes, 8192) / 1000


def vendor_is_faster(gpu: Gpu, p: Problem, choice: Choice) -> bool:
    """Whether torch's GEMM might beat this choice. That is known for cuBLAS only; elsewhere the tuner finds out."""
    if gpu.manifest.vendor_gemm != "cublas":
        return False
    # Both estimates are off by some 10%. The less of a lead the kernels tend to have, the surer they must be.
    if not gpu.manifest.pdl:
        lead = 1.15 if p.m > 8 else 0.9
    elif p.k_bytes <= 1536 and p.n >= 16384 and p.m > 8:  # with fewer rows, cuBLAS would rule out speculation
        lead = 1.1  # many blocks that each do little
    elif p.m <= 32:
        lead = 0.95 if p.m > 8 else 0.9
    elif p.dtype != FP8.name:
        lead = 1.12
    else:  # cuBLAS pays for precise sums, and is ahead only on middling weights
        lead = 0.9 if not 2 < _stream_time(gpu, p) < 20 else 1.03 if p.static_weight else 0.98
    return cublas_time(gpu, p) < lead * kernel_time(gpu, p, choice)
