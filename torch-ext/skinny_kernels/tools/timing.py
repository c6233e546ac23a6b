"""GPU time of a call, measured in a graph so that the host plays no part."""

import itertools
import statistics
from collections.abc import Callable, Sequence

import torch

ROTATION_BYTES = 400 << 20  # of weights used in turn, so that they come from memory and not from L2


def calls_for(copies: int, weight_bytes: int) -> int:
    """Whole turns through the weights, and enough calls that the gap between two replays does not count."""
    return copies * -(-(6 if weight_bytes > 300e6 else 32) // copies)


def capture(call: Callable[[int], object], calls: int) -> torch.cuda.CUDAGraph:
    """A graph of call(0) ... call(calls - 1), on the current device."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call(0)  # libraries set themselves up for each stream
        # The memory of dropped graphs stays cached, and a capture that runs short cannot free it. `torch.cuda.graph`
        # empties the cache each time, which is slow.
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[0]:
            torch.cuda.empty_cache()
        graph.capture_begin()
        try:
            for turn in range(calls):
                call(turn)
        finally:
            graph.capture_end()
    stream.synchronize()
    return graph


def replay_times(graphs: Sequence[torch.cuda.CUDAGraph], calls: int, replays: int) -> list[float]:
    """Median microseconds a call for each graph. They take turns, so a drift of the GPU's clock hits all alike."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays * len(graphs) + 1)]
    for graph in graphs:
        graph.replay()
    marks[0].record()
    for graph, mark in zip(itertools.cycle(graphs), marks[1:]):
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    times = [a.elapsed_time(b) * 1000 / calls for a, b in itertools.pairwise(marks)]
    return [statistics.median(times[i :: len(graphs)]) for i in range(len(graphs))]


def graph_time(call: Callable[[int], object], calls: int, replays: int = 5) -> float:
    return replay_times([capture(call, calls)], calls, replays)[0]
