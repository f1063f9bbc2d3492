"""Puts arm 1 of a site into Dynamo's graph.

Nothing is taken out: what the site replaces loses its readers, and the next
compiler drops it.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from .._builder import read_attributes
from .._errors import reason
from . import _fused
from ._survey import Holder, Survey
from ._training import differentiable
from ._writer import Declined, Writer, fake

ATTENTION = ("attention", "linear_attention")
HEADS_AND_TOKENS = [0, 2, 1, 3]

Site = Mapping[str, Any]


def hint(size: Any) -> int:
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


class Grafter:
    """It takes the sites of one graph in the order of their results."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._replaced: dict[fx.Node, fx.Node] = {}

    def root(self, number: int) -> Holder:
        """The last of the nodes that only hand a result on, as contiguous() does."""
        holders = self._survey.holders[number]
        root = holders[0]
        for later in holders[1:]:
            if (
                list(root.node.users) == [later.node]
                and later.before is later.node.next
            ):
                root = later
        return root

    def time(self, holder: Holder) -> int:
        return self._survey.order[holder.before]

    def graft(self, site: Site) -> None:
        """Changes nothing if it raises Declined."""
        if site["overlap"] and not site["cheaper"]:
            raise Declined(site["overlap"])
        roots = [self.root(number) for number in site["results"]]
        last = max(roots, key=self.time)
        trains = any(root.requires_grad for root in roots)
        if trains:
            self._check_training(site)
        if any(self._is_read_before(root, last, site) for root in roots):
            raise Declined("one of its results is read before the other is made")
        w = Writer(last.before, self._survey.symbols, last.tensor.device)
        try:
            with torch.set_grad_enabled(trains):
                results = self._write_arm(w, site, last, trains)
                results = [
                    self._fit(w, *pair) for pair in zip(results, roots, strict=True)
                ]
        except Exception as error:  # PyTorch raises all kinds for fake tensors.
            w.undo()
            raise Declined(reason(error)) from error
        for result, root in zip(results, roots, strict=True):
            self._replace(w, root, result, self.time(last))

    def _is_read_before(self, root: Holder, last: Holder, site: Site) -> bool:
        """Other than by the site itself, as a recurrence reads its new state."""
        holders = self._survey.holders
        numbers = (*site["interior"], *site["results"])
        own = {x.node for n in numbers if n in holders for x in holders[n]}
        own -= {x.node for x in holders[root.value.number]}
        times = (self._survey.order.get(x, 0) for x in root.node.users if x not in own)
        return any(self.time(root) <= time < self.time(last) for time in times)

    def _check_training(self, site: Site) -> None:
        if not site["backward"]["admitted"]:
            raise Declined(f"it needs gradients, and {site['backward']['reason']}")
        for number in site["operands"]:
            value = self._survey.holders[number][0].value.unshaped()[-1]
            if value.number in self._survey.tracer.detached_maxima:
                raise Declined("it reads a maximum whose gradient is stopped")

    def _operand(self, w: Writer, number: int, type: str, last: Holder) -> fx.Node:
        holders = [
            x for x in self._survey.holders[number] if self.time(x) <= self.time(last)
        ]
        if not holders:
            raise Declined("an operand is made after its result")
        holder = next((x for x in holders if x.value.number == number), holders[0])
        x = self._replaced.get(holder.node, holder.node)
        place = {"dtype": holder.tensor.dtype, "device": holder.tensor.device}
        like = torch.empty_strided(holder.shape, holder.strides, **place)
        like.requires_grad_(holder.requires_grad and torch.is_grad_enabled())
        if self._survey.is_overwritten(holder):
            if like.requires_grad:
                raise Declined("an operand that needs a gradient is overwritten")
            x = w.add("clone", [x], {}, like, holder.before)
        x = w.add(
            torch.ops.aten.alias.default if like.requires_grad else "detach",
            [x],
            {},
            like,
        )
        if holder.value.number != number:
            x = w.call("reshape", x, w.shape(type))
        return x if like.device == w.device else w.call("to", x, w.device)

    def _write_arm(
        self, w: Writer, site: Site, last: Holder, trains: bool
    ) -> list[fx.Node]:
        nodes = site["arm"]["nodes"]
        outer = iter(site["operands"])
        made: dict[int, fx.Node] = {}
        types: dict[int, str] = {}
        for node in nodes:
            number, op = node["value"], node["op"]
            types |= enumerate(node["types"], number)
            operands = [made[x] for x in node["operands"]]
            attributes = read_attributes(node["attributes"])
            if op == "parameter":
                made[number] = self._operand(w, next(outer), types[number], last)
            elif op not in ATTENTION:
                made[number] = w.op(op, operands, attributes, types[number])
            elif trains:
                made[number] = differentiable(w, operands, attributes)
            else:
                readers = [x["attributes"] for x in nodes if number in x["operands"]]
                tokens_first = readers == ["{order=[0,2,1,3]}"]
                taken = [types[x] for x in node["operands"]]
                results = fused(w, op, operands, taken, attributes, tokens_first)
                made |= enumerate(results, number)
        return [made[number] for number in site["arm"]["results"]]

    def _fit(self, w: Writer, x: fx.Node, root: Holder) -> fx.Node:
        """With the root's shape and strides, on which later views depend."""
        x = w.call("reshape", x, [w.size(extent) for extent in root.value.shape])
        order = sorted(range(len(root.shape)), key=lambda i: -hint(root.strides[i]))
        if order == sorted(order):
            x = w.call("contiguous", x)
        else:
            x = w.call("contiguous", w.call("permute", x, order))
            x = w.call("permute", x, [order.index(i) for i in range(len(order))])
        return x

    def _replace(self, w: Writer, root: Holder, result: fx.Node, time: int) -> None:
        survey = self._survey

        def is_later(node: fx.Node) -> bool:
            return survey.order.get(node, -1) >= time

        aliases = [
            node
            for node in survey.aliases[survey.tracer.memory.storage(root.tensor)]
            if not is_later(node)
            and (node.op == "placeholder" or any(map(is_later, node.users)))
        ]
        if any(
            x.op == "placeholder" or survey.results[x] is not root.tensor
            for x in aliases
        ):
            target = self._replaced.get(root.node, root.node)
            w.add("copy_", [target, result], {}, fake(result))
            return
        for node in aliases:
            self._replaced.get(node, node).replace_all_uses_with(result, is_later)
            self._replaced[node] = result


def fused(
    w: Writer,
    op: str,
    operands: list[fx.Node],
    types: list[str],
    attributes: dict[str, str],
    tokens_first: bool,
) -> list[fx.Node]:
    offset = w.size(attributes.get("offset", 0))
    if isinstance(offset, int):
        offset = None
    else:
        del attributes["offset"]
    site = _fused.describe(op, attributes, types, tokens_first)
    call = w.call(torch.ops.graft.fused.default, operands, offset, site)
    results = [w.call(operator.getitem, call, i) for i in range(len(fake(call)))]
    if tokens_first:
        results[0] = w.call("permute", results[0], HEADS_AND_TOKENS)
    return results
