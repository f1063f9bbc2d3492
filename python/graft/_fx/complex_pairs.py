"""Complex tensors, whose values have a last axis for the real and imaginary parts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .._builder import Value
from . import indexing  # noqa: F401
from .layout import RESHAPES
from .rules import COMPLEX_RULES, RULES, Call, rule
from .sizes import Untranslatable

MOVES = "permute transpose.int slice.Tensor select.int expand index.Tensor"


def parts(c: Call, x: Any, given: Any) -> Sequence[Any]:
    """The real and the imaginary part of an operand, which may be a real one."""
    if not isinstance(x, Value):
        numbers = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
        return [c.operand(number, c.dtype) for number in numbers]
    if not given.is_complex():
        return [x.cast(c.dtype), c.operand(0, c.dtype)]
    return [part(x, i).cast(c.dtype) for i in (0, 1)]


def part(x: Value, i: int) -> Value:
    return x.slice(x.rank - 1, i, 1).reshape(x.shape[:-1])


def paired(c: Call, *both: Value) -> Value:
    real, imaginary = (x.broadcast(c.shape).reshape([*c.shape, 1]) for x in both)
    return real.apply("concat", imaginary, axis=real.rank - 1)


@rule("view_as_complex view_as_real", COMPLEX_RULES)
def same_pairs(c: Call, x: Value) -> Value:
    return x


@rule(f"{RESHAPES} clone _to_copy", COMPLEX_RULES)
def reshaped(c: Call, x: Value, *_: Any, **__: Any) -> Value:
    if not (c.given[0].is_complex() and c.results[0].is_complex()):
        raise Untranslatable("a cast between real and complex numbers")
    return x


def moved(
    move: Callable[..., Any], c: Call, x: Value, *where: Any, **options: Any
) -> Value:
    return paired(c, *(move(c, part(x, i), *where, **options) for i in (0, 1)))


for name in MOVES.split():
    COMPLEX_RULES[name] = functools.partial(moved, RULES[name])


@rule("complex", COMPLEX_RULES)
def cartesian(c: Call, real: Value, imaginary: Value) -> Value:
    return paired(c, real, imaginary)


@rule("polar", COMPLEX_RULES)
def polar(c: Call, length: Value, angle: Value) -> Value:
    return paired(c, *(length.apply("mul", angle.apply(f)) for f in ("cos", "sin")))


@rule("mul", COMPLEX_RULES)
def product(c: Call, x: Any, y: Any) -> Value:
    (a, b), (d, e) = parts(c, x, c.given[0]), parts(c, y, c.given[1])
    real = a.apply("mul", d).apply("sub", b.apply("mul", e))
    return paired(c, real, a.apply("mul", e).apply("add", b.apply("mul", d)))
