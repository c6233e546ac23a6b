import shutil

import pytest

from skinny_cli.export import export, installed_package


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export(folder)
    return folder


@pytest.fixture
def package(tmp_path):
    """A copy, to change."""
    return shutil.copytree(installed_package(), tmp_path / "package")


@pytest.fixture
def other_tree(package, tmp_path):
    """Another build, with one more module."""
    (package / "other.py").write_text("OTHER = True\n")
    with (package / "__init__.py").open("a") as file:
        file.write("from .other import OTHER\n")
    export(tmp_path / "other", package)
    return tmp_path / "other"
