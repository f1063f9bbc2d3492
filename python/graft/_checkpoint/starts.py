"""What a state holds before the first token. The decoder starts each as zeros."""

import math

from .._builder import Value, sources

MOVES = ("broadcast", "cast", "reshape", "slice", "transpose")


def scalar_of(value: Value) -> float | None:
    text = str(value.attributes.get("value")) if value.op == "constant" else ""
    return float(text.rpartition("[")[2][:-1]) if "[] [" in text else None


def fill_of(value: Value) -> float | None:
    """Its every element; NaN for other constants, and None if it is no constant."""
    first, *rest = sources([value])
    if any(x.op == "parameter" for x in (first, *rest)):
        return None
    scalar = scalar_of(first)
    return (
        scalar if scalar is not None and all(x.op in MOVES for x in rest) else math.nan
    )


def column(value: Value, index: int) -> float | None:
    """`fill_of` that place of the last axis."""
    on_last = value.attributes.get("axis") == value.rank - 1
    if value.op == "slice" and on_last:
        start, step = value.attributes["start"], value.attributes["step"]
        if isinstance(start, int) and isinstance(step, int):
            return column(value.operands[0], start + index * step)
    elif value.op == "concat" and on_last:
        for part in value.operands:
            width = part.shape[-1]
            assert isinstance(width, int)
            if index < width:
                return column(part, index)
            index -= width
    elif value.op in ("broadcast", "cast") and value.operands[0].shape == value.shape:
        return column(value.operands[0], index)
    return fill_of(value)


def start_of(after_one_token: Value) -> float:
    """A state of the last few tokens still has what it started with, at its front."""
    return column(after_one_token, 0) or 0
