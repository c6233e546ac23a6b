"""The compile step, and installing."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from kernel_src import targets
from kernel_src.catalogue import catalogue
from skinny_kernels.runtime.manifest import BINARIES, read_manifest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", targets.TARGETS)
def test_each_target_is_built_and_within_its_budget(name):
    variants = read_manifest(name).variants
    assert [variant.name for variant in variants] == [variant.name for variant in catalogue(targets.TARGETS[name])]
    assert len({variant.name for variant in variants}) == len(variants) <= 300
    assert sum(len(variant.read()) for variant in variants) <= 20e6


@pytest.mark.parametrize(
    ("value", "installed", "expected"),
    [
        ("sm_90, gfx942", {"gfx950"}, ["gfx942", "sm_90"]),
        ("", {"gfx950", "sm_75"}, ["gfx950"]),
        ("", {"sm_75"}, ["gfx942"]),
    ],
)
def test_which_targets_are_built(monkeypatch, value, installed, expected):
    monkeypatch.setenv("SKINNY_KERNELS_TARGETS", value)
    monkeypatch.setattr(targets, "_installed_gpus", lambda: installed)
    assert targets.wanted_targets() == expected


def test_an_unknown_target_is_an_error(monkeypatch):
    monkeypatch.setenv("SKINNY_KERNELS_TARGETS", "gfx942,mi300")
    with pytest.raises(ValueError, match=r"names mi300.*gfx942"):
        targets.wanted_targets()


def test_the_machines_gpus_are_found(tmp_path, monkeypatch):
    for node, version in enumerate((0, 90402, 90010)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 9.0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert targets._installed_gpus(tmp_path) == {"gfx942", "gfx90a", "sm_90"}


@pytest.mark.slow
def test_a_wheel_from_the_sdist_has_the_same_binaries_and_runs(tmp_path):
    ignored = shutil.ignore_patterns(".*", "binaries", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    environment = os.environ | {"SKINNY_KERNELS_TARGETS": "gfx90a"}
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source], env=environment, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    built = {path.name: path.read_bytes() for path in site.glob("skinny_kernels/binaries/*/*")}
    assert built == {path.name: path.read_bytes() for path in (BINARIES / "gfx90a").iterdir()}
    command = [sys.executable, "-m", "skinny_cli", "export", tmp_path / "hub"]
    assert "torch-rocm: gfx90a\n" in subprocess.check_output(command, cwd=site, text=True)
