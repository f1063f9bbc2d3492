"""The first call, which the decoder makes with an empty past and states of zeros."""

import math
import re
from collections.abc import Sequence

from .._builder import LARGEST_SIZE, Builder, Value, sources, written
from .lengths import LEAST

PAST = re.compile(r'"past"|\bpast\b')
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


def agree_without_past(one: Sequence[Value], other: Sequence[Value]) -> bool:
    """Whether they are the same values, once the builder has folded an empty past."""
    builder = Builder({x: (least, LARGEST_SIZE) for x, least in LEAST.items()})
    values: dict[Value, Value] = {}
    for node in sources([*one, *other]):
        operands = [values[x] for x in node.operands]
        if node.op == "parameter":
            values[node] = builder.input(node.name, PAST.sub("0", node.type))
        elif node.op == "constant":
            values[node] = builder.repeat(node, operands, "")
        else:
            fields = {k: PAST.sub("0", written(x)) for k, x in node.attributes.items()}
            values[node] = builder.node(node.op, operands, **fields)
    return [values[x].number for x in one] == [values[x].number for x in other]
