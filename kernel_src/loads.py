"""How each target loads the 32-bit words of a GEMM's operands."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna3 import buffer_load

from .hopper import load_streaming


@gluon.jit
def load_words(
    first: gl.tensor,
    row: gl.tensor,
    word: gl.tensor,
    step: gl.tensor,
    inside: gl.tensor,
    STREAM: gl.constexpr,
    T: gl.constexpr,
    APART: gl.constexpr = 0,
) -> gl.tensor:
    """first[row + word + step], or zero outside the mask, if there is one. `step` is the same for all threads.

    STREAM is 0 for words that other blocks read too. For a weight's, it is how many a thread has in a run.
    APART is as in `load_streaming`.
    """
    if T.name == "gfx90a" and STREAM > 0 and inside is None:
        # Triton drops the cache modifier of this target's buffer loads.
        return gl.load(first + row + word + step, cache_modifier=".cg")
    elif T.backend == "hip":
        # A buffer load is masked without a branch; after a branch, LLVM waits for every load in flight at once.
        # Its offsets have 32 bits (`Target.tile_reach`). ".cg" makes it non-temporal.
        return buffer_load(first + step, row.to(gl.int32) + word, inside, cache=".cg" if STREAM > 0 else None)
    elif STREAM > 0:
        return load_streaming(first + row + word + step, inside, STREAM, APART)
    else:
        return gl.load(first + row + word + step, inside, None if inside is None else 0)
