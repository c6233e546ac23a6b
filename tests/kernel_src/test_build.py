"""The compile step, and installing."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from kernel_src import targets
from kernel_src.catalogue import catalogue
from kernel_src.toolchain.compiler import compile_variant
from skinny_kernels.runtime.manifest import BINARIES, read_manifest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", targets.TARGETS)
def test_each_target_is_built_and_within_its_budget(name):
    variants = read_manifest(name).variants
    assert [variant.name for variant in variants] == [variant.name for variant in catalogue(targets.TARGETS[name])]
    assert len({variant.name for variant in variants}) == len(variants)
    assert sum(len(variant.read()) for variant in variants) <= 20e6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gfx90a", "sm_90"])
def test_a_build_is_reproducible(name, tmp_path, monkeypatch):
    """One variant of each kernel is compiled anew."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    target, built = targets.TARGETS[name], {variant.name: variant for variant in read_manifest(name).variants}
    for recipe in {recipe.kernel: recipe for recipe in reversed(catalogue(target))}.values():
        assert compile_variant(recipe, target).kernel == built[recipe.name].read()
    assert any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("value", "installed", "expected"),
    [
        ("sm_90, gfx942", {"gfx950"}, ["gfx942", "sm_90"]),
        ("all", {"gfx950"}, sorted(targets.TARGETS)),
        ("", {"gfx950", "sm_75"}, ["gfx950"]),
        ("", {"sm_75"}, ["gfx942"]),
        ("", {"sm_86", "sm_89", "sm_90"}, ["sm_80", "sm_90"]),
        ("", {"sm_87"}, ["gfx942"]),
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


@pytest.fixture
def source(tmp_path):
    """The checkout, with nothing built."""
    ignored = shutil.ignore_patterns(".*", "binaries", "build", "dist", "result", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored, symlinks=True)


def built(source, *options):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", *options, source], check=True)
    (file,) = (source / "dist").iterdir()
    return file


def committed(source):
    author = ["-c", "user.name=A maintainer", "-c", "user.email=maintainer@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "Release"]):
        subprocess.run(["git", *words], cwd=source, check=True)
    return f"git+{source.as_uri()}"


def new_venv(folder):
    """It sees this process's libraries, such as torch, but not the checkout. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    ours = (ROOT, ROOT / "torch-ext", ROOT / "cli")
    (site / "libraries.pth").write_text("\n".join(path for path in sys.path if Path(path).absolute() not in ours))
    return site


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "target"),
    [
        pytest.param(lambda source: built(source, "--wheel"), "gfx90a", id="wheel"),
        pytest.param(lambda source: built(source, "--sdist"), "gfx942", id="sdist"),
        pytest.param(committed, "sm_90", id="git"),
    ],
)
def test_an_install_has_the_same_binaries_and_runs_the_demo(package, target, source, tmp_path, monkeypatch):
    def run(program, *words):
        return subprocess.check_output([tmp_path / "venv/bin" / program, *words], cwd=tmp_path, text=True)

    monkeypatch.setenv("SKINNY_KERNELS_TARGETS", target)
    monkeypatch.delenv("SKINNY_KERNELS_STRICT")  # this machine's GPU may be another
    site = new_venv(tmp_path / "venv")
    run(
        "python",
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-build-isolation",
        "--force-reinstall",
        "--no-deps",
        package(source),
    )
    shutil.rmtree(source)
    installed = {path.name: path.read_bytes() for path in site.glob("skinny_kernels/binaries/*/*")}
    assert installed == {path.name: path.read_bytes() for path in (BINARIES / target).iterdir()}
    assert (site / "skinny_cli/CARD.md").read_bytes() == (ROOT / "CARD.md").read_bytes()
    assert f": {target}\n" in run("skinny-kernels", "export", "hub")
    output = run("skinny-kernels", "demo", "--tokens", "2")
    assert "Swapped 211 Linear" in output and output.count("tokens/s") == 2
