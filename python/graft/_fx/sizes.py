"""PyTorch's element types, symbolic sizes and scalars, in the IR's terms."""

import math
import operator
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy.symbol import SymT, symbol_is_type

from .._builder import LARGEST_SIZE, Builder, Size, Symbolic, Value, quoted, written

DTYPES = {
    torch.bool: "bool",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
LARGEST_RANK = 8
# By the name of their class in sympy or PyTorch.
SIZE_FUNCTIONS = {
    "FloorDiv": "floordiv({0}, {1})",
    "CleanDiv": "floordiv({0}, {1})",
    "Mod": "({0}) - ({1})*floordiv({0}, {1})",
    "PythonMod": "({0}) - ({1})*floordiv({0}, {1})",
    "Max": "max({0}, {1})",
    "Min": "min({0}, {1})",
}
REAL_FUNCTIONS = {
    "Add": "add",
    "Mul": "mul",
    "Max": "max",
    "Min": "min",
    "Pow": "pow",
    "FloatPow": "pow",
    "FloatTrueDiv": "div",
    "IntTrueDiv": "div",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "OpaqueUnaryFn_log": "log",
    "OpaqueUnaryFn_exp": "exp",
    "ToFloat": None,
}


class Untranslatable(Exception):
    """The IR cannot say it, so the op becomes opaque."""


def dtype_of(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise Untranslatable(str(dtype))
    return DTYPES[dtype]


class Sizes:
    """The symbols of a ShapeEnv, which is None if every size is a number."""

    def __init__(self, shape_env: Any, names: Mapping[Any, str] | None = None) -> None:
        self._env = shape_env
        self._names = {} if names is None else names
        # The symbolic floats that were taken at their present values.
        self.assumed: list[Any] = []

    def name(self, symbol: Any) -> str:
        return self._names.get(symbol, str(symbol))

    def ranges(self) -> dict[str, tuple[int, int]]:
        """Symbols of one name share what is common to their ranges."""
        ranges: dict[str, tuple[int, int]] = {}
        for s, bounds in self._env.var_to_range.items() if self._env else ():
            if s.is_integer and 0 <= bounds.lower <= LARGEST_SIZE:
                low, high = ranges.get(self.name(s), (0, LARGEST_SIZE))
                ranges[self.name(s)] = (
                    int(max(low, bounds.lower)),
                    int(min(high, bounds.upper)),
                )
        return ranges

    def size(self, x: Any) -> Size:
        return self._size(x.node.expr) if isinstance(x, torch.SymInt) else int(x)

    def shape(self, sizes: Iterable[Any]) -> tuple[Size, ...]:
        return tuple(map(self.size, sizes))

    def type(self, tensor: torch.Tensor) -> str:
        plain = type(tensor).__name__ in ("FakeTensor", "Tensor", "Parameter")
        if not plain or tensor.layout != torch.strided or tensor.dim() > LARGEST_RANK:
            raise Untranslatable("a tensor of another kind")
        return dtype_of(tensor.dtype) + written(self.shape(tensor.shape))

    def scalar(self, builder: Builder, x: Any, dtype: str) -> Value:
        if isinstance(x, torch.SymInt):
            return builder.size(self.size(x)).cast(dtype)
        if isinstance(x, torch.SymFloat) and all(
            symbol.is_integer for symbol in x.node.expr.free_symbols
        ):
            return self._real(builder, x.node.expr).cast(dtype)
        return builder.scalar(dtype, self.number(x))

    def number(self, x: Any) -> float:
        if isinstance(x, torch.SymFloat) and x.node.hint is not None:
            self.assumed.append(x)
            return float(x.node.hint)
        if not isinstance(x, int | float):
            raise Untranslatable(f"the scalar {x}")
        return x

    def _symbol(self, symbol: Any) -> Symbolic:
        """The IR's symbols are never negative, as an int argument may be."""
        bounds = self._env.var_to_range.get(symbol)
        if bounds is None or bounds.lower < 0:
            limits = (sympy.Ge(symbol, 0), sympy.Le(symbol, LARGEST_SIZE))
            if not symbol_is_type(symbol, SymT.SIZE) or not all(
                map(self._env.evaluate_expr, limits)
            ):
                raise Untranslatable(f"{symbol} may be negative")
        return Symbolic(quoted(self.name(symbol)))

    def _size(self, expr: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol and expr.is_integer:
            return self._symbol(expr)
        parts = [self._size(x) for x in expr.args]
        kind = type(expr).__name__
        if kind in ("Add", "Mul"):
            return reduce(operator.add if kind == "Add" else operator.mul, parts)
        if kind == "Pow" and isinstance(parts[1], int) and parts[1] > 0:
            return math.prod([parts[0]] * parts[1])
        if kind not in SIZE_FUNCTIONS:
            raise Untranslatable(f"the size {expr}")
        return reduce(lambda a, b: Symbolic(SIZE_FUNCTIONS[kind].format(a, b)), parts)

    def _real(self, builder: Builder, expr: Any) -> Value:
        if expr.is_number:
            return builder.scalar("f64", float(expr))
        if expr.is_integer:
            return builder.size(self._size(expr)).cast("f64")
        if type(expr).__name__ not in REAL_FUNCTIONS:
            raise Untranslatable(f"the scalar {expr}")
        op = REAL_FUNCTIONS[type(expr).__name__]
        first, *rest = (self._real(builder, x) for x in expr.args)
        if op is None:
            return first
        return (
            reduce(lambda a, b: a.apply(op, b), rest, first)
            if rest
            else first.apply(op)
        )
