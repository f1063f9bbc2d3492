"""Runs an FX graph, of any level, on fake tensors under a Tracer."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._pytree import tree_map_only

from .memory import unknown
from .tracer import Tracer, tensors_in

FRAME = re.compile(r'File "(.+)", line (\d+)')
TORCH = os.path.dirname(torch.__file__) + os.sep
ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
# The calls without tensors that later ops depend on.
SWITCHES = re.compile("autocast|grad_enabled|inference_mode")
DEVICES = ("cpu", "cuda")


def example_of(node: fx.Node) -> Any:
    """Dynamo and the other tracers keep it under different names."""
    return node.meta.get("example_value", node.meta.get("val"))


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def source_line(node: fx.Node) -> str:
    """As "model.py:12": the innermost line that is not PyTorch's own."""
    frames = FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(TORCH)] or frames
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else str(node.name)


@contextmanager
def settings_restored() -> Iterator[None]:
    """A graph may end with gradients or autocast switched."""
    grad = torch.is_grad_enabled()
    cache = torch.is_autocast_cache_enabled()
    casts = [
        (d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in DEVICES
    ]
    try:
        yield
    finally:
        torch.set_grad_enabled(grad)
        torch.set_autocast_cache_enabled(cache)
        for device, enabled, dtype in casts:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        # It holds casts of fake tensors.
        torch.clear_autocast_cache()


class Interpreter:
    """`results` has what each node gave. The graph's own examples stay untouched."""

    def __init__(self, module: fx.GraphModule, tracer: Tracer, fake_mode: Any) -> None:
        self.results: dict[fx.Node, Any] = {}
        self._module = module
        self._tracer = tracer
        self._fake_mode = fake_mode

    def stand_in(self, example: torch.Tensor) -> torch.Tensor:
        """A new fake tensor like it, which the tracer knows to share its memory."""
        if self._tracer.type(example) == "bool[]" and example.dtype != torch.bool:
            return example
        with self._fake_mode:
            tensor = torch.empty_strided(
                example.shape,
                example.stride(),
                dtype=example.dtype,
                device=example.device,
            )
        self._tracer.memory.share(tensor, example)
        return tensor.requires_grad_(example.requires_grad)

    def add_input(self, node: fx.Node, name: str) -> None:
        self.results[node] = example = example_of(node)
        if isinstance(example, torch.Tensor):
            self.results[node] = tensor = self.stand_in(example)
            value = self._tracer.builder.input(name, self._tracer.type(tensor))
            self._tracer.memory.define(tensor, value)

    def add_constant(self, node: fx.Node, name: str, weight: torch.Tensor) -> None:
        self.results[node] = tensor = self.stand_in(example_of(node))
        if node.users:
            self._tracer.memory.define(tensor, self._tracer.constant(name, weight))

    def arguments(self, node: fx.Node) -> Any:
        return fx.node.map_arg((node.args, node.kwargs), self.results.get)

    def run(self, node: fx.Node) -> None:
        """Any node but a placeholder."""
        args, kwargs = self.arguments(node)
        self._tracer.builder.name = source_line(node)
        if node.op == "output":
            self.results[node] = args[0]
        elif node.op == "get_attr":
            self.results[node] = self._attribute(str(node.target))
        elif name_of(node) in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            self.results[node] = self._wrapped(node, args)
        elif SWITCHES.search(name_of(node)) and not tensors_in(args):
            self.results[node] = node.target(*args, **kwargs)
        elif tensors_in(example_of(node)) or (
            example_of(node) is None and tensors_in(args, kwargs)
        ):
            self.results[node] = self._compute(node, args, kwargs)
        else:
            self.results[node] = example_of(node)

    def _attribute(self, path: str) -> Any:
        found = self._module
        for name in path.split("."):
            found = getattr(found, name)
        return found

    def _wrapped(self, node: fx.Node, args: Any) -> Any:
        """torch.export puts a block with other settings in a graph of its own."""
        count = next(i for i, x in enumerate(args) if isinstance(x, fx.GraphModule))
        settings = (
            torch.autocast if "autocast" in name_of(node) else torch.set_grad_enabled
        )
        inner = Interpreter(args[count], self._tracer, self._fake_mode)
        given = iter(args[count + 1 :])
        with settings(*args[:count]):
            for each in args[count].graph.nodes:
                if each.op == "placeholder":
                    inner.results[each] = next(given)
                else:
                    inner.run(each)
        return inner.results[each]

    def _compute(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        # Running it again would give new symbols to the sizes that come from data.
        if node.meta.get("unbacked_bindings") and name_of(node) != "getitem":
            return self._unknown(node, (args, kwargs), writes=False)
        if node.op == "call_module" or isinstance(
            node.target, torch._ops.HigherOrderOperator
        ):
            return self._unknown(node, (args, kwargs), writes=True)
        try:
            result = self._call(node, args, kwargs)
        except Exception:  # PyTorch raises all kinds for what fake tensors cannot do.
            return self._unknown(node, (args, kwargs), writes=True)
        pairs = zip(tensors_in(example_of(node)), tensors_in(result), strict=False)
        for example, tensor in pairs:
            self._tracer.memory.share(example, tensor)
        return result

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        function = node.target
        if node.op == "call_method":
            function = getattr(type(args[0]), function)
        shape_env = self._fake_mode.shape_env
        with ExitStack() as modes:
            modes.enter_context(self._fake_mode)
            modes.enter_context(enable_python_dispatcher())
            if shape_env is not None:
                modes.enter_context(shape_env.ignore_fresh_unbacked_symbols())
            if function in (
                ATTENTION,
                torch.nn.functional.scaled_dot_product_attention,
            ):
                # Below this call, PyTorch has chosen a kernel and padded for it.
                result = function(*args, **kwargs)
                operands = [
                    *args,
                    *(kwargs[x] for x in ("query", "key", "value")[len(args) :]),
                ]
                named = {
                    k: x
                    for k, x in kwargs.items()
                    if k not in ("query", "key", "value")
                }
                self._tracer.define(ATTENTION, operands, named, result)
                return result
            with self._tracer:
                return function(*args, **kwargs)

    def _unknown(self, node: fx.Node, operands: Any, writes: bool) -> Any:
        tracer, target = self._tracer, name_of(node)
        result = tree_map_only(torch.Tensor, self.stand_in, example_of(node))
        made = [(x, tracer.opaque(target, operands, x)) for x in tensors_in(result)]
        for tensor in tensors_in(operands) if writes else ():
            tracer.memory.write(tensor, unknown(target, tracer.memory.read(tensor)))
        for tensor, value in made:
            tracer.memory.define(tensor, value)
        return result
