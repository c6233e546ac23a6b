"""Models on the ops' references, where fp32 makes results all but exact."""

import pytest

from skinny_kernels import layers
from skinny_kernels.models.decode import family_reader, loop, room, slot_attention, ways

from .recording import recorded_graphs


@pytest.fixture
def references(monkeypatch):
    """Fuses on the CPU, on the ops' references, in short stretches. Yields the number of steps that each one made."""
    counts, replay = [], loop._replay
    monkeypatch.setattr(family_reader, "require_kernels", lambda *args: None)
    monkeypatch.setattr(family_reader, "require_delta_kernel", lambda *args: None)
    monkeypatch.setattr(family_reader, "require_experts_kernels", lambda *args: None)
    monkeypatch.setattr(ways, "require_graphs", lambda device: None)
    monkeypatch.setattr(slot_attention, "takes", lambda query: True)
    monkeypatch.setattr(room, "SPAN", 5)
    monkeypatch.setattr(room, "_GRAIN", 2)
    monkeypatch.setattr(loop, "_replay", lambda *args: counts.append(replay(*args)) or counts[-1])
    with recorded_graphs():
        yield counts


@pytest.fixture
def on_references(monkeypatch):
    """Swapped layers call the ops on the CPU too, and in any dtype."""
    monkeypatch.setattr(layers, "has_kernels", lambda x: not x.is_meta)
