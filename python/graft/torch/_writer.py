"""Writes the IR's ordinary ops into an FX graph, as PyTorch's."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from .._builder import items, read_type
from .._fx.sizes import DTYPES

aten = torch.ops.aten
TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}
# The elementwise functions that PyTorch calls something else.
RENAMED = {
    "rem": "fmod",
    "min": "minimum",
    "max": "maximum",
    "select": "where",
    "not": "logical_not",
    "and": "logical_and",
    "or": "logical_or",
    "xor": "logical_xor",
    "bit_and": "bitwise_and",
    "bit_or": "bitwise_or",
    "bit_xor": "bitwise_xor",
    "shl": "bitwise_left_shift",
    "shr": "bitwise_right_shift",
}
REDUCTIONS = {"max": torch.amax, "min": torch.amin, "argmax": torch.argmax}
REDUCTIONS |= {"sum": torch.sum, "mean": torch.mean}
SIZE_OPS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    "floordiv": operator.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


class Declined(RuntimeError):
    """Why a site is left alone."""


def fake(x: Any) -> Any:
    return fx.node.map_arg(x, lambda node: node.meta["example_value"])


class Writer:
    """Adds nodes in front of one. `symbols` has the node that gives each size."""

    def __init__(
        self, before: fx.Node, symbols: Mapping[str, fx.Node], device: torch.device
    ) -> None:
        self.device = device
        self.added: list[fx.Node] = []
        self._before = before
        self._symbols = symbols

    def add(
        self,
        target: Any,
        args: Any,
        kwargs: Any,
        example: Any,
        before: fx.Node | None = None,
    ) -> fx.Node:
        """A text as the target names a method."""
        graph = self._before.graph
        kind = "call_method" if isinstance(target, str) else "call_function"
        with graph.inserting_before(before or self._before):
            node = graph.create_node(kind, target, tuple(args), kwargs)
        node.meta["example_value"] = example
        if trace := self._before.meta.get("stack_trace"):
            node.meta["stack_trace"] = trace
        self.added.append(node)
        return node

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """It runs on fake tensors too, which checks it."""
        function = getattr(torch.Tensor, target) if isinstance(target, str) else target
        return self.add(target, args, kwargs, function(*fake(args), **fake(kwargs)))

    def undo(self) -> None:
        while self.added:
            self._before.graph.erase_node(self.added.pop())

    def size(self, text: object) -> Any:
        """A number, or a node."""
        return self._size(ast.parse(str(text), mode="eval").body)

    def shape(self, type: str) -> list[Any]:
        return [self.size(extent) for extent in read_type(type)[1]]

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if fake(x).dtype == dtype else self.call("to", x, dtype)

    def count(self, length: Any) -> fx.Node:
        return self.call(torch.arange, length, device=self.device)

    def op(
        self,
        op: str,
        operands: Sequence[fx.Node],
        attributes: Mapping[str, str],
        type: str,
    ) -> fx.Node:
        dtype = TORCH_DTYPES[read_type(type)[0]]
        if op in ("constant", "size", "iota"):
            return self._source(op, attributes, type, dtype)
        if op in ("reshape", "broadcast"):
            method = "reshape" if op == "reshape" else "expand"
            return self.call(method, operands[0], self.shape(type))
        # Autocast may give another type.
        return self.cast(self._compute(op, operands, attributes, type), dtype)

    def _size(self, tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(number):
                return number
            case ast.Name(name) if name in self._symbols:
                return self._symbols[name]
            case ast.UnaryOp(ast.USub(), operand):
                function, operands = operator.neg, [operand]
            case ast.BinOp(left, op, right):
                function, operands = SIZE_OPS[type(op)], [left, right]
            case ast.Call(ast.Name(name), arguments):
                function, operands = SIZE_OPS[name], arguments
            case _:
                raise Declined(
                    f"nothing in the graph gives the size {ast.unparse(tree)}"
                )
        sizes = [self._size(x) for x in operands]
        if all(isinstance(x, int) for x in sizes):
            return function(*sizes)
        return self.call(function, *sizes)

    def _source(
        self, op: str, attributes: Mapping[str, str], type: str, dtype: torch.dtype
    ) -> fx.Node:
        place = {"dtype": dtype, "device": self.device}
        if op == "iota":
            return self.count(*self.shape(type))
        if op == "size":
            return self.call(torch.full, (), self.size(attributes["value"]), **place)
        # The nine digits of the greatest f32 are above it until they are rounded.
        real = np.float64 if dtype == torch.float64 else np.float32
        numbers = [
            float(real(x)) if dtype.is_floating_point else int(x)
            for x in items(attributes["value"].split(" ", 1)[1])
        ]
        if len(set(map(repr, numbers))) == 1:
            return self.call(torch.full, self.shape(type), numbers[0], **place)
        return self.call(
            "view", self.call(torch.tensor, numbers, **place), self.shape(type)
        )

    def _slice(self, x: fx.Node, attributes: Mapping[str, str], length: Any) -> fx.Node:
        axis, step = int(attributes["axis"]), int(attributes.get("step", 1))
        start = self.size(attributes.get("start", 0))
        if step == 1:
            return self.call(torch.narrow, x, axis, start, length)
        places = self.call(
            operator.add, self.call(operator.mul, self.count(length), step), start
        )
        return self.call(torch.index_select, x, axis, places)

    def _compute(
        self,
        op: str,
        operands: Sequence[fx.Node],
        attributes: Mapping[str, str],
        type: str,
    ) -> fx.Node:
        x, axis = operands[0], int(attributes.get("axis", 0))
        match op:
            case "cast":
                return x
            case "transpose":
                return self.call(
                    "permute", x, [int(i) for i in items(attributes["order"])]
                )
            case "slice":
                return self._slice(x, attributes, self.shape(type)[axis])
            case "concat":
                return self.call(torch.cat, list(operands), axis)
            case "gather":
                indices = [self.cast(i, torch.int64) for i in operands[1:]]
                return self.call(aten.index.Tensor, x, [None] * axis + indices)
            case "reduce":
                return self.call(REDUCTIONS[attributes["kind"]], x, axis, keepdim=True)
            case "cumsum" | "softmax":
                return self.call(getattr(torch, op), x, axis)
            case "div" if not fake(x).is_floating_point():
                return self.call(torch.div, *operands, rounding_mode="trunc")
            case _ if not attributes:
                return self.call(getattr(torch, RENAMED.get(op, op)), *operands)
        raise Declined(f"arm 1 has a {op}, which is not written back as PyTorch")
