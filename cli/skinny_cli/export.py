"""Writes the installed package as a Hub kernel tree."""

import base64
import hashlib
import importlib.util
import json
import shutil
import tempfile
from pathlib import Path

NAME, VERSION, LICENSE = "skinny-kernels", 1, "Apache-2.0"  # as in build.toml
# The variant follows torch's build. Each takes the targets whose names start so.
BACKENDS = {"rocm": ("gfx",), "cuda": ("sm_",), "cpu": ()}
_OPS = """import torch

ops = torch.ops.{id}


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{id}::{{op_name}}"
"""


def installed_package() -> Path:
    spec = importlib.util.find_spec("skinny_kernels")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def export(folder: Path, package: Path | None = None) -> dict[str, list[str]]:
    """Write `folder/build/torch-{rocm,cuda,cpu}`, replacing an earlier export. Returns each variant's targets."""
    package = package or installed_package()
    targets = sorted(path.parent.name for path in package.glob("binaries/*/manifest.json"))
    if not targets:
        raise ValueError(
            f"{package} has no binaries. `pip install .` builds them; in a checkout, so does `make compile`"
        )
    variants = {f"torch-{backend}": backend for backend in BACKENDS}
    build = folder / "build"
    for path in (build / name for name in variants):
        if path.exists() and not is_an_export(path):
            raise ValueError(f"{path} exists and is not an export of {NAME}; choose another folder")

    sources = {
        path.relative_to(package).as_posix(): path.read_bytes()
        for path in package.rglob("*.py")
        if path.name != "_ops.py"
    }
    included = {name: [t for t in targets if t.startswith(BACKENDS[backend])] for name, backend in variants.items()}
    build.mkdir(parents=True, exist_ok=True)
    # Written aside first, so that a failure leaves the earlier export whole.
    with tempfile.TemporaryDirectory(dir=folder) as aside:
        for name, backend in variants.items():
            binaries = (path for target in included[name] for path in (package / "binaries" / target).iterdir())
            files = sources | {path.relative_to(package).as_posix(): path.read_bytes() for path in binaries}
            _write_variant(Path(aside, name), backend, files)
        for name in variants:
            shutil.rmtree(build / name, ignore_errors=True)
            Path(aside, name).rename(build / name)
    return included


def is_an_export(variant: Path) -> bool:
    metadata = variant / "metadata.json"
    return metadata.is_file() and f'"{NAME}"' in metadata.read_text(errors="replace")


def digests(files: dict[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(hashlib.sha256(files[name]).digest()).decode() for name in sorted(files)}


def _write_variant(folder: Path, backend: str, files: dict[str, bytes]) -> None:
    # The id names the module and the op namespace. It follows the content, so that builds never mix in a process.
    content = hashlib.sha256(json.dumps(digests(files)).encode()).hexdigest()[:12]
    identity = f"_{NAME.replace('-', '_')}_{backend}_{content}"
    files = files | {"_ops.py": _OPS.format(id=identity).encode()}
    metadata = {
        "name": NAME,
        "id": identity,
        "version": VERSION,
        "license": LICENSE,
        "python-depends": [],
        "backend": {"type": backend},
        "digest": {"algorithm": "sha256", "files": digests(files)},
    }
    for name, data in (files | {"metadata.json": json.dumps(metadata, indent=1).encode()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
