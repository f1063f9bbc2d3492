"""The operator that stands for a fused attention op in a compiled graph.

Its `site` argument is all that there is to know of the op, so a graph from one of
PyTorch's caches needs nothing from the process that compiled it.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from .._builder import LARGEST_SIZE, Builder, Size, Value, read_type, written
from .._model import Model
from .._session import Session

SMALLEST_BUCKET = 16
NAMES = [str(i) for i in range(32)]


def describe(
    op: str, attributes: Mapping[str, str], types: Sequence[str], tokens_first: bool
) -> str:
    """Each extent that varies gets a symbol, so that an operand gives its value."""
    parsed = [read_type(text) for text in types]
    extents = dict.fromkeys(x for _, shape in parsed for x in shape)
    varying: list[Size] = [x for x in extents if not isinstance(x, int)]
    names = {x: f"s{i}" for i, x in enumerate(varying)}
    return json.dumps(
        {
            "op": op,
            "attributes": attributes,
            "operands": [(t, [names.get(x, x) for x in shape]) for t, shape in parsed],
            "tokens_first": tokens_first,
        }
    )


def recurs(spec: Mapping[str, Any]) -> bool:
    """Then its last operand is a state, which it gives again."""
    return bool(spec["attributes"].get("update_rule", "normalised") != "normalised")


def bucket(size: int) -> tuple[int, int]:
    """The sizes that share a plan: 0, 1, 2 to 16, 17 to 32, 33 to 64 and so on."""
    if size < 2:
        return size, size
    top = max(1 << (size - 1).bit_length(), SMALLEST_BUCKET)
    return 2 if top == SMALLEST_BUCKET else top // 2 + 1, min(top, LARGEST_SIZE)


# A captured CUDA graph uses a session's memory, so none is ever dropped.
@cache
def session_for(site: str, device: str, bounds: tuple[Any, ...]) -> Session:
    spec = json.loads(site)
    ranges = {name: (low, high) for name, (low, high) in bounds if low < high}
    fixed = {name: low for name, (low, high) in bounds if low == high}
    builder = Builder(ranges)

    def add_input(name: str, dtype: str, shape: Sequence[Any]) -> Value:
        return builder.input(name, dtype + written([fixed.get(x, x) for x in shape]))

    operands = [add_input(str(i), *type) for i, type in enumerate(spec["operands"])]
    attributes = spec["attributes"]
    if "ahead" in dict(bounds):
        _, ahead, behind = add_input("offset", "bool", [0, "ahead", "behind"]).shape
        attributes["offset"] = ahead - behind
    output = builder.node(spec["op"], operands, **attributes)
    builder.output(
        "0", output.transpose([0, 2, 1, 3]) if spec["tokens_first"] else output
    )
    if attributes.get("log_sum_exp") == "true" or recurs(spec):
        builder.output("1", Value(builder, output.number + 1, spec["op"]))
    model = Model(builder.handle.model())
    return Session(model, device=device, arm="fused", bounds=ranges, no_copies=True)


@lru_cache(maxsize=4096)
def planned(site: str, device: Any, offset: int | None, *shapes: Any) -> Session:
    spec = json.loads(site)
    # Kernels are compiled for the heads.
    heads = [names[1] for _, names in spec["operands"][:3]]
    bounds = {
        name: (size, size) if name in heads else bucket(size)
        for (_, names), shape in zip(spec["operands"], shapes, strict=True)
        for name, size in zip(names, shape, strict=True)
        if isinstance(name, str)
    }
    if offset is not None:
        bounds |= {"ahead": bucket(max(offset, 0)), "behind": bucket(max(-offset, 0))}
    return session_for(site, str(device), tuple(bounds.items()))


def run(operands: list[Tensor], offset: int | None, site: str) -> list[Tensor]:
    query = operands[0]
    session = planned(site, query.device, offset, *[x.shape for x in operands])
    inputs = dict(zip(NAMES, operands, strict=False))
    if offset is not None:
        shape = (0, max(offset, 0), max(-offset, 0))
        inputs["offset"] = query.new_empty(shape, dtype=torch.bool)
    return list(session.run(inputs, asynchronous=True).values())


def shapes(operands: list[Tensor], offset: Any, site: str) -> list[Tensor]:
    spec = json.loads(site)
    query = operands[0]
    batch, heads, queries, _ = operands[2 if recurs(spec) else 0].shape
    middle = (queries, heads) if spec["tokens_first"] else (heads, queries)
    results = [query.new_empty((batch, *middle, operands[2].shape[-1]))]
    if spec["attributes"].get("log_sum_exp") == "true":
        dtype = torch.promote_types(query.dtype, torch.float32)
        results.append(query.new_empty((batch, heads, queries, 2), dtype=dtype))
    if recurs(spec):
        results.append(operands[-1].new_empty(operands[-1].shape))
    return results


# torch.library.custom_op would add tens of microseconds to each call.
LIBRARY = torch.library.Library("graft", "FRAGMENT")
LIBRARY.define("fused(Tensor[] operands, SymInt? offset, str site) -> Tensor[]")
LIBRARY.impl("fused", run, "CPU")
LIBRARY.impl("fused", run, "CUDA")
torch.library.register_fake("graft::fused", shapes, lib=LIBRARY)
