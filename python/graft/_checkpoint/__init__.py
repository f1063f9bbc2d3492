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
from typing import Any

import transformers
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .. import _hub, _pretrained
from .._errors import Error, reason
from .._fx.sizes import DTYPES
from .._model import Model
from .decoder import Caller
from .eager import Eager
from .kept import kept_graph
from .lengths import Lengths, Untraceable, model_line
from .loading import Loading, loaded
from .ways import fastest

__all__ = ["trace"]

TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}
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


def float_config(name: str, folder: Path) -> Any:
    """The library presents quantised weights as the floats that they stand for."""
    load = transformers.AutoConfig.from_pretrained
    config = _pretrained.without_own_code(name, load, folder)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def from_gguf(
    eager: Eager, name: str, config: Any, tensors: Any, dtype: Any, settings: Any
) -> Any:
    from .._gguf.weights import Weights, scale_frequencies

    named = Weights(name, settings["architecture"], config, tensors)
    with Loading(eager):
        weights = named.state_dict()
    model = loaded(eager, name, config, weights, dtype)
    if factors := settings.get("rope_freqs.weight"):
        scale_frequencies(model, factors)
    return model


def trace(path: Path, dtype: str | None = None, *, name: str | None = None) -> Model:
    """`path` is a folder or a GGUF file, and `name` is for messages."""
    name = name or str(path)
    description = _hub.describe(path)
    if _hub.is_gguf(path):
        from .._gguf.config import config_of, own_dtype

        config, dtype = config_of(name, description), dtype or own_dtype(description)
        load: Any = partial(from_gguf, settings=description["settings"])
    else:
        config, load = float_config(name, path), loaded
    eager = Eager(Lengths(_pretrained.longest_sequence(config)))
    tensors = {
        key: eager.input(x["shape"], TORCH_DTYPES[x["dtype"]])
        for key, x in description["tensors"].items()
    }
    weights = {eager.tracer.memory.read(x): key for key, x in tensors.items()}
    keep = partial(kept_graph, weights=weights)
    try:
        with ALONE, quiet(), without_collection():
            wanted = TORCH_DTYPES[dtype] if dtype else None
            model = load(eager, name, config, tensors, wanted)
            return Model(fastest(Caller(eager, model), eager.lengths, keep))
    except Error:
        raise
    except Exception as error:
        raise refusal(name, error) from error
