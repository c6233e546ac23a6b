import dataclasses

import pytest
import torch

import skinny_kernels as sk
from skinny_kernels.runtime import devices
from skinny_kernels.runtime.manifest import built_targets, read_manifest

from ..conftest import AMD_TARGETS, ON_GPU
from ..simulator.posing import pose_as


def test_every_amd_target_that_was_built_is_simulated():
    assert {target for target in built_targets() if target.startswith("gfx")} == set(AMD_TARGETS)


@pytest.mark.slow
@pytest.mark.parametrize("target", AMD_TARGETS)
def test_every_amd_binary_is_launched_and_matches_fp64(target, guarded):
    with pose_as(target) as pose:
        report = sk.check("cpu", progress=iter)
    assert report.passed, str(report)
    assert pose.launched == set(report.errors) == {variant.name for variant in read_manifest(target).variants}


@pytest.mark.parametrize("device", ON_GPU, indirect=True)
def test_every_binary_for_this_gpu_is_launched_and_matches_fp64(device, guarded):
    report = sk.check(progress=iter)
    assert report.passed, str(report)
    gpu = devices.gpu_of(device)
    assert set(gpu._functions) == set(gpu.manifest.variants)


def some_of_gfx942():
    manifest = read_manifest("gfx942")
    gemm, norm = manifest.select(loop="direct", dtype="bf16")[0], manifest.select(op="norm", fp8=True)[0]
    return dataclasses.replace(manifest, variants=(gemm, norm, manifest.only("sum_splits")))


def test_a_wrong_binary_is_named_in_the_report(capsys):
    manifest, state = some_of_gfx942(), torch.random.get_rng_state()
    with pose_as("gfx942", manifest=manifest, edit_assembly=lambda text: text.replace("v_rsq_f32", "v_rcp_f32")):
        report = sk.check("cpu")
    assert not report.passed and list(report.failures) == [manifest.variants[1].name]
    assert "2 of 3 binaries match" in str(report) and "gfx942" in str(report) and torch.__version__ in str(report)
    assert "3/3" in capsys.readouterr().err
    assert torch.equal(state, torch.random.get_rng_state())


def test_a_device_without_binaries_is_an_error():
    with pytest.raises(ValueError, match=r"device is cpu.*gfx942"):
        sk.check("cpu")
    with pytest.raises(ValueError, match="device is cuda:99"):
        sk.check("cuda:99")
