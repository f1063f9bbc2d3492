"""Exports small models with PyTorch, and compares Graft with transformers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("GRAFT_BINARY", ROOT / "build/bin/graft")


# Each takes seconds to export; scripts/check_architectures.py has the others.
@pytest.mark.parametrize("model_type", ["phi3", "distilbert"])
def test_an_architecture_gives_what_pytorch_does(tmp_path, model_type):
    script = ROOT / "scripts/check_architectures.py"
    result = subprocess.run(
        [sys.executable, script, tmp_path, "--only", model_type, "--graft", BINARY],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"ok     {model_type}-" in result.stdout
