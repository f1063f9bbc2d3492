"""From a Hugging Face checkpoint to a graph whose inputs include its tensors.

The graph comes from the model's definition in transformers. No weight is read.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from .. import _arrays, _pretrained
from .._errors import Error, reason
from .._model import Model
from .decoder import Caller, Traced
from .eager import Eager
from .files import SAFETENSORS, convert_pickles, headers, shards
from .kept import kept_graph
from .lengths import Lengths, Untraceable, model_line
from .loading import loaded
from .state import MODULES

__all__ = ["convert_pickles", "load", "trace"]

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def refusal(name: str, error: Exception) -> Error:
    """Whatever goes wrong in the model's code becomes one sentence."""
    why = str(error)
    if not isinstance(error, Untraceable):
        why = f"{model_line(error)} fails with {reason(error)}"
    return Error(f"{name} cannot run: {why}", "unsupported")


def ways(caller: Caller) -> Iterator[Callable[[], Traced]]:
    """To call a model that has a state, the fastest first."""
    if found := caller.probe():
        argument, state = found
        if not any(x.scanned and x.path[0] != MODULES for x in state.slots):
            yield partial(caller.with_state, argument, state)
        yield partial(caller.with_state, argument, state, new=1)
        yield partial(caller.with_state, argument, state, new=1, batch=1)


def fastest(name: str, caller: Caller, keep: Callable[[Traced], Any]) -> Model:
    """A model's own code raises all kinds of error."""
    failure = None
    try:
        for way in ways(caller):
            try:
                return Model(keep(way()))
            except Exception as error:
                failure = error
    except Exception as error:
        failure = error
    try:
        return Model(keep(caller.without_state()))
    except Exception as error:
        raise refusal(name, failure or error) from failure or error


def trace(
    folder: Path,
    dtype: str | None = None,
    *,
    name: str | None = None,
    bound: Any = None,
) -> Model:
    """`name` is for messages."""
    name = name or str(folder)
    config = _pretrained.without_own_code(
        name, transformers.AutoConfig.from_pretrained, folder
    )
    eager = Eager(Lengths(_pretrained.longest_sequence(config)))
    files = shards(folder, getattr(config, "transformers_weights", None) or SAFETENSORS)
    tensors = {key: eager.input(*header) for key, header in headers(files).items()}
    weights = {eager.tracer.memory.read(x): key for key, x in tensors.items()}
    try:
        model = loaded(eager, name, config, tensors, dtype and DTYPES[dtype])
    except Error:
        raise
    except Exception as error:
        raise refusal(name, error) from error
    keep = partial(kept_graph, weights=weights, bound=bound)
    return fastest(name, Caller(eager, model), keep)


def load(folder: Path, dtype: str | None = None) -> Model:
    """With the weights in it."""
    bound = {}
    for path in shards(Path(folder), SAFETENSORS):
        bound |= safetensors.torch.load_file(path)
    return trace(Path(folder), dtype, bound=_arrays.settled(bound))
