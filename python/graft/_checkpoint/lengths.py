"""The symbolic sizes of a call, and what the model's code assumes of them."""

import contextlib
import os
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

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
LEAST_FOR_PYTORCH = 2
LIBRARIES = tuple(
    os.path.dirname(path) + os.sep
    for path in (torch.__file__, os.path.dirname(__file__))
)


class Branches(Exception):
    """The code would do something else at other sizes."""


def model_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """As "modeling_llama.py:12": the innermost that is not PyTorch's or Graft's."""
    own = [x for x in frames if not x.filename.startswith(LIBRARIES)]
    own = [x for x in own if "modeling_" in x.filename] or own
    return f"{os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else "it"


class Lengths(ShapeEnv):  # type: ignore[misc]
    """Raises Branches at a condition that does not hold up to `needed` tokens.

    `longest` is the most tokens at which all conditions so far hold.
    """

    def __init__(self, needed: int | None) -> None:
        super().__init__()
        self.names: dict[Any, str] = {}
        self.longest = LARGEST_SIZE
        self._in_pytorch = False
        self._needed = min(needed or LARGEST_SIZE, LARGEST_SIZE)
        self._symbols: dict[str, Any] = {}
        self._checked: set[Any] = set()

    def fresh(self) -> dict[str, torch.SymInt]:
        """New symbols, of which nothing has been assumed."""
        self.longest = LARGEST_SIZE
        sizes = {}
        for name, example in EXAMPLES.items():
            source = ConstantSource(f"{name}{len(self.names)}")
            # Of a positive symbol, sympy would answer `past == 0` unseen.
            symbol = self.create_symbol(
                example, source, DimDynamic.DYNAMIC, positive=LEAST[name] > 0 or None
            )
            self.var_to_range[symbol] = ValueRanges(LEAST_FOR_PYTORCH, LARGEST_SIZE)
            self.names[symbol], self._symbols[name] = name, symbol
            sizes[name] = self.create_symintnode(symbol, hint=example)
        return sizes

    def evaluate_sym_node(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        asked = node.expr
        answer = super().evaluate_sym_node(node, *args, **kwargs)
        if not self._in_pytorch:
            if node.is_bool():
                condition = asked if answer else sympy.Not(asked)
            else:
                condition = sympy.Eq(asked, answer)
            # A branch for one token or one row is a faster spelling of the same sums.
            self._require(condition, least_past=LEAST["past"])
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
            self._require(guard.expr, least_past=LEAST_FOR_PYTORCH)

    def _get_user_frame(self) -> None:
        """For PyTorch's logs, which would import Inductor to find it."""

    def _require(self, condition: Any, least_past: int) -> None:
        if (condition, least_past) in self._checked:
            return
        if not self._holds(condition, least_past, self.longest):
            if not self._holds(condition, least_past, self._needed):
                named = {s: sympy.Symbol(name) for s, name in self.names.items()}
                raise Branches(
                    f"{model_line(traceback.extract_stack())} depends on whether "
                    f"{condition.xreplace(named)}"
                )
            good, bad = self._needed, self.longest
            while bad - good > 1:
                middle = (good + bad) // 2
                holds = self._holds(condition, least_past, middle)
                good, bad = (middle, bad) if holds else (good, middle)
            self.longest = good
        self._checked.add((condition, least_past))

    def _holds(self, condition: Any, least_past: int, tokens: int) -> bool:
        """For all sequences of at most that many tokens."""
        batch, new, past, total = sympy.symbols("batch new past total", integer=True)
        plain = dict(zip(self._symbols.values(), (batch, new, past), strict=True))
        condition = sympy.sympify(condition).xreplace(plain)
        ranges = (
            (batch, ValueRanges(LEAST_FOR_PYTORCH, LARGEST_SIZE)),
            (new, ValueRanges(LEAST_FOR_PYTORCH, max(tokens, LEAST_FOR_PYTORCH))),
            (past, ValueRanges(least_past, max(tokens - 1, least_past))),
            (total, ValueRanges(least_past + 1, max(tokens, least_past + 1))),
        )
        return any(
            self._maybe_evaluate_static(form, axioms=(), var_to_range=ranges)
            is sympy.true
            for form in (condition, condition.xreplace({past: total - new}))
        )
