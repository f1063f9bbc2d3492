"""How an ATen op says itself in the IR."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from .._builder import Builder, Size, Value
from .sizes import Sizes, dtype_of


@dataclass
class Call:
    """One call of an op, on fake tensors."""

    builder: Builder
    sizes: Sizes
    name: str  # As "add", for aten.add.Tensor.
    given: Sequence[Any]
    results: Sequence[torch.Tensor]
    index: int = 0  # Of the result that a write-back is for.

    @property
    def dtype(self) -> str:
        return dtype_of(self.results[0].dtype.to_real())

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.sizes.shape(self.results[0].shape)

    def operand(self, x: Any, dtype: str) -> Value:
        """From a value or a scalar."""
        if isinstance(x, Value):
            return x.cast(dtype)
        return self.sizes.scalar(self.builder, x, dtype)

    def filled(self, x: Any, shape: Iterable[Size]) -> Value:
        return self.operand(x, self.dtype).broadcast(shape)

    def select(self, condition: Value, then: Any, otherwise: Any, dtype: str) -> Value:
        chosen = (self.operand(x, dtype) for x in (then, otherwise))
        return condition.cast("bool").apply("select", *chosen)


# It takes the call and then the op's arguments, with a value for each tensor, and
# gives the first results; the others are opaque. They are then cast and reshaped to
# what PyTorch gives.
Rule: TypeAlias = Callable[..., Value | Sequence[Value]]
# For a view: takes the call, the new value of its result, and its arguments.
WriteBack: TypeAlias = Callable[..., Value]
Function = TypeVar("Function", bound=Callable[..., Any])

# By an op's name, with its overload unless they all share the rule.
RULES: dict[str, Rule] = {}
# For calls that take or give a complex tensor.
COMPLEX_RULES: dict[str, Rule] = {}
WRITE_BACKS: dict[str, WriteBack] = {}


def rule(names: str, table: dict[str, Any] = RULES) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.rank, 1)


def with_extent(shape: Sequence[Size], axis: int, *extents: Size) -> list[Size]:
    return [*shape[:axis], *extents, *shape[axis + 1 :]]


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, on one axis of several."""
    return x.reshape(with_extent([1] * rank, axis, *x.shape))
