"""A target's FP8 type, and a guard against a fault in Triton's casts of it."""

import triton
import triton.language as tl

from .targets import Target

_amd_targets_seen: set[str] = set()


def _claim_process(target: Target) -> None:
    # Triton 3.6 fills its table of AMD casts once, for the first target that a process compiles. A second
    # target would silently get the first one's casts: emulated, or wrong.
    if target.backend == "hip":
        if _amd_targets_seen - {target.name}:
            raise RuntimeError(
                f"This process has compiled FP8 code for {_amd_targets_seen}, so Triton would miscompile casts for "
                f"{target.name}. Compile each AMD target in a process of its own, as kernel_src.build does."
            )
        _amd_targets_seen.add(target.name)


_claim_process.__triton_builtin__ = True  # type: ignore[attr-defined]  # lets kernels call it as they compile


@triton.constexpr_function
def fp8_type(target: Target) -> tl.dtype:
    _claim_process(target)
    return tl.dtype(target.fp8)
