"""Elementwise ops, and those that make a tensor from nothing."""

import math
from typing import Any

import torch

from .._builder import Value
from .rules import Call, rule
from .sizes import Untranslatable, dtype_of

RENAMED = {"maximum": "max", "minimum": "min", "fmod": "rem", "true_divide": "div"}
ON_BOOLEANS = {"add": "or", "mul": "and", "max": "or", "min": "and"}


def wide(dtype: str) -> str:
    return "f32" if dtype in ("f16", "bf16") else dtype


def is_float(dtype: str) -> bool:
    return "f" in dtype


def arithmetic_type(c: Call, *operands: Any) -> str:
    """PyTorch does not round a scalar to half precision before it computes."""
    scalar = any(
        not isinstance(x, Value) or (x.rank == 0 and x.dtype != c.dtype)
        for x in operands
    )
    return wide(c.dtype) if scalar else c.dtype


@rule(
    "exp expm1 log sqrt tanh erf sin cos sigmoid neg abs "
    "asin acos atan asinh acosh atanh"
)
def unary(c: Call, x: Value) -> Value:
    return x.cast(c.dtype).apply(c.name)


@rule("floor ceil")
def rounded(c: Call, x: Value) -> Value:
    return x.apply(c.name) if is_float(x.dtype) else x


@rule("trunc")
def truncated(c: Call, x: Value) -> Value:
    if not is_float(x.dtype):
        return x
    return c.select(x.apply("lt", 0), x.apply("ceil"), x.apply("floor"), x.dtype)


@rule("round.default")
def nearest(c: Call, x: Value) -> Value:
    """A half goes to the even neighbour."""
    if not is_float(x.dtype):
        return x
    x = x.widened()
    below = x.apply("floor")
    rest, odd = x.apply("sub", below), below.apply("rem", 2).apply("ne", 0)
    up = rest.apply("gt", 0.5).apply("or", rest.apply("eq", 0.5).apply("and", odd))
    return c.select(up, x.apply("ceil"), below, x.dtype)


@rule("isnan")
def isnan(c: Call, x: Value) -> Value:
    return x.apply("isnan") if is_float(x.dtype) else c.filled(False, x.shape)


@rule("reciprocal rsqrt")
def reciprocal(c: Call, x: Value) -> Value:
    x = x.cast(wide(c.dtype))
    return c.operand(1, x.dtype).apply(
        "div", x.apply("sqrt") if c.name == "rsqrt" else x
    )


@rule("log2 log10")
def logarithm(c: Call, x: Value) -> Value:
    return x.cast(wide(c.dtype)).apply("log").apply("div", math.log(int(c.name[3:])))


@rule("exp2")
def exp2(c: Call, x: Value) -> Value:
    return c.operand(2, wide(c.dtype)).apply("pow", x.cast(wide(c.dtype)))


@rule("log1p")
def log1p(c: Call, x: Value) -> Value:
    """The quotient undoes what rounding 1 + x has lost."""
    x = x.cast(wide(c.dtype))
    total = x.apply("add", 1)
    mended = total.apply("log").apply("mul", x.apply("div", total.apply("sub", 1)))
    plain = total.apply("eq", 1).apply("or", x.apply("eq", math.inf))
    return c.select(plain, x, mended, x.dtype)


@rule("sign sgn")
def sign(c: Call, x: Value) -> Value:
    above, below = (x.apply(test, 0).cast(c.dtype) for test in ("gt", "lt"))
    return above.apply("sub", below)


@rule("relu")
def relu(c: Call, x: Value) -> Value:
    return x.apply("max", 0)


@rule("add sub mul maximum minimum fmod true_divide")
def binary(c: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    dtype = arithmetic_type(c, a, b)
    op = RENAMED.get(c.name, c.name)
    if not isinstance(alpha, int | float) or alpha != 1:
        dtype = wide(dtype)
        b = c.operand(b, dtype).apply("mul", c.operand(alpha, dtype))
    op = ON_BOOLEANS.get(op, op) if dtype == "bool" else op
    return c.operand(a, dtype).apply(op, c.operand(b, dtype))


@rule("rsub")
def rsub(c: Call, a: Value, b: Any, alpha: Any = 1) -> Value:
    c.name = "sub"
    return binary(c, b, a, alpha)


def rounds_up(a: Value, b: Value) -> Value:
    """Where the truncated quotient is above the true one."""
    rest = a.apply("rem", b)
    opposite = rest.apply("lt", 0).apply("xor", b.apply("lt", 0))
    return opposite.apply("and", rest.apply("ne", 0))


@rule("remainder")
def remainder(c: Call, a: Any, b: Any) -> Value:
    dtype = arithmetic_type(c, a, b)
    a, b = c.operand(a, dtype), c.operand(b, dtype)
    rest = a.apply("rem", b)
    return c.select(rounds_up(a, b), rest.apply("add", b), rest, dtype)


@rule("div")
def div(c: Call, top: Any, bottom: Any, rounding_mode: str | None = None) -> Value:
    dtype = wide(c.dtype) if rounding_mode else arithmetic_type(c, top, bottom)
    a, b = c.operand(top, dtype), c.operand(bottom, dtype)
    if rounding_mode != "floor":
        return truncated(c, a.apply("div", b)) if rounding_mode else a.apply("div", b)
    if is_float(dtype):
        # Without its remainder, `a` divides to within rounding of a whole number.
        whole = a.apply("sub", a.apply("rem", b)).apply("div", b)
        whole = whole.apply("add", 0.5).apply("floor")
        plain = a.apply("div", b)
        whole = c.select(b.apply("eq", 0), plain, whole, dtype)
    else:
        whole = a.apply("div", b)
    return whole.apply("sub", rounds_up(a, b).cast(dtype))


@rule("floor_divide")
def floor_divide(c: Call, a: Any, b: Any) -> Value:
    return div(c, a, b, "floor")


@rule("pow")
def power(c: Call, base: Any, b: Any) -> Value:
    dtype = wide(c.dtype)
    a = c.operand(base, dtype)
    if isinstance(b, int | float) and b in (1, 2, 3):
        result = a
        for _ in range(int(b) - 1):
            result = result.apply("mul", a)
        return result
    if not is_float(dtype):
        raise Untranslatable("a power of integers")
    return a.apply("pow", c.operand(b, dtype))


@rule("eq ne lt le gt ge")
def compare(c: Call, a: Value, b: Any) -> Value:
    # A number of its kind stands for a symbolic scalar, which this would fix.
    other = {torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(b), c.given[1])
    dtype = dtype_of(torch.result_type(c.given[0], other))
    dtype = "i32" if dtype == "bool" and c.name not in ("eq", "ne") else dtype
    return a.cast(dtype).apply(c.name, c.operand(b, dtype))


@rule("logical_and logical_or logical_xor logical_not")
@rule("bitwise_and bitwise_or bitwise_xor bitwise_not")
def bits(c: Call, *operands: Any) -> Value:
    op = c.name.split("_")[1]
    first, *rest = (c.operand(x, c.dtype) for x in operands)
    if c.dtype == "bool":
        return first.apply(op, *rest)
    if op == "not":
        return first.apply("bit_xor", c.operand(-1, "i64").cast(c.dtype))
    return first.apply(f"bit_{op}", *rest)


@rule("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__")
def shift(c: Call, a: Any, b: Any) -> Value:
    op = "shl" if c.name in ("bitwise_left_shift", "__lshift__") else "shr"
    return c.operand(a, c.dtype).apply(op, c.operand(b, c.dtype))


@rule("where.self")
def where(c: Call, condition: Value, then: Value, otherwise: Value) -> Value:
    return c.select(condition, then, otherwise, c.dtype)


@rule("masked_fill")
def masked_fill(c: Call, x: Value, mask: Value, fill: Any) -> Value:
    return c.select(mask, fill, x, c.dtype)


@rule("clamp clamp_min")
def clamp(c: Call, x: Value, low: Any = None, high: Any = None) -> Value:
    x = x.cast(c.dtype)
    for op, bound in (("max", low), ("min", high)):
        x = x if bound is None else x.apply(op, c.operand(bound, c.dtype))
    return x


@rule("clamp_max")
def clamp_max(c: Call, x: Value, high: Any) -> Value:
    return clamp(c, x, None, high)


@rule("gelu")
def gelu(c: Call, x: Value, approximate: str = "none") -> Value:
    x = x.widened()
    if approximate == "tanh":
        factor = x.apply("mul", x).apply("mul", 0.044715).apply("add", 1)
        gate = x.apply("mul", factor).apply("mul", math.sqrt(2 / math.pi)).apply("tanh")
    else:
        gate = x.apply("mul", math.sqrt(0.5)).apply("erf")
    return x.apply("mul", 0.5).apply("mul", gate.apply("add", 1))


@rule("elu")
def elu(c: Call, x: Value, *factors: Any) -> Value:
    alpha, scale, input_scale = (*factors, 1, 1, 1)[:3]
    x = x if alpha == scale == input_scale == 1 else x.widened()

    def times(y: Value, factor: float) -> Value:
        return y if factor == 1 else y.apply("mul", factor)

    below = times(times(x, input_scale).apply("expm1"), alpha * scale)
    return c.select(x.apply("gt", 0), times(x, scale), below, x.dtype)


@rule("silu")
def silu(c: Call, x: Value) -> Value:
    return x.widened().apply("mul", x.widened().apply("sigmoid"))


@rule("zeros zeros_like new_zeros zero")
@rule("empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
def zeros(c: Call, *_: Any, **__: Any) -> Value:
    return c.filled(0, c.shape)


@rule("ones ones_like new_ones")
def ones(c: Call, *_: Any, **__: Any) -> Value:
    return c.filled(1, c.shape)


@rule("full full_like new_full fill scalar_tensor")
def full(c: Call, *arguments: Any, **_: Any) -> Value:
    return c.filled(arguments[-1], c.shape)


@rule("arange")
def arange(c: Call, *limits: Any, **_: Any) -> Value:
    dtype = "i64" if not is_float(c.dtype) else "f64" if c.dtype == "f64" else "f32"
    x = c.builder.iota(c.shape[0])
    if all(isinstance(limit, int | torch.SymInt) for limit in limits):
        dtype = "i64"
    x = x.cast(dtype)
    if len(limits) > 2:
        x = x.apply("mul", c.operand(limits[2], dtype))
    return x.apply("add", c.operand(limits[0], dtype)) if len(limits) > 1 else x
