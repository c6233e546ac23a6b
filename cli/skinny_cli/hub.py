"""Loads the package the way that Hub users get it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from .export import NAME, export


@contextmanager
def exported_kernel() -> Iterator[Any]:
    """Export to a temporary folder, and load that with `get_kernel`, redirected so that it asks no server."""
    from kernels import get_kernel

    repo = f"local/{NAME}"
    with tempfile.TemporaryDirectory() as folder:
        export(Path(folder))
        redirects = ":".join(filter(None, (os.environ.get("LOCAL_KERNELS"), f"{repo}={folder}")))
        with mock.patch.dict(os.environ, LOCAL_KERNELS=redirects):
            kernel = get_kernel(repo, version=1)
        yield kernel
