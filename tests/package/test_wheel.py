"""Builds the wheel on the installed package, and runs tests/python on that."""

import os
import sys

import pytest
from building import ROOT, cached, run

pytestmark = pytest.mark.xdist_group("package")


def test_the_wheel(prefix, tmp_path, capsys):
    if "-fsanitize" in cached("CMAKE_CXX_FLAGS_RELEASE"):
        pytest.skip("Python cannot load a library with sanitizers")
    pip = [sys.executable, "-m", "pip"]
    settings = [
        "cmake.source-dir=python",
        "cmake.build-type=Debug",
        f"cmake.define.CMAKE_PREFIX_PATH={prefix}",
    ]
    options = ["--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path]
    run(*pip, "wheel", ROOT, *options, *(f"--config-settings={x}" for x in settings))
    (wheel,) = tmp_path.glob("graft_attention-*.whl")
    site = tmp_path / "site é"
    run(*pip, "install", "--no-deps", "--target", site, wheel)
    for name in ("py.typed", "_native.pyi", "_export/__init__.py"):
        assert (site / "graft" / name).stat().st_size > 0 or name == "py.typed"
    path = f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": path}
    report = run(
        sys.executable, "-m", "pytest", "-q", ROOT / "tests/python", env=environment
    )
    with capsys.disabled():
        print(f"\ntests/python, on the wheel:\n{report.stdout}", file=sys.stderr)
    # scripts/setup installs PyTorch and transformers, so no test may skip for them.
    assert "could not import" not in report.stdout
