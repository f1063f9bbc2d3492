"""A direct call that is planned once and launched for every layer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from . import _arrays, _kernels, _native
from ._arrays import Array
from ._errors import Error

Result = TypeVar("Result")
Tensors = Mapping[str, Array | None]

ALIGNMENT = 256
FUNCTIONS = (
    _kernels.attention,
    _kernels.attention_backward,
    _kernels.linear_attention,
    _kernels.varlen_attention,
)


def is_tensor(x: object) -> bool:
    return _arrays.is_torch(x) or isinstance(x, np.ndarray)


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
        options = {name: x for name, x in arguments.items() if not is_tensor(x)}
        self._function = partial(function, **options)
        self._plan = _native.Plan()
        function(*tensors, **arguments, _run=self._make)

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
        return _arrays.empty(self._like, (self.workspace_bytes + ALIGNMENT,), "uint8")

    def __call__(
        self, *tensors: Array, workspace: Array = None, **arguments: Any
    ) -> Result:
        """Without a workspace, it takes one from the tensors' own allocator."""
        if workspace is None:
            workspace = self.new_workspace()
        run = partial(self._launch, *self._span(workspace))
        return self._function(*tensors, **arguments, _run=run)

    def check(self, workspace: Array) -> None:
        """Waits, and raises if a packed launch in `workspace` met a bad index."""
        self._plan.check(_arrays.stream_of(workspace), *self._span(workspace))

    def _span(self, workspace: Array) -> tuple[int, int]:
        """The aligned address in it, and the bytes from there on."""
        if _arrays.is_torch(workspace):
            start, usable = workspace.data_ptr(), workspace.is_contiguous()
        elif isinstance(workspace, np.ndarray):
            start, usable = workspace.ctypes.data, workspace.flags.carray
        else:
            raise TypeError("the workspace is no NumPy array or PyTorch tensor")
        place, wanted = (
            str(getattr(x, "device", "cpu")) for x in (workspace, self._like)
        )
        if not usable or place != wanted:
            raise Error(f"the workspace must be contiguous, writeable and on {wanted}")
        skipped = -start % ALIGNMENT
        return start + skipped, max(workspace.nbytes - skipped, 0)

    def _make(
        self,
        function: Callable[..., None],
        read: Tensors,
        written: Tensors,
        kernel: str | None,
        settings: Mapping[str, object],
    ) -> None:
        self._like = _arrays.empty(read["query"], (0,))
        function(
            _arrays.operands(read, written), kernel, 0, plan=self._plan, **settings
        )

    def _launch(
        self,
        address: int,
        size: int,
        function: Callable[..., None],
        read: Tensors,
        written: Tensors,
        kernel: str | None,
        settings: Mapping[str, object],
    ) -> None:
        own = dict(plan=self._plan, workspace=address, workspace_bytes=size)
        _kernels.queue(function, read, written, kernel, {**settings, **own})
