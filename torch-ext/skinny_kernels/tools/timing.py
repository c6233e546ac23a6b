"""GPU time of a call, measured in a graph so that the host plays no part."""

import itertools
import statistics
from collections.abc import Callable

import torch

ROTATION_BYTES = 400 << 20  # of weights used in turn, so that they come from memory and not from L2


def calls_for(copies: int, weight_bytes: int) -> int:
    """Whole turns through the weights, and enough calls that the gap between two replays does not count."""
    return copies * -(-(6 if weight_bytes > 300e6 else 32) // copies)


def graph_time(call: Callable[[int], object], calls: int, replays: int = 5) -> float:
    """Median microseconds a call, over replays of a graph of call(0) ... call(calls - 1), on the current device."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call(0)  # libraries set themselves up for each stream
        # Not `torch.cuda.graph`, which empties the allocator's cache each time.
        graph.capture_begin()
        try:
            for turn in range(calls):
                call(turn)
        finally:
            graph.capture_end()
        graph.replay()
        marks[0].record()
        for mark in marks[1:]:
            graph.replay()
            mark.record()
    stream.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1000 / calls
