"""Ops that move elements: views, joins and padding."""

from collections.abc import Sequence
from typing import Any

from .._builder import Size, Symbolic, Value
from .rules import WRITE_BACKS, Call, along, axis_of, rule, with_extent

RESHAPES = (
    "view.default _unsafe_view _reshape_alias squeeze unsqueeze alias detach lift_fresh"
)
SPLITS = "split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes"


@rule(RESHAPES)
@rule("clone lift_fresh_copy _to_copy convert_element_type")
def same_elements(c: Call, x: Value, *_: Any, **__: Any) -> Value:
    return x.cast(c.dtype).reshape(c.shape)


@rule(RESHAPES, WRITE_BACKS)
def reshape_back(c: Call, new: Value, x: Value, *_: Any) -> Value:
    return new.reshape(x.shape)


def order_of(c: Call, x: Value, *dims: Any) -> list[int]:
    if c.name == "permute":
        return [axis_of(x, dim) for dim in dims[0]]
    order = list(range(x.rank))
    if x.rank > 1:
        first, second = dims or (0, 1)
        order[first], order[second] = order[second], order[first]
    return order


@rule("permute transpose.int t")
def permute(c: Call, x: Value, *dims: Any) -> Value:
    return x.transpose(order_of(c, x, *dims))


@rule("permute transpose.int t", WRITE_BACKS)
def permute_back(c: Call, new: Value, x: Value, *dims: Any) -> Value:
    return new.transpose(map(order_of(c, x, *dims).index, range(x.rank)))


@rule("expand")
def expand(c: Call, x: Value, *_: Any, **__: Any) -> Value:
    return x.broadcast(c.shape)


@rule("copy")
def copy(c: Call, x: Value, source: Any, *_: Any) -> Value:
    return c.filled(source, c.shape)


def position(c: Call, x: Value, axis: int, index: Any) -> Size:
    """A negative index counts from the end, and stops at the start."""
    if index is None:
        return 0
    size = c.sizes.size(index)
    if index >= 0:
        return size
    back = x.shape[axis] + size
    return max(back, 0) if isinstance(back, int) else Symbolic(f"max({back}, 0)")


@rule("slice.Tensor")
def part(
    c: Call, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    axis = axis_of(x, dim)
    if c.shape[axis] == 0:
        return x.slice(axis, 0, 0)
    return x.slice(axis, position(c, x, axis, start), c.shape[axis], int(step))


@rule("select.int")
def select(c: Call, x: Value, dim: int, index: Any) -> Value:
    axis = axis_of(x, dim)
    return x.slice(axis, position(c, x, axis, index), 1).reshape(c.shape)


@rule("slice_scatter")
def slice_scatter(
    c: Call,
    x: Value,
    new: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Value:
    axis = axis_of(x, dim)
    new, length = new.cast(x.dtype), new.shape[axis]
    if length == 0 or length == x.shape[axis]:
        return x if length == 0 else new
    first = position(c, x, axis, start)
    if step != 1:
        places = c.builder.iota(length).apply("mul", int(step))
        places = along(places.apply("add", c.builder.size(first)), axis, x.rank)
        return x.apply("scatter", places.broadcast(new.shape), new, axis=axis)
    after = first + length
    parts = [x.slice(axis, 0, first), new, x.slice(axis, after, x.shape[axis] - after)]
    return joined(parts, axis).reshape(x.shape)


@rule("select_scatter")
def select_scatter(c: Call, x: Value, new: Value, dim: int, index: Any) -> Value:
    new = new.reshape(with_extent(x.shape, axis_of(x, dim), 1))
    return slice_scatter(c, x, new, dim, index)


@rule("slice.Tensor select.int", WRITE_BACKS)
def part_back(c: Call, new: Value, x: Value, *where: Any) -> Value:
    return (slice_scatter if c.name == "slice" else select_scatter)(c, x, new, *where)


@rule(SPLITS)
def split(c: Call, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    axis = axis_of(x, dim)
    parts: list[Value] = []
    start: Size = 0
    for result in c.results:
        parts.append(x.slice(axis, start, c.sizes.size(result.shape[axis])))
        start += parts[-1].shape[axis]
    return parts


@rule(SPLITS, WRITE_BACKS)
def split_back(c: Call, new: Value, x: Value, sizes: Any, dim: int = 0) -> Value:
    start = sum(part.shape[dim] for part in c.results[: c.index])
    return slice_scatter(c, x, new, dim, start)


@rule("unbind.int")
def unbind(c: Call, x: Value, dim: int = 0) -> list[Value]:
    return [select(c, x, dim, i) for i in range(len(c.results))]


@rule("unbind.int", WRITE_BACKS)
def unbind_back(c: Call, new: Value, x: Value, dim: int = 0) -> Value:
    return select_scatter(c, x, new, dim, c.index)


def joined(parts: Sequence[Value], axis: int) -> Value:
    first, *rest = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    return first.apply("concat", *rest, axis=axis)


@rule("cat")
def cat(c: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector may be joined to a tensor of any rank.
    kept = [x.cast(c.dtype) for x in parts if x.rank == len(c.shape)]
    return joined(kept, dim % len(c.shape))


@rule("repeat")
def repeat(c: Call, x: Value, repeats: Sequence[Any]) -> Value:
    x = x.reshape((1,) * (len(repeats) - x.rank) + x.shape)
    for axis, count in enumerate(c.sizes.shape(repeats)):
        if count != 1:
            shape, extent = x.shape, x.shape[axis]
            x = x.reshape(with_extent(shape, axis, 1, extent))
            x = x.broadcast(with_extent(shape, axis, count, extent))
            x = x.reshape(with_extent(shape, axis, count * extent))
    return x


@rule("flip")
def flip(c: Call, x: Value, dims: Sequence[int]) -> Value:
    for axis in (axis_of(x, dim) for dim in dims if x.rank):
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def padded(c: Call, x: Value, axis: int, before: Any, after: Any, fill: Any) -> Value:
    """A negative width cuts elements off."""
    widths = [c.sizes.size(width) for width in (before, after)]
    if before < 0:
        x, widths[0] = x.slice(axis, widths[0] * -1, x.shape[axis] + widths[0]), 0
    if after < 0:
        x, widths[1] = x.slice(axis, 0, x.shape[axis] + widths[1]), 0
    left, right = (
        c.operand(fill, x.dtype).broadcast(with_extent(x.shape, axis, width))
        for width in widths
    )
    return joined([left, x, right], axis)


@rule("constant_pad_nd")
def pad(c: Call, x: Value, widths: Sequence[Any], value: Any = 0) -> Value:
    for i in range(len(widths) // 2):
        x = padded(c, x, x.rank - 1 - i, widths[2 * i], widths[2 * i + 1], value)
    return x


def windows(
    c: Call, x: Value, axis: int, stops: Size, taps: Size, stride: int, dilation: int
) -> Value:
    """With one axis made two: the windows, and the elements of each."""
    if taps == stride and dilation == 1:
        x = x.slice(axis, 0, stops * taps)
        return x.reshape(with_extent(x.shape, axis, stops, taps))
    starts = along(c.builder.iota(stops).apply("mul", stride), 0, 2)
    places = starts.apply("add", c.builder.iota(taps).apply("mul", dilation))
    return x.apply("gather", places, axis=axis)


@rule("unfold")
def unfold(c: Call, x: Value, dim: int, size: Any, step: Any) -> Value:
    axis = axis_of(x, dim)
    x = windows(c, x, axis, c.shape[axis], c.shape[-1], int(step), 1)
    return x.transpose([*range(axis + 1), *range(axis + 2, x.rank), axis + 1])


@rule("tril triu")
def triangle(c: Call, x: Value, diagonal: Any = 0) -> Value:
    rows = along(c.builder.iota(x.shape[-2]), 0, 2)
    lead = c.builder.iota(x.shape[-1]).apply("sub", rows)
    kept = lead.apply("le" if c.name == "tril" else "ge", c.operand(diagonal, "i64"))
    return c.select(kept, x, 0, x.dtype)
