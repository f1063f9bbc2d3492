#!/usr/bin/env python3
"""Times Graft's Python calls on whole prompts beside their peers.

prefill   cuDNN, FlashAttention-2 and the memory-efficient kernel through PyTorch, and
          FlashAttention-3 through FlashInfer
short     the same peers, on 197 to 700 tokens
backward  PyTorch's three, through autograd
scores    FlexAttention, on other score functions and masks
linear    flash-linear-attention's bare product

Every figure is the median of CUDA-graph replays on random data that rotates past the
L2 cache. Each result is checked before it is timed.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import peers
import race
import ways
from race import GRAFT, Field, Problem, Row


def even(head_dim: int, length: int, causal: bool) -> Problem:
    """16,384 tokens, and heads that are 2,048 wide together."""
    heads = 2048 // head_dim
    return Problem(16384 // length, heads, heads, head_dim, length, length, causal)


def evens(*head_dims: int) -> list[Problem]:
    return [
        even(head_dim, length, causal)
        for head_dim in head_dims
        for length in (1024, 8192)
        for causal in (False, True)
    ]


GROUPED = [Problem(1, 32, 8, 128, n, n, True) for n in (512, 2048, 8192)]
SHORT = [
    *(Problem(1, 32, 8, 128, n, n, True) for n in (197, 350, 512, 700)),
    Problem(8, 32, 8, 128, 300, 300, True),
    Problem(32, 12, 12, 64, 197, 197),
    Problem(8, 16, 16, 64, 577, 577),
]
WIDE = [replace(even(head_dim, 4096, True), dtype="f32") for head_dim in (64, 128)]
SCORES = [
    replace(even(128, 8192, score != "prefix"), score=score)
    for score in ("softcap", "window", "decay", "prefix")
]


def pytorch_field(problem: Problem) -> Field:
    backends = {"cuDNN": "CUDNN_ATTENTION", "FA2": "FLASH_ATTENTION"}
    if problem.dtype == "f32":
        backends = {"Efficient": "EFFICIENT_ATTENTION"}
    return {name: {"default": partial(ways.pytorch, x)} for name, x in backends.items()}


def forward(problems: list[Problem]) -> Iterator[Row]:
    for problem in problems:
        fa3 = {"planned": ways.fa3_planned, "single": ways.fa3_single}
        own = {GRAFT: {"default": ways.graft_dense}}
        others = {"FA3": fa3} if problem.dtype == "bf16" else {}
        yield race.race(problem, {**own, **others, **pytorch_field(problem)})


def prefill(graft: Path) -> Iterator[Row]:
    return forward([*GROUPED, *evens(64, 128, 256), *WIDE])


def short(graft: Path) -> Iterator[Row]:
    return forward(SHORT)


def backward(graft: Path) -> Iterator[Row]:
    for problem in [*evens(64, 128), *WIDE]:
        field = {GRAFT: {"default": ways.graft_with_autograd}, **pytorch_field(problem)}
        yield race.race(problem, field, race.time_backward)


def scores(graft: Path) -> Iterator[Row]:
    """A compiled function takes a graph, so Graft's figures are the command's."""
    report = {x["score"]: x for x in peers.run_graft(graft, "prefill")["rows"]}
    for problem in SCORES:
        row = race.race(problem, {"FlexAttention": {"default": ways.flex_attention}})
        own = report[problem.score]
        times = {"back_to_back": own["us"][own["routed"]]}
        yield row | {"us": {GRAFT: {"graft bench": times}, **row["us"]}}


def linear(graft: Path) -> Iterator[Row]:
    kernels = ("chunk", "fused_chunk")
    field: Field = {
        GRAFT: {"default": ways.graft_linear},
        "FLA": {name: partial(ways.fla_bare, name) for name in kernels},
    }
    for own in peers.run_graft(graft, "linear")["rows"]:
        sizes = ("batch", "heads", "kv_heads", "head_dim", "length", "length", "causal")
        problem = replace(Problem(*(own[name] for name in sizes)), score="linear")
        yield race.race(problem, field) | {"read_us": own["us"]["read"]}


def main() -> int:
    suites = {
        suite.__name__: suite for suite in (prefill, short, backward, scores, linear)
    }
    parser = peers.parser(__doc__)
    parser.add_argument("suite", choices=suites)
    options = parser.parse_args()
    return race.finish(race.collect(suites[options.suite](options.graft), options.json))


if __name__ == "__main__":
    sys.exit(main())
