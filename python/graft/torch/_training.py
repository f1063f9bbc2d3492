"""Writes an attention op as the operator that has gradients, if that can say it."""

import inspect
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._builder import items
from ._attention import attention
from ._writer import Declined, Writer, fake

# The attributes that are keywords of the operator, as they are read.
KEYWORDS: dict[str, Any] = {
    "scale": float,
    "softcap": float,
    "causal": lambda text: text == "true",
    "window": int,
}
# Any score that is added to a fill this low leaves it as it is.
SWAMPING = -1e30
SWAMPING_IN_F16 = -65504


def visible_rows(
    w: Writer, query: fx.Node, key: fx.Node, options: Mapping[str, Any]
) -> Any:
    """Whether each row sees a key; None if all are sure to."""
    parts = [options["mask"]] if "mask" in options else []
    if "bias" in options:
        parts.append(w.call(torch.ne, options["bias"], -math.inf))
    enough_keys = statically_known_true(fake(query).shape[2] <= fake(key).shape[2])
    if not parts and (enough_keys or not options.get("causal")):
        return None
    queries, keys = (w.call("size", x, 2) for x in (query, key))
    rows = w.call(operator.add, w.count(queries), w.call(operator.sub, keys, queries))
    behind = w.call(operator.sub, w.call("unsqueeze", rows, 1), w.count(keys))
    if options.get("causal"):
        parts.append(w.call(torch.ge, behind, 0))
    if options.get("window"):
        parts.append(w.call(torch.lt, behind, options["window"]))
    shown = parts[0]
    for part in parts[1:]:
        shown = w.call(torch.logical_and, shown, part)
    return w.call(torch.any, shown, -1, keepdim=True)


def empty_row_of(
    attributes: Mapping[str, str], options: Mapping[str, Any], dtype: Any
) -> str:
    """The operator's masks hide keys, as a fill does only if it is very low."""
    fill = float(attributes.get("mask_fill", "-inf"))
    if fill == -math.inf or "mask" not in options:
        return (
            attributes.get("empty_row", "zero").removeprefix("guarded").strip("_")
            or "zero"
        )
    lowest = SWAMPING_IN_F16 if dtype == torch.float16 else SWAMPING
    if fill > lowest or options.keys() & {"causal", "window", "bias", "sinks"}:
        raise Declined(f"the gradients take no mask that fills in {fill:g}")
    return "mean"


def differentiable(
    w: Writer, operands: Sequence[fx.Node], attributes: Mapping[str, str]
) -> fx.Node:
    query, key, value, *rest = operands
    sides = dict(zip(items(attributes.get("inputs", "[]")), rest, strict=True))
    options = {
        k: read(attributes[k]) for k, read in KEYWORDS.items() if k in attributes
    }
    options |= sides
    others = attributes.keys() - KEYWORDS.keys() - {"inputs", "empty_row", "mask_fill"}
    if (
        missing := others
        | options.keys() - inspect.signature(attention).parameters.keys()
    ):
        raise Declined(f"the gradients take no {', '.join(sorted(missing))}")
    empty_row = empty_row_of(attributes, options, fake(query).dtype)
    output = w.cast(w.call(attention, query, key, value, **options), fake(query).dtype)
    seen = None if empty_row == "zero" else visible_rows(w, query, key, options)
    if seen is None:
        return output
    if empty_row == "nan":
        return w.call(torch.where, seen, output, math.nan)
    group = w.call(operator.floordiv, *(w.call("size", x, 1) for x in (query, key)))
    mean = w.call(
        "repeat_interleave", w.call(torch.mean, value, 2, keepdim=True), group, 1
    )
    return w.call(torch.where, seen, output, mean)
