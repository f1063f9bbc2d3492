"""Translates a graph from Dynamo, and notes which of its nodes has each value."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .._builder import Builder, Value
from .._fx.graph import Interpreter, example_of, name_of, settings_restored
from .._fx.memory import Place, Storage, unknown
from .._fx.sizes import Sizes
from .._fx.tracer import Tracer, tensors_in

# No site holds one of these, and arm 1 must not compute one again.
LEFT = (
    *("convolution", "native_layer_norm", "unfold", "scatter_reduce"),
    *("sort", "cummax", "cummin", "searchsorted", "bucketize"),
    # The value of a complex tensor would have one more axis than its node.
    *("polar", "complex", "view_as_complex", "view_as_real"),
)
# They run a graph of their own, which has its own sites.
NESTING = ("tag_activation_checkpoint", "invoke_subgraph")


@dataclass
class Holder:
    """In front of `before`, the tensor of `node` has the elements of `value`."""

    node: fx.Node
    before: fx.Node
    value: Value
    tensor: torch.Tensor
    shape: Any
    strides: Any
    requires_grad: bool
    place: Place
    writes: int  # To its storage, so far.


class Survey:
    """`nested` is called for each graph within, under the settings that it runs in."""

    def __init__(
        self,
        module: fx.GraphModule,
        fake_mode: Any,
        nested: Callable[[fx.GraphModule], None],
    ) -> None:
        nodes = list(module.graph.nodes)
        self.order = {node: i for i, node in enumerate(nodes)}
        self.sizes = Sizes(fake_mode.shape_env)
        self.builder = Builder(self.sizes.ranges())
        examples = tensors_in([example_of(x) for x in nodes if x.op != "placeholder"])
        trains = any(x.grad_fn is not None for x in examples)
        self.tracer = Tracer(self.sizes, self.builder, LEFT, trains)
        # By a value's number, the earliest first. They may have it in another shape.
        self.holders: dict[int, list[Holder]] = defaultdict(list)
        self.aliases: dict[Storage, list[fx.Node]] = defaultdict(list)
        self.symbols: dict[str, fx.Node] = {}
        self._interpreter = Interpreter(module, self.tracer, fake_mode)
        self.results = self._interpreter.results
        self._noted: dict[fx.Node, int] = {}
        self._nested = nested
        with settings_restored():
            for node in nodes:
                self._visit(node)
        inputs = [x for x in nodes if x.op == "placeholder"]
        for i, x in enumerate(
            tensors_in([self.results[x] for x in (nodes[-1], *inputs)])
        ):
            self.builder.output(str(i), self.tracer.memory.read(x))

    def is_overwritten(self, holder: Holder) -> bool:
        place = self.tracer.memory.place(holder.tensor)
        return place is not holder.place or place.storage.writes != holder.writes

    def _visit(self, node: fx.Node) -> None:
        for operand in node.all_input_nodes:
            self._note(operand, node)
        if node.op in ("placeholder", "get_attr") and example_of(node) is not None:
            self._interpreter.add_input(node, node.name)
        elif node.op != "placeholder":
            self._run(node)
            self._note(node, node.next)
        result = self.results.setdefault(node)
        if isinstance(result, torch.SymInt):
            self.symbols.setdefault(str(result.node.expr), node)
        for tensor in tensors_in(result):
            self.aliases[self.tracer.memory.storage(tensor)].append(node)

    def _run(self, node: fx.Node) -> None:
        if name_of(node) in NESTING:
            self._nested(self.results[node.args[0]])
        earlier = self.builder.opaque_count
        self._interpreter.run(node)
        # The graph has no node for what an op makes on its way, so a site must not
        # reach back to an opaque value there.
        for tensor in tensors_in(self.results[node]):
            value = self.tracer.memory.read(tensor)
            if value.latest_opaque > earlier and value.op != "opaque":
                self.tracer.memory.place(tensor).value = unknown(name_of(node), value)

    def _note(self, node: fx.Node, before: fx.Node) -> None:
        tensor = self.results[node]
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            return
        value = self.tracer.memory.read(tensor)
        if self._noted.get(node) == value.number:
            return
        self._noted[node] = value.number
        place = self.tracer.memory.place(tensor)
        layout = tensor.shape, tensor.stride(), tensor.requires_grad
        holder = Holder(node, before, value, tensor, *layout, place, place.writes)
        for each in value.unshaped():
            self.holders[each.number].append(holder)
