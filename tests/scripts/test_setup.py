"""What scripts/setup takes for a driver and its GPUs, and for a wheel."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SETUP = Path(__file__).resolve().parents[2] / "scripts/setup"
# Makes each folder that the script keeps of a package.
PIP = """[ -z "$NO_CONDA" ] || [ "$1" = -m ] || exit 1
while [ $# -gt 0 ] && [ "$1" != --target ] && [ "${1%.py}" = "$1" ]; do shift; done
[ $# = 0 ] || mkdir -p "$2/onnx" "$2/tvm_ffi/include/dlpack" \
  "$2/nvidia" "$2/include/onnxruntime/core/session" "$2/rattler" "$2/lib"
[ $# = 0 ] || { mkdir "$2/x.dist-info" && echo text > "$2/x.dist-info/LICENSE"; }
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def set_up(tmp_path, gpus, option):
    """Gives the pins of what it fetched."""
    (tmp_path / "scripts").mkdir()
    shutil.copy(SETUP, tmp_path / "scripts")
    write_program(tmp_path / ".deps/venv/bin/python", PIP)
    rows = "\n".join(gpus)
    answer = f'if [ "$1" = --list-gpus ]; then echo "GPU 0"; else echo "{rows}"; fi'
    write_program(tmp_path / "bin/nvidia-smi", answer if gpus else "exit 9")
    path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "CUDA_HOME": str(tmp_path / "none")}
    command = [tmp_path / "scripts/setup", option]
    subprocess.run(command, env=environment, check=True)
    return " ".join(file.read_text() for file in tmp_path.glob(".deps/*/pins"))


@pytest.mark.parametrize(
    ("gpus", "major"),
    [
        (["580.65.06, 9.0"], 13),
        (["610.12, 7.5", "610.12, 12.0"], 13),
        (["535.183.01, 8.0"], 12),
        (["575.57.08, 12.0"], 12),
        (["580.65.06, 9.0", "580.65.06, 7.0"], 12),
    ],
)
def test_the_libraries_suit_the_driver_and_every_gpu(tmp_path, gpus, major):
    pins = set_up(tmp_path, gpus, "--headers")
    assert f"nvidia-cudnn-cu{major}=" in pins
    for package in ("nvidia-cuda-nvrtc-cu12=", "nvidia-cublas-cu12="):
        assert (package in pins) == (major == 12)


@pytest.mark.parametrize("option", ["--headers", "--cuda-headers"])
def test_without_a_gpu_cuda_is_fetched_on_request(tmp_path, option):
    assert ("nvidia" in set_up(tmp_path, [], option)) == (option == "--cuda-headers")


def test_a_toolchain_has_cudas_headers_and_keeps_licences(tmp_path):
    pins = set_up(tmp_path, [], "--toolchain")
    assert "libcublas-dev" in pins and "cudnn-frontend" in pins
    assert "nvidia-cublas" not in pins
    assert (tmp_path / ".deps/onnx-source/licenses/LICENSE").read_text() == "text\n"


def test_only_a_toolchain_needs_conda_forge(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NO_CONDA", "1")
    assert "onnxruntime" not in set_up(tmp_path_factory.mktemp("a"), [], "--headers")
    with pytest.raises(subprocess.CalledProcessError):
        set_up(tmp_path_factory.mktemp("b"), [], "--toolchain")
