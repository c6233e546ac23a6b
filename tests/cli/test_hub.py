"""The exported tree, loaded in each of the ways that `kernels` and transformers have."""

import ast
import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import kernels
import pytest
import tomllib
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, KernelConfig

from skinny_cli import export as exporting
from skinny_cli.export import export

from ..models.test_swap import ALL_SWAPPED, logits, tiny
from ..support import paths
from .loopback_hub import serve

ROOT = Path(__file__).parents[2]
REPO = "example/skinny-kernels"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEVICE_TYPE = "rocm" if DEVICE == "cuda" and torch.version.hip else DEVICE


def assert_works(kernel):
    x = torch.ones(2, 64, dtype=torch.bfloat16, device=DEVICE)
    with kernel.record_paths() as routes:
        assert (kernel.linear(kernel.rms_norm(x, x[0], 0.0), x) == 64).all()
    assert paths(routes) == {"kernel" if DEVICE == "cuda" else "fallback"}


def test_the_tree(tree):
    general = tomllib.loads((ROOT / "build.toml").read_text())
    for backend, targets in {"rocm": ["gfx90a", "gfx942", "gfx950"], "cuda": ["sm_90"], "cpu": []}.items():
        variant = tree / "build" / f"torch-{backend}"
        metadata = json.loads((variant / "metadata.json").read_text())
        files = [p for p in variant.rglob("*") if p.is_file() and p.name != "metadata.json" and p.suffix != ".pyc"]
        digests = {
            str(p.relative_to(variant)): base64.b64encode(hashlib.sha256(p.read_bytes()).digest()) for p in files
        }
        assert {name: digest.encode() for name, digest in metadata["digest"]["files"].items()} == digests
        assert sorted(path.name for path in variant.glob("binaries/*")) == targets
        assert all(metadata[key] == general["general"][key] for key in ("name", "version", "license"))
        assert {path.suffix[1:] for path in files} <= set(general["torch-noarch"]["pyext"])


def test_the_official_parser_accepts_build_toml(tmp_path):
    rust = pytest.importorskip("kernels._rust", reason="this version of kernels has no parser for build.toml")
    assert len(rust.Build.open(ROOT).general.backends) == 3
    (tmp_path / "build.toml").write_text((ROOT / "build.toml").read_text() + "\nsrc = []\n")
    with pytest.raises((ValueError, OSError)):
        rust.Build.open(tmp_path)


def test_the_package_imports_only_torch_and_the_standard_library():
    for path in exporting.installed_package().rglob("*.py"):
        module = ast.parse(path.read_text())
        for node in ast.walk(module):
            absolute = isinstance(node, ast.ImportFrom) and node.level == 0
            names = [node.module] if absolute else [a.name for a in node.names] if isinstance(node, ast.Import) else []
            on_use = {"transformers"} if path.parent.name == "models" and node not in module.body else set()
            assert {name.split(".")[0] for name in names} <= {"torch", *sys.stdlib_module_names, *on_use}, path


def test_get_local_kernel(tree):
    assert_works(kernels.get_local_kernel(tree))


def test_local_kernels(tree, monkeypatch):
    monkeypatch.setenv("LOCAL_KERNELS", f"{REPO}={tree}")
    assert_works(kernels.get_kernel(REPO, version=1))


@pytest.mark.kernels_ci
@pytest.mark.skipif("LOCAL_KERNELS" not in os.environ, reason="the Hub's builder sets LOCAL_KERNELS to what it built")
def test_what_the_builder_built():
    assert_works(kernels.get_kernel(os.environ["LOCAL_KERNELS"].partition("=")[0], version=1, trust_remote_code=True))


@pytest.mark.slow
def test_get_kernel_from_a_hub_and_then_offline(tree, tmp_path):
    program = f"""
import sys; sys.modules["triton"] = None
import torch, kernels
kernel = kernels.get_kernel({REPO!r}, version=1, trust_remote_code=True)
x = torch.ones(2, 64, dtype=torch.bfloat16, device={DEVICE!r})
assert (kernel.linear(x, x) == 64).all() and kernel.__file__.startswith({str(tmp_path)!r})
assert "torch._dynamo" not in sys.modules and "transformers" not in sys.modules
"""
    with serve(REPO, tree) as endpoint:
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        subprocess.run([sys.executable, "-c", program], env=environment, check=True)
        if kernels.__version__.startswith("0.16"):  # offline, it wants every variant, and a note of v1's commit
            snapshot_download(REPO, repo_type="kernel", revision="v1", cache_dir=tmp_path, endpoint=endpoint)
    subprocess.run([sys.executable, "-c", program], env=environment | {"HF_HUB_OFFLINE": "1"}, check=True)


def test_two_builds_live_side_by_side(tree, tmp_path):
    package = shutil.copytree(exporting.installed_package(), tmp_path / "package")
    with (package / "__init__.py").open("a") as file:
        file.write("OTHER = True\n")
    export(tmp_path, package)
    first, second = kernels.get_local_kernel(tree), kernels.get_local_kernel(tmp_path)
    assert second.OTHER and not hasattr(first, "OTHER") and first._ops.ops is not second._ops.ops
    assert_works(first)
    assert_works(second)


def test_an_export_replaces_an_export_and_nothing_else(tmp_path):
    export(tmp_path)
    (stale := tmp_path / "build/torch-cpu/stale.py").touch()
    export(tmp_path)
    assert not stale.exists() and [path.name for path in tmp_path.iterdir()] == ["build"]
    (tmp_path / "build/torch-cpu/metadata.json").unlink()
    with pytest.raises(ValueError, match="not an export"):
        export(tmp_path)
    with pytest.raises(ValueError, match="no binaries"):
        export(tmp_path, tmp_path / "build/torch-cpu")


def ops_run(kernel, model):
    with kernel.record_paths() as routes:
        logits(model)
    return {op: sum(n for route, n in routes.items() if route.op == op) for op, *_ in routes}


@pytest.mark.parametrize("mode", [kernels.Mode.INFERENCE, kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE], ids=str)
def test_kernelize(tree, mode):
    kernel, model = kernels.get_local_kernel(tree), tiny(device=DEVICE)
    stock = logits(model)
    mapping = {
        name: {DEVICE_TYPE: kernels.LocalLayerRepository(repo_path=tree, layer_name=name)}
        for name in ("RMSNorm", "Linear", "SwiGLUMLP")
    }
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(kernel.tag_layers(model), mode=mode, device=DEVICE_TYPE)
    assert ops_run(kernel, model) == ALL_SWAPPED and (logits(model) - stock).norm() < 0.05 * stock.norm()
    assert not hasattr(torch.nn.Linear, "kernel_layer_name")


def test_kernel_config(tree, tmp_path, monkeypatch):
    tiny().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False).to(DEVICE)
    config = KernelConfig({"RMSNorm": f"{tree}:RMSNorm"}, use_local_kernel=True)
    if DEVICE == "cpu":  # which KernelConfig refuses; the mapping that it makes works there all the same
        monkeypatch.setattr(KernelConfig, "sanitize_kernel_mapping", lambda *_: None)
        monkeypatch.setattr("transformers.utils.kernel_config.add_to_mapping_local", _add_for_the_cpu)
    model.set_use_kernels(True, config)
    assert ops_run(kernels.get_local_kernel(tree), model) == {"rms_norm": 5}


def _add_for_the_cpu(layer_name, device, repo_name, mode, mapping):
    path, name = repo_name.split(":")
    mapping[layer_name] = {device: {mode: kernels.LocalLayerRepository(repo_path=Path(path), layer_name=name)}}
