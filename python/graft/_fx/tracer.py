"""Turns the ATen ops that run on fake tensors into nodes of the IR."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _arrays
from .._builder import Builder, Value
from .._errors import Error
from . import (  # noqa: F401
    complex_pairs,
    elementwise,
    indexing,
    layout,
    ordering,
    products,
    reductions,
)
from .memory import Memory, View, unknown
from .rules import COMPLEX_RULES, RULES, WRITE_BACKS, Call
from .sizes import Sizes, Untranslatable, dtype_of

# The type of an opaque value whose own the IR does not have.
NO_TYPE = "bool[]"


def tensors_in(*trees: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]


def look_up(table: Mapping[str, Any], op: Any) -> Any:
    if op.namespace not in ("aten", "prims"):
        return None
    name = op.overloadpacket.__name__
    if op.namespace == "prims" and name != "convert_element_type":
        return None
    return table.get(op.__name__, table.get(name))


def rule_for(op: Any, *tensors: Any) -> Any:
    real = not any(x.is_complex() for x in tensors_in(tensors))
    return look_up(RULES if real else COMPLEX_RULES, op)


def parameters(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(parameters(op), args, strict=False), **kwargs)


def out_of_place(op: Any) -> Any:
    """add.Tensor for add_.Tensor; None if there is no such op."""
    name, overload = op.__name__.split(".")
    if op.namespace != "aten" or not name.endswith("_") or name.endswith("__"):
        return None
    other = getattr(getattr(torch.ops.aten, name[:-1], None), overload, None)
    if name == "transpose_":
        other = torch.ops.aten.transpose.int
    return other if other and parameters(other) == parameters(op) else None


class Tracer(TorchDispatchMode):
    """An op without a rule is decomposed by PyTorch, or else becomes opaque.

    So do the ops named in `left`. With `gradients`, so does an op that stops a
    gradient, since its result has the value but not the derivative.
    """

    def __init__(
        self,
        sizes: Sizes,
        builder: Builder,
        left: Collection[str] = (),
        gradients: bool = False,
    ) -> None:
        super().__init__()
        self.sizes = sizes
        self.builder = builder
        self.memory = Memory(self._first_value)
        # The numbers of maxima whose gradient was stopped, but that are not opaque.
        self.detached_maxima: set[int] = set()
        self._left = left
        self._gradients = gradients
        self._decomposing: list[Any] = []

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._call(op, args, kwargs or {})

    def type(self, tensor: torch.Tensor) -> str:
        try:
            return self.sizes.type(tensor)
        except Untranslatable:
            return NO_TYPE

    def constant(self, name: str, tensor: torch.Tensor) -> Value:
        """A copy, so that the model does not change with its module."""
        with _disable_current_modes():
            copy = tensor.detach().clone()
            copy = torch.view_as_real(copy) if copy.is_complex() else copy
            copy = _arrays.settled({name: copy})[name]
            return self.builder.constant(name, copy)

    def opaque(self, target: str, operands: Any, result: torch.Tensor) -> Value:
        values = [self.memory.read(x) for x in tensors_in(operands)]
        return self.builder.opaque(target, values, self.type(result))

    def define(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Gives values to what a call that changes nothing has returned."""
        results = tensors_in(result)
        if not results:
            return
        values = self._translate(op, args, kwargs, results)
        known = len(values)
        values += [self.opaque(str(op), (args, kwargs), x) for x in results[known:]]
        views = [
            self._view(op, args, kwargs, results, i if i < known else None)
            for i in range(len(results) if op.is_view else 0)
        ]
        for i, tensor in enumerate(results):
            self.memory.define(tensor, values[i], views[i] if views else None)

    def _first_value(self, tensor: torch.Tensor) -> Value:
        typed = tensor.is_complex() or self.type(tensor) != NO_TYPE
        if isinstance(tensor, FakeTensor) or not typed:
            return self.opaque("a tensor from elsewhere", (), tensor)
        return self.constant(self.builder.name, tensor)

    def _call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if (
            op.namespace == "aten"
            and op.has_kernel_for_dispatch_key(
                torch._C.DispatchKey.CompositeImplicitAutograd
            )
            and op.overloadpacket.__name__[:4] != "sym_"
        ):
            with self:
                return op.decompose(*args, **kwargs)
        # A batch norm writes its statistics only in training.
        if op._schema.is_mutable and by_name(op, args, kwargs).get("training", True):
            return self._mutate(op, args, kwargs)
        result = op(*args, **kwargs)
        self.define(op, args, kwargs, result)
        return result

    def _mutate(self, op: Any, args: Any, kwargs: Any) -> Any:
        if other := out_of_place(op):
            result = self._call(other, args, kwargs)
            if other.is_view:
                self.memory.move(args[0], self.memory.place(result))
            else:
                old, new = self.memory.read(args[0]), self.memory.read(result)
                self.memory.write(args[0], new.cast(old.dtype))
            return op(*args, **kwargs)
        given = by_name(op, args, kwargs)
        written = [
            given.get(argument.name)
            for argument in op._schema.arguments
            if argument.alias_info and argument.alias_info.is_write
        ]
        result = op(*args, **kwargs)
        changes = [
            (x, self.opaque(str(op), given, x)) for x in tensors_in(written, result)
        ]
        for tensor, value in changes:
            self.memory.write(tensor, value)
        return result

    def _stops_gradient(self, op: Any, args: Any, results: Sequence[Any]) -> bool:
        detaches = op is torch.ops.aten.detach.default
        if not self._gradients or (torch.is_grad_enabled() and not detaches):
            return False
        if not any(x.requires_grad for x in tensors_in(args)):
            return False
        # A softmax has the same gradient whether its maximum has one or not.
        x = self.memory.read(tensors_in(args)[0]).unshaped()[-1]
        if detaches and x.op == "reduce" and x.attributes["kind"] == "max":
            self.detached_maxima.add(x.number)
            return False
        return any(x.is_floating_point() for x in results)

    def _translate(
        self, op: Any, args: Any, kwargs: Any, results: Sequence[Any]
    ) -> list[Value]:
        """The values of the first results, or of none."""
        if op.overloadpacket.__name__ in self._left:
            return []
        if self._stops_gradient(op, (*args, *kwargs.values()), results):
            return []
        try:
            for tensor in tensors_in(args, kwargs):
                # An opaque complex value has no parts.
                if not tensor.is_complex() or self.memory.read(tensor).dtype == "bool":
                    self.sizes.type(tensor)
            if rule := rule_for(op, args, kwargs, results):
                return self._apply(rule, op, args, self._read(args, kwargs), results)
            return self._decompose(op, args, kwargs, results)
        except (Untranslatable, Error):
            return []

    def _read(self, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        values, named = tree_map_only(torch.Tensor, self.memory.read, (args, kwargs))
        return list(values), named

    def _apply(
        self, rule: Any, op: Any, args: Any, read: Any, results: Sequence[Any]
    ) -> list[Value]:
        call = Call(self.builder, self.sizes, op.overloadpacket.__name__, args, results)
        made = rule(call, *read[0], **read[1])
        values = [made] if isinstance(made, Value) else made
        return [self._fitted(*pair) for pair in zip(values, results, strict=False)]

    def _fitted(self, value: Value, result: torch.Tensor) -> Value:
        shape = self.sizes.shape(result.shape) + (2,) * result.is_complex()
        return value.cast(dtype_of(result.dtype.to_real())).reshape(shape)

    def _decompose(
        self, op: Any, args: Any, kwargs: Any, results: Sequence[Any]
    ) -> list[Value]:
        random = torch.Tag.nondeterministic_seeded in op.tags
        if random or op.is_view or op in self._decomposing:
            return []
        if op not in decomposition_table:
            return []
        earlier = self.builder.opaque_count
        self._decomposing.append(op)
        try:
            with self:
                parts = tensors_in(decomposition_table[op](*args, **kwargs))
        finally:
            self._decomposing.pop()
        values = [self.memory.read(x) for x in parts]
        if len(parts) != len(results) or values[0].latest_opaque > earlier:
            return []
        return [self._fitted(*pair) for pair in zip(values, results, strict=True)]

    def _view(
        self, op: Any, args: Any, kwargs: Any, results: Sequence[Any], index: int | None
    ) -> View:
        """For result `index`, which is None if that is opaque."""
        base = self.memory.place(args[0])
        if index is None:
            type = self.type(results[0])
            return View(base, lambda x: self.builder.opaque(str(op), [x], type), None)
        rule = rule_for(op, args, results)
        undo = look_up({} if args[0].is_complex() else WRITE_BACKS, op)
        call = Call(self.builder, self.sizes, op.overloadpacket.__name__, args, results)

        def replay(x: Value) -> Value:
            return self._apply(rule, op, args, ([x, *args[1:]], kwargs), results)[index]

        def write_back(old: Value, new: Value) -> Value:
            try:
                one = dataclasses.replace(call, index=index)
                whole: Value = undo(one, new, old, *args[1:])
                return whole
            except (Untranslatable, Error):
                return unknown(str(op), old, new)

        return View(base, replay, write_back if undo else None)
