import types

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import skinny_kernels
from skinny_cli import rocm
from skinny_cli.demo import compare
from skinny_cli.main import DEMO_PROMPT, app
from skinny_kernels.runtime.manifest import read_manifest

from ..conftest import SMOLLM2
from ..simulator.posing import pose_as
from ..tools.test_check import some_of_gfx942
from ..tools.test_tune import clock  # noqa: F401


def run(*words):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    return result.exit_code, result.output


def test_version():
    assert run("--version") == (0, f"skinny-kernels {skinny_kernels.__version__}\n")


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
        (["bench", "--skip", "ours"], "'ours' cannot be skipped"),
        (["bench", "--baseline", "/no/such/folder"], "/no/such/folder is not a folder that"),
        (["demo", "--model", "/no/such/folder"], "/no/such/folder"),
    ],
)
def test_mistakes_get_a_message(words, message):
    code, output = run(*words)
    assert code == 2 and message in output


@pytest.fixture
def amd_host(monkeypatch, tmp_path):
    """With a torch that is not ROCm's."""
    monkeypatch.setattr(rocm, "KFD", tmp_path)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize("words", [["check"], ["tune", "64x64"], ["bench"]])
def test_an_amd_host_with_another_torch_is_told_what_to_install(amd_host, words):
    code, output = run(*words)
    assert code == 2 and "is not built for ROCm" in output and rocm.ROCM_TORCH in output


def test_a_torch_that_has_a_gpu_is_left_alone(amd_host, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", "7.2")
        assert rocm.wrong_torch() is None
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert rocm.wrong_torch() is None


@pytest.mark.parametrize(("after", "words"), [([0, 0], "are the same"), ([0, 1], "is a tie"), ([0, 2], "report it")])
def test_the_demo_says_why_its_texts_part(after, words):
    scores = [torch.tensor([[20.0, 19.875, 15.0]])] * 2
    text = compare([0, 0], after, scores, types.SimpleNamespace(decode="abc".__getitem__))
    assert words in text and ("token 2, where the stock model scores 'a' and" in text) == (after != [0, 0])


@pytest.mark.slow
def test_the_demos_prompt_has_no_tie():
    tokenizer, chat = AutoTokenizer.from_pretrained(SMOLLM2), [{"role": "user", "content": DEMO_PROMPT}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    out = model.generate(**inputs, max_new_tokens=64, do_sample=False, output_scores=True, return_dict_in_generate=True)
    best, second = torch.cat(out.scores).topk(2).values.unbind(1)
    assert len(best) == 64 and (best - second).min() > 0.75


@pytest.mark.slow
def test_the_demo_on_an_amd_host_with_another_torch(amd_host, may_fall_back):
    code, output = run("demo", "--tokens", "1")
    assert code == 0 and rocm.ROCM_TORCH in output and "no GPU" not in output.partition("Before")[0]


@pytest.mark.slow
def test_demo():
    code, output = run("demo", "--tokens", "8")
    assert (
        output.count("tokens/s") == 2 + 2 * ("The tokens are the same" in output) == 2 + 2 * torch.cuda.is_available()
    )
    assert code == 0 and output.count("def bubble_") == 2
    assert "The two texts are the same" in output
    assert "Swapped 211 Linear, 30 SwiGLUMLP, 61 RMSNorm" in output
    assert ("linear: kernel" if torch.cuda.is_available() else "There is no GPU") in output
