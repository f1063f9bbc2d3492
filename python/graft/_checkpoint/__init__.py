"""From a Hugging Face checkpoint to a graph whose inputs include its tensors.

The graph comes from the model's definition in transformers. No weight is read.
"""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from .. import _arrays, _pretrained
from .._errors import Error, reason
from .._model import Model
from .decoder import Caller
from .eager import Eager, ReadsElements
from .files import SAFETENSORS, convert_pickles, headers, shards
from .kept import kept_graph
from .lengths import Branches, Lengths, model_line
from .loading import loaded

__all__ = ["convert_pickles", "load", "trace"]

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Whatever goes wrong in the model's code becomes one sentence."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        line = model_line(traceback.extract_tb(error.__traceback__))
        if isinstance(error, Branches):
            why = str(error)
        elif isinstance(error, ReadsElements):
            why = f"{line} branches on the elements of a tensor"
        else:
            why = f"{line} fails with {reason(error)}"
        raise Error(f"{name} cannot run: {why}", "unsupported") from error


def trace(
    folder: Path,
    dtype: str | None = None,
    *,
    files: Sequence[Path] | None = None,
    name: str | None = None,
    bound: Any = None,
) -> Model:
    """`files` are its safetensors, if they are elsewhere. `name` is for messages."""
    name = name or str(folder)
    config = _pretrained.without_own_code(
        name, transformers.AutoConfig.from_pretrained, folder
    )
    eager = Eager(Lengths(_pretrained.longest_sequence(config)))
    tensors = {
        key: eager.input(key, *header)
        for key, header in headers(files or shards(folder, SAFETENSORS)).items()
    }
    weights = {eager.tracer.memory.read(x): key for key, x in tensors.items()}
    with explained(name):
        model = loaded(eager, name, config, tensors, dtype and DTYPES[dtype])
        traced = Caller(eager, model).trace()
    return Model(kept_graph(name, traced, weights, bound))  # type: ignore[arg-type]


def load(folder: Path, dtype: str | None = None) -> Model:
    """With the weights in it."""
    bound = {}
    for path in shards(Path(folder), SAFETENSORS):
        bound |= safetensors.torch.load_file(path)
    return trace(Path(folder), dtype, bound=_arrays.settled(bound))
