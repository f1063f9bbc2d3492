"""Graft as an execution provider of ONNX Runtime."""

import os
import threading
from typing import Any

import onnxruntime

from . import _native

NAME = "GraftExecutionProvider"

_registering = threading.Lock()


def _devices(name: str) -> list[Any]:
    return [x for x in onnxruntime.get_ep_devices() if x.ep_name == name]


def add_provider(options: Any, *, device: str = "cpu", arm: str = "auto") -> None:
    """Puts Graft after the providers that these SessionOptions have so far."""
    with _registering:
        if not _devices(NAME):
            # The loader finds the entry points in libgraft, which this file needs.
            onnxruntime.register_execution_provider_library(NAME, _native.__file__)
    options.add_provider_for_devices(_devices(NAME), {"device": device, "arm": arm})


def session(
    model: str | os.PathLike[str] | bytes,
    options: Any = None,
    *,
    device: str = "cpu",
    arm: str = "auto",
) -> Any:
    """An InferenceSession in which Graft runs the attention, and the CPU the rest."""
    if options is None:
        options = onnxruntime.SessionOptions()
    if not options.has_providers():
        add_provider(options, device=device, arm=arm)
        options.add_provider_for_devices(_devices("CPUExecutionProvider"), {})
    # Else it would answer an error by dropping the provider.
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)
