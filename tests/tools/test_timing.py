"""Timing in graphs."""

import torch

from skinny_kernels.tools import timing


def test_dropped_graphs_do_not_fill_the_gpu(real_gpu, monkeypatch):
    """The tuner captures thousands, and each has a memory pool of its own."""
    size = 64 << 20
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2 * size, 0))
    for _ in range(20):
        timing.graph_time(lambda turn: torch.ones(size, dtype=torch.uint8, device=real_gpu), 1)
    assert torch.cuda.memory_reserved() - before <= 5 * size
