"""Standard Attention ops for an ONNX file."""

import json
from collections.abc import Sequence
from typing import Any

from . import _native
from ._model import Path, Pin, encoded, request


def splice(model: Path, output: Path, *, pins: Sequence[Pin] = ()) -> dict[str, Any]:
    """Does what `graft opt MODEL -o OUTPUT.onnx --json` does, and gives its report."""
    options = request("cpu", "auto", None, pins, None)
    text = _native.splice(encoded(model), encoded(output), options)
    return dict(json.loads(text))
