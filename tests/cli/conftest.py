import pytest

from skinny_cli.export import export


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export(folder)
    return folder
