"""Finds the attention in a model and grafts a fused kernel beside it."""

from . import _libraries, _native
from ._decoder import Decoder, generate
from ._errors import Error
from ._kernels import (
    attention,
    attention_backward,
    linear_attention,
    varlen_attention,
)
from ._model import Model, Pin, explain, verify
from ._plan import Plan
from ._session import Session
from ._splice import splice

__all__ = [
    "Decoder",
    "Error",
    "Model",
    "Pin",
    "Plan",
    "Session",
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
