"""Ops that read or write the elements that a tensor of indices names."""

import math
from collections.abc import Sequence
from typing import Any

from .._builder import Value
from .rules import Call, along, axis_of, rule, with_extent
from .sizes import Untranslatable

# How updates combine, by PyTorch's names.
KINDS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


@rule("embedding")
def embedding(c: Call, table: Value, indices: Value, *_: Any) -> Value:
    return table.apply("gather", indices, axis=0)


@rule("index_select")
def index_select(c: Call, x: Value, dim: int, indices: Value) -> Value:
    indices = indices.reshape(indices.shape or [1])
    return x.reshape(x.shape or [1]).apply("gather", indices, axis=axis_of(x, dim))


def indexed_axes(indices: Sequence[Value | None]) -> tuple[list[int], list[Value]]:
    given = {axis: x for axis, x in enumerate(indices) if x is not None}
    if any(x.dtype in ("bool", "u8") for x in given.values()):
        raise Untranslatable("a mask as an index")
    return list(given), list(given.values())


@rule("index.Tensor _unsafe_index.Tensor")
def index(c: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    axes, values = indexed_axes(indices)
    if axes[-1] - axes[0] == len(axes) - 1:
        return x.apply("gather", *values, axis=axes[0], wrap=True)
    # The result of indices that are apart comes first.
    x = x.transpose(axes + [axis for axis in range(x.rank) if axis not in axes])
    return x.apply("gather", *values, axis=0, wrap=True)


def coordinates(c: Call, indices: Value, axis: int) -> list[Value]:
    """The indices on that axis, and each one's own place on the others."""
    return [
        indices if i == axis else along(c.builder.iota(n), i, indices.rank)
        for i, n in enumerate(indices.shape)
    ]


@rule("gather")
def gather(c: Call, x: Value, dim: int, indices: Value, **_: Any) -> Value:
    return x.apply("gather", *coordinates(c, indices, axis_of(x, dim)), axis=0)


def scattered(
    c: Call, x: Value, dim: int, indices: Value, source: Any, kind: str
) -> Value:
    axis, updates = axis_of(x, dim), c.operand(source, x.dtype)
    for i in range(updates.rank):
        updates = updates.slice(i, 0, indices.shape[i])
    updates = updates.broadcast(indices.shape)
    if with_extent(indices.shape, axis) != with_extent(x.shape, axis):
        places = coordinates(c, indices, axis)
        return put_at_several(c, x, list(range(x.rank)), places, updates, kind)
    return x.apply("scatter", indices, updates, axis=axis, kind=kind)


@rule("scatter.src scatter.value scatter_add")
def scatter(c: Call, x: Value, dim: int, indices: Value, source: Any) -> Value:
    kind = "add" if c.name == "scatter_add" else "replace"
    return scattered(c, x, dim, indices, source, kind)


@rule("scatter_reduce.two")
def scatter_reduce(
    c: Call,
    x: Value,
    dim: int,
    indices: Value,
    source: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    if reduce not in KINDS:
        raise Untranslatable(f"a scatter with {reduce}")
    if not include_self:
        # An extreme may meet one of its updates twice.
        neutral = {"sum": 0, "prod": 1}.get(reduce, source)
        x = scattered(c, x, dim, indices, neutral, "replace")
    return scattered(c, x, dim, indices, source, KINDS[reduce])


def row_numbers(c: Call, x: Value, indices: Sequence[Value]) -> Value:
    """Where the indices point among the first axes, as one; past them if beyond any."""
    rows, valid = c.operand(0, "i64"), c.operand(True, "bool")
    for size, given in zip(x.shape, indices, strict=False):
        extent, i = c.builder.size(size), given.cast("i64")
        i = c.select(i.apply("lt", 0), i.apply("add", extent), i, "i64")
        valid = valid.apply("and", i.apply("ge", 0).apply("and", i.apply("lt", extent)))
        rows = rows.apply("mul", extent).apply("add", i)
    beyond = c.builder.size(math.prod(x.shape[: len(indices)]))
    return c.select(valid, rows, beyond, "i64")


def put_at_several(
    c: Call, x: Value, axes: list[int], indices: list[Value], new: Value, kind: str
) -> Value:
    """As a scatter of rows, with the indexed axes first."""
    order = axes + [axis for axis in range(x.rank) if axis not in axes]
    x = x.transpose(order)
    rows, rest = row_numbers(c, x, indices), x.shape[len(axes) :]
    # As in `index`, only indices that are together leave their result in place.
    lead = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    new = c.filled(new, [*rest[:lead], *rows.shape, *rest[lead:]])
    after = lead + rows.rank
    new = new.transpose([*range(lead, after), *range(lead), *range(after, new.rank)])
    shape = [math.prod(rows.shape), *rest]
    places = along(rows.reshape(shape[:1]), 0, len(shape)).broadcast(shape)
    table = x.reshape([math.prod(x.shape[: len(axes)]), *rest])
    table = table.apply("scatter", places, new.reshape(shape), axis=0, kind=kind)
    return table.reshape(x.shape).transpose(map(order.index, range(x.rank)))


@rule("index_put _unsafe_index_put")
def index_put(
    c: Call,
    x: Value,
    indices: Sequence[Value | None],
    new: Value,
    accumulate: bool = False,
) -> Value:
    *skipped, last = indices
    if last and last.dtype == "bool" and not any(skipped) and new.rank == 0:
        mask = last.reshape(last.shape + (1,) * (x.rank - last.rank - len(skipped)))
        return c.select(mask, x.apply("add", new) if accumulate else new, x, x.dtype)
    axes, values = indexed_axes(indices)
    kind = "add" if accumulate else "replace"
    if len(axes) != 1 or values[0].rank != 1:
        return put_at_several(c, x, axes, values, new, kind)
    shape = with_extent(x.shape, axes[0], values[0].shape[0])
    places = along(values[0], axes[0], x.rank).broadcast(shape)
    return x.apply("scatter", places, c.filled(new, shape), axis=axes[0], kind=kind)
