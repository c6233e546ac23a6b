"""Top-k, top-p and min-p for one row, in one block, without a sort.

Tokens rank by score, and then by number. Each filter keeps the tokens down to some rank. So if a filter drops the
race's winner, the new winner ranks before it, and the race is run again among those tokens alone. For top-p that
happens ln(1 / p) times on average, and its edge is never computed.

The vocabulary is cut into chunks. A pass reads only the listed chunks, whose greatest score, or peak, is high enough
to matter. It takes TILE of them at a time.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .entries import NO_ENTRY, entry_of, token_of

LOWEST = gl.constexpr(-3.4028234663852886e38)  # the least finite score


class ScoredRow(NamedTuple):
    scores: gl.tensor  # a pointer, as are the next two
    noise: gl.tensor
    listed: gl.tensor
    peaks: gl.tensor  # of all chunks
    top: gl.tensor  # the greatest score


@gluon.jit
def weight_of(score: gl.tensor, top: gl.tensor) -> gl.tensor:
    """exp(score - top). On NVIDIA, this form spends no instructions on subnormal results."""
    return gl.exp2((score - top) * 1.4426950408889634)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def running_sum(x: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.associative_scan(x, AXIS, _add)


@gluon.jit
def _list_chunks(row: ScoredRow, floor: gl.tensor) -> gl.tensor:
    """List the chunks that have a score of at least `floor`, and return how many they are."""
    wanted = (row.peaks >= floor).to(gl.int32)
    place = running_sum(wanted, 0) - 1
    gl.store(row.listed + place, gl.arange(0, wanted.shape[0], wanted.type.layout), wanted != 0)
    count = gl.sum(wanted, 0)
    gl.barrier()
    return count


@gluon.jit
def _read(
    row: ScoredRow, first: gl.tensor, count: gl.tensor, CHUNK: gl.constexpr, TILE: gl.constexpr, ARCH: gl.constexpr
) -> gl.tuple:
    """The scores and tokens of TILE listed chunks. Scores beyond the list are -inf."""
    LANES: gl.constexpr = CHUNK // 4
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [ARCH.warp_size // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    place = first + gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))
    chunk = gl.load(row.listed + place, place < count, 0)
    token = chunk[:, None] * CHUNK + gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))[None, :]
    at = gl.multiple_of(row.scores + token, [4, 16])
    return gl.load(at, (place < count)[:, None], -float("inf")), token


@gluon.jit
def _join_splits(
    count_a: gl.tensor, over_a: gl.tensor, under_a: gl.tensor, count_b: gl.tensor, over_b: gl.tensor, under_b: gl.tensor
) -> gl.tuple:
    return count_a + count_b, gl.minimum(over_a, over_b), gl.maximum(under_a, under_b)


@gluon.jit
def _split(values: gl.tensor, pivot: gl.tensor) -> gl.tuple:
    """How many values reach the pivot, the least of those, and the greatest of the others."""
    values = gl.ravel(values)
    reaches = values >= pivot
    sides = reaches.to(gl.int32), gl.where(reaches, values, float("inf")), gl.where(reaches, -float("inf"), values)
    return gl.reduce(sides, 0, _join_splits)


@gluon.jit
def _bisect(
    row: ScoredRow,
    held: gl.tensor,
    count: gl.tensor,
    low: gl.tensor,
    least: gl.tensor,
    most: gl.tensor,
    CHUNK: gl.constexpr,
    TILE: gl.constexpr,
    ARCH: gl.constexpr,
) -> gl.tensor:
    """A floor that between `least` and `most` values reach, or more if they tie. It is `low` if too few reach that.

    The values are `held`, and the scores of the `count` listed chunks from the second tile on. Each step moves a bound
    on to a value, so the number of steps depends on how many values lie between the bounds, and not on their bits.
    """
    high = row.top
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = gl.where((low < pivot) & (pivot < high), pivot, high)
        reached, over, under = _split(held, pivot)
        for first in range(TILE, count, TILE):
            more = _split(_read(row, first, count, CHUNK, TILE, ARCH)[0], pivot)
            reached, over, under = _join_splits(reached, over, under, more[0], more[1], more[2])
        low = gl.where(reached >= least, over, low)
        high = gl.where(reached > most, high, under)
    return low


@gluon.jit
def _ranks_before(score: gl.tensor, token: gl.tensor, edge: gl.tensor, edge_token: gl.tensor) -> gl.tensor:
    """Of equal scores, the higher token ranks first, as it does in transformers' ascending sort."""
    return (score > edge) | ((score == edge) & (token > edge_token))


@gluon.jit
def _mass_before(
    row: ScoredRow,
    count: gl.tensor,
    edge: gl.tensor,
    edge_token: gl.tensor,
    CHUNK: gl.constexpr,
    TILE: gl.constexpr,
    ARCH: gl.constexpr,
) -> gl.tensor:
    score, token = _read(row, 0, count, CHUNK, TILE, ARCH)
    mass = gl.where(_ranks_before(score, token, edge, edge_token), weight_of(score, row.top), 0.0)
    for first in range(TILE, count, TILE):
        score, token = _read(row, first, count, CHUNK, TILE, ARCH)
        mass += gl.where(_ranks_before(score, token, edge, edge_token), weight_of(score, row.top), 0.0)
    return gl.sum(gl.ravel(mass), 0)


@gluon.jit
def _winner_before(
    row: ScoredRow,
    count: gl.tensor,
    edge: gl.tensor,
    edge_token: gl.tensor,
    CHUNK: gl.constexpr,
    TILE: gl.constexpr,
    ARCH: gl.constexpr,
) -> gl.tensor:
    best = gl.to_tensor(NO_ENTRY)
    for first in range(0, count, TILE):
        score, token = _read(row, first, count, CHUNK, TILE, ARCH)
        runs = _ranks_before(score, token, edge, edge_token)
        speed = weight_of(score, row.top) * ARCH.reciprocal(gl.load(row.noise + token, runs, 1.0))
        best = gl.maximum(best, gl.max(gl.ravel(gl.where(runs, entry_of(speed, token), NO_ENTRY)), 0))
    return token_of(best)


@gluon.jit
def filtered_winner(
    row: ScoredRow,
    token: gl.tensor,
    total: gl.tensor,
    top_k: gl.tensor,
    top_p: gl.tensor,
    min_p: gl.tensor,
    CHUNK: gl.constexpr,
    TILE: gl.constexpr,
    ARCH: gl.constexpr,
) -> gl.tensor:
    """The winner among the tokens that the filters keep. `token` won among all, whose mass is `total`."""
    edge, count, least = gl.load(row.scores + token), gl.to_tensor(0), gl.to_tensor(LOWEST).to(gl.float32)
    floor = least
    if min_p > 0:
        floor = row.top + gl.minimum(gl.log(min_p), 0.0)
    if top_k > 0:
        # If k peaks reach a score, then so do k tokens. Any such score will do that leaves no more tiles to read.
        least = _bisect(row, row.peaks, count, least, top_k, gl.cdiv(top_k, TILE) * TILE, CHUNK, TILE, ARCH)
    else:
        least = gl.maximum(edge, floor)
    if (top_k > 0) | (top_p < 1) | (edge < floor):
        count = _list_chunks(row, least)
    if top_k > 0:
        kth = _bisect(row, _read(row, 0, count, CHUNK, TILE, ARCH)[0], count, least, top_k, top_k, CHUNK, TILE, ARCH)
        floor = gl.maximum(floor, kth)
        if top_p < 1:
            total = _mass_before(row, count, kth, -1, CHUNK, TILE, ARCH)

    # The edge is the winner so far, or else the floor, before which rank all the tokens that reach it.
    in_doubt = (edge < floor) | (top_p < 1)
    token, edge = gl.where(edge < floor, -1, token), gl.maximum(edge, floor)
    while in_doubt:
        if token >= 0:
            before = _mass_before(row, count, edge, token, CHUNK, TILE, ARCH)
            in_doubt = (before > 0) & (before >= top_p * total)
        if in_doubt:
            token = _winner_before(row, count, edge, token, CHUNK, TILE, ARCH)
            edge, in_doubt = gl.load(row.scores + token), top_p < 1
    return token
