import pytest
import torch
from typer.testing import CliRunner

from skinny_cli.main import app
from skinny_kernels.runtime.manifest import read_manifest

from ..simulator.posing import pose_as
from ..tools.test_check import some_of_gfx942
from ..tools.test_tune import clock  # noqa: F401


def run(*words):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    return result.exit_code, result.output


def test_export(tmp_path):
    code, output = run("export", str(tmp_path))
    assert code == 0 and "torch-rocm: gfx90a, gfx942, gfx950" in output


@pytest.mark.parametrize(("edit", "code"), [(None, 0), (lambda text: text.replace("v_rsq_f32", "v_rcp_f32"), 1)])
def test_check_exits_with_its_verdict(edit, code):
    with pose_as("gfx942", manifest=some_of_gfx942(), edit_assembly=edit):
        got, output = run("check", "--device", "cpu")
    assert got == code and f"{3 - code} of 3 binaries match fp64" in output


def test_tune(clock):  # noqa: F811
    with pose_as("gfx90a", units=2, manifest=read_manifest("gfx90a")):
        code, output = run("tune", "24x128", "--rows", "3", "--format", "fp16", "--device", "cpu")
    assert code == 0 and "8x24x128 fp16 x fp16, static: 1.00 us" in output and "tuning-v1.json" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tune", "4096"], "write NxK"),
        (["tune"], "nothing to tune"),
        (["check", "--device", "cuda:99"], "device is cuda:99"),
        (["check", "--device", "graphics"], "graphics"),
        (["bench", "everything"], "no suite 'everything'"),
        (["demo", "--model", "/no/such/folder"], "/no/such/folder"),
    ],
)
def test_mistakes_get_a_message(words, message):
    code, output = run(*words)
    assert code == 2 and message in output


@pytest.mark.slow
def test_demo():
    code, output = run("demo", "--tokens", "8", "--prompt", "What is the capital of France?")
    assert code == 0 and output.count("tokens/s") == 2 and output.count("Paris") == 2
    assert "Swapped 211 Linear, 30 SwiGLUMLP, 61 RMSNorm" in output
    assert ("linear: kernel" if torch.cuda.is_available() else "There is no GPU") in output
