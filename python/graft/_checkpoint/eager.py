"""Runs ordinary PyTorch code on fake tensors, and builds the IR as it goes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode_temporarily

from .._builder import LARGEST_SIZE, Builder, Value
from .._fx.memory import Place, Storage
from .._fx.rules import Call, rule
from .._fx.sizes import Sizes
from .._fx.tracer import Tracer, tensors_in
from .lengths import LEAST, Lengths, Untraceable, model_line
from .replay import Incomparable, Replayer, twin

aten = torch.ops.aten
# Below these calls PyTorch flattens the batch, or chooses a kernel and pads for it.
WHOLE = {
    functional.linear: aten.linear.default,
    functional.scaled_dot_product_attention: aten.scaled_dot_product_attention.default,
    **dict.fromkeys(
        (torch.matmul, Tensor.matmul, Tensor.__matmul__), aten.matmul.default
    ),
}
READS = (
    *(Tensor.item, Tensor.tolist),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__),
)


@rule("matmul.default")
def matmul(c: Call, a: Value, b: Value) -> Value:
    a = a.reshape((1,) * (2 - a.rank) + a.shape)
    b = b.reshape(b.shape + (1,) * (2 - b.rank))
    return a.cast(c.dtype).apply("matmul", b.cast(c.dtype))


@rule("linear.default")
def linear(c: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = matmul(c, x, weight.transpose(reversed(range(weight.rank))))
    return y if bias is None else y.apply("add", bias.cast(c.dtype))


class Eager(TorchFunctionMode):
    """Within `tracing()`, every call of PyTorch is traced."""

    def __init__(self, lengths: Lengths) -> None:
        super().__init__()
        self.lengths = lengths
        self.builder = Builder({x: (least, LARGEST_SIZE) for x, least in LEAST.items()})
        self.tracer = Tracer(Sizes(lengths, lengths.names), self.builder)
        self._fake_mode = FakeTensorMode(shape_env=lengths, allow_non_fake_inputs=True)
        self._replayer = Replayer(self.tracer)
        self._likes: dict[Any, FakeTensor] = {}
        # What a call that is not replayed has yet to enter.
        self._modes: Any = contextlib.nullcontext
        # Functions that give no tensor, such as `size`.
        self._queries: set[Any] = set()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with self._dispatching(), self:
            yield

    def traced(self, function: Any, args: Any, kwargs: Any) -> Any:
        """One call, from outside `tracing()`."""
        if function in self._queries:
            return function(*args, **kwargs)
        self._modes = self._dispatching
        try:
            return self.__torch_function__(function, (), args, kwargs)
        finally:
            self._modes = contextlib.nullcontext

    def input(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        """From outside `tracing()`."""
        tensor = self.unknown(shape, dtype)
        value = self.builder.input(
            str(self.builder.value_count), self.tracer.type(tensor)
        )
        self.tracer.memory.move(tensor, Place(value, Storage(), 0))
        return tensor

    def unknown(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        key = (dtype, *(x.node.expr if type(x) is torch.SymInt else x for x in shape))
        if key not in self._likes:
            with self.lengths.in_pytorch(), self._fake_mode, enable_python_dispatcher():
                self._likes[key] = torch.empty(shape, dtype=dtype)
        return twin(self._likes[key])

    @contextlib.contextmanager
    def _dispatching(self) -> Iterator[None]:
        with torch.no_grad(), self._fake_mode, enable_python_dispatcher(), self.tracer:
            yield

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in self._queries:
            return function(*args, **kwargs)
        if function is Tensor.__deepcopy__:
            return self._call(torch.clone, args[:1], {})
        if function == Tensor.data.__set__:
            function(*args)
            return self.tracer.memory.move(args[0], self.tracer.memory.place(args[1]))
        if function in READS:
            return self._read(function, args[0])
        return self._call(function, args, kwargs)

    def _read(self, function: Any, x: Tensor) -> Any:
        known = x.constant if isinstance(x, FakeTensor) else x
        if known is None or self.tracer.memory.place(x).storage.writes:
            raise Untraceable(f"{model_line()} branches on the elements of a tensor")
        with _disable_current_modes():
            return function(known)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            key, operands = self._replayer.describe(function, args, kwargs)
        except Incomparable:
            return self._translate(function, args, kwargs)
        if self._replayer.knows(key):
            return self._replayer.replay(key, operands)
        start = self.builder.value_count
        result = self._translate(function, args, kwargs)
        if result is not None and not tensors_in(result):
            self._queries.add(function)
        elif result is not None or function is Tensor.__setitem__:
            self._replayer.record(key, operands, start, result)
        return result

    def _translate(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self.lengths.in_pytorch(), self._modes():
            if function not in WHOLE:
                return function(*args, **kwargs)
            op, named = WHOLE[function], dict(kwargs)
            needed = [x.name for x in op._schema.arguments if not x.has_default_value()]
            operands = [*args, *(named.pop(x) for x in needed[len(args) :])]
            with _pop_mode_temporarily():
                result = function(*args, **kwargs)
                self.tracer.define(op, operands, named, result)
            return result
