"""One `linear` call: what it holds, what makes it valid, and what it computes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear as torch_linear

from ...formats.base import Matrix
from ...formats.fp8 import check_scale_of, real_values
from ...runtime.checks import FLOATS, FP8_LIMITS, check_number, check_rows, check_shape, check_tensor, check_writable
from ..rows.activation import GATES
from ..rows.norm import check_norm, check_norm_weight, rms_norm

# Where an op's arguments, and so a plan's, have each tensor. A call with a residual has only one weight.
X, X_SCALE, NORM_WEIGHT, RESIDUAL = 0, 3, 5, 6
WEIGHT_POSITIONS = (1, 4, 2), (6, 8, 7), (9, 11, 10)  # of each one's data, scales and bias


class Call(NamedTuple):
    """It exists only while a call is checked and planned. A plan must keep none of its tensors."""

    x: Tensor
    x_scale: Tensor | None
    weights: tuple[Matrix, ...]
    out_dtype: torch.dtype | None
    static_weight: bool
    split_k: int | None
    norm_weight: Tensor | None = None
    eps: float = 0.0
    norm_offset: float = 0.0
    gate: str | None = None  # the result is gate(first half) * second half
    residual: Tensor | None = None  # the result is added to it in place
    multiplier: float = 1.0  # of the result that is added
    round_once: bool = False  # the sum with the residual is rounded once, however many rows there are

    @property
    def m(self) -> int:
        return math.prod(self.x.shape[:-1])

    @property
    def is_fused(self) -> bool:
        return self.norm_weight is not None or self.gate is not None or len(self.weights) > 1

    @property
    def widths(self) -> list[int]:
        """Of the results."""
        return [sum(w.n for w in self.weights) // 2] if self.gate else [w.n for w in self.weights]

    def dtype(self, index: int = 0) -> torch.dtype:
        """Of the product with one of the weights."""
        if self.out_dtype is not None or self.x.dtype not in FP8_LIMITS:
            return self.out_dtype or self.x.dtype
        bias = self.weights[index].bias
        return torch.float16 if bias is not None and bias.dtype == torch.float16 else torch.bfloat16

    def empty_results(self) -> list[Tensor]:
        return [self.x.new_empty((*self.x.shape[:-1], n), dtype=self.dtype(i)) for i, n in enumerate(self.widths)]


def check_split_k(split_k: int | None) -> None:
    if split_k is not None and (not isinstance(split_k, (int, torch.SymInt)) or split_k < 1):
        raise ValueError(f"split_k is {split_k!r}, but it must be a positive integer or None")


def check_width(name: str, shape: Sequence[int], x_name: str, x: Tensor) -> None:
    if shape[1] != x.shape[-1]:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but it must be (N, {x.shape[-1]}), as in nn.Linear, "
            f"to match the last dimension of {x_name}"
        )


def check_target(name: str, target: Tensor, x: Tensor, n: int) -> None:
    """A tensor that the result is added to."""
    check_tensor(name, target, x.device)
    check_rows(name, target)
    check_shape(name, target, (*x.shape[:-1], n))
    check_writable(name, target)


def check(call: Call) -> Call:
    x, sizes = call.x, [w.n for w in call.weights]
    check_split_k(call.split_k)
    if call.out_dtype is not None and call.out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {call.out_dtype}, but it must be torch.bfloat16, torch.float16 or torch.float32")
    for i, w in enumerate(call.weights):
        check_width("weight", (w.n, w.k), "x", x)
        w.format.check(w, x)
        if w.bias is not None:
            check_tensor("bias", w.bias, x.device)
            check_shape("bias", w.bias, (w.n,))
            dtype = call.dtype(i)
            if w.bias.dtype not in FLOATS or w.bias.dtype not in (x.dtype, dtype, torch.float32):
                raise TypeError(f"bias is {w.bias.dtype} but the result is {dtype}; convert it with .to({dtype})")
    if x.dtype in FP8_LIMITS:
        check_scale_of("x", x, call.x_scale, x.shape[:-1])
    elif call.x_scale is not None:
        raise ValueError(f"x_scale is for FP8 only, but x is {x.dtype}; leave it out")
    if call.norm_weight is not None:
        check_rows("x", x)
        check_norm_weight("norm_weight", call.norm_weight, x)
        check_norm(x, None, call.norm_weight, call.eps, 0.0, False)
        check_number("norm_offset", call.norm_offset)
    if call.gate is not None:
        if call.gate not in GATES:
            raise ValueError(f"gate is {call.gate!r}, but it must be one of {list(GATES)}")
        if not (sizes[0] % 2 == 0 if len(sizes) == 1 else len(sizes) == 2 and sizes[0] == sizes[1]):
            name = "swiglu" if call.gate == "silu" else "geglu"
            raise ValueError(
                f"weight has {sizes} rows, but {name} needs (gate, up) with equal numbers, or one with an even number"
            )
        if call.dtype(0) != call.dtype(-1):
            raise TypeError("bias is fp16 for only one of gate and up, so their types would differ; set out_dtype")
    if call.residual is not None:
        check_target("residual", call.residual, x, sizes[0])
        check_number("multiplier", call.multiplier)
    return call


def product(
    x: Tensor, x_scale: Tensor | None, w: Matrix, dtype: torch.dtype, residual: Tensor | None, multiplier: float
) -> Tensor:
    """With one weight, in PyTorch. It is added to the residual, if there is one."""
    if residual is not None and multiplier != 1:
        y = product(x.clone(), x_scale, w, torch.promote_types(dtype, torch.float32), None, 1)
        return residual.add_(y, alpha=multiplier)
    addend = w.bias
    if residual is not None:
        x = x.clone()  # autograd keeps x, which may be the residual itself
        addend = residual if addend is None else residual.to(torch.promote_types(dtype, torch.float32)) + addend
    if x.dtype == w.data.dtype == dtype and (addend is None or addend.dtype == dtype):
        if addend is not None and addend.dim() > 2:  # a residual, which torch takes only as a matrix
            y = torch_linear(x.flatten(0, -2), w.data, addend.flatten(0, -2)).view(addend.shape)
        else:
            y = torch_linear(x, w.data, addend)
    else:
        wide = torch.float64 if torch.float64 in (x.dtype, dtype) else torch.float32
        y = torch_linear(real_values(x, x_scale, wide, 1), w.format.dequantize(w, wide))
        y = y if addend is None else y + addend
    return y.to(dtype).contiguous() if residual is None else residual.copy_(y)


def reference(call: Call) -> list[Tensor]:
    """The results, by steps that autograd can follow."""
    x = call.x if call.norm_weight is None else rms_norm(call.x, call.norm_weight, call.eps, offset=call.norm_offset)
    ys = [
        product(x, call.x_scale, w, call.dtype(i), call.residual, call.multiplier) for i, w in enumerate(call.weights)
    ]
    return [GATES[call.gate][len(ys) - 1](*ys)] if call.gate else ys
