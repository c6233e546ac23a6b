"""The norm over each head and RoPE, for a prompt. A step has them inside `decode_attention`."""

from typing import Any

import torch
from torch import Tensor

from ...runtime import devices, layout
from ...runtime.checks import check_matches, check_rows
from ...runtime.launch import ceil_div, launcher
from ...runtime.manifest import Variant
from ...runtime.paths import Route, recorders, take
from ...runtime.plans import Run, named
from ...runtime.register import falling_back, on_copies, register

_NAME = "rotate_heads"


def normed(h: Tensor, eps: float) -> Tensor:
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)


def exact_rotation(h: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    """In h's dtype. h is (..., heads, D), and the angles are (..., R)."""
    if weight is not None:
        h = normed(h, eps) * (weight.to(h.dtype) + offset)
    half = cos.shape[-1] // 2
    low, high, rest = h.split((half, half, h.shape[-1] - 2 * half), -1)
    rotated = torch.cat((low, high), -1) * cos.unsqueeze(-2) + torch.cat((-high, low), -1) * sin.unsqueeze(-2)
    return torch.cat((rotated, rest), -1)


def _check(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float, offset: float) -> None:
    check_rows("x", x)
    check_rows("cos", cos)
    if x.dim() != 4 or cos.dim() != 3 or cos.shape[2] % 2 or cos.shape[2] > x.shape[3]:
        raise ValueError("x must be (B, T, H, D), and cos (B, T, R) or (1, T, R), with an even R of at most D")
    for name, tensor in (("cos", cos), ("sin", sin)):
        check_matches(name, tensor, x, (1 if cos.shape[0] == 1 else x.shape[0], x.shape[1], cos.shape[2]))
    if weight is not None:
        check_matches("weight", weight, x, x.shape[3:])


def _reference(x: Tensor, *args: Any) -> Tensor:
    return exact_rotation(x.to(torch.promote_types(x.dtype, torch.float32)), *args).to(x.dtype).contiguous()


def rotation_variant(gpu: devices.Gpu, dtype: torch.dtype, head_dim: int) -> Variant | None:
    listed = [v for v in gpu.manifest.select(dtype=layout.KERNEL_DTYPES.get(dtype)) if v.kernel == _NAME]
    return next((variant for variant in named(listed) or listed if head_dim <= variant.params["width"]), None)


def _plan(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float, offset: float) -> Run:
    (batch, length, heads, head_dim), device, gpu = x.shape, x.device, devices.gpu_of(x.device)
    variant = gpu and rotation_variant(gpu, x.dtype, head_dim)
    if not (gpu and variant) or (head_dim | cos.shape[2]) % 16 or not 0 < batch * length * heads < 2**30:
        return falling_back(_NAME, f"no kernel for {x.dtype} of shape {tuple(x.shape)} on {device}", _reference)
    usable = [layout.rows_aligned(x[:, :, 0]) and layout.rows_aligned(x[0, 0])]
    usable += [
        tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0) for tensor in (cos, sin, weight)
    ]
    if not all(usable):
        return on_copies(_plan, [i for i, ok in enumerate(usable) if not ok])
    launch = launcher(
        gpu,
        variant,
        (ceil_div(batch * length * heads, variant.params["heads"]), 1, 1),
        ("x", "cos", "sin", "norm_weight", "out"),
        x_stride=layout.row_stride(x[:, :, 0]) or 0,
        head_stride=layout.row_stride(x[0, 0]) or 0,
        rows=batch * length,
        heads=heads,
        angle_rows=len(cos) * length,
        head_dim=head_dim,
        rotary_pairs=cos.shape[2] // 2,
        eps=eps,
        offset=offset,
    )
    route, new_output = Route(_NAME, "kernel", variant.name), layout.allocator(x.shape, x.dtype, device)

    def run(*args: Any) -> Tensor:
        if recorders:
            take(route, device)
        out = new_output()
        launch(*[0 if tensor is None else tensor.data_ptr() for tensor in args[:4]], out.data_ptr())
        return out

    return run


rotate_heads = register(
    f"{_NAME}(Tensor x, Tensor cos, Tensor sin, Tensor? weight, float eps, float offset) -> Tensor",
    check=_check,
    plan=_plan,
    reference=_reference,
    fake=lambda x, *args: x.new_empty(x.shape),
    key_argument=1,
)
