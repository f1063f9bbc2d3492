"""A direct call that is planned once and launched for every layer."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _arrays, _kernels, _native
from ._arrays import Array
from ._errors import Error
from ._kernels import Tensors

Result = TypeVar("Result")

ALIGNMENT = 256
FUNCTIONS = (
    _kernels.attention,
    _kernels.attention_backward,
    _kernels.linear_attention,
    _kernels.varlen_attention,
)


def check_option(options: dict[str, Any], name: str, value: Any) -> None:
    if name not in options:
        raise TypeError(f"the planned call has no argument {name!r}")
    if value != options[name]:
        raise Error(f"the option {name} is not that of the plan")


class Plan(Generic[Result]):
    """`function(*tensors, **arguments)`, checked and compiled but not run.

    Calling the plan makes that call on other tensors of the same types, shapes and
    strides. The options need not be given again. Without a `workspace`, a launch takes
    one from the tensors' own allocator.
    """

    def __init__(
        self, function: Callable[..., Result], *tensors: Array, **arguments: Any
    ) -> None:
        if function not in FUNCTIONS:
            names = ", ".join(f"graft.{known.__name__}" for known in FUNCTIONS)
            raise TypeError(f"a plan is for one of {names}")
        parameters = inspect.signature(function).parameters.values()
        positional = [x.name for x in parameters if x.kind != x.KEYWORD_ONLY]
        options = {x.name: arguments.get(x.name, x.default) for x in parameters}
        planned: Tensors = {}
        writes: list[str] = []

        def make(call: _native.Call, given: Tensors, written: Sequence[str]) -> None:
            self._plan = call.plan(given)
            writes.extend(written)
            planned.update(given)

        result = function(*tensors, **arguments, _run=make)
        results = [
            (next(n for n in writes if planned[n] is x), _arrays.maker_of(x))
            for x in (result if isinstance(result, tuple) else [result])
        ]
        room = self.workspace_bytes + ALIGNMENT
        self._workspace = _arrays.maker_of(
            _arrays.empty(planned["query"], (room,), "uint8")
        )
        self._launcher = _native.Launcher(
            self._plan,
            positional,
            ["workspace", *(planned.keys() & options.keys())],
            results,
            self._workspace,
            _arrays.current_stream(planned["query"]),
            partial(check_option, options),
        )

    @property
    def kernel(self) -> str:
        """The one that runs."""
        return self._plan.kernel()

    @property
    def workspace_bytes(self) -> int:
        """What `workspace=` must hold, if it starts on a multiple of 256."""
        return self._plan.workspace_bytes()

    def new_workspace(self) -> Array:
        """Enough for one launch at a time, on the plan's device."""
        return self._workspace()

    if TYPE_CHECKING:

        def __call__(
            self, *tensors: Array, workspace: Array = None, **named: Any
        ) -> Result: ...

    else:
        # A launch takes a few microseconds, so it runs no Python code.
        __call__ = property(attrgetter("_launcher"))

    def check(self, workspace: Array) -> None:
        """Waits, and raises if a packed launch in `workspace` met a bad index."""
        self._plan.check({"workspace": workspace}, _arrays.stream_of(workspace))
