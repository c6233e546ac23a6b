"""A gated delta-net's step, for the new tokens of each sequence."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ..runtime import devices, layout
from ..runtime.checks import check_eps, check_matches, check_rows, check_shape, check_tensor, check_writable
from ..runtime.launch import MOST_BLOCKS, launcher
from ..runtime.manifest import Variant
from ..runtime.paths import Route, recorders, take
from ..runtime.plans import Run
from ..runtime.register import falling_back, on_copies, register
from ..runtime.torch_private import increment_version

_NAME = "gated_delta_step"
_TAPS = 4  # of the kernel's convolution
_WRITTEN = (4, 5)


def gated_delta_step(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_state: Tensor,
    state: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float = 1e-6,
    *,
    length: Tensor | None = None,
) -> Tensor:
    """Qwen3.5's linear attention between its projections, in fp32 with one rounding. All but `state` have one dtype.

    There are G key heads of width K, and H value heads of width V, where G divides H. With (B, T) in place of
    B in the first four arguments and the result, it takes T tokens of each sequence, one after another.

    Args:
        qkv: (B, C), where C is 2 G K + H V: q, k and v, before their convolution and its SiLU.
        z: (B, H V): the gate of the result.
        a, b: (B, H). A state decays by exp(-exp(a_log) softplus(a + dt_bias)), and learns at the rate sigmoid(b).
        conv_state: (B, C, W): each channel's last inputs, oldest first. `qkv` is shifted into it in place.
        state: (B, H, K, V), fp32, updated in place.
        conv_weight: (C, W).
        a_log, dt_bias: (H,).
        norm_weight: (V,), of an RMSNorm over each head's result.
        length: int64, (1,): how many of the T tokens count. The others leave the states alone, and give zeros.

    Returns:
        (B, H V).
    """
    return _op(qkv, z, a, b, conv_state, state, conv_weight, a_log, dt_bias, norm_weight, length, eps)


class DeltaCall(NamedTuple):
    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    conv_state: Tensor
    state: Tensor
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    length: Tensor | None
    eps: float

    @property
    def key_heads(self) -> int:
        _, heads, key_dim, value_dim = self.state.shape
        return (self.qkv.shape[-1] - heads * value_dim) // (2 * key_dim)


def _check(*args: Any) -> None:
    c = DeltaCall(*args)
    check_rows("qkv", c.qkv)
    if c.qkv.dim() not in (2, 3):
        raise ValueError(f"qkv has shape {tuple(c.qkv.shape)}, but it must have shape (B, C) or (B, T, C)")
    for name, tensor, axes in (("state", c.state, "BHKV"), ("conv_weight", c.conv_weight, "CW")):
        check_tensor(name, tensor, c.qkv.device)
        if tensor.dim() != len(axes) or 0 in tensor.shape[1:]:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but it must have shape ({', '.join(axes)})")
    (*rows, channels), (_, heads, key_dim, value_dim), taps = c.qkv.shape, c.state.shape, c.conv_weight.shape[1]
    batch = rows[0]
    check_shape("state", c.state, (batch, heads, key_dim, value_dim))
    if c.state.dtype != torch.float32:
        raise TypeError(f"state is {c.state.dtype}, but it must be torch.float32; convert it with .float()")
    if c.key_heads < 1 or heads % c.key_heads or channels != 2 * c.key_heads * key_dim + heads * value_dim:
        raise ValueError(
            f"qkv has {channels} columns, but for this state it must have 2 * G * {key_dim} + {heads * value_dim}, "
            f"where G divides {heads}"
        )
    shapes = {"z": (*rows, heads * value_dim), "a": (*rows, heads), "b": (*rows, heads), "a_log": (heads,)}
    shapes |= {"conv_state": (batch, channels, taps), "conv_weight": (channels, taps), "dt_bias": (heads,)}
    for name, shape in (shapes | {"norm_weight": (value_dim,)}).items():
        check_matches(name, getattr(c, name), c.qkv, shape)
    if c.length is not None:
        check_tensor("length", c.length, c.qkv.device)
        check_shape("length", c.length, (1,))
        if c.length.dtype != torch.int64:
            raise TypeError(f"length is {c.length.dtype}, but it must be torch.int64; convert it with .long()")
    for index in _WRITTEN:
        check_writable(c._fields[index], args[index])
    check_eps(c.eps)


def exact_delta_step(*args: Any, wide: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The result and the two states, in `wide` and not in place."""
    c = DeltaCall(*(each.to(wide, copy=True) for each in args[:-2]), *args[-2:])
    inputs = [each if each.dim() == 3 else each[:, None] for each in c[:4]]
    if c.length is not None:  # or a NaN in a token that does not count would reach the gradients
        counts = torch.arange(inputs[0].shape[1], device=c.length.device)[:, None] < c.length
        inputs = [torch.where(counts, each, 0) for each in inputs]
    results, states = [inputs[1][:, :0]], [c.conv_state, c.state]
    for token in range(inputs[0].shape[1]):
        arguments: list[Any] = [*(each[:, token] for each in inputs), *states, *c[6:]]
        new = list(_exact_token(DeltaCall(*arguments)))
        if c.length is not None:
            new[1:] = [torch.where(token < c.length, *pair) for pair in zip(new[1:], states, strict=True)]
        results.append(new[0][:, None] if c.length is None else torch.where(token < c.length, new[0], 0)[:, None])
        states = new[1:]
    return torch.cat(results, 1).view(c.z.shape), states[0], states[1]


def _exact_token(c: DeltaCall) -> tuple[Tensor, Tensor, Tensor]:
    _, heads, key_dim, value_dim = c.state.shape
    history = torch.cat((c.conv_state[:, :, 1:], c.qkv[:, :, None]), 2)
    qk, v = silu((history * c.conv_weight).sum(2)).tensor_split([2 * c.key_heads * key_dim], 1)
    qk = qk.unflatten(1, (2, c.key_heads, key_dim)).repeat_interleave(heads // c.key_heads, 2)
    q, k = (qk * torch.rsqrt(qk.square().sum(3, keepdim=True) + 1e-6))[..., None].unbind(1)
    state = c.state * (-c.a_log.exp() * softplus(c.a + c.dt_bias)).exp()[:, :, None, None]
    surprise = (v.unflatten(1, (heads, value_dim)) - (state * k).sum(2)) * c.b.sigmoid()[:, :, None]
    state = state + k * surprise[:, :, None]
    y = (state * q).sum(2) * key_dim**-0.5
    y = y * torch.rsqrt(y.square().mean(2, keepdim=True) + c.eps) * c.norm_weight
    return y.flatten(1) * silu(c.z), history, state


def _reference(*args: Any) -> Tensor:
    result, *states = exact_delta_step(*args, wide=torch.promote_types(args[0].dtype, torch.float32))
    for index, new in zip(_WRITTEN, states, strict=True):
        args[index].copy_(new)
    return result.to(args[0].dtype).contiguous()


def delta_variant(gpu: devices.Gpu, dtype: torch.dtype, key_dim: int, value_dim: int, taps: int) -> Variant | None:
    listed = [v for v in gpu.manifest.select(dtype=layout.KERNEL_DTYPES.get(dtype)) if v.kernel == _NAME]
    fits = taps == _TAPS and (key_dim | value_dim) % 16 == 0
    return next((v for v in listed if fits and max(key_dim, value_dim) <= v.params["state"]), None)


def _plan(*args: Any) -> Run:
    c = DeltaCall(*args)
    (batch, heads, key_dim, value_dim), device, dtype = c.state.shape, c.qkv.device, c.qkv.dtype
    if (gpu := devices.gpu_of(device)) is None:
        return falling_back(_NAME, f"no binaries for {device}", _reference)
    variant = delta_variant(gpu, dtype, key_dim, value_dim, taps := c.conv_weight.shape[1])
    if variant is None or not c.qkv.numel() or batch > MOST_BLOCKS or c.state[0].numel() >= 2**28:
        return falling_back(_NAME, f"no kernel for {dtype}, {taps} taps and states {tuple(c.state.shape)}", _reference)
    usable = [layout.rows_aligned(c.qkv), layout.rows_aligned(c.z), *(layout.row_stride(t) is not None for t in c[2:4])]
    usable += [tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in args[4:-2]]
    if not all(usable):
        return on_copies(_plan, [i for i, ok in enumerate(usable) if not ok], _WRITTEN)

    launch = launcher(
        gpu,
        variant,
        (c.key_heads, batch, 1),
        (*c._fields[:-1], "out"),
        **{f"{name}_stride": layout.row_stride(args[i]) or 0 for i, name in enumerate(c._fields[:4])},
        tokens=c.qkv.shape[1] if c.qkv.dim() == 3 else 1,
        group=heads // c.key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        eps=c.eps,
    )
    route, new_output = Route(_NAME, "kernel", variant.name), layout.allocator(c.z.shape, dtype, device)
    overlap, on_copy_of_qkv = layout.overlap(c.qkv, c.conv_state), on_copies(_plan, [0])

    def run(*args: Any) -> Tensor:
        if args[0].data_ptr() - args[4].data_ptr() in overlap:
            return on_copy_of_qkv(*args)
        if recorders:
            take(route, device)
        out = new_output()
        launch(*[0 if tensor is None else tensor.data_ptr() for tensor in args[:-1]], out.data_ptr())
        increment_version(args[4:6])
        return out

    return run


_op = register(
    f"{_NAME}(Tensor qkv, Tensor z, Tensor a, Tensor b, Tensor(a!) conv_state, Tensor(b!) state, Tensor conv_weight,"
    " Tensor a_log, Tensor dt_bias, Tensor norm_weight, Tensor? length, float eps) -> Tensor",
    check=_check,
    plan=_plan,
    reference=_reference,
    fake=lambda qkv, z, *args: z.new_empty(z.shape),
    key_argument=5,
)
