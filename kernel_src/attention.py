"""Attention for a few new tokens of each sequence: q and k norm, RoPE, the append, and the softmax over the cache.

Each warp takes its own slots of the cache and keeps its own softmax, so the loop has no barrier. Keys and values go
from memory straight into the matrix instruction's registers, and the query heads of a group are its columns. A head
that is too wide for one warp's registers goes to a team of warps, which add up their parts of each score.

The order of the sums depends only on how many slots a sequence sees, so a cache's spare room never changes a bit.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import abi
from .activation import LOG2_E, sigmoid
from .layouts import axis, halve, operand
from .rope import load_angles, load_head, norm_factor, partner_of, rotate, signed_angles

LOWEST = gl.constexpr(-1e30)  # in place of minus infinity, which would give NaN where nothing is visible yet


@gluon.jit
def _slots(SLOTS: gl.constexpr, PARTS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return axis(gl.num_warps(), 0, LAYOUT) // PARTS * SLOTS + axis(SLOTS, 1, LAYOUT)


@gluon.jit
def _by_team(x: gl.tensor, PARTS: gl.constexpr) -> gl.tensor:
    """With its first axis, the warp, as two: the team, and the part of a head."""
    return x.reshape(x.shape[0] // PARTS, PARTS, x.shape[1], x.shape[2])


@gluon.jit
def _spread(x: gl.tensor, like: gl.tensor, AXIS: gl.constexpr, PARTS: gl.constexpr) -> gl.tensor:
    """x lacks one of those two axes. It is repeated along that one, and gets the form of `like`."""
    full = _by_team(like, PARTS)
    x = gl.convert_layout(x, gl.SliceLayout(AXIS, full.type.layout)).expand_dims(AXIS).broadcast_to(full.shape)
    return gl.convert_layout(x.reshape(like.shape), like.type.layout, assert_trivial=True)


@gluon.jit
def _load_step(
    cache: gl.tensor,
    stride: gl.tensor,
    count: gl.tensor,
    head_dim: gl.tensor,
    SLOTS: gl.constexpr,
    WIDTH: gl.constexpr,
    PARTS: gl.constexpr,
    LAYOUT: gl.constexpr,
    ARCH: gl.constexpr,
) -> gl.tensor:
    """The block's slots from `cache` on, as words; zeros past the first `count`, and past the head's width."""
    WORDS: gl.constexpr = WIDTH // PARTS // 2
    slot, word = _slots(SLOTS, PARTS, LAYOUT), axis(gl.num_warps(), 0, LAYOUT) % PARTS * WORDS + axis(WORDS, 2, LAYOUT)
    words, row = cache.to(gl.pointer_type(gl.uint32)), slot * (stride >> 1)
    inside = (slot < count) & (word < head_dim >> 1)
    return ARCH.load_cache(words, row, word, inside)


@gluon.jit
def _capped(scores: gl.tensor, cap: gl.tensor, CAPS: gl.constexpr, ARCH: gl.constexpr) -> gl.tensor:
    """cap * tanh(scores / cap), unless `cap` is 0."""
    if CAPS:
        scores = gl.where(cap != 0, 2 * cap * sigmoid(scores * (2 / cap), ARCH) - cap, scores)
    return scores


@gluon.jit
def decode_attention(
    q: abi.Pointer16,
    k: abi.Pointer16,
    v: abi.Pointer16,
    key_cache: abi.Pointer16,
    value_cache: abi.Pointer16,
    cos: abi.Pointer16,
    sin: abi.Pointer16,
    position: abi.Pointer,
    mask: abi.Pointer,
    q_norm: abi.Pointer16,
    k_norm: abi.Pointer16,
    gate: abi.Pointer16,
    sinks: abi.Pointer,
    out: abi.Pointer16,
    q_stride: abi.Long8x,
    k_stride: abi.Long8x,
    v_stride: abi.Long8x,
    cos_stride: abi.Long8x,
    sin_stride: abi.Long8x,
    angle_stride: abi.Long8x,
    position_stride: abi.Long,
    mask_stride: abi.Long,
    batch_stride: abi.Long8x,
    head_stride: abi.Long8x,
    slot_stride: abi.Int8x,
    q_head_stride: abi.Int8x,
    tokens: abi.Int,
    appends: abi.Int,
    heads: abi.Int,
    group: abi.Int,
    head_dim: abi.Int16x,
    rotary_pairs: abi.Int8x,
    capacity: abi.Int,
    window: abi.Int,
    unsplit_slots: abi.Int,
    prefetch: abi.Int,
    v_norm: abi.Int,
    eps: abi.Float,
    offset: abi.Float,
    scale: abi.Float,
    soft_cap: abi.Float,
    ARCH: gl.constexpr,
    DTYPE: gl.constexpr,
    HEADS: gl.constexpr,
    WIDTH: gl.constexpr,
    SLOTS: gl.constexpr,
    CAPS: gl.constexpr = False,
    PARTS: gl.constexpr = 1,
) -> None:
    """The grid is (splits, cache heads x tiles of HEADS query heads, rows), with `tokens` rows to a sequence.

    A team of PARTS warps takes SLOTS slots a step.

    With `appends`, a sequence's new keys and values go to the slots from `position` on, the last ones if that is null.
    No row reads its own slot: the first split adds the new token from its registers. It does read those of the rows
    before it, which an earlier launch must have filled. A position outside the cache writes nothing, and gives NaN.
    `cos_stride` and `sin_stride` lead to the next sequence, and `angle_stride` to the next token.
    `scale` and `soft_cap` include log2(e), and only a variant with CAPS heeds the cap. `rotary_pairs` is half of RoPE's
    `rotary_dim`. `capacity` is the KV cache's slots. `gate` has q's strides.

    The earlier slots are cut into steps, from the window's first slot on, and the splits take the steps in turn. If
    there are at most `unsplit_slots` of them, the first split takes all. With several splits `out` is fp32, for
    `merge_attention`: the results (rows, heads, splits, head_dim), and then the log2 of their weights.
    """
    ARCH.release_next_kernel()
    WARPS: gl.constexpr = gl.num_warps()
    TEAMS: gl.constexpr = WARPS // PARTS
    PART: gl.constexpr = WIDTH // PARTS
    STEP: gl.constexpr = TEAMS * SLOTS
    AHEAD: gl.constexpr = PART <= 128  # whether the registers can hold the next step's loads during this one
    SCORES: gl.constexpr = ARCH.scores_layout(WARPS)
    KEYS: gl.constexpr = gl.DotOperandLayout(0, SCORES, ARCH.k_width)
    VALUES: gl.constexpr = ARCH.values_layout(WARPS, SLOTS, PART // 2)
    LANES: gl.constexpr = ARCH.warp_size * WARPS // HEADS
    SUM: gl.constexpr = gl.BlockedLayout(
        [TEAMS, 1, WIDTH // LANES], [1, HEADS // WARPS, LANES], [1, WARPS, 1], [2, 1, 0]
    )
    ROWS: gl.constexpr = gl.SliceLayout(0, SUM)
    split, splits, row = gl.program_id(0), gl.num_programs(0), gl.program_id(2)
    sequence, token = row // tokens, row % tokens
    tiles = gl.cdiv(group, HEADS)
    cache_head = gl.program_id(1) // tiles
    in_group = gl.program_id(1) % tiles * HEADS + gl.arange(0, HEADS, gl.SliceLayout(1, ROWS))
    head = cache_head * group + in_group
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, ROWS))[None, :]
    partner = partner_of(column, rotary_pairs)
    inside = (in_group < group)[:, None] & (column < head_dim)
    POINTER: gl.constexpr = gl.pointer_type(DTYPE)
    key_cache = key_cache.to(POINTER) + sequence * batch_stride + cache_head * head_stride
    value_cache = value_cache.to(POINTER) + sequence * batch_stride + cache_head * head_stride
    begin = split * STEP
    if ARCH.pdl:  # `position` cannot be read yet, but unless the window has slid, this is the split's first step
        size = 2 * head_dim * gl.minimum(prefetch, capacity - begin)
        ARCH.prefetch_rows(key_cache + begin.to(gl.int64) * slot_stride, head_stride, 1, size)
        ARCH.prefetch_rows(value_cache + begin.to(gl.int64) * slot_stride, head_stride, 1, size)
        ARCH.prefetch_rows(q_norm, head_stride, 1, 2 * head_dim * (q_norm.to(gl.int64) != 0))
        ARCH.prefetch_rows(k_norm, head_stride, 1, 2 * head_dim * (k_norm.to(gl.int64) != 0))
    ARCH.wait_for_earlier_kernels()

    position = position.to(gl.pointer_type(gl.int64))
    newest = gl.load(position + sequence * position_stride, position.to(gl.int64) != 0, capacity - tokens) + token
    q = q.to(POINTER) + row * q_stride + head[:, None] * q_head_stride
    raw_q = load_head(q, q_norm, column, partner, inside)
    own_column = cache_head * head_dim + gl.zeros_like(head)[:, None]
    raw_k = load_head(k.to(POINTER) + row * k_stride + own_column, k_norm, column, partner, inside)
    new_value = gl.load(v.to(POINTER) + row * v_stride + own_column + column, inside, 0.0)
    cos, sin = cos.to(POINTER) + sequence * cos_stride, sin.to(POINTER) + sequence * sin_stride
    angles = load_angles(cos + token * angle_stride, sin + token * angle_stride, column, rotary_pairs)

    fits = (newest >= 0) & (newest < capacity)
    newest = gl.where(fits, newest, 0).to(gl.int32)
    earlier = gl.minimum(newest, window - 1)
    is_split = earlier > unsplit_slots
    hop = gl.where(is_split, splits, 1) * STEP
    begin += newest - earlier
    # An idle split does not return here: ptxas would put loads behind that branch, to wait for `position`.
    end = gl.where(is_split | (split == 0), newest, 0)
    at = begin.to(gl.int64) * slot_stride
    slot = _slots(SLOTS, PARTS, SCORES)
    masked = mask.to(gl.int64) != 0
    mask += sequence * mask_stride + slot
    if AHEAD:
        keys = _load_step(key_cache + at, slot_stride, end - begin, head_dim, SLOTS, WIDTH, PARTS, KEYS, ARCH)
    shown = gl.load(mask + begin, (slot < end - begin) & masked, 1)
    if AHEAD:
        values = _load_step(value_cache + at, slot_stride, end - begin, head_dim, SLOTS, WIDTH, PARTS, VALUES, ARCH)

    cos, sin = signed_angles(angles, column, rotary_pairs)
    query = rotate(raw_q, q_norm, cos, sin, head_dim, eps, offset)
    new_key = rotate(raw_k, k_norm, cos, sin, head_dim, eps, offset)
    new_score = _capped(gl.sum(query.to(gl.float32) * new_key.to(gl.float32), 1) * scale, soft_cap, CAPS, ARCH)
    new_score = gl.where(split == 0, new_score, LOWEST)
    if v_norm != 0:
        wide = new_value.to(gl.float32)
        new_value = (wide * norm_factor(wide, head_dim, eps)[:, None]).to(DTYPE)
    appended = newest.to(gl.int64) * slot_stride + column + gl.zeros_like(head)[:, None]
    stores = inside & (in_group == 0)[:, None] & (split == 0) & fits & (appends != 0)
    gl.store(key_cache + appended, new_key, stores)
    gl.store(value_cache + appended, new_value, stores)
    queries = gl.zeros([WARPS, PART, HEADS], DTYPE, gl.DotOperandLayout(1, SCORES, 2 * ARCH.k_width))
    queries = _spread(query.reshape(HEADS, PARTS, PART).permute(1, 2, 0), queries, 0, PARTS)

    # A thread loads 8 neighbours of a value, and the instruction wants neighbours in neighbouring lanes. So its rows
    # are the value's elements in another order, which is undone at the end.
    ACROSS: gl.constexpr = ARCH.value_lanes
    RUNS: gl.constexpr = PART // (8 * ACROSS)
    K_WIDTH: gl.constexpr = ARCH.least_k_width
    top = gl.full([WARPS, HEADS], LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
    totals = gl.zeros([WARPS, SLOTS, HEADS], gl.float32, SCORES)
    acc = gl.zeros([WARPS, PART, HEADS], gl.float32, SCORES)
    for first in range(begin, end, hop):
        ARCH.keep_rolled()
        if not AHEAD:
            keys = _load_step(key_cache + at, slot_stride, end - first, head_dim, SLOTS, WIDTH, PARTS, KEYS, ARCH)
            values = _load_step(value_cache + at, slot_stride, end - first, head_dim, SLOTS, WIDTH, PARTS, VALUES, ARCH)
        scores = ARCH.mma(operand(keys, DTYPE, SCORES), queries, gl.zeros_like(totals))
        if PARTS > 1:
            scores = _spread(gl.sum(_by_team(scores, PARTS), 1), scores, 1, PARTS)
        scores = _capped(scores * scale, soft_cap, CAPS, ARCH)
        scores = gl.where((slot < end - first) & (shown != 0), scores, float("-inf"))
        at += hop.to(gl.int64) * slot_stride
        left = end - first - hop
        if AHEAD:
            keys = _load_step(key_cache + at, slot_stride, left, head_dim, SLOTS, WIDTH, PARTS, KEYS, ARCH)
        shown = gl.load(mask + first + hop, (slot < left) & masked, 1)
        new_top = gl.maximum(top, gl.max(scores, 1))
        decay, weights = gl.exp2(top - new_top)[:, None, :], gl.exp2(scores - new_top[:, None, :]).to(DTYPE)
        top, totals = new_top, totals * decay + weights.to(gl.float32)
        rows = halve(values, gl.uint16, 0).reshape(WARPS, SLOTS, RUNS, ACROSS, 8).permute(0, 2, 4, 3, 1)
        rows = gl.convert_layout(rows.reshape(WARPS, PART, SLOTS), gl.DotOperandLayout(0, SCORES, K_WIDTH), True)
        weights = gl.convert_layout(weights, gl.DotOperandLayout(1, SCORES, K_WIDTH))
        acc = ARCH.mma(rows.to(DTYPE, bitcast=True), weights, acc * decay)
        if AHEAD:
            values = _load_step(value_cache + at, slot_stride, left, head_dim, SLOTS, WIDTH, PARTS, VALUES, ARCH)

    gated, has_sinks = gate.to(gl.int64) != 0, sinks.to(gl.int64) != 0
    gates = gl.load(gate.to(POINTER) + row * q_stride + head[:, None] * q_head_stride + column, inside & gated)
    sink = gl.load(sinks.to(POINTER) + head, (in_group < group) & (split == 0) & has_sinks, float("-inf"))
    pairs = gl.max(_by_team(gl.join(top, gl.sum(totals, 1)), PARTS), 1)  # a team's warps have the same
    tops, sums = gl.split(gl.convert_layout(pairs, _pairs_layout(SUM)))
    tops, sums = (
        gl.convert_layout(tops, gl.SliceLayout(2, SUM), True),
        gl.convert_layout(sums, gl.SliceLayout(2, SUM), True),
    )
    acc = acc.reshape(TEAMS, PARTS * RUNS, 8, ACROSS, HEADS).permute(0, 4, 1, 3, 2).reshape(TEAMS, HEADS, WIDTH)
    acc = gl.convert_layout(acc, SUM)
    OF_WARPS: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, SUM))
    sink = sink.to(gl.float32) * LOG2_E
    peak = gl.maximum(gl.max(tops, 0), gl.convert_layout(gl.maximum(new_score, sink), OF_WARPS, True))
    shares = gl.exp2(tops - peak[None, :])
    total = gl.convert_layout(gl.sum(sums * shares, 0), new_score.type.layout, True)
    peak = gl.convert_layout(peak, new_score.type.layout, True)
    new_share = gl.where(split == 0, gl.exp2(new_score - peak), 0.0)
    total += new_share + gl.exp2(sink - peak)
    factor = gl.where(fits, 1.0 / total, float("nan"))
    result = (gl.sum(acc * shares[:, :, None], 0) + new_share[:, None] * new_value.to(gl.float32)) * factor[:, None]
    if gated:
        result *= sigmoid(gates.to(gl.float32), ARCH)
    # An idle split gives +0, which the merge adds. No result is -0, so that sum keeps every bit of a lone split's.
    result = gl.where((result == 0) | (total == 0)[:, None], 0.0, result)
    index = (row * heads + head) * splits + split
    if splits == 1:
        gl.store(out.to(POINTER) + index[:, None] * head_dim + column, result.to(DTYPE), inside)
    else:
        partials = out.to(gl.pointer_type(gl.float32))
        gl.store(partials + index[:, None] * head_dim + column, result, inside)
        logs = partials + gl.num_programs(2) * heads * splits * head_dim
        gl.store(logs + index, peak + gl.log2(total), in_group < group)


@gluon.constexpr_function
def _pairs_layout(layout: gl.BlockedLayout) -> gl.BlockedLayout:
    """`layout` with only a pair along its last axis, which every thread along that axis holds."""
    return gl.BlockedLayout(
        [*layout.size_per_thread[:2], 2], layout.threads_per_warp, layout.warps_per_cta, layout.order
    )


@gluon.jit
def merge_attention(
    partials: abi.Pointer16,
    out: abi.Pointer16,
    splits: abi.Int,
    head_dim: abi.Int16x,
    ARCH: gl.constexpr,
    DTYPE: gl.constexpr,
    SPLITS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    """The weighted mean of `decode_attention`'s splits, on a grid of (rows x heads, runs of WIDTH columns).

    An idle split has no weight, and the sum has one order for any number of splits, so idle ones change no bit.
    """
    ARCH.release_next_kernel()
    ACROSS: gl.constexpr = WIDTH // 32
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 4], [ARCH.warp_size // 8, 8], [gl.num_warps() // ACROSS, ACROSS], [1, 0]
    )
    split = gl.arange(0, SPLITS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.program_id(1) * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    index = gl.program_id(0) * splits + split
    partials = partials.to(gl.pointer_type(gl.float32))
    ARCH.wait_for_earlier_kernels()
    logs = gl.load(partials + gl.num_programs(0) * splits * head_dim + index, split < splits, float("-inf"))
    results = gl.load(
        partials + index * head_dim + column[None, :], (split < splits) & (column < head_dim)[None, :], 0.0
    )
    weights = gl.exp2(logs - gl.max(logs, 0)[None, :])
    mean = gl.sum(results * weights, 0) / gl.sum(weights, 0)
    gl.store(out.to(gl.pointer_type(DTYPE)) + gl.program_id(0) * head_dim + column, mean.to(DTYPE), column < head_dim)
