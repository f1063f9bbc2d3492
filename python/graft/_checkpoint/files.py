"""Converts the weights of a checkpoint that has no safetensors."""

import json
from pathlib import Path

import safetensors.torch
import torch

from .._errors import Error, reason

PICKLE, INDEX = "pytorch_model.bin", ".index.json"


def shards(folder: Path) -> list[Path]:
    """The one file, or else those of its index."""
    index = folder / f"{PICKLE}{INDEX}"
    if (folder / PICKLE).is_file() or not index.is_file():
        return [folder / PICKLE]
    listed = json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"]
    return [folder / shard for shard in sorted(set(listed.values()))]


def convert_pickles(folder: Path, target: Path) -> dict[str, str]:
    """Writes pytorch_model.bin, or each shard, as safetensors. It runs no code.

    It gives the file of each tensor.
    """
    places: dict[str, str] = {}
    for path in shards(folder):
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle raises all kinds.
            raise Error(f"cannot read {path}: {reason(error)}") from None
        written = target / f"{path.stem}.safetensors"
        # The format cannot say that two tensors share their memory.
        apart = {name: tensors.pop(name).contiguous().clone() for name in list(tensors)}
        safetensors.torch.save_file(apart, written)
        places |= dict.fromkeys(apart, written.name)
    return places
