"""Publishing to the loopback Hub, and loading from it. Every client is a process with that Hub's environment."""

import json
import shutil
import socket
import subprocess
import sys

import kernels
import pytest

from kernel_src.targets import TARGETS
from skinny_cli.export import export
from skinny_cli.verify import verified_files

from .loopback_hub import REPO, RefusalError, serve

OLDEST = kernels.__version__.startswith("0.16")
COMMANDS = {
    "skinny-kernels": "from skinny_cli.main import app; app()",
    "kernels": "import importlib.metadata as m; m.entry_points(group='console_scripts')['kernels'].load()()",
}
# kernels 0.16 loads from its cache only a revision that is there in full.
WHOLE_REPOSITORY = f"""
import sys, huggingface_hub
huggingface_hub.snapshot_download({REPO!r}, repo_type="kernel", revision=sys.argv[1])
"""
USER = """
import sys; sys.modules["triton"] = None
import pathlib, torch, kernels
kernel = kernels.{load}
x = torch.ones(2, 64, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
assert (kernel.linear(x, x) == 64).all()
assert "torch._dynamo" not in sys.modules and "transformers" not in sys.modules
print(kernel.__file__)
"""


@pytest.fixture
def hub():
    with serve() as hub:
        yield hub


@pytest.fixture
def run(hub, tmp_path):
    """Runs one of COMMANDS, or a program, and returns what it printed."""

    def run(program, *words, status=0, **variables):
        command = [sys.executable, "-c", COMMANDS.get(program, program), *words]
        environment = hub.environment(tmp_path / "home") | variables
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def publish(run, tree):
    return lambda *words, tree=tree, **options: run(
        "skinny-kernels", "publish", REPO, "--tree", tree, *words, **options
    )


def on_disk(tree):
    paths = (path for path in tree.glob("build/**/*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(tree)): path.read_bytes() for path in paths}


def test_the_first_release(hub, run, tree):
    output = run("skinny-kernels", "publish", REPO)
    assert hub.creation == {"organization": "example", "name": "skinny-kernels", "type": "kernel"}
    assert len(hub.commits) == 3 and f"commit {hub.sha('v1')}" in output  # creation, v1 and the card
    assert hub.files("main").keys() == {".gitattributes", "README.md"}
    assert hub.files("v1") == hub.files("main") | on_disk(tree)
    card = hub.files("main")["README.md"].decode()
    assert card.startswith("---\nlibrary_name: kernels") and f'get_kernel("{REPO}", version=1' in card
    run("skinny-kernels", "publish", REPO)
    assert len(hub.commits) == 3


def test_a_release_replaces_the_build_and_nothing_else(hub, publish, tree, other_tree):
    publish("--private", tree=other_tree)
    assert hub.creation["visibility"] == "private"
    hub.commit("v1", hub.files("v1") | {"benchmarks/benchmark.py": b"kept"})
    before = len(hub.commits)
    publish()
    assert len(hub.commits) == before + 1 and on_disk(other_tree).keys() - on_disk(tree).keys()
    assert hub.files("v1") == hub.files("main") | on_disk(tree) | {"benchmarks/benchmark.py": b"kept"}


@pytest.mark.parametrize(("branch", "name"), [("v1", "metadata.json"), ("v2", "metadata.json"), ("v1", "__init__.py")])
def test_another_kernels_repository_is_left_alone(hub, publish, branch, name):
    hub.commit("main", {})
    hub.commit(branch, {f"build/torch-cuda/{name}": b'{"name": "activation"}'})
    before = dict(hub.branches)
    assert f"build/torch-cuda on {branch}, which is not skinny-kernels" in publish(status=2)
    assert hub.branches == before


def test_a_commit_made_meanwhile_stops_the_release(hub, publish):
    hub.before_commit = lambda: hub.commit("v1", {"theirs": b""})
    assert "A commit has happened since" in publish(status=2)
    assert hub.files("v1") == {"theirs": b""} and "README.md" not in hub.files("main")


def test_a_failed_release_leaves_the_last_one(hub, publish, other_tree):
    def fail():
        raise RefusalError(403, "Over the quota")

    publish()
    before, hub.before_commit = dict(hub.branches), fail
    assert "Over the quota" in publish(tree=other_tree, status=2)
    assert hub.branches == before


def test_mistakes_in_the_connection_get_a_message(hub, publish):
    assert "hf auth login" in publish(HF_TOKEN="", status=2)
    assert "Invalid credentials" in publish(HF_TOKEN="another-made-up-token", status=2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"The connection to {endpoint} failed" in publish(HF_ENDPOINT=endpoint, status=2)
    assert not hub.commits


def test_a_dry_run_and_a_refusal_ask_no_server(hub, publish, tree, tmp_path):
    assert f"Would publish {len(on_disk(tree)) + 1} files" in publish("--dry-run", HF_TOKEN="")
    assert "has no metadata.json" in publish("--dry-run", tree=tmp_path, status=2)
    assert "has no metadata.json" in publish(tree=tmp_path, status=2)
    assert not hub.requests


@pytest.mark.parametrize("repo", ["name", "a/b/c", 'a/b", version=2) #', "a/b\n", "a/<b>", "a/`b`", "a/{{b}}"])
def test_only_a_plain_repository_id_reaches_the_card(hub, run, repo):
    output = run("skinny-kernels", "publish", repo, status=2)
    assert ("Repo id must" in output or "write ORG/NAME" in output) and not hub.requests


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


def rename_the_kernel(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"name": "activation"}))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("torch-cuda", shutil.rmtree, "torch-cuda cannot be published: it has no metadata.json"),
        ("torch-cpu/metadata.json", truncate, "torch-cpu cannot be published: its metadata or a manifest is damaged"),
        ("torch-cpu/metadata.json", lambda path: path.write_text("[]"), "is damaged"),
        ("torch-cpu/metadata.json", rename_the_kernel, "not version 1 of skinny-kernels for cpu"),
        ("torch-cpu/layers.py", truncate, "layers.py fails its digest"),
        ("torch-cpu/ops", lambda path: (path / "notes.txt").touch(), "ops/notes.txt has no digest"),
        ("torch-rocm/binaries/gfx942/*.hsaco", truncate, "gfx942/.*hsaco fails its digest"),
        ("torch-rocm/binaries/gfx942", shutil.rmtree, "gfx942/.* is missing"),
    ],
)
def test_a_damaged_tree_is_refused(tree, tmp_path, pattern, damage, message):
    damage(next(shutil.copytree(tree / "build", tmp_path / "build").glob(pattern)))
    with pytest.raises(ValueError, match=message):
        verified_files(tmp_path)


def change_a_block_size(path):
    path.write_text(path.read_text().replace('"threads": 256', '"threads": 512', 1))


def put_gfx942_there(path):
    shutil.copytree(path.parent / "gfx942", path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        *((name, shutil.rmtree, f"no binaries for {name}. Build with SKINNY_KERNELS_TARGETS=all") for name in TARGETS),
        ("sm_90/*.cubin", truncate, "sm_90/.*cubin is missing, or does not match its manifest"),
        ("sm_90/*.cubin", lambda path: path.unlink(), "sm_90/.*cubin is missing"),
        ("sm_90/manifest.json", truncate, "is damaged"),
        ("sm_90/manifest.json", change_a_block_size, "sm_90/manifest.json does not match its own checksum"),
        ("gfx950", put_gfx942_there, "gfx950 was compiled for gfx942"),
    ],
)
def test_an_export_of_a_damaged_package_is_refused(package, tmp_path, pattern, damage, message):
    damage(next((package / "binaries").glob(pattern)))
    export(tmp_path, package)
    with pytest.raises(ValueError, match=message):
        verified_files(tmp_path)


@pytest.mark.slow
def test_get_kernel_and_then_offline(hub, run, publish):
    publish()
    user = USER.format(load=f"get_kernel({REPO!r}, version=1, trust_remote_code=True)")
    assert f"/snapshots/{hub.sha('v1')}/" in run(user)
    if OLDEST:
        run(WHOLE_REPOSITORY, "v1")
    hub.requests.clear()
    assert f"/snapshots/{hub.sha('v1')}/" in run(user, HF_HUB_OFFLINE="1") and not hub.requests


@pytest.mark.slow
def test_a_lock_or_a_revision_outlasts_the_next_release(hub, run, publish, other_tree, tmp_path):
    publish()
    first = hub.sha("v1")
    (tmp_path / "pyproject.toml").write_text(f'[tool.kernels.dependencies]\n"{REPO}" = 1\n')
    if not OLDEST:
        assert "not from a trusted publisher" in run("kernels", "lock", ".", status=1)
        hub.trusted = True
    run("kernels", "lock", ".")
    publish(tree=other_tree)
    assert hub.sha("v1") != first
    run("kernels", "download", ".")
    if OLDEST:
        run(WHOLE_REPOSITORY, first)
    locked = USER.format(load=f"load_kernel({REPO!r}, lockfile=pathlib.Path('kernels.lock'))")
    assert f"/snapshots/{first}/" in run(locked, HF_HUB_OFFLINE="1")
    hub.trusted = False
    pinned = USER.format(load=f"get_kernel({REPO!r}, revision={first!r}, trust_remote_code=True)")
    assert f"/snapshots/{first}/" in run(pinned)
