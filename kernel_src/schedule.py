"""Holds LLVM's instruction scheduler to the order of the source."""

from typing import Any

import triton.language as tl
from triton.language import core


@core.extern
def keep_order(T: tl.constexpr, _semantic: Any = None) -> None:
    """AMD's loads return in order, so a step can be waited for alone only if its loads stay together."""
    if T.value.backend == "hip":
        core.extern_elementwise("", "", [0], {(tl.int32,): ("schedule_fence", tl.int32)}, False, _semantic=_semantic)
