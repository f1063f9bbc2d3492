"""Reductions, and the normalisations that are made of them."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from .._builder import Value
from .elementwise import wide
from .rules import Call, axis_of, rule
from .sizes import Untranslatable

Dims: TypeAlias = int | Sequence[int] | None


def axes_of(x: Value, dims: Dims) -> list[int]:
    """No dims stand for all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(axis_of(x, dim) for dim in listed if x.rank)


def reduced(x: Value, kind: str, dims: Dims) -> Value:
    """The axes stay, with extent 1."""
    axes = axes_of(x, dims)
    if len(axes) == 1:
        return x.apply("reduce", kind=kind, axis=axes[0])
    kept = [axis for axis in range(x.rank) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    rows = x.transpose(kept + axes).reshape([*(x.shape[axis] for axis in kept), count])
    result = rows.apply("reduce", kind=kind, axis=len(kept))
    return result.reshape(1 if i in axes else x.shape[i] for i in range(x.rank))


@rule("sum mean")
def total(c: Call, x: Value, dim: Dims = None, *_: Any, **__: Any) -> Value:
    return reduced(x.cast(c.dtype), c.name, dim)


@rule("amax amin max.default min.default")
def extreme(c: Call, x: Value, dim: Dims = None, *_: Any) -> Value:
    return reduced(x.cast("i32") if x.dtype == "bool" else x, c.name[-3:], dim)


@rule("any all")
def quantifier(c: Call, x: Value, dim: Dims = None, *_: Any) -> Value:
    if dim == []:
        return x.cast("bool")
    kind = "max" if c.name == "any" else "min"
    return reduced(x.cast("bool").cast("i32"), kind, dim).cast("bool")


def descending(x: Value, kind: str) -> Value:
    """With the order reversed for a minimum."""
    x = x.cast("i32") if x.dtype == "bool" else x
    if kind.endswith("max"):
        return x
    return x.apply("neg") if "f" in x.dtype else x.cast("i64").apply("bit_xor", -1)


@rule("argmax argmin")
def argmax(c: Call, x: Value, dim: Dims = None, *_: Any) -> Value:
    return reduced(descending(x, c.name), "argmax", dim)


@rule("max.dim min.dim")
def extreme_and_place(c: Call, x: Value, dim: int, *_: Any) -> list[Value]:
    return [extreme(c, x, dim), argmax(c, x, dim)]


@rule("cumsum")
def cumsum(c: Call, x: Value, dim: int, **_: Any) -> Value:
    return x.cast(c.dtype).apply("cumsum", axis=axis_of(x, dim))


@rule("_softmax")
def softmax(c: Call, x: Value, dim: int, *_: Any) -> Value:
    return x.cast(c.dtype).apply("softmax", axis=axis_of(x, dim))


def centred(x: Value, dims: Dims) -> tuple[Value, Value]:
    """The differences from the mean, and the mean."""
    mean = reduced(x, "mean", dims)
    return x.apply("sub", mean), mean


@rule("var.correction var_mean.correction")
def variance(
    c: Call, x: Value, dim: Dims = None, correction: Any = None, **_: Any
) -> list[Value]:
    spread, mean = centred(x.cast(wide(c.dtype)), dim)
    count = c.builder.size(math.prod(x.shape[axis] for axis in axes_of(x, dim)))
    spent = c.operand(1 if correction is None else correction, mean.dtype)
    freedom = count.cast(mean.dtype).apply("sub", spent).apply("max", 0)
    squares = reduced(spread.apply("mul", spread), "sum", dim)
    return [squares.apply("div", freedom), mean][: len(c.results)]


@rule("native_layer_norm")
def layer_norm(
    c: Call,
    x: Value,
    shape: Sequence[Any],
    gain: Value | None,
    shift: Value | None,
    epsilon: Any,
) -> Value:
    if not shape:
        raise Untranslatable("a norm over no axis")
    dims = range(-len(shape), 0)
    spread, _ = centred(x.widened(), dims)
    squares = reduced(spread.apply("mul", spread), "mean", dims)
    deviation = squares.apply("add", c.operand(epsilon, squares.dtype)).apply("sqrt")
    y = spread.apply("mul", c.operand(1, spread.dtype).apply("div", deviation))
    for op, other in (("mul", gain), ("add", shift)):
        y = y if other is None else y.apply(op, other.cast(y.dtype))
    return y
