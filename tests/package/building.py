"""The build under test, and ways to run tools on it."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("GRAFT_BUILD", ROOT / "build")).resolve()
TINY_LLAMA = ROOT / "examples/tiny-llama/model.onnx"


def run(*command, codes=(0,), **options):
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, text=True, **options)
    assert result.returncode in codes, result.stdout + result.stderr
    return result


def cached(name):
    cache = (BUILD / "CMakeCache.txt").read_text(encoding="utf-8")
    found = re.search(rf"^{name}:\w+=(.*)", cache, re.M)
    return found[1] if found else ""
