"""From a Hugging Face checkpoint to a graph whose inputs include its tensors.

The graph comes from the model's definition in transformers. No weight is read.
"""

import contextlib
import gc
import logging
import threading
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .. import _pretrained
from .._errors import Error, reason
from .._model import Model
from .decoder import Caller
from .eager import Eager
from .files import SAFETENSORS, headers, shards
from .kept import kept_graph
from .lengths import Lengths, Untraceable, model_line
from .loading import loaded
from .ways import fastest

__all__ = ["trace"]

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# A trace changes settings of the whole process while it runs.
ALONE = threading.Lock()


def refusal(name: str, error: Exception) -> Error:
    """Whatever goes wrong in the model's code becomes one sentence."""
    if isinstance(error, Untraceable):
        why = str(error)
    elif isinstance(error, GuardOnDataDependentSymNode):
        why = f"{model_line(error)} branches on a size that comes from the tokens"
    else:
        why = f"{model_line(error)} fails with {reason(error)}"
    return Error(f"{name} cannot run: {why}", "unsupported")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """What transformers says of loading and of slow kernels is not true of a trace."""
    logs = transformers.logging
    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        if logs.is_progress_bar_enabled():
            undo.callback(logs.enable_progress_bar)
            logs.disable_progress_bar()
        yield


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A trace keeps nearly all that it makes, so looking for cycles only costs time."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        yield


def trace(folder: Path, dtype: str | None = None, *, name: str | None = None) -> Model:
    """`name` is for messages."""
    name = name or str(folder)
    config = _pretrained.without_own_code(
        name, transformers.AutoConfig.from_pretrained, folder
    )
    eager = Eager(Lengths(_pretrained.longest_sequence(config)))
    files = shards(folder, getattr(config, "transformers_weights", None) or SAFETENSORS)
    tensors = {key: eager.input(*header) for key, header in headers(files).items()}
    weights = {eager.tracer.memory.read(x): key for key, x in tensors.items()}
    keep = partial(kept_graph, weights=weights)
    try:
        with ALONE, quiet(), without_collection():
            model = loaded(
                eager, name, config, tensors, DTYPES[dtype] if dtype else None
            )
            return Model(fastest(Caller(eager, model), eager.lengths, keep))
    except Error:
        raise
    except Exception as error:
        raise refusal(name, error) from error
