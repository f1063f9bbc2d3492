"""Builds a graph of the IR, whose text form docs/ir.md defines."""

import json
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from . import _arrays, _native
from ._arrays import Array

LARGEST_SIZE = (1 << 30) - 1
PUNCTUATION = re.compile(r'"(?:[^"\\]|\\.)*"|[][(){},]')


@dataclass(frozen=True)
class Symbolic:
    """A size that is no number. Those of a value's shape are in normal form."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: "Size") -> "Symbolic":
        return Symbolic(f"({self}) + ({other})")

    def __mul__(self, other: "Size") -> "Symbolic":
        return Symbolic(f"({self})*({other})")

    def __sub__(self, other: "Size") -> "Symbolic":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Symbolic":
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Symbolic


def quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def written(attribute: object) -> str:
    if isinstance(attribute, bool):
        return str(attribute).lower()
    if isinstance(attribute, list | tuple):
        return f"[{','.join(map(written, attribute))}]"
    return str(attribute)


def record_of(attributes: Mapping[str, object]) -> str:
    return f"{{{', '.join(f'{key}={written(x)}' for key, x in attributes.items())}}}"


def items(listed: str) -> list[str]:
    """The entries of a list or a record in brackets."""
    parts, depth, start = [], 0, 1
    for mark in PUNCTUATION.finditer(listed):
        depth += (mark[0] in "[({") - (mark[0] in "])}")
        if depth == 0 or (depth == 1 and mark[0] == ","):
            parts.append(listed[start : mark.start()].strip())
            start = mark.end()
    return [part for part in parts if part]


def read_attributes(record: str) -> dict[str, str]:
    return dict(item.split("=", 1) for item in items(record))


def read_type(text: str) -> tuple[str, tuple[Size, ...]]:
    start = text.index("[")
    shape = (int(x) if x.isdigit() else Symbolic(x) for x in items(text[start:]))
    return text[:start], tuple(shape)


@dataclass(eq=False)
class Value:
    """A node's result. Equal values have one number."""

    builder: "Builder"
    number: int
    op: str
    operands: Sequence["Value"] = ()
    attributes: Mapping[str, object] = field(default_factory=dict)
    # The place among the opaque nodes of the latest that it depends on; or 0.
    latest_opaque: int = 0
    name: str = ""
    # It counts the builder's values, so operands have smaller ones.
    serial: int = field(init=False)

    def __post_init__(self) -> None:
        self.serial = self.builder.value_count
        self.builder.value_count += 1

    @cached_property
    def record(self) -> str:
        return record_of(self.attributes)

    @cached_property
    def _type(self) -> tuple[str, tuple[Size, ...]]:
        return read_type(self.builder.handle.type(self.number))

    @property
    def type(self) -> str:
        return self.dtype + written(self.shape)

    @property
    def dtype(self) -> str:
        return self._type[0]

    @property
    def shape(self) -> tuple[Size, ...]:
        return self._type[1]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def apply(self, op: str, *others: "Value | float", **attributes: object) -> "Value":
        """A number among the operands takes this value's element type."""
        operands = [
            x if isinstance(x, Value) else self.builder.scalar(self.dtype, x)
            for x in others
        ]
        return self.builder.node(op, [self, *operands], **attributes)

    def cast(self, dtype: str) -> "Value":
        return self if dtype == self.dtype else self.apply("cast", to=dtype)

    def widened(self) -> "Value":
        return self.cast("f32") if self.dtype in ("f16", "bf16") else self

    def reshape(self, shape: Iterable[Size]) -> "Value":
        shape = tuple(shape)
        return self if shape == self.shape else self.apply("reshape", shape=shape)

    def broadcast(self, shape: Iterable[Size]) -> "Value":
        return self.apply("broadcast", shape=tuple(shape))

    def transpose(self, order: Iterable[int]) -> "Value":
        return self.apply("transpose", order=tuple(order))

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> "Value":
        return self.apply("slice", axis=axis, start=start, length=length, step=step)

    def unshaped(self) -> list["Value"]:
        """It, and each value that it is a reshape of."""
        return [self, *self.operands[0].unshaped()] if self.op == "reshape" else [self]


def sources(
    values: Iterable[Value], known: Container[Value] = frozenset()
) -> list[Value]:
    """They and all that they are made from, operands first, but for what is known."""
    found: set[Value] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if value not in found and value not in known:
            found.add(value)
            waiting += value.operands
    return sorted(found, key=lambda value: value.serial)


class Builder:
    """`symbols` has the (least, greatest) value of sizes. Nodes get `name`."""

    def __init__(self, symbols: Mapping[str, tuple[int, int]]) -> None:
        self.handle = _native.Builder([(s, *range) for s, range in symbols.items()])
        self.name = ""
        self.opaque_count = 0
        self.value_count = 0

    def input(self, name: str, type: str) -> Value:
        return Value(self, self.handle.input(name, type), "parameter", name=name)

    def constant(self, name: str, array: Array) -> Value:
        """It shares the elements, if they are dense."""
        lent = _arrays.operand(name, array, False)
        number = self.handle.constant(name, lent)
        return Value(self, number, "constant", (), {"array": array}, name=name)

    def node(
        self,
        op: str,
        operands: Sequence[Value],
        name: str = "",
        /,
        **attributes: object,
    ) -> Value:
        name = f"{name} at {self.name}" if name else self.name
        return self._add(op, operands, name, attributes, record_of(attributes))

    def repeat(self, like: Value, operands: Sequence[Value], name: str) -> Value:
        """The node of a value, which may be another builder's, on other operands."""
        if "array" in like.attributes:
            return self.constant(name, like.attributes["array"])
        return self._add(like.op, operands, name, like.attributes, like.record)

    def _add(
        self,
        op: str,
        operands: Sequence[Value],
        name: str,
        attributes: Mapping[str, object],
        record: str,
    ) -> Value:
        number = self.handle.node(name, op, record, [x.number for x in operands])
        self.opaque_count += op == "opaque"
        latest = max((x.latest_opaque for x in operands), default=0)
        latest = self.opaque_count if op == "opaque" else latest
        value = Value(self, number, op, operands, attributes, latest, name)
        value.record = record
        return value

    def opaque(self, target: str, operands: Sequence[Value], type: str) -> Value:
        return self.node(
            "opaque", operands, target, target=quoted(target), types=[type]
        )

    def scalar(self, dtype: str, number: float) -> Value:
        if dtype == "bool":
            number = int(bool(number))
        elif dtype[0] in "iu":
            number = int(number)
        else:
            number = float(number)
        return self.node("constant", [], value=f"{dtype}[] [{number}]")

    def size(self, size: Size) -> Value:
        return self.node("size", [], value=size)

    def iota(self, length: Size) -> Value:
        return self.node("iota", [], length=length)

    def output(self, name: str, value: Value) -> None:
        self.handle.output(name, value.number)

    def sites(self, target: str, held: Iterable[int]) -> list[dict[str, Any]]:
        """As graft_builder_sites lists them."""
        return list(json.loads(self.handle.sites(target, list(held))))
