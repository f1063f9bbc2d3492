"""Finds the attention in a model and grafts a fused kernel beside it."""

import importlib
from typing import TYPE_CHECKING

from . import _libraries, _native
from ._decoder import Decoder, StateTensor, generate
from ._engine import Engine, EngineStats, Event
from ._errors import Error
from ._model import Model, Pin, explain, verify

# These need NumPy, which takes longer to import than a small model does to start.
_LATER = {
    "Plan": "_plan",
    "Session": "_session",
    "attention": "_kernels",
    "attention_backward": "_kernels",
    "splice": "_splice",
    "linear_attention": "_kernels",
    "varlen_attention": "_kernels",
}

if TYPE_CHECKING:
    from ._kernels import (
        attention,
        attention_backward,
        linear_attention,
        varlen_attention,
    )
    from ._plan import Plan
    from ._session import Session
    from ._splice import splice
else:

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module 'graft' has no attribute {name!r}")
        module = importlib.import_module(f".{_LATER[name]}", __name__)
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATER})


__all__ = [
    "Decoder",
    "Engine",
    "EngineStats",
    "Error",
    "Event",
    "Model",
    "Pin",
    "Plan",
    "Session",
    "StateTensor",
    "attention",
    "attention_backward",
    "explain",
    "generate",
    "linear_attention",
    "splice",
    "varlen_attention",
    "verify",
]
__version__: str = _native.version()

_libraries.announce()
