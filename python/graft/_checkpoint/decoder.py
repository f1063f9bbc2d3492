"""Traces a call of a causal language model, with its state as inputs and outputs."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._export.utils import _compiling_state_context

from .._builder import Value
from .._traceable import traceable
from .eager import Eager
from .lengths import Branches
from .state import State

# The rows of the call that finds the state: a size that its tensors rarely have.
PROBE_BATCH = 23
# What transformers calls the state, in a model's arguments and its output.
STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class Traced:
    inputs: dict[str, Value]
    outputs: dict[str, Value]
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


class Caller:
    def __init__(self, eager: Eager, model: Any) -> None:
        self._eager, self._model = eager, model
        self._parameters = inspect.signature(model.forward).parameters
        self._inputs: dict[str, Value] = {}
        self._calls = 0

    def trace(self) -> Traced:
        with (
            traceable(self._model),
            naming_nodes(self._eager, self._model),
            _compiling_state_context(),
            # PyTorch would choose among these by the sizes.
            torch.backends.nnpack.flags(enabled=False),
            torch.backends.mkldnn.flags(False, None, None, None),
        ):
            argument, state = self._probe()
            if all(slot.takes_prompts for slot in state.slots):
                try:
                    return self._trace(argument, state, {})
                except Branches:
                    if not state.slots:
                        raise
            return self._trace(argument, state, {"new": 1})

    def _input(self, name: str, shape: list[Any], dtype: Any = torch.long) -> Any:
        tensor = self._eager.input(f"{name} in call {self._calls}", shape, dtype)
        self._inputs[name] = self._eager.tracer.memory.read(tensor)
        return tensor

    def _arguments(self, batch: Any, new: Any, past: Any) -> dict[str, Any]:
        """Without `past`, nothing tells the length of the sequence."""
        self._inputs, self._calls = {}, self._calls + 1
        given = {"input_ids": self._input("input_ids", [batch, new])}
        if "attention_mask" in self._parameters and past is not None:
            given["attention_mask"] = self._input("attention_mask", [batch, past + new])
        if "position_ids" in self._parameters:
            given["position_ids"] = self._input("position_ids", [batch, new])
        return given

    def _call(self, arguments: Mapping[str, Any]) -> Any:
        return self._model(**arguments, use_cache=True, return_dict=True)

    def _probe(self) -> tuple[str | None, State]:
        arguments = self._arguments(PROBE_BATCH, 1, 0)
        with self._eager.tracing():
            output = self._call(arguments)
        taken = [x for x in STATE_NAMES if x in self._parameters and x in output]
        if not taken:
            return None, State(None, PROBE_BATCH)
        return taken[0], State(output[taken[0]], PROBE_BATCH)

    def _trace(
        self, argument: str | None, state: State, fixed: dict[str, int]
    ) -> Traced:
        eager = self._eager
        sizes: dict[Any, Any] = eager.lengths.fresh() | fixed
        past = sizes["past"] if state.slots else 0
        told = not state.slots or any(slot.grows for slot in state.slots)
        arguments = self._arguments(
            sizes["batch"], sizes["new"], past if told else None
        )
        tensors = [
            self._input(
                f"past_key_values.{slot.name}",
                [sizes.get(x, x) for x in slot.shape],
                slot.dtype,
            )
            for slot in state.slots
        ]
        with eager.tracing():
            if argument:
                arguments[argument] = state.cache(tensors, past)
            output = self._call(arguments)
        results = {"logits": output.logits}
        if argument:
            for slot, x in zip(
                state.slots, state.tensors(output[argument]), strict=True
            ):
                results[f"present.{slot.name}"] = x
        outputs = {name: eager.tracer.memory.read(x) for name, x in results.items()}
        return Traced(self._inputs, outputs, eager.lengths.longest)
