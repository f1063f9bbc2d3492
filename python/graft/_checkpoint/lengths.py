"""The symbolic sizes of a call, and what the model's code assumes of them."""

import contextlib
import functools
import os
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.value_ranges import ValueRanges

from .._builder import LARGEST_SIZE

LEAST = {"batch": 1, "new": 1, "past": 0}
# The code takes the branches of these.
EXAMPLES = {"batch": 2, "new": 3, "past": 5}
# PyTorch's own code asks whether a size is 0 or 1 only to choose strides.
FOR_PYTORCH = dict.fromkeys(LEAST, 2)
LIBRARIES = tuple(
    os.path.dirname(path) + os.sep
    for path in (torch.__file__, os.path.dirname(__file__))
)


BATCH, NEW, PAST, TOTAL = sympy.symbols("batch new past total", integer=True)
# A condition that cannot be proved is tried at each length, up to this one.
MOST_TRIED = 1 << 22
# By the name of their class in sympy or PyTorch.
FUNCTIONS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **{"Add": np.add, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum},
    **{"Equality": np.equal, "Unequality": np.not_equal},
    **{"LessThan": np.less_equal, "StrictLessThan": np.less},
    **{"GreaterThan": np.greater_equal, "StrictGreaterThan": np.greater},
    **{"And": np.logical_and, "Or": np.logical_or},
}


class Untraceable(Exception):
    """Says why a graph would not do what the model's code does."""


def model_line(error: BaseException | None = None) -> str:
    """As "modeling_llama.py:12": the innermost that is not PyTorch's or Graft's."""
    frames = (
        traceback.extract_tb(error.__traceback__)
        if error
        else traceback.extract_stack()
    )
    own = [x for x in frames if not x.filename.startswith(LIBRARIES)]
    own = [x for x in own if "modeling_" in x.filename] or own
    return f"{os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else "it"


def evaluated(expression: Any, lengths: Any) -> Any:
    """At each of the values of its one symbol."""
    if expression.is_Integer or expression.is_Symbol:
        return lengths if expression.is_Symbol else int(expression)
    if type(expression).__name__ not in FUNCTIONS:
        raise Untraceable(f"{model_line()} depends on {expression}")
    operands = (evaluated(x, lengths) for x in expression.args)
    return functools.reduce(FUNCTIONS[type(expression).__name__], operands)


@functools.cache
def tried(condition: Any, least_new: int, least_past: int) -> int:
    """The most tokens for which it holds, if it depends on just one length."""
    if condition.free_symbols == {PAST, NEW}:
        condition = condition.xreplace({PAST: TOTAL - NEW})
    if len(condition.free_symbols) != 1 or BATCH in condition.free_symbols:
        return 0
    (symbol,) = condition.free_symbols
    first = {NEW: least_new, PAST: least_past, TOTAL: least_new + least_past}[symbol]
    lengths = np.arange(first, MOST_TRIED + 1)
    fails = lengths[~np.asarray(evaluated(condition, lengths), dtype=bool)]
    # A call has at least one token after the past.
    return int(fails[0] - 1 if len(fails) else lengths[-1]) + int(symbol == PAST)


class Lengths(ShapeEnv):
    """Raises Untraceable at a condition that does not hold up to `needed` tokens.

    `longest` is the most tokens at which all conditions so far hold.
    """

    def __init__(self, needed: int | None) -> None:
        super().__init__()
        self.names: dict[Any, str] = {}
        self.longest = LARGEST_SIZE
        self.needed = needed or LARGEST_SIZE
        # Where the code has asked whether there is a past, and what it is then told.
        self.asks_if_first: str | None = None
        self.as_if_first = False
        self._in_pytorch = False
        self._plain: dict[Any, Any] = {}
        self._checked: set[Any] = set()

    def fresh(self) -> dict[str, torch.SymInt]:
        """New symbols, of which nothing has been assumed."""
        self.longest, self.asks_if_first, self.as_if_first = LARGEST_SIZE, None, False
        sizes = {}
        for name, example in EXAMPLES.items():
            source = ConstantSource(f"{name}{len(self.names)}")
            # Of a positive symbol, sympy would answer `past == 0` unseen.
            symbol = self.create_symbol(
                example, source, DimDynamic.DYNAMIC, positive=LEAST[name] > 0 or None
            )
            self.var_to_range[symbol] = ValueRanges(FOR_PYTORCH[name], LARGEST_SIZE)
            self.names[symbol] = name
            self._plain[symbol] = sympy.Symbol(name, integer=True)
            sizes[name] = self.create_symintnode(symbol, hint=example)
        return sizes

    def evaluate_sym_node(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        asked = node.expr
        answer = super().evaluate_sym_node(node, *args, **kwargs)
        if self._in_pytorch or (asked, answer) in self._checked:
            return answer
        if not node.is_bool():
            condition = sympy.Eq(asked, answer)
        else:
            condition = asked if answer else sympy.Not(asked)
        named = sympy.sympify(condition).xreplace(self._plain)
        # A branch for one token or one row is a faster spelling of the same sums.
        least = FOR_PYTORCH | {"past": 1}
        first = node.is_bool() and named.subs(PAST, 0) is sympy.false
        if first and self._proves(named, least):
            self.asks_if_first = model_line()
            return bool(answer) != self.as_if_first
        self._require(named, least | {"past": 0})
        self._checked.add((asked, answer))
        return answer

    @contextlib.contextmanager
    def in_pytorch(self) -> Iterator[None]:
        """Around one of its calls. Any other condition is the model's own."""
        start, self._in_pytorch = len(self.guards), True
        try:
            yield
        finally:
            self._in_pytorch = False
        for guard in self.guards[start:]:
            # Sizes that differ take a way that serves for equal ones too.
            if not isinstance(guard.expr, sympy.Ne):
                self._require(guard.expr.xreplace(self._plain), FOR_PYTORCH)

    def limit(self, longest: int, why: str) -> None:
        if longest < min(self.needed, MOST_TRIED):
            raise Untraceable(why)
        self.longest = min(self.longest, longest)

    def builtins(self) -> dict[str, Any]:
        """A `min` and a `max` for the model's code, which branch on no length."""
        return {f.__name__: functools.partial(self._extreme, f) for f in (min, max)}

    def _extreme(self, builtin: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 2 or not any(isinstance(x, torch.SymInt) for x in args):
            return builtin(*args, **kwargs)
        for low, high in (args, args[::-1]):
            ordered = (low <= high).node.expr.xreplace(self._plain)
            longest = self._holds_up_to(ordered, LEAST)
            if longest >= min(self.needed, MOST_TRIED):
                self.longest = min(self.longest, longest)
                return low if builtin is min else high
        return (torch.sym_min if builtin is min else torch.sym_max)(*args)

    def _proves(self, condition: Any, least: Mapping[str, int]) -> bool:
        ranges = tuple(
            (x, ValueRanges(least[x.name], LARGEST_SIZE)) for x in (BATCH, NEW, PAST)
        )
        proof = self._maybe_evaluate_static(condition, axioms=(), var_to_range=ranges)
        return proof is sympy.true

    def _get_user_frame(self) -> None:
        """For PyTorch's logs, which would import Inductor to find it."""

    def _require(self, condition: Any, least: Mapping[str, int]) -> None:
        longest = self._holds_up_to(condition, least)
        if longest < LARGEST_SIZE:
            self.limit(longest, f"{model_line()} depends on whether {condition}")

    def _holds_up_to(self, condition: Any, least: Mapping[str, int]) -> int:
        """A number of tokens."""
        if self._proves(condition, least):
            return LARGEST_SIZE
        return tried(condition, least["new"], least["past"])
