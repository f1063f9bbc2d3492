#!/usr/bin/env python3
"""Checks torch.compile with Graft on spellings of attention and on architectures.

For each it prints the sites that Graft fuses, the error against eager PyTorch, and
the sites that Inductor's own patterns fuse. Needs graft, torch and transformers.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any

import graft.torch
import torch
from architectures import ARCHITECTURES, COMMON, VOCABULARY
from spellings import SPELLINGS
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves, tree_map_only

TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCE = 2e-4

# A function, its arguments for several lengths, and how many sites it has.
Case = tuple[Callable[..., Any], list[tuple[Any, ...]], int]


def spelt(name: str) -> Case:
    torch.manual_seed(0)
    spelling = SPELLINGS[name]
    lengths = [(5, 9), (11, 23), (19, 37)]
    return spelling.function, [spelling.inputs(*x) for x in lengths], spelling.sites


def inputs_of(config: Any, kind: str, length: int) -> dict[str, Any]:
    """Of the three sequences, one is padded on the left and one on the right."""
    if kind == "image":
        side = config.image_size
        return {"pixel_values": torch.randn(length // 4, 3, side, side)}
    if kind == "waveform":
        return {"input_values": torch.randn(3, 17 * length)}
    mask = torch.ones(3, length, dtype=torch.long)
    mask[0, :3] = mask[1, -4:] = 0
    inputs = {
        "input_ids": torch.randint(3, VOCABULARY, mask.shape),
        "attention_mask": mask,
    }
    if kind == "speech_pair":
        frames = 2 * config.max_source_positions
        inputs = {"input_features": torch.randn(3, config.num_mel_bins, frames)}
    if kind.endswith("_pair"):
        inputs["decoder_input_ids"] = torch.randint(3, VOCABULARY, (3, length // 2))
    return inputs


def architecture(name: str, device: str = "cpu") -> Case:
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    known = ARCHITECTURES[name]
    config = AutoConfig.for_model(name, **COMMON | known.fields)
    config.use_cache = False
    model = AutoModel.from_config(config, attn_implementation="eager")
    model = model.eval().to(device)

    def forward(inputs: dict[str, Any]) -> Any:
        return model(**inputs).last_hidden_state

    calls = [(inputs_of(config, known.kind, length),) for length in (14, 21, 27)]
    return forward, calls, known.sites


def error_of(got: Any, want: Any) -> float:
    """As a share of what is tolerated."""
    errors = []
    for x, y in zip(tree_leaves(got), tree_leaves(want), strict=True):
        scale = max(1, y.abs().max().item()) * TOLERANCES.get(y.dtype, TOLERANCE)
        errors.append((x - y).abs().max().item() / scale)
    return float(torch.tensor(errors).max())


def with_graft(case: Case, inner: str) -> tuple[list[int], float]:
    """The sites that are fused at each compilation, and the greatest error."""
    function, calls, _ = case
    fused: list[int] = []

    def backend(module: Any, inputs: Sequence[Any]) -> Any:
        fused[-1] += sum(remark["fused"] for remark in graft.torch.fuse(module))
        return torch._dynamo.lookup_backend(inner)(module, inputs)

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend)
    errors, graphs = [], 0
    for call in calls:
        fused.append(0)
        errors.append(error_of(compiled(*call), function(*call)))
        if graphs == (graphs := counters["stats"]["unique_graphs"]):
            fused.pop()
    return fused, float(torch.tensor(errors).max())


def inductor_sites(case: Case) -> int:
    """Runs the passes that hold its patterns, and generates no code."""
    from torch._inductor.compile_fx import compile_fx

    def as_it_is(module: Any, *_: Any, **__: Any) -> Any:
        from functorch.compile import make_boxed_func

        return make_boxed_func(module)

    torch.compiler.reset()
    before = counters["inductor"]["fuse_attention"]
    with torch._inductor.config.patch(fx_graph_cache=False):
        backend = lambda *graph: compile_fx(*graph, inner_compile=as_it_is)  # noqa: E731
        torch.compile(case[0], backend=backend)(*case[1][0])
    return int(counters["inductor"]["fuse_attention"] - before)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*SPELLINGS, *ARCHITECTURES]
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--inner", default="aot_eager", help="the backend after Graft")
    parser.add_argument("--lengths", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--no-inductor", action="store_true", help="omit its count")
    options = parser.parse_args()
    failed = 0
    print(
        "| Case | Sites | Graft | Inductor | Error / tolerance |\n|---|---|---|---|---|"
    )
    for name in options.only or names:
        function, calls, sites = (
            spelt(name) if name in SPELLINGS else architecture(name, options.device)
        )
        calls = tree_map_only(torch.Tensor, lambda x: x.to(options.device), calls)
        case = function, calls[: options.lengths], sites
        fused, error = with_graft(case, options.inner)
        theirs = "" if options.no_inductor else inductor_sites(case)
        good = set(fused) == {sites} and error <= 1
        counts = ", ".join(map(str, fused))
        verdict = f"{error:.2f}" + ("" if good else " FAILED")
        print(f"| `{name}` | {sites} | {counts} | {theirs} | {verdict} |", flush=True)
        failed += not good
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
