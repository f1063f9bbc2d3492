"""The graph to keep: what the outputs of a trace need, and nothing else."""

from collections.abc import Mapping

from .. import _native
from .._builder import LARGEST_SIZE, Builder, Value, sources
from .decoder import Traced
from .lengths import LEAST, Untraceable


def add_input(builder: Builder, name: str, like: Value, longest: int) -> Value:
    if name != "attention_mask" or longest == LARGEST_SIZE:
        return builder.input(name, like.type)
    # The decoder takes the range of the mask's length as the most that it may hold.
    mask = builder.input(name, f"{like.dtype}[batch,total]")
    return mask.slice(1, 0, like.shape[1])


def symbols_of(traced: Traced) -> dict[str, tuple[int, int]]:
    symbols = {x: (least, LARGEST_SIZE) for x, least in LEAST.items()}
    if traced.longest == LARGEST_SIZE:
        return symbols
    if "attention_mask" in traced.inputs:
        return symbols | {"total": (1, traced.longest)}
    if len(traced.outputs) > 1 and traced.inputs["input_ids"].shape[1] != 1:
        raise Untraceable("no input can bound the length of its sequences")
    return symbols | {"new": (1, traced.longest), "past": (0, traced.longest - 1)}


def kept_graph(traced: Traced, weights: Mapping[Value, str]) -> _native.Model:
    nodes = sources(traced.outputs.values(), set(traced.inputs.values()))
    builder = Builder(symbols_of(traced))
    longest = traced.longest
    values = {
        x: add_input(builder, key, x, longest) for key, x in traced.inputs.items()
    }
    for node in nodes:
        if node.op == "opaque":
            target = str(node.attributes["target"]).strip('"')
            where = node.name.rpartition(" at ")[2]
            raise Untraceable(f"Graft has no rule for {target} ({where})")
        if node in weights:
            values[node] = builder.input(weights[node], node.type)
        elif node.op == "parameter":
            raise Untraceable("it keeps state that is no sequence's own")
        else:
            operands = [values[x] for x in node.operands]
            values[node] = builder.repeat(node, operands, node.name)
    for key, value in traced.outputs.items():
        builder.output(key, values[value])
    return builder.handle.model()
