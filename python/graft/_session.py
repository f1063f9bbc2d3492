"""Runs a model."""

import threading
from collections.abc import Mapping, Sequence

from . import _arrays, _native
from ._arrays import Array
from ._model import Arm, Model, Path, Pin, loaded, request


class Session:
    """A model, planned for a device. Calls from several threads take turns.

    `bounds` gives sizes of the inputs their (least, greatest) values. A run plans
    only for a size without bounds that no plan at hand serves.
    """

    def __init__(
        self,
        model: Model | Path,
        *,
        device: str = "auto",
        arm: Arm = "auto",
        kernel: str | None = None,
        pins: Sequence[Pin] = (),
        bounds: Mapping[str, tuple[int, int]] | None = None,
    ) -> None:
        model = loaded(model)
        ranges = [(name, low, high) for name, (low, high) in (bounds or {}).items()]
        options = request(device, arm, kernel, pins, bounds=ranges)
        with model._lock:
            self._handle = _native.Session(model._handle, options)
        self._outputs = model.output_names
        self._lock = threading.Lock()

    def run(
        self, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """The named outputs, or all.

        They are NumPy arrays, unless an input is a PyTorch tensor: then they are
        tensors on its device. Inputs and outputs pass through host memory.
        """
        if isinstance(outputs, str):
            outputs = [outputs]
        names = list(self._outputs if outputs is None else outputs)
        like = next(filter(_arrays.is_torch, inputs.values()), None)
        with self._lock:
            results = self._handle.run(_arrays.on_host(inputs), names)
        return {
            name: _arrays.from_result(result, like)
            for name, result in zip(names, results, strict=True)
        }
