"""Which value each tensor holds, through views and in-place ops."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .._builder import Value, written


@dataclass(eq=False)
class Storage:
    writes: int = 0
    latest: Value | None = None  # What the last of them wrote.


@dataclass(eq=False)
class View:
    base: "Place"
    # From the value of the base.
    replay: Callable[[Value], Value]
    # The base's value after a write, from its old one and the view's new one.
    # Without it, that value is opaque.
    write_back: Callable[[Value, Value], Value] | None


@dataclass(eq=False)
class Place:
    value: Value
    storage: Storage
    writes: int  # Those of the storage that the value reflects.
    view: View | None = None


def unknown(target: str, like: Value, *others: Value) -> Value:
    return like.builder.opaque(
        target, [like, *others], like.dtype + written(like.shape)
    )


def storage_key(tensor: torch.Tensor) -> int:
    if tensor.layout != torch.strided:
        return id(tensor)
    return int(tensor.untyped_storage()._cdata)


class Memory:
    """`first_value` gives the value of a tensor that no op has made."""

    def __init__(self, first_value: Callable[[torch.Tensor], Value]) -> None:
        self._first_value = first_value
        # Each tensor is kept, so that no other gets its id or its storage's.
        self._places: dict[int, tuple[torch.Tensor, Place]] = {}
        self._storages: dict[int, Storage] = {}
        self._replaced: list[torch.Tensor] = []

    def storage(self, tensor: torch.Tensor) -> Storage:
        return self._storages.setdefault(storage_key(tensor), Storage())

    def share(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        """From now on, a write to either may change both."""
        self._storages[storage_key(tensor)] = self.storage(other)
        self._replaced += [tensor, other]

    def define(
        self, tensor: torch.Tensor, value: Value, view: View | None = None
    ) -> None:
        storage = view.base.storage if view else self.storage(tensor)
        self.move(tensor, Place(value, storage, storage.writes, view))

    def move(self, tensor: torch.Tensor, place: Place) -> None:
        self._places[id(tensor)] = tensor, place

    def place(self, tensor: torch.Tensor) -> Place:
        if id(tensor) not in self._places:
            self.define(tensor, self._first_value(tensor))
        return self._places[id(tensor)][1]

    def read(self, tensor: torch.Tensor) -> Value:
        return self._read(self.place(tensor))

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        changes = [(self.place(tensor), value)]
        while view := changes[-1][0].view:
            old = self._read(view.base)
            if view.write_back:
                value = view.write_back(old, value)
            else:
                value = unknown("a write through a view", old, value)
            changes.append((view.base, value))
        storage = changes[0][0].storage
        storage.writes += 1
        storage.latest = value
        for place, new in changes:
            place.value, place.writes = new, storage.writes

    def _read(self, place: Place) -> Value:
        storage = place.storage
        if place.writes != storage.writes and storage.latest:
            if place.view:
                place.value = place.view.replay(self._read(place.view.base))
            else:
                place.value = unknown(
                    "a write to an alias", place.value, storage.latest
                )
            place.writes = storage.writes
        return place.value
