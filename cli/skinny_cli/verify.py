"""Reads a Hub tree, and refuses one that users could not rely on."""

import hashlib
import json
import runpy
from pathlib import Path

from .export import BACKENDS, NAME, VERSION, digests, installed_package


def verified_files(tree: Path) -> dict[str, bytes]:
    """The files of every variant, by their paths in the repository."""
    files: dict[str, bytes] = {}
    built: set[str] = set()
    needed: set[str] = set()
    for backend in BACKENDS:
        folder = tree / "build" / f"torch-{backend}"
        found = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in sorted(folder.rglob("*"))
            if path.is_file() and path.suffix != ".pyc"  # which loading the tree leaves behind
        }
        try:
            _check_metadata(found, backend)
            for path in folder.glob("binaries/*/manifest.json"):
                needed.update(_checked_manifest(found, path.parent.name))
                built.add(path.parent.name)
        except (ValueError, KeyError, TypeError) as error:
            reason = error if type(error) is ValueError else f"its metadata or a manifest is damaged ({error!r})"
            raise ValueError(f"{folder} cannot be published: {reason}") from error
        files |= {f"build/{folder.name}/{name}": data for name, data in found.items()}
    if not built or needed - built:
        raise ValueError(
            f"The tree has no binaries for {', '.join(sorted(needed - built)) or 'any target'}. "
            "Build with SKINNY_KERNELS_TARGETS=all"
        )
    return files


def _check_metadata(files: dict[str, bytes], backend: str) -> None:
    if "metadata.json" not in files:
        raise ValueError("it has no metadata.json. `skinny-kernels export` writes a whole tree")
    metadata = json.loads(files["metadata.json"])
    if (metadata["name"], metadata["version"], metadata["backend"]["type"]) != (NAME, VERSION, backend):
        raise ValueError(f"it is not version {VERSION} of {NAME} for {backend}")
    listed = dict(metadata["digest"]["files"])
    actual = digests({name: data for name, data in files.items() if name != "metadata.json"})
    for name in sorted(listed.keys() | actual.keys()):
        if listed.get(name) != actual.get(name):
            fault = "is missing" if name not in actual else "fails its digest" if name in listed else "has no digest"
            raise ValueError(f"{name} {fault}. Export again")


def _checked_manifest(files: dict[str, bytes], target: str) -> list[str]:
    """The targets of a complete build. Digests cannot show a binary that was damaged before the export."""
    manifest = json.loads(files[f"binaries/{target}/manifest.json"])
    # By its path, because importing the package needs torch. Never the tree's copy, which is what is being checked.
    if not runpy.run_path(str(installed_package() / "runtime" / "checksum.py"))["is_intact"](manifest):
        raise ValueError(f"binaries/{target}/manifest.json does not match its own checksum. Compile again")
    if manifest["target"] != target:
        raise ValueError(f"binaries/{target} was compiled for {manifest['target']}. Compile again")
    for entry in manifest["variants"]:
        name = f"binaries/{target}/{entry['file']}"
        if name not in files or hashlib.sha256(files[name]).hexdigest() != entry["sha256"]:
            raise ValueError(f"{name} is missing, or does not match its manifest. Compile again")
    return manifest["all_targets"]
