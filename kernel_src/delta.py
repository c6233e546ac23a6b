"""A gated delta-net's step: the convolution, the norms of q and k, the state's update, and the gated norm."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import abi
from .activation import LOG2_E, sigmoid, silu


@gluon.jit
def _pair(word: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    low, high = word.to(gl.uint16), (word >> 16).to(gl.uint16)
    return low.to(DTYPE, bitcast=True).to(gl.float32), high.to(DTYPE, bitcast=True).to(gl.float32)


@gluon.jit
def _load_four(words: gl.tensor, channel: gl.tensor, inside: gl.tensor) -> gl.tuple:
    """A channel's four taps, or its last four inputs, as two words."""
    return gl.load(words + 2 * channel, inside, 0), gl.load(words + 2 * channel + 1, inside, 0)


@gluon.jit
def _store_four(words: gl.tensor, channel: gl.tensor, four: gl.tuple, inside: gl.tensor) -> None:
    """No two warps may hold one channel."""
    gl.store(words + 2 * channel, four[0], inside)
    gl.store(words + 2 * channel + 1, four[1], inside)


@gluon.jit
def _convolve(newest: gl.tensor, inputs: gl.tuple, taps: gl.tuple, DTYPE: gl.constexpr, ARCH: gl.constexpr) -> gl.tuple:
    """The result, and the inputs with the newest shifted in."""
    inputs = (inputs[0] >> 16) | (inputs[1] << 16), (inputs[1] >> 16) | (newest.to(gl.uint32) << 16)
    x, w = _pair(inputs[0], DTYPE) + _pair(inputs[1], DTYPE), _pair(taps[0], DTYPE) + _pair(taps[1], DTYPE)
    return silu(x[0] * w[0] + x[1] * w[1] + x[2] * w[2] + x[3] * w[3], ARCH), inputs


@gluon.jit
def _load_token(sources: gl.tuple, row: gl.tensor, exists: gl.tensor) -> gl.tuple:
    """Each source is pointers into the first row, a stride and a mask."""
    values = ()
    for i in gl.static_range(len(sources)):
        values += (gl.load(sources[i][0] + row * sources[i][1], sources[i][2] & exists, 0),)
    return values


@gluon.jit
def _softplus(x: gl.tensor) -> gl.tensor:
    return gl.where(x > 20, x, gl.log2(1 + gl.exp2(x * LOG2_E)) * (1 / LOG2_E))


@gluon.jit
def gated_delta_step(
    qkv: abi.Pointer16,
    z: abi.Pointer16,
    a: abi.Pointer,
    b: abi.Pointer,
    conv_state: abi.Pointer16,
    state: abi.Pointer16,
    conv_weight: abi.Pointer16,
    a_log: abi.Pointer,
    dt_bias: abi.Pointer,
    norm_weight: abi.Pointer16,
    length: abi.Pointer,
    out: abi.Pointer16,
    qkv_stride: abi.Long8x,
    z_stride: abi.Long8x,
    a_stride: abi.Long,
    b_stride: abi.Long,
    tokens: abi.Int,
    group: abi.Int,
    key_dim: abi.Int16x,
    value_dim: abi.Int16x,
    eps: abi.Float,
    ARCH: gl.constexpr,
    DTYPE: gl.constexpr,
    STATE: gl.constexpr,
) -> None:
    """The grid is (key heads, sequences). A head's state, of up to STATE x STATE, stays in registers throughout.

    A sequence has `tokens` rows. If `length` is not null, only that many count, and the others give zeros.

    The `group` value heads of a key head share its q and k, and so their inputs' history. One block takes them in turn.
    Each warp holds whole columns of a state, so only the norms sum across warps.
    """
    ARCH.release_next_kernel()
    WARPS: gl.constexpr = gl.num_warps()
    ACROSS: gl.constexpr = STATE // (4 * WARPS)
    TILE: gl.constexpr = gl.BlockedLayout([16, 4], [ARCH.warp_size // ACROSS, ACROSS], [1, WARPS], [1, 0])
    Q_AND_K: gl.constexpr = gl.BlockedLayout([1, 1], [ARCH.warp_size // 2, 2], [WARPS, 1], [0, 1])
    gl.static_assert(WARPS * ARCH.warp_size == 2 * STATE)
    POINTER: gl.constexpr = gl.pointer_type(DTYPE)
    key_head, key_heads, sequence = gl.program_id(0), gl.num_programs(0), gl.program_id(1).to(gl.int64)
    heads, first_value, size = key_heads * group, 2 * key_heads * key_dim, key_dim * value_dim
    state = state.to(gl.pointer_type(gl.float32)) + (sequence * heads + key_head * group) * size
    history = conv_state.to(gl.pointer_type(gl.uint32)) + sequence * 2 * (first_value + heads * value_dim)
    x, taps = qkv.to(gl.pointer_type(gl.uint16)), conv_weight.to(gl.pointer_type(gl.uint32))
    ARCH.prefetch_rows(state, qkv_stride, 1, 4 * group * size)
    for part in gl.static_range(3):  # q, k and v
        width = group * value_dim if part == 2 else key_dim
        first = part * key_heads * key_dim + key_head * width
        ARCH.prefetch_rows(history + 2 * first, qkv_stride, 1, 8 * width)
        ARCH.prefetch_rows(taps + 2 * first, qkv_stride, 1, 8 * width)
    ARCH.wait_for_earlier_kernels()

    count = gl.load(length.to(gl.pointer_type(gl.int64)), length.to(gl.int64) != 0, tokens)
    element = gl.arange(0, STATE, gl.SliceLayout(1, Q_AND_K))[:, None]
    is_key = gl.arange(0, 2, gl.SliceLayout(0, Q_AND_K))[None, :]
    qk_channel, qk_used = (is_key * key_heads + key_head) * key_dim + element, element < key_dim
    first_qk_inputs, qk_taps = _load_four(history, qk_channel, qk_used), _load_four(taps, qk_channel, qk_used)
    row, column = gl.arange(0, STATE, gl.SliceLayout(1, TILE))[:, None], gl.arange(0, STATE, gl.SliceLayout(0, TILE))
    used = column < value_dim
    cells, inside = row * value_dim + column[None, :], (row < key_dim) & used[None, :]
    gain, qk_inputs = gl.load(norm_weight.to(POINTER) + column, used, 0.0), first_qk_inputs
    for head in range(key_head * group, (key_head + 1) * group):
        ARCH.keep_rolled()
        own = head * value_dim + column
        sources = (
            (x + qk_channel, qkv_stride, qk_used),
            (x + first_value + own, qkv_stride, used),
            (z.to(POINTER) + own, z_stride, used),
            (a.to(POINTER) + head, a_stride, True),
            (b.to(POINTER) + head, b_stride, True),
        )
        coming, qk_inputs = _load_token(sources, sequence * tokens, True), first_qk_inputs
        v_inputs = _load_four(history, first_value + own, used)
        log_rate, bias = gl.load(a_log.to(POINTER) + head), gl.load(dt_bias.to(POINTER) + head)
        memory = gl.load(state + cells, inside, 0.0)
        for token in range(tokens):
            ARCH.keep_rolled()
            raw_qk, raw_v, gate, raw_time, beta = coming
            coming = _load_token(sources, sequence * tokens + token + 1, token + 1 < tokens)
            v_taps = _load_four(taps, first_value + own, used)  # anew, since Ampere has no registers to keep them
            y = gl.zeros_like(column).to(gl.float32)
            if token < count:
                qk, qk_inputs = _convolve(raw_qk, qk_inputs, qk_taps, DTYPE, ARCH)
                qk *= gl.rsqrt(gl.sum(qk * qk, 0) + 1e-6)[None, :]
                q = gl.sum(gl.where(is_key == 0, qk, 0.0), 1) * gl.rsqrt(key_dim.to(gl.float32))
                q = gl.convert_layout(q, gl.SliceLayout(1, TILE))[:, None]
                k = gl.convert_layout(gl.sum(gl.where(is_key == 1, qk, 0.0), 1), gl.SliceLayout(1, TILE))[:, None]
                v, v_inputs = _convolve(raw_v, v_inputs, v_taps, DTYPE, ARCH)
                time = _softplus(raw_time.to(gl.float32) + bias.to(gl.float32))
                memory *= gl.exp2(-gl.exp2(log_rate.to(gl.float32) * LOG2_E) * time * LOG2_E)
                surprise = (v - gl.sum(memory * k, 0)) * sigmoid(beta.to(gl.float32), ARCH)
                memory = gl.fma(k, surprise[None, :], memory)
                y = gl.sum(memory * q, 0)
                y *= (
                    gl.rsqrt(gl.sum(y * y, 0) / value_dim + eps) * gain.to(gl.float32) * silu(gate.to(gl.float32), ARCH)
                )
            gl.store(out.to(POINTER) + (sequence * tokens + token) * heads * value_dim + own, y.to(DTYPE), used)
        gl.store(state + cells, memory, inside)
        _store_four(history, first_value + own, v_inputs, used)
        state += size
    _store_four(history, qk_channel, qk_inputs, qk_used)
