"""Tells the library where pip has put NVIDIA's libraries."""

import importlib.util
import os
from pathlib import Path

VARIABLE = "GRAFT_LIBRARY_PATH"
# CUDA 13's wheels share a folder; those of CUDA 12 have one each.
PACKAGES = ("cu13", "cudnn", "cuda_nvrtc", "cublas", "nccl")


def announce() -> None:
    """They come before the system's, because PyTorch may share them later."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    found = [Path(root, package, "lib") for root in roots or () for package in PACKAGES]
    folders = os.environ.get(VARIABLE, "").split(os.pathsep)
    folders += [str(folder) for folder in found if folder.is_dir()]
    if any(folders):
        os.environ[VARIABLE] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
