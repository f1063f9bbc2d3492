"""A checkpoint's files of weights."""

import json
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch

from .._errors import Error, reason

SAFETENSORS, PICKLE, INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"


def shards(folder: Path, name: str) -> list[Path]:
    """The file of that name, or else those of its index."""
    index = folder / f"{name.removesuffix(INDEX)}{INDEX}"
    if not name.endswith(INDEX) and ((folder / name).is_file() or not index.is_file()):
        return [folder / name]
    listed = json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"]
    return [folder / shard for shard in sorted(set(listed.values()))]


def headers(files: Sequence[Path]) -> dict[str, tuple[list[int], torch.dtype]]:
    """The shape and type of each tensor."""
    found = {}
    for path in files:
        try:
            # For PyTorch it would reserve memory for all of the file.
            with safetensors.safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    entry = file.get_slice(name)
                    dtype = safetensors.torch._getdtype(entry.get_dtype())
                    found[name] = entry.get_shape(), dtype
        except safetensors.SafetensorError as error:
            raise Error(f"cannot read {path}: {error}") from None
    return found


def convert_pickles(folder: Path, target: Path) -> list[Path]:
    """Writes pytorch_model.bin, or each shard, as safetensors. It runs no code."""
    written = []
    for path in shards(folder, PICKLE):
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle raises all kinds.
            raise Error(f"cannot read {path}: {reason(error)}") from None
        written.append(target / f"{path.stem}.safetensors")
        # The format cannot say that two tensors share their memory.
        apart = {name: tensors.pop(name).contiguous().clone() for name in list(tensors)}
        safetensors.torch.save_file(apart, written[-1])
    return written
