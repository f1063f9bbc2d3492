import shutil

import pytest
from building import BUILD, run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder / "made")
    (archive,) = (folder / "made").glob("graft-*.tar.gz")
    run("tar", "-xf", archive, "-C", folder)
    shutil.rmtree(folder / "made")
    (unpacked,) = folder.iterdir()
    return unpacked.rename(folder / "moved here é")
