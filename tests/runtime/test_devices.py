"""Finding a device's binaries, and what happens when they are absent or damaged."""

import shutil
import warnings
from types import SimpleNamespace

import pytest
import torch

import skinny_kernels as sk
from skinny_kernels.runtime import devices, manifest
from skinny_kernels.runtime.paths import Route, take

from ..simulator.posing import pose_as


@pytest.fixture
def rocm_machine(monkeypatch):
    names = ["gfx942:sramecc+:xnack-", "gfx950:sramecc+:xnack-", "gfx1100"]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda d: SimpleNamespace(gcnArchName=names[d.index]))
    devices.gpu_of.cache_clear()
    yield
    devices.gpu_of.cache_clear()


def test_the_fp8_format_follows_the_device(rocm_machine):
    formats = [sk.fp8_dtype(device) for device in ("cuda:0", "cuda:1", "cpu")]
    assert formats == [torch.float8_e4m3fnuz, torch.float8_e4m3fn, torch.float8_e4m3fn]


def test_a_gpu_without_binaries_gets_one_warning(rocm_machine):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [devices.gpu_of(torch.device("cuda:2")) for _ in range(2)] == [None, None]
    (warning,) = caught
    assert "SKINNY_KERNELS_TARGETS=gfx1100 pip install" in str(warning.message)


def test_strict_mode_refuses_only_the_fallback_on_a_gpu(monkeypatch):
    fallback, gpu = Route("linear", "fallback", "a reason"), torch.device("cuda")
    with sk.record_paths() as routes:
        with pytest.raises(RuntimeError, match=r"STRICT.*linear.*a reason"):
            take(fallback, gpu)
        take(fallback, torch.device("cpu"))
        take(fallback._replace(path="vendor"), gpu)
        monkeypatch.delenv("SKINNY_KERNELS_STRICT")
        take(fallback, gpu)
    assert routes == {fallback: 2, fallback._replace(path="vendor"): 1}


def test_strict_mode_on_a_gpu(real_gpu):
    x = torch.ones(2, 64, device=real_gpu)
    for call in (lambda: sk.linear(x, x), lambda: sk.rms_norm(x, x[0], 1e-5, residual=x)):
        with pytest.raises(RuntimeError, match="STRICT"):
            call()
    assert (x == 1).all()


@pytest.fixture
def copied_binaries(monkeypatch, tmp_path):
    shutil.copytree(manifest.BINARIES / "gfx90a", tmp_path / "gfx90a")
    monkeypatch.setattr(manifest, "BINARIES", tmp_path)
    return tmp_path / "gfx90a"


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(path.read_bytes()[:-1]), lambda path: path.unlink()])
def test_a_truncated_or_missing_binary_is_never_launched(copied_binaries, damage):
    for path in copied_binaries.glob("*.hsaco"):
        damage(path)
    with pose_as("gfx90a") as pose, pytest.raises(RuntimeError, match=r"hsaco (does not match|is missing).*Reinstall"):
        sk.silu_mul(torch.ones(1, 64, dtype=torch.float16))
    assert not pose.launched


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "variants": [{}]}'])
def test_a_damaged_manifest_is_a_clear_error(copied_binaries, text):
    (copied_binaries / "manifest.json").write_text(text)
    with pytest.raises(RuntimeError, match=r"Cannot read .*manifest.json.*Reinstall"):
        manifest.read_manifest("gfx90a")


def test_a_manifest_that_parses_but_was_changed_is_refused(copied_binaries):
    path = copied_binaries / "manifest.json"
    path.write_text(path.read_text().replace('"threads": 256', '"threads": 512', 1))
    with pytest.raises(RuntimeError, match="its own checksum"):
        manifest.read_manifest("gfx90a")


def test_another_targets_folder_is_refused(copied_binaries):
    copied_binaries.rename(copied_binaries.with_name("gfx942"))
    with pytest.raises(RuntimeError, match="it is for gfx90a"):
        manifest.read_manifest("gfx942")
