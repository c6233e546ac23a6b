"""`quantize_weight`, which makes a `QuantizedWeight`."""

from torch import Tensor

from ..formats import FORMATS, TILED, QuantizedWeight, check_format, check_matrix
from ..formats.fp8 import FP8
from ..runtime.checks import FLOATS, check_tensor
from .rows.quantize import quantize_fp8


def quantize_weight(weight: Tensor, format: str, *, group_size: int = 128) -> QuantizedWeight:
    """Quantise a weight for `linear` or `experts`, on its device and with no calibration data.

    Args:
        weight: (N, K), or a stack of experts, (E, N, K); of any size.
        format: "fp8", with a scale for each row; "int1" to "int8", with a scale and a zero point for each group; or
            the 4-bit floats "mxfp4" and "nvfp4", whose groups always have 32 and 16 values.
        group_size: 32, 64 or 128 integers along K. The last group of a row may be shorter.
    """
    return quantize_with_room(weight, format, group_size, 0)


def quantize_with_room(weight: Tensor, format: str, group_size: int, room: int) -> QuantizedWeight:
    """The same result, in fewer launches for `room` more bytes of memory."""
    check_format(format, FORMATS, group_size)
    check_tensor("weight", weight)
    shape, rows = tuple(weight.shape), weight.detach().flatten(0, 1) if weight.dim() == 3 else weight.detach()
    check_matrix("weight", rows)
    if weight.dtype not in FLOATS:
        raise TypeError(f"weight is {weight.dtype}, but it must hold real values; convert it with .to(torch.bfloat16)")
    if format == FP8.name:
        return QuantizedWeight(format, shape, shape[-1], *quantize_fp8(rows))
    group_size = min(group_size, max(TILED[format].group_sizes))  # 4-bit floats have one size, of 32 or less
    return QuantizedWeight(format, shape, group_size, *TILED[format].quantize(rows, group_size, room))
