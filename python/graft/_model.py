"""Models, and what the attention pass says of them."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from . import _graphs, _hub, _native
from ._errors import Error
from ._ranks import Devices, split_of

# `graft chat` starts without NumPy, so _arrays is imported where it is needed.
if TYPE_CHECKING:
    from ._arrays import Array

Arm: TypeAlias = Literal["auto", "decomposed", "fused", "measured"]
Path: TypeAlias = str | os.PathLike[str]
# A torch.nn.Module, and its example inputs: a dict of keywords, a tuple or one tensor.
Module: TypeAlias = Any
Examples: TypeAlias = Any
# DLPack's code and bits.
HALVES = {"f16": (2, 16), "bf16": (4, 16)}


class Pin(NamedTuple):
    """An arm or a kernel for some sites: a name with any `*`, "3" or "0-15"."""

    sites: str | int
    arm: Arm | None = None
    kernel: str | None = None


def check_positive(**sizes: int | None) -> None:
    """To the library, zero would mean the default."""
    for name, size in sizes.items():
        if size is not None and size < 1:
            raise Error(f"{name} {size} is not positive")


def request(
    device: str,
    arm: Arm,
    kernel: str | None,
    pins: Sequence[Pin],
    capacity: int | None = None,
    batch: int = 1,
    bounds: Sequence[tuple[str, int, int]] = (),
    devices: Devices | None = None,
    split_keys: bool | None = None,
) -> _native._Request:
    check_positive(capacity=capacity, batch=batch)
    named = [(str(pin.sites), pin.arm, pin.kernel) for pin in pins]
    split = split_of(devices, split_keys)
    return str(device), arm, kernel, capacity or 0, batch, bounds, named, *split


def encoded(path: Path) -> bytes:
    name = os.fsencode(path)
    if b"\0" in name:
        raise Error(f"the path {path!r} holds a null byte")
    return name


def is_module(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.nn.Module)


def in_memory(
    source: Module | _native.Model,
    inputs: Examples,
    axes: Mapping[str, Mapping[int, str]] | None,
) -> _native.Model:
    if isinstance(source, _native.Model):
        return source
    if inputs is None:
        raise Error("a module needs example inputs")
    from ._fx import modules

    return modules.translate(source, inputs, axes or {})


def from_files(
    source: Path,
    graph: Path | None,
    quantise: str | None,
    lazy: bool,
    files: contextlib.ExitStack,
) -> _native.Model:
    """`files` gets those that are made for it, and not kept."""
    path = encoded(source)
    if graph is None and _hub.is_checkpoint(source):
        ready = files.enter_context(_graphs.ready(_hub.Source(source)))
        path, graph = encoded(ready.folder), ready.graph
    return _native.load(path, None if graph is None else encoded(graph), quantise, lazy)


class Model:
    """A graph from a .onnx or .gir file, a checkpoint, or a module and example inputs.

    A checkpoint is a folder, a GGUF file, or the name of one on the Hugging Face Hub.
    Its graph is traced once and kept, unless it is given one as `graph`.

    `axes` names the sizes of a module's inputs that vary, as {"x": {0: "batch"}}.
    `dtype` converts the graph to half precision, and `quantise` its weights to "int4",
    "int4:N", "int8" or "fp8".

    The weights of a `lazy` model stay in their files, which must not change, until they
    are used. On several devices, a process then reads only its own shards.

    With `data`, those are the file's bytes, and no file is opened. `weights` then stand
    in for the initializers of their names. They are used where they lie, on the host or
    a GPU, and must not change.
    """

    def __init__(
        self,
        path: Path | Module,
        inputs: Examples = None,
        *,
        axes: Mapping[str, Mapping[int, str]] | None = None,
        dtype: Literal["f16", "bf16"] | None = None,
        quantise: str | None = None,
        graph: Path | None = None,
        lazy: bool = False,
        data: bytes | None = None,
        weights: Mapping[str, Array] | None = None,
    ) -> None:
        if data is None and weights is not None:
            raise Error("weights need the model's bytes as data")
        if dtype is not None and dtype not in HALVES:
            raise Error(f"dtype {dtype!r} is not f16 or bf16")
        self._lock = threading.Lock()
        # Sessions and decoders keep these alive too.
        self._weights: Mapping[str, Array] = {}
        if not is_module(path) and (inputs is not None or axes is not None):
            raise Error("example inputs and axes are only for a PyTorch module")
        if lazy and (is_module(path) or data is not None):
            raise Error("only a model from files can be lazy")
        if is_module(path) or isinstance(path, _native.Model):
            self._handle = in_memory(path, inputs, axes)
        elif data is None:
            with contextlib.ExitStack() as files:
                self._handle = from_files(path, graph, quantise, lazy, files)
                if lazy:
                    self._keep(files)
            quantise = None
        else:
            from . import _arrays

            self._weights = _arrays.settled(weights or {})
            operands = _arrays.operands(self._weights)
            self._handle = _native.Model(encoded(path), data, operands)
        if quantise is not None:
            self._handle.quantise(quantise)
        if dtype is not None:
            self._handle.convert(*HALVES[dtype])
        self.input_names: list[str] = self._handle.input_names()
        self.output_names: list[str] = self._handle.output_names()

    def _keep(self, files: contextlib.ExitStack) -> None:
        """Takes them over, for as long as it lives."""
        weakref.finalize(self, files.pop_all().close)

    def optimise(
        self,
        target: str = "auto",
        *,
        arm: Arm = "auto",
        kernel: str | None = None,
        pins: Sequence[Pin] = (),
        capacity: int | None = None,
    ) -> None:
        """Adds fused arms and selects among them, as `graft opt` does.

        Sessions and decoders do this themselves. It serves to save the result, or
        to select by measurement.
        """
        with self._lock:
            self._handle.optimise(request(target, arm, kernel, pins, capacity))

    def save(self, path: Path) -> None:
        """Writes a .gir file, with its large constants in a file beside it."""
        with self._lock:
            self._handle.save(encoded(path))


def loaded(model: Model | Path, *, lazy: bool = False) -> Model:
    return model if isinstance(model, Model) else Model(model, lazy=lazy)


def explain(
    model: Model | Path | Module,
    target: str | Examples = "auto",
    inputs: Examples | str = None,
    *,
    devices: Devices | None = None,
    split_keys: bool | None = None,
    arm: Arm = "auto",
    kernel: str | None = None,
    pins: Sequence[Pin] = (),
    capacity: int | None = None,
) -> dict[str, Any]:
    """The report of `graft explain --json`. The target "cuda:sm_90" needs no GPU.

    With `devices`, such as "8xsm_90", it is of one rank, and "ranks" has the split.
    A module's example inputs may come before the target or after it.
    """
    if not isinstance(target, str) and is_module(model):
        target, inputs = inputs or "auto", target
    options = request(
        target, arm, kernel, pins, capacity, devices=devices, split_keys=split_keys
    )
    lazy = devices is not None and not is_module(model)
    model = loaded(model, lazy=lazy) if inputs is None else Model(model, inputs)
    with model._lock:
        text = model._handle.explain(options)
    return dict(json.loads(text))


def verify(
    model: Model | Path | Module,
    inputs: Mapping[str, Array] | Examples = None,
    *,
    device: str = "auto",
    kernel: str | None = None,
    pins: Sequence[Pin] = (),
    capacity: int | None = None,
) -> dict[str, Any]:
    """The report of `graft verify --json`: each site's arms against fp64.

    Without inputs it makes some up. A failed check raises nothing: read "passed".
    """
    from . import _arrays

    if is_module(model):
        from ._fx import modules

        module, model = model, Model(model, inputs)
        given = modules.named_inputs(module, inputs).items()
        inputs = {name: x for name, x in given if name in model.input_names}
    model = loaded(model)
    options = request(device, "auto", kernel, pins, capacity)
    with model._lock:
        text = model._handle.verify(options, _arrays.on_host(inputs or {}))
    return dict(json.loads(text))
