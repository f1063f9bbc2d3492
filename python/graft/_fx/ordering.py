"""Ops that rank the elements along an axis."""

from typing import Any

from .._builder import Value
from .indexing import gather
from .layout import flip
from .reductions import reduced
from .rules import Call, along, axis_of, rule, with_extent
from .sizes import Untranslatable


def ranked(c: Call, x: Value, dim: int, descending: bool) -> list[Value]:
    """As many as the results hold, and their places. Ties keep their order."""
    axis = axis_of(x, dim)
    keys = x.cast("i32") if x.dtype == "bool" else x
    if descending:
        chosen = keys.apply("topk", axis=axis, count=c.shape[axis])
    else:
        # Negated keys would leave NaN first.
        length = x.shape[axis]
        backwards = flip(c, keys, [axis]).apply("topk", axis=axis, count=length)
        backwards = flip(c, backwards, [axis]).slice(axis, 0, c.shape[axis])
        chosen = c.builder.size(length - 1).apply("sub", backwards)
    return [gather(c, x, axis, chosen), chosen]


@rule("topk")
def topk(
    c: Call, x: Value, count: Any, dim: int = -1, largest: bool = True, *_: Any
) -> list[Value]:
    return ranked(c, x, dim, largest)


@rule("sort.default sort.stable")
def sort(
    c: Call, x: Value, dim: int = -1, descending: bool = False, **_: Any
) -> list[Value]:
    return ranked(c, x, dim, descending)


@rule("cummax cummin")
def running_extreme(c: Call, x: Value, dim: int) -> Value:
    """Each element looks at all of them, with the last that it may see for the rest."""
    axis = axis_of(x, dim)
    places = c.builder.iota(x.shape[axis])
    seen = x.apply("gather", along(places, 0, 2).apply("min", places), axis=axis)
    return reduced(
        seen.cast("i32") if x.dtype == "bool" else seen, c.name[3:], axis + 1
    )


@rule("searchsorted.Tensor")
def searchsorted(
    c: Call,
    bounds: Value,
    x: Value,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
    **_: Any,
) -> Value:
    """It counts the bounds below, which needs no order and so no sorter."""
    if bounds.dtype != x.dtype:
        raise Untranslatable("bounds of another type")
    bounds = bounds.reshape(
        with_extent(bounds.shape, bounds.rank - 1, 1, bounds.shape[-1])
    )
    test = "gt" if right or side == "right" else "ge"
    below = bounds.apply(test, x.reshape([*x.shape, 1])).apply("not")
    return reduced(below.cast(c.dtype), "sum", -1)


@rule("bucketize.Tensor")
def bucketize(c: Call, x: Value, bounds: Value, **options: Any) -> Value:
    return searchsorted(c, bounds, x, **options)
