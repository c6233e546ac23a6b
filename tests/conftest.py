"""The op tests run unchanged on the CPU's reference path, on each AMD target in the simulator, and on a real GPU.

An NVIDIA GPU runs them twice: as itself, and posing as sm_80.
"""

import contextlib
import math

import pytest
import torch
from hypothesis import HealthCheck, settings

import skinny_kernels as sk
from skinny_kernels.runtime import devices, layout, plans

from . import ampere
from .simulator.posing import pose_as

AMD_TARGETS = ["gfx942", "gfx950", "gfx90a"]
ON_GPU = ["cuda", ampere.TARGET]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=1000)
settings.register_profile("brief", settings.get_profile("seeded"), max_examples=3)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "real_gpu" in item.fixturenames or any(parameters.get(name) in ON_GPU for name in ("device", "gpu", "place")):
        item.add_marker("on_gpu")


@pytest.fixture(autouse=True)
def clean_state(monkeypatch, tmp_path):
    monkeypatch.setenv("SKINNY_KERNELS_STRICT", "1")
    monkeypatch.setenv("SKINNY_KERNELS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SKINNY_KERNELS_WORKSPACE_MIB", raising=False)
    plans.plans.clear()
    torch.manual_seed(0)


def _posing(name, request):
    if name == ampere.TARGET:
        return ampere.pose_as_ampere(request.config)
    # On hundreds of compute units, a tiny model's layers get a block for each row, which is slow to simulate.
    tiny = "models" in request.path.relative_to(request.config.rootpath).parts
    units = 4 if tiny and "all_units" not in request.fixturenames else None
    return pose_as(name, units=units) if name in AMD_TARGETS else contextlib.nullcontext()


@contextlib.contextmanager
def running_on(name, request):
    """Yields the device. Unless the test asks for `may_fall_back`, no call on a GPU may take the fallback path."""
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and torch sees none")
    if name == ampere.TARGET and not ampere.can_pose():
        pytest.skip("needs an NVIDIA GPU of compute capability 8.0 or more, and torch sees none")
    device = torch.device("cuda", 0) if name in ON_GPU else torch.device("cpu")
    with _posing(name, request), sk.record_paths() as routes:
        gpu = devices.gpu_of(device)
        if "fp8" in request.fixturenames and gpu and not gpu.manifest.select(weight="fp8"):
            pytest.skip(f"{gpu.manifest.target} has no FP8")
        yield device
    if name != "cpu" and "may_fall_back" not in request.fixturenames:
        assert not [route for route in routes if route.path == "fallback"]


@pytest.fixture(params=["cpu", *AMD_TARGETS, *ON_GPU])
def device(request):
    with running_on(request.param, request) as device:
        yield device


@pytest.fixture(params=["gfx942", "cuda"])
def gpu(request):
    """A device with kernels, for what does not depend on the target."""
    with running_on(request.param, request) as device:
        yield device


@pytest.fixture
def real_gpu(request):
    with running_on("cuda", request) as device:
        yield device


@pytest.fixture
def fp8():
    """Skips targets without FP8."""


@pytest.fixture
def all_units():
    """For a test of what is chosen for a model: the simulated GPU has as many compute units as a real one."""


@pytest.fixture
def may_fall_back(monkeypatch):
    monkeypatch.delenv("SKINNY_KERNELS_STRICT")


@pytest.fixture
def guarded(monkeypatch):
    """Outputs and workspaces start as 0xFF, which is NaN, between guard bytes. Yields the sizes that were asked for."""
    buffers, sizes, guard = [], [], 256

    def allocator(shape, dtype, device):
        def allocate():
            sizes.append(math.prod(shape) * dtype.itemsize)
            buffers.append(torch.full((sizes[-1] + 2 * guard,), 0xFF, dtype=torch.uint8, device=device))
            return buffers[-1][guard:-guard].view(dtype).view(shape)

        return allocate

    monkeypatch.setattr(layout, "allocator", allocator)
    yield sizes
    assert not buffers or (torch.cat([end for b in buffers for end in (b[:guard], b[-guard:])]) == 0xFF).all()
