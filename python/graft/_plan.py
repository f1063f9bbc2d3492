"""A direct call that is planned once and launched for every layer."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from . import _arrays, _autograd, _kernels, _native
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


class Plan(Generic[Result]):
    """`function(*tensors, **arguments)`, checked and compiled but not run.

    Calling the plan makes that call on other tensors of the same types, shapes and
    strides. The options need not be given again.
    """

    def __init__(
        self, function: Callable[..., Result], *tensors: Array, **arguments: Any
    ) -> None:
        if function not in FUNCTIONS:
            names = ", ".join(f"graft.{known.__name__}" for known in FUNCTIONS)
            raise TypeError(f"a plan is for one of {names}")
        parameters = inspect.signature(function).parameters.values()
        self._positional = [x.name for x in parameters if x.kind != x.KEYWORD_ONLY]
        self._options = {x.name: arguments.get(x.name, x.default) for x in parameters}
        planned: Tensors = {}

        def make(call: _native.Call, given: Tensors, written: Sequence[str]) -> None:
            self._plan = call.plan(given)
            self._written = written
            planned.update(given)

        result = function(*tensors, **arguments, _run=make)
        self._tensors = frozenset(planned.keys() & self._options.keys())
        self._results = [
            (next(n for n in self._written if planned[n] is x), _arrays.maker_of(x))
            for x in (result if isinstance(result, tuple) else [result])
        ]
        room = self.workspace_bytes + ALIGNMENT
        self._workspace = _arrays.maker_of(
            _arrays.empty(planned["query"], (room,), "uint8")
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

    # A launch takes a few microseconds, so each line here shows.
    def __call__(
        self, *tensors: Array, workspace: Array = None, **named: Any
    ) -> Result:
        """Without a workspace, it takes one from the tensors' own allocator."""
        count = len(tensors) + len(named)
        named.update(zip(self._positional, tensors))  # noqa: B905
        if len(named) != count:
            raise TypeError(f"a launch takes {', '.join(self._positional)}, once each")
        if not self._tensors.issuperset(named):
            self._drop_options(named)
        touched = _autograd.check(named, self._written)
        results = []
        for name, make in self._results:
            if (result := named.get(name)) is None:
                result = named[name] = make()
            results.append(result)
        named["workspace"] = self._workspace() if workspace is None else workspace
        try:
            self._plan.launch(named, _arrays.stream_of(results[0]))
        except BaseException as raised:
            _autograd.note_writes(touched, raised)
            raise
        if touched:
            _autograd.note_writes(touched)
        return results[0] if len(results) == 1 else tuple(results)  # type: ignore

    def check(self, workspace: Array) -> None:
        """Waits, and raises if a packed launch in `workspace` met a bad index."""
        self._plan.check({"workspace": workspace}, _arrays.stream_of(workspace))

    def _drop_options(self, named: dict[str, Any]) -> None:
        for name in named.keys() - self._tensors:
            if name not in self._options:
                raise TypeError(f"the planned call has no argument {name!r}")
            if named.pop(name) != self._options[name]:
                raise Error(f"the option {name} is not that of the plan")
