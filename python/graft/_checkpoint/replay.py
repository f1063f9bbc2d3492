"""Translates each distinct call of PyTorch once, and replays it where it recurs.

Working out shapes and rules is nearly all that tracing costs. The Python of every layer
still runs, so two layers share a translation just as far as they make the same calls.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._functorch import is_batchedtensor
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from .._builder import Value, sources
from .._fx.memory import Place, Storage, View
from .._fx.tracer import Tracer

PLAIN = (
    *(int, bool, str, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Incomparable(Exception):
    """An argument of a kind whose equality says too little."""


@dataclass
class Operands:
    """The tensors of a call, as they were before it."""

    tensors: list[torch.Tensor]
    places: list[Place]
    values: list[Value]
    writes: list[int]


@dataclass
class Result:
    """An operand itself, if it has no `like`; or else a view of one, or a new one."""

    operand: int | None
    like: FakeTensor | None = None
    layout: int = 0
    # From the operand outwards. A new tensor has one, without a view.
    links: Sequence[tuple[Value, View | None]] = ()


@dataclass
class Recording:
    operands: list[Value]
    nodes: list[Value]
    # The new value of each operand that is written.
    written: dict[int, Value]
    results: list[Result]
    structure: TreeSpec | None


def twin(tensor: FakeTensor) -> FakeTensor:
    """As FakeTensor's constructor makes it, in a fraction of the time."""
    with in_kernel_invocation_manager(tensor.fake_mode):
        made = torch.Tensor._make_subclass(
            FakeTensor,
            tensor,
            dispatch_device=True,
            device_for_backend_keys=tensor.fake_device,
        )
    vars(made).update(vars(tensor))
    return made


class Replayer:
    """Calls are the same if they differ at most in the elements of their tensors."""

    def __init__(self, tracer: Tracer) -> None:
        self._builder, self._memory = tracer.builder, tracer.memory
        self._recordings: dict[Hashable, Recording] = {}
        # A number for each type, shape and strides, and the one that a place has.
        self._layouts: dict[Hashable, int] = {}
        self._layout_at: dict[Place, int] = {}

    def describe(
        self, function: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Hashable, Operands]:
        tensors: list[torch.Tensor] = []
        arguments = self._key((args, tuple(kwargs.items())), tensors)
        places = [self._memory.place(x) for x in tensors]
        values = [self._memory.read(x) for x in tensors]
        storages = [place.storage for place in places]
        sharing = [first_places(x) for x in (map(id, tensors), values, storages)]
        cast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = (function, arguments, *sharing, cast, torch.get_default_dtype())
        return key, Operands(tensors, places, values, [x.writes for x in storages])

    def knows(self, key: Hashable) -> bool:
        return key in self._recordings

    def record(self, key: Hashable, given: Operands, start: int, result: Any) -> None:
        """`start` is the first serial of the call. Odd calls are not recorded."""
        if [self._memory.place(x) for x in given.tensors] != given.places:
            return
        single = isinstance(result, torch.Tensor)
        leaves, structure = ([result], None) if single else tree_flatten(result)
        described = [self._result(x, given) for x in leaves if x is not None]
        results = [x for x in described if x]
        if result is not None and len(results) != len(leaves):
            return
        written = {
            i: self._memory.read(given.tensors[i])
            for i, place in enumerate(given.places)
            if place.storage.writes != given.writes[i]
        }
        own = [x for x, r in zip(leaves, results, strict=False) if r.operand is None]
        apart = [given.tensors[i] for i in written] + own
        if len({self._memory.place(x).storage for x in apart}) != len(apart):
            return
        made = [*written.values(), *(x for r in results for x, _ in r.links)]
        nodes = sources(made, set(given.values))
        if all(node.serial >= start for node in nodes):
            self._recordings[key] = Recording(
                given.values, nodes, written, results, structure
            )

    def replay(self, key: Hashable, given: Operands) -> Any:
        recording, builder = self._recordings[key], self._builder
        values = dict(zip(recording.operands, given.values, strict=True))
        for node in recording.nodes:
            operands = [values[x] for x in node.operands]
            values[node] = (
                builder.repeat(node, operands, builder.name) if operands else node
            )
        for i, value in recording.written.items():
            self._memory.write(given.tensors[i], values[value])
        results = [self._tensor(x, given, values) for x in recording.results]
        if recording.structure is None:
            return results[0]
        return tree_unflatten(results or [None], recording.structure)

    def _key(self, x: Any, tensors: list[torch.Tensor]) -> Any:
        kind = type(x)
        if kind in PLAIN:
            return kind, x
        if kind is float:
            return x.hex()  # It tells the two zeros apart.
        if kind in SYMBOLIC:
            return x.node.expr
        if kind in (tuple, list, torch.Size):
            return kind, *[self._key(each, tensors) for each in x]
        if kind is slice:
            return kind, self._key((x.start, x.stop, x.step), tensors)
        # PyTorch may read the elements of a fake tensor that it knows to be constant.
        fake = kind is FakeTensor and x.constant is None
        if fake or (kind is torch.Tensor and not is_batchedtensor(x)):
            tensors.append(x)
            return self._layout(x)
        raise Incomparable

    def _layout(self, x: torch.Tensor) -> int:
        place = self._memory.place(x)
        if place not in self._layout_at:
            facts = (x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj())
            self._layout_at[place] = self._layouts.setdefault(
                self._key(facts, []), len(self._layouts)
            )
        return self._layout_at[place]

    def _result(self, x: Any, given: Operands) -> Result | None:
        for i, tensor in enumerate(given.tensors):
            if x is tensor:
                return Result(i)
        if type(x) is not FakeTensor or x.constant is not None:
            return None
        value, place = self._memory.read(x), self._memory.place(x)
        if all(place.storage is not other.storage for other in given.places):
            return Result(None, twin(x), self._layout(x), [(value, None)])
        links: list[tuple[Value, View | None]] = []
        while place not in given.places:
            if not place.view:
                return None
            links.insert(0, (place.value, place.view))
            place = place.view.base
        return Result(given.places.index(place), twin(x), self._layout(x), links)

    def _tensor(
        self, result: Result, given: Operands, values: dict[Value, Value]
    ) -> torch.Tensor:
        if result.like is None:
            return given.tensors[result.operand or 0]
        place: Any = None if result.operand is None else given.places[result.operand]
        storage = place.storage if place else Storage()
        for value, old in result.links:
            view = old and View(place, old.replay, old.write_back)
            place = Place(values[value], storage, storage.writes, view)
        tensor = twin(result.like)
        self._memory.move(tensor, place)
        self._layout_at[place] = result.layout
        return tensor


def first_places(items: Any) -> tuple[int, ...]:
    """Which of them are the same."""
    firsts: dict[Any, int] = {}
    return tuple(firsts.setdefault(x, i) for i, x in enumerate(items))
