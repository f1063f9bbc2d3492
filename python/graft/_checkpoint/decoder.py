"""Traces a call of a causal language model, with its state as inputs and outputs."""

import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import is_fake
from transformers import DynamicCache

from .._builder import Value, sources
from .._traceable import traceable
from .eager import Eager
from .lengths import Untraceable
from .starts import agree_without_past, scalar_of
from .state import MODULES, Slot, State

# The rows of the call that finds the state: a size that its tensors rarely have.
PROBE_BATCH = 23
# What transformers calls the state, in a model's arguments and its output.
STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class Traced:
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    # The most tokens for which it holds.
    longest: int


@contextlib.contextmanager
def naming_nodes(eager: Eager, model: Any) -> Iterator[None]:
    """After the module that is running."""
    names = {module: name or "model" for name, module in model.named_modules()}
    running = ["model"]

    def enter(module: Any, *_: Any) -> None:
        running.append(names.get(module, running[-1]))
        eager.builder.name = running[-1]

    def leave(*_: Any) -> None:
        running.pop()
        eager.builder.name = running[-1]

    modules = torch.nn.modules.module
    with (
        modules.register_module_forward_pre_hook(enter),
        modules.register_module_forward_hook(leave),
    ):
        yield


@contextlib.contextmanager
def prepared(eager: Eager, model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(traceable(model))
        stack.enter_context(naming_nodes(eager, model))
        # transformers then takes no short cut by the elements of a mask.
        stack.enter_context(_compiling_state_context())
        # PyTorch would choose among these by the sizes.
        stack.enter_context(torch.backends.nnpack.flags(enabled=False))
        stack.enter_context(torch.backends.mkldnn.flags(False, None, None, None))
        for name in {type(module).__module__ for module in model.modules()}:
            if name.startswith("transformers."):
                names = sys.modules[name]
                stack.enter_context(
                    mock.patch.multiple(names, create=True, **eager.lengths.builtins())
                )
        yield


def live_slots(traced: Traced, slots: list[Slot]) -> list[Slot]:
    """Those that some later logits depend on."""
    reached: set[Value] = set()
    live: list[Slot] = []
    results = [traced.outputs["logits"]]
    while results:
        reached.update(sources(results, reached))
        known = len(live)
        live = [x for x in slots if traced.inputs[x.input_name] in reached]
        results = [traced.outputs[x.output_name] for x in live] * (len(live) > known)
    return live


def drop_dead_slots(traced: Traced, slots: list[Slot]) -> None:
    live = {slot.path for slot in live_slots(traced, slots)}
    several = traced.inputs["input_ids"].shape[1] != 1
    for slot in slots:
        read, in_module = slot.path in live, slot.path[0] == MODULES
        if several and not slot.grows and read == in_module:
            raise Untraceable(f"a prompt may not go on from {slot.name}")
        if not read:
            del traced.inputs[slot.input_name], traced.outputs[slot.output_name]


def mask_numbers(traced: Traced) -> set[int]:
    """The integers that the graph computes with, and their neighbours."""
    nodes = sources(traced.outputs.values())
    found = (scalar_of(x) for x in nodes if x.op == "constant" and x.dtype[0] == "i")
    return {abs(int(x)) + gap for x in found if x for gap in (-1, 0, 1)}


def parameters_of(values: Iterable[Value]) -> set[Value]:
    return {x for x in sources(values) if x.op == "parameter"}


class Caller:
    def __init__(self, eager: Eager, model: Any) -> None:
        self._eager, self._model = eager, model
        self._parameters = set(inspect.signature(model.forward).parameters)
        self._inputs: dict[str, Value] = {}
        self._first_weights: set[Value] = set()

    def probe(self) -> tuple[str, State] | None:
        """The state with its argument's name, unless the model has none."""
        self._follow_generate()
        names = [name for name in STATE_NAMES if name in self._parameters]
        if not names:
            return None
        arguments = self._arguments(PROBE_BATCH, 1, 1) | {"use_cache": True}
        output = self._run(arguments)
        cache = output.get(names[0])
        read = self._eager.tracer.memory.read
        learned = parameters_of(map(read, self._model.parameters()))
        self._first_weights = learned & parameters_of([read(output.logits)])
        if cache is None:
            # It returns none, and fills the one that it is given.
            cache = DynamicCache(config=self._model.config)
            self._run(arguments | {names[0]: cache})
        state = State(self._eager, self._model, cache, PROBE_BATCH)
        return (names[0], state) if state.slots else None

    def without_state(self) -> Traced:
        """A call on the whole sequence."""
        sizes = self._eager.lengths.fresh()
        arguments = self._arguments(sizes["batch"], sizes["new"], sizes["new"])
        output = self._call(arguments | {"use_cache": False})
        return self._traced({"logits": output.logits})

    def with_state(self, argument: str, state: State, **fixed: int) -> Traced:
        """`fixed` has the sizes that are not symbolic."""
        sizes: dict[Any, Any] = self._eager.lengths.fresh() | fixed
        total = sizes["past"] + sizes["new"] if state.takes_padding else None
        arguments = self._arguments(sizes["batch"], sizes["new"], total)
        tensors = [
            self._input(
                slot.input_name, [sizes.get(x, x) for x in slot.shape], slot.dtype
            )
            for slot in state.slots
        ]

        def call() -> Traced:
            cache = state.install(tensors, sizes["past"])
            output = self._call(arguments | {argument: cache, "use_cache": True})
            after = zip(
                state.slots,
                state.after(output.get(argument, cache), sizes),
                strict=True,
            )
            results = {slot.output_name: x for slot, x in after}
            return self._traced({"logits": output.logits} | results)

        traced = call()
        if line := self._eager.lengths.asks_if_first:
            self._eager.lengths.as_if_first = True
            first, later = (list(x.outputs.values()) for x in (call(), traced))
            if not agree_without_past(first, later):
                raise Untraceable(f"{line} treats a first call apart")
        if self._first_weights - parameters_of(traced.outputs.values()):
            raise Untraceable("its first call reads weights that no later one does")
        drop_dead_slots(traced, state.slots)
        for window in state.windows - mask_numbers(traced):
            # In transformers, a prompt then sees further back than a step.
            why = f"its cache has a window of {window} tokens, and its mask has none"
            self._eager.lengths.limit(window, why)
        return replace(traced, longest=self._eager.lengths.longest)

    def _follow_generate(self) -> None:
        """`generate` may keep an argument from the model, or change the tokens."""
        given = self._arguments(PROBE_BATCH, 1, 1)
        with prepared(self._eager, self._model), self._eager.tracing():
            passed = self._model.prepare_inputs_for_generation(**given, use_cache=True)
        if passed["input_ids"].shape != given["input_ids"].shape:
            raise Untraceable("its `generate` adds tokens of its own to each call")
        self._parameters -= {name for name in given if passed.get(name) is None}

    def _input(self, name: str, shape: list[Any], dtype: Any = torch.long) -> Any:
        tensor = self._eager.input(shape, dtype)
        self._inputs[name] = self._eager.tracer.memory.read(tensor)
        return tensor

    def _arguments(self, batch: Any, new: Any, total: Any) -> dict[str, Any]:
        """Without `total` there is no mask, and the decoder pads no sequence."""
        self._inputs = {}
        given = {"input_ids": self._input("input_ids", [batch, new])}
        if "attention_mask" in self._parameters and total is not None:
            given["attention_mask"] = self._input("attention_mask", [batch, total])
        if "position_ids" in self._parameters:
            given["position_ids"] = self._input("position_ids", [batch, new])
        return given

    def _run(self, arguments: Mapping[str, Any]) -> Any:
        with prepared(self._eager, self._model), self._eager.tracing():
            return self._model(**arguments, return_dict=True)

    def _call(self, arguments: Mapping[str, Any]) -> Any:
        """Only a first call may change weights or buffers, as to rescale them."""
        memory, model = self._eager.tracer.memory, self._model
        own = {
            name: memory.place(x).storage if is_fake(x) else memory.storage(x)
            for name, x in (*model.named_parameters(), *model.named_buffers())
        }
        writes = {name: storage.writes for name, storage in own.items()}
        output = self._run(arguments)
        if changed := [name for name in own if own[name].writes != writes[name]]:
            raise Untraceable(f"it changes its own {changed[0]} at each call")
        return output

    def _traced(self, results: Mapping[str, torch.Tensor]) -> Traced:
        eager = self._eager
        outputs = {name: eager.tracer.memory.read(x) for name, x in results.items()}
        return Traced(self._inputs, outputs, eager.lengths.longest)
