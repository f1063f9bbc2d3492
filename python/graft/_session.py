"""Runs a model."""

import threading
from collections.abc import Mapping, Sequence

from . import _arrays, _native
from ._arrays import Array
from ._errors import Error
from ._model import Arm, Model, Path, Pin, loaded, request
from ._ranks import Devices, Ranked, check_one_choice


class Session(Ranked):
    """A model, planned for a device. Calls from several threads take turns.

    `bounds` gives sizes of the inputs their (least, greatest) values. A run plans
    only for a size without bounds that no plan at hand serves.

    With `no_copies` it keeps no memory for inputs and outputs, and plans at its first
    run. That suits one that only gets PyTorch tensors on its own device.

    `devices` splits it among several. Its inputs and outputs then go through the host.

    Random ops draw afresh in each run. Sessions with one `seed` draw the same series.
    """

    def __init__(
        self,
        model: Model | Path,
        *,
        device: str = "auto",
        devices: Devices | None = None,
        arm: Arm = "auto",
        kernel: str | None = None,
        pins: Sequence[Pin] = (),
        bounds: Mapping[str, tuple[int, int]] | None = None,
        no_copies: bool = False,
        seed: int | None = None,
    ) -> None:
        if seed is not None and not 0 <= seed < 2**64:
            raise Error(f"seed {seed} is not in [0, 2**64)")
        check_one_choice(device, devices)
        ranges = [(name, low, high) for name, (low, high) in (bounds or {}).items()]
        options = request(device, arm, kernel, pins, bounds=ranges, devices=devices)
        model = loaded(model, lazy=devices is not None)
        with model._lock:
            self._handle = _native.Session(model._handle, options, no_copies, seed)
        super().__init__(self._handle.place())
        self._weights = model._weights
        self._outputs = model.output_names
        self._gpu = self._handle.gpu()
        self._lock = threading.Lock()

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        *,
        asynchronous: bool = False,
    ) -> dict[str, Array]:
        """The named outputs, or all.

        They are NumPy arrays, unless an input is a PyTorch tensor: then they are
        tensors on its device. Those on the session's device are not copied, and the
        work is queued on PyTorch's current stream. Such a run waits only to report a
        bad index; if it is `asynchronous` or captured, `wait` does that.
        """
        if isinstance(outputs, str):
            outputs = [outputs]
        names = list(self._outputs if outputs is None else outputs)
        like = next(filter(_arrays.is_torch, inputs.values()), None)
        if self._holds(like):
            return self._launch(inputs, names, like, asynchronous)
        with self._lock:
            results = self._handle.run(_arrays.on_host(inputs), names)
        return {
            name: _arrays.from_result(result, like)
            for name, result in zip(names, results, strict=True)
        }

    def wait(self) -> None:
        """Waits for the runs, and raises if one of them met a bad index."""
        with self._lock:
            self._handle.wait()

    def _holds(self, x: Array) -> bool:
        if self.ranks > 1 or not _arrays.is_torch(x):
            return False
        return bool(
            x.is_cpu if self._gpu < 0 else x.is_cuda and x.get_device() == self._gpu
        )

    def _launch(
        self,
        inputs: Mapping[str, Array],
        names: list[str],
        like: Array,
        asynchronous: bool,
    ) -> dict[str, Array]:
        for name in names:
            if name not in self._outputs:
                raise Error(f'the model has no output "{name}"')
        made = {}

        def allocate(output: int, code: int, bits: int, shape: list[int]) -> int:
            tensor = _arrays.empty(like, shape, _arrays.NAMES[code, bits])
            made[self._outputs[output]] = tensor
            return int(tensor.data_ptr())

        here = {name: x for name, x in inputs.items() if self._holds(x)}
        operands = _arrays.operands(here)
        if len(here) < len(inputs):
            operands |= _arrays.on_host(
                {n: x for n, x in inputs.items() if n not in here}
            )
        with self._lock:
            self._handle.launch(
                operands, _arrays.stream_of(like), asynchronous, allocate
            )
        return {name: made[name] for name in names}
