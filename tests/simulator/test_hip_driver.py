"""The package's ctypes calls, against a C library that is compiled with HIP's own headers."""

import _ctypes
import contextlib
import ctypes
import struct
import subprocess
from pathlib import Path

import pytest
import torch
import triton

from skinny_kernels.runtime.devices import Gpu
from skinny_kernels.runtime.drivers import HipDriver
from skinny_kernels.runtime.launch import launcher
from skinny_kernels.runtime.manifest import read_manifest

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="the real libamdhip64 is loaded")
STREAMS = (0x7000_0000_0010, 0x7000_0000_0020)


class Stub:
    def __init__(self, library):
        self.library = library

    def calls(self):
        text = (ctypes.c_char * (1 << 16)).in_dll(self.library, "calls")
        lines, text.value = text.value.decode().splitlines(), b""
        return lines

    def fail(self, name):
        (ctypes.c_char * 64).in_dll(self.library, "failing").value = name.encode()

    def number(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def arguments(self):
        size = ctypes.c_size_t.in_dll(self.library, "argument_bytes").value
        return (ctypes.c_char * size).in_dll(self.library, "arguments").raw


@pytest.fixture(scope="module")
def stub_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("rocm lib") / "libamdhip64.so.7"  # a space, as a user's folder may have
    include = Path(triton.__file__).parent / "backends" / "amd" / "include"
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-D__HIP_PLATFORM_AMD__", "-isystem", include]
    subprocess.run(["gcc", *flags, Path(__file__).with_name("hip_stub.c"), "-o", path], check=True)
    return path


@pytest.fixture
def stub(stub_path):
    library = ctypes.CDLL(stub_path)
    yield Stub(library)
    while str(stub_path) in Path("/proc/self/maps").read_text():  # once for each time that it was opened
        _ctypes.dlclose(library._handle)


class TwoDevices:
    """Stands for torch's current device and streams, and notes which device each HIP call is made on."""

    def __init__(self):
        self.current, self.seen = 0, []

    @contextlib.contextmanager
    def select(self, index):
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    def gpu(self, index):
        library = HipDriver.loaded_library()
        for name in ("hipModuleLoadData", "hipModuleLaunchKernel"):
            getattr(library, name).errcheck = self._note
        manifest, driver = read_manifest("gfx942"), HipDriver(library)
        return Gpu(manifest, driver, index, 304, lambda: self.current, STREAMS.__getitem__, self.select)

    def _note(self, status, function, _):
        self.seen.append((function.__name__, self.current))
        return status


def prepare(gpu, grid=(1, 1, 1)):
    """A GEMM launch with a different value for each argument, and those values."""
    variant = next(variant for variant in gpu.manifest.variants if variant.kernel.startswith("gemm_"))
    wide = {"Q": 0x7F << 40, "q": 1 << 40}
    values = {a.name: wide.get(a.code, 0) + 16 * (i + 1) for i, a in enumerate(variant.arguments)}
    pointers = [values[a.name] for a in variant.arguments if a.code == "Q"]
    launch = launcher(gpu, variant, grid, **{a.name: values[a.name] for a in variant.arguments if a.code != "Q"})
    return variant, lambda: launch(*pointers), values


def test_the_library_is_the_copy_that_is_already_loaded(stub):
    assert HipDriver.loaded_library()._handle == stub.library._handle


def test_a_torch_without_the_library_is_reported():
    with pytest.raises(RuntimeError, match="has not loaded libamdhip64"):
        HipDriver.loaded_library()


def test_loading_opts_out_of_stream_capture_and_back_in(stub):
    variant, _, _ = prepare(TwoDevices().gpu(0))
    assert stub.calls() == [
        "hipThreadExchangeStreamCaptureMode relaxed",
        "hipModuleLoadData ELF",
        f"hipModuleGetFunction {variant.kernel}",
        "hipThreadExchangeStreamCaptureMode global",
    ]


def test_a_launch_arrives_as_the_header_declares_it(stub):
    variant, launch, values = prepare(TwoDevices().gpu(0), (70000, 5, 3))
    stub.calls()
    launch()
    block = f"block {variant.threads} 1 1 shared {variant.shared_bytes}"
    assert stub.calls() == [f"hipModuleLaunchKernel grid 70000 5 3 {block} stream {STREAMS[0]:#x}"]
    arrived = stub.arguments()
    assert {a.name: struct.unpack_from(a.code, arrived, a.offset)[0] for a in variant.arguments} == values
    assert len(arrived) == variant.argument_bytes
    assert arrived[-16:] == bytes(16)  # Triton's two scratch pointers


@pytest.mark.parametrize("name", ["hipModuleLoadData", "hipModuleGetFunction"])
def test_a_failed_load_is_named_cleared_and_can_be_retried(stub, name):
    gpu = TwoDevices().gpu(0)
    stub.fail(name)
    with pytest.raises(RuntimeError, match=rf"{name} failed: the stub was told to fail .*{stub.number('failure')}"):
        prepare(gpu)
    assert stub.number("last_error") == 0  # or torch would report it as its own
    assert stub.calls()[-1] == "hipThreadExchangeStreamCaptureMode global"
    stub.fail("")
    prepare(gpu)
    assert "hipModuleLoadData ELF" in stub.calls()


def test_a_failed_launch_is_named_cleared_and_not_repeated(stub):
    variant, launch, _ = prepare(TwoDevices().gpu(0))
    stub.calls()
    stub.fail("hipModuleLaunchKernel")
    with pytest.raises(RuntimeError, match=f"{variant.name} failed: the stub was told to fail"):
        launch()
    assert stub.number("last_error") == 0
    assert len(stub.calls()) == 1


@pytest.mark.parametrize("fails", [False, True])
def test_a_launch_selects_its_device_and_restores_the_current_one(stub, fails):
    devices = TwoDevices()
    _, launch, _ = prepare(devices.gpu(1))
    assert devices.current == 0
    stub.fail("hipModuleLaunchKernel" if fails else "")
    with pytest.raises(RuntimeError) if fails else contextlib.nullcontext():
        launch()
    assert devices.seen == [("hipModuleLoadData", 1), ("hipModuleLaunchKernel", 1)]
    assert stub.calls()[-1].endswith(f"stream {STREAMS[1]:#x}")
    assert devices.current == 0
