"""The backend "graft" of torch.compile."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor

from .._builder import read_type
from .._errors import reason
from .._fx.graph import example_of, name_of
from .._fx.tracer import tensors_in
from ._graft import ATTENTION, Grafter, Site
from ._survey import Survey
from ._writer import Declined

LOG = logging.getLogger("graft")
# Under these, a tensor of the graph is more than its fake one says.
TRANSFORMS = re.compile("(vmap|grad|jvp|func)_increment_nesting|dual_level")

Remark = dict[str, Any]


def fix_sizes(survey: Survey, sites: Sequence[Site]) -> bool:
    """Kernels are compiled for a head dim. Returns whether one was symbolic."""
    extents = []
    for site in sites:
        nodes = site.get("arm", {}).get("nodes", [])
        types = {node["value"]: node["types"][0] for node in nodes}
        for node in nodes:
            if node["op"] in ATTENTION:
                extents += [read_type(types[x])[1][3] for x in node["operands"][:3]]
    names = {x for extent in extents for x in re.findall(r"\bs\d+", str(extent))}
    for name in names & survey.symbols.keys():
        int(example_of(survey.symbols[name]))
    return bool(names)


def remark_on(site: Site, declined: str | None) -> Remark:
    return {
        "node": site["node"],
        "fused": declined is None,
        "kernel": site["kernel"] if declined is None else None,
        "description": site.get("description"),
        "reason": declined,
        "code": site["code"],
        "stopped_at": site["stopped_at"],
        "remedy": None if site["admitted"] else site["remedy"],
    }


def graft_sites(survey: Survey, sites: Sequence[Site], fake_mode: Any) -> list[Remark]:
    grafter = Grafter(survey)
    # Several candidates may have one site.
    admitted = {site["results"][0]: site for site in sites if site["admitted"]}
    declined: dict[int, str] = {}
    with fake_mode, enable_python_dispatcher():
        for result in sorted(admitted, key=lambda x: grafter.time(grafter.root(x))):
            try:
                grafter.graft(admitted[result])
            except Declined as why:
                declined[result] = str(why)
    if len(declined) < len(admitted):
        # Dynamo now compiles again if one of them changes.
        for number in survey.sizes.assumed:
            float(number)
    return [
        remark_on(x, declined.get(x["results"][0]) if x["admitted"] else x["reason"])
        for x in sites
    ]


def fuse(module: fx.GraphModule) -> list[Remark]:
    """Rewrites a graph from Dynamo, and gives a remark for each candidate site."""
    nodes = module.graph.nodes
    names = " ".join(name_of(x) for x in nodes if x.op.startswith("call"))
    examples = [
        x for x in tensors_in(list(map(example_of, nodes))) if isinstance(x, FakeTensor)
    ]
    devices = {x.device.type for x in examples}
    if not examples or not devices <= {"cpu", "cuda"}:
        return []
    if TRANSFORMS.search(names):
        LOG.warning("graft: a graph under a transform of torch.func is left alone")
        return []
    fake_mode = examples[0].fake_mode
    target = "cuda" if "cuda" in devices else "cpu"
    inner: dict[fx.GraphModule, list[Remark]] = {}

    def nested(graph: fx.GraphModule) -> None:
        if graph not in inner:
            inner[graph] = fuse(graph)

    try:
        for _ in range(2):
            survey = Survey(module, fake_mode, nested)
            sites = survey.builder.sites(target, survey.holders)
            if not fix_sizes(survey, sites):
                break
    except Exception as error:  # The graph is unchanged, and still compiles.
        LOG.warning("graft: a graph is left alone: %s", reason(error), exc_info=True)
        return []
    remarks = graft_sites(survey, sites, fake_mode)
    module.recompile()
    return remarks + [remark for each in inner.values() for remark in each]


def message(remark: Remark) -> tuple[int, str]:
    """With its level. The layers that share a source line share a message."""
    line = re.sub(r"\.\d+$", "", remark["node"])
    if remark["fused"]:
        return (
            logging.INFO,
            f"{line}: fused by {remark['kernel']}: {remark['description']}",
        )
    why = "; ".join(filter(None, (remark["reason"], remark["remedy"])))
    # Weights are inputs here, so a router's or a classifier's softmax is a candidate.
    doubtful = remark["code"] == "no_contraction" and "dropout" not in (
        remark["stopped_at"] or ""
    )
    return logging.INFO if doubtful else logging.WARNING, f"{line}: left alone: {why}"


def log(remarks: Sequence[Remark]) -> None:
    for (level, text), count in Counter(map(message, remarks)).items():
        LOG.log(level, "graft: %s%s", text, f" ({count} sites)" if count > 1 else "")


class Backend:
    """Fuses the attention, and hands the graph to Inductor with the same settings."""

    compiler_name = __name__ = "graft"

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> Callable[..., Any]:
        inductor = torch._TorchCompileInductorWrapper(mode, options, None)
        log(fuse(module))
        compiled: Callable[..., Any] = inductor(module, inputs)
        return compiled

    def reset(self) -> None:
        """torch.compiler.reset() calls it."""
        torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


backend = Backend()
