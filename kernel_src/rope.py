"""The norm over each head of q or k, and RoPE: the parts for `decode_attention`, and a kernel for a prompt's tokens."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import abi


@gluon.jit
def partner_of(column: gl.tensor, pairs: gl.tensor) -> gl.tensor:
    """The column that each rotates with. `pairs` is half of RoPE's `rotary_dim`."""
    partner = column + gl.where(column < pairs, pairs, gl.where(column < 2 * pairs, -pairs, 0))
    return gl.multiple_of(gl.max_contiguous(partner, [1, 8]), [1, 8])  # for 16-byte loads


@gluon.jit
def load_angles(cos: gl.tensor, sin: gl.tensor, column: gl.tensor, pairs: gl.tensor) -> gl.tuple:
    return gl.load(cos + column, column < 2 * pairs, 1.0), gl.load(sin + column, column < 2 * pairs, 0.0)


@gluon.jit
def signed_angles(angles: gl.tuple, column: gl.tensor, pairs: gl.tensor) -> gl.tuple:
    """As `rotate` takes them."""
    return angles[0].to(gl.float32), angles[1].to(gl.float32) * gl.where(column < pairs, -1.0, 1.0)


@gluon.jit
def load_head(
    x: gl.tensor, norm_weight: gl.tensor, column: gl.tensor, partner: gl.tensor, inside: gl.tensor
) -> gl.tuple:
    """Each element, the one that RoPE pairs it with, and the norm's weights for both, which are 1 without a norm."""
    norm_weights = norm_weight.to(x.dtype.scalar) + gl.zeros_like(inside).to(gl.int32)
    normed = inside & (norm_weight.to(gl.int64) != 0)
    return (
        gl.load(x + column, inside, 0.0),
        gl.load(x + partner, inside, 0.0),
        gl.load(norm_weights + column, normed, 1.0),
        gl.load(norm_weights + partner, normed, 1.0),
    )


@gluon.jit
def norm_factor(x: gl.tensor, head_dim: gl.tensor, eps: gl.tensor) -> gl.tensor:
    return gl.rsqrt(gl.sum(x * x, 1) / head_dim + eps)


@gluon.jit
def rotate(
    head: gl.tuple,
    norm_weight: gl.tensor,
    cos: gl.tensor,
    sin: gl.tensor,
    head_dim: gl.tensor,
    eps: gl.tensor,
    offset: gl.tensor,
) -> gl.tensor:
    own, other, normed = head[0].to(gl.float32), head[1].to(gl.float32), norm_weight.to(gl.int64) != 0
    factor = gl.where(normed, norm_factor(own, head_dim, eps), 1.0)[:, None]
    offset = gl.where(normed, offset, 0.0)
    own, other = own * (head[2].to(gl.float32) + offset), other * (head[3].to(gl.float32) + offset)
    return ((own * cos + other * sin) * factor).to(head[0].dtype)


@gluon.jit
def rotate_heads(
    x: abi.Pointer16,
    cos: abi.Pointer16,
    sin: abi.Pointer16,
    norm_weight: abi.Pointer16,
    out: abi.Pointer16,
    x_stride: abi.Long8x,
    head_stride: abi.Long8x,
    rows: abi.Int,
    heads: abi.Int,
    angle_rows: abi.Int,
    head_dim: abi.Int16x,
    rotary_pairs: abi.Int8x,
    eps: abi.Float,
    offset: abi.Float,
    ARCH: gl.constexpr,
    DTYPE: gl.constexpr,
    HEADS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    """x is (rows, heads, head_dim), and a block takes HEADS heads. The angles are dense, and repeat down the rows."""
    ARCH.release_next_kernel()
    POINTER: gl.constexpr = gl.pointer_type(DTYPE)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [ARCH.warp_size // 16, 16], [gl.num_warps(), 1], [1, 0])
    index = gl.program_id(0) * HEADS + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    row = index // heads
    inside, first_angle = (row < rows) & (column < head_dim), (row % angle_rows).to(gl.int64) * (2 * rotary_pairs)
    x = x.to(POINTER) + row * x_stride + index % heads * head_stride
    ARCH.wait_for_earlier_kernels()
    head = load_head(x, norm_weight, column, partner_of(column, rotary_pairs), inside)
    angles = load_angles(cos.to(POINTER) + first_angle, sin.to(POINTER) + first_angle, column, rotary_pairs)
    result = rotate(head, norm_weight, *signed_angles(angles, column, rotary_pairs), head_dim, eps, offset)
    gl.store(out.to(POINTER) + index.to(gl.int64) * head_dim + column, result, inside)
