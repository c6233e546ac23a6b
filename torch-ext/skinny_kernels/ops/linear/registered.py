"""The registered ops behind `linear`. Each only reads its flat arguments into a `Call`.

Their tensors are in the order that `call` states. `formats` names the format of each weight, with commas between, and
is empty for a plain tensor. `sizes` has N, K and the group size of each that it names.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats import Matrix, matrix
from ...runtime.checks import check_rows, check_tensor
from ...runtime.plans import Run
from ...runtime.register import register
from .call import NORM_WEIGHT, RESIDUAL, WEIGHT_POSITIONS, X_SCALE, Call, check, reference
from .plan import plan

_FIRST = "Tensor x, Tensor weight, Tensor? bias, Tensor? x_scale, Tensor? weight_scale"
_MORE = "Tensor? weight_1, Tensor? bias_1, Tensor? scale_1, Tensor? weight_2, Tensor? bias_2, Tensor? scale_2"
_FORMS = "str formats, SymInt[] sizes"


def _read(
    tensors: Sequence[Any],
    formats: str,
    sizes: Sequence[int],
    out_dtype: torch.dtype | None,
    static_weight: bool,
    split_k: int | None,
    *fused: Any,
) -> Call:
    """`fused` are the fields of a `Call` from `eps` on."""
    x, tensors = tensors[0], [*tensors, *[None] * 7]
    weights: list[Matrix] = []
    check_rows("x", x, fp8=True)
    if len(sizes) != 3 * len(formats.replace(",", " ").split()):
        raise ValueError("weight is a stack, but it must be (N, K), as in nn.Linear; `experts` takes stacks")
    for format, (data, scales, bias) in zip(f"{formats},,".split(","), WEIGHT_POSITIONS, strict=False):
        if tensors[data] is not None or not weights:
            check_tensor("weight", tensors[data], x.device)
            weights.append(matrix(tensors[data], tensors[scales], tensors[bias], format, sizes[:3]))
            sizes = sizes[3:] if format else sizes
    options = out_dtype, bool(static_weight), split_k
    return check(Call(x, tensors[X_SCALE], tuple(weights), *options, tensors[NORM_WEIGHT], *fused))


def _read_add(*args: Any) -> Call:
    residual, formats, sizes, *options, multiplier = args[RESIDUAL:]
    check_tensor("residual", residual)
    check_rows("residual", residual)
    return _read(args[:RESIDUAL], formats, sizes, residual.dtype, *options, None, residual, multiplier)


def _define(schema: str, read: Callable[..., Call]) -> Callable[..., Any]:
    listed, in_place = schema.endswith("[]"), schema.endswith("()")

    def returned(results: list[Tensor]) -> Any:
        return None if in_place else results if listed else results[0]

    def planned(*args: Any) -> Run:
        run = plan(call := read(*args))
        return (lambda *args: [run(*args)]) if listed and len(call.widths) == 1 else run

    return register(
        schema,
        check=read,
        plan=planned,
        reference=lambda *args: returned(reference(read(*args))),
        fake=lambda *args: returned(read(*args).empty_results()),
        key_argument=1,
    )


# The plain product has a schema of its own, because each argument costs the host time.
linear_plain = _define(
    f"linear({_FIRST}, {_FORMS}, ScalarType? out_dtype, bool static_weight, int? split_k) -> Tensor",
    lambda *args: _read(args[:5], *args[5:]),
)
linear_fused = _define(
    f"linear_fused({_FIRST}, Tensor? norm_weight, {_MORE}, {_FORMS}, ScalarType? out_dtype, bool static_weight,"
    " int? split_k, float eps, float norm_offset, str? gate) -> Tensor[]",
    lambda *args: _read(args[:12], *args[12:]),
)
linear_add = _define(
    f"linear_add({_FIRST}, Tensor? norm_weight, Tensor(a!) residual, {_FORMS}, bool static_weight, int? split_k,"
    " float eps, float norm_offset, float multiplier) -> ()",
    _read_add,
)
