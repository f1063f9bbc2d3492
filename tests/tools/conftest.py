import pytest
from driver import Graft


@pytest.fixture
def graft(tmp_path):
    folder = tmp_path / "a folder, é"
    folder.mkdir()
    return Graft(folder)
