#!/usr/bin/env python3
"""Times Graft's Python calls for decode attention beside cuDNN and FlashAttention-2
(both through PyTorch), and FlashInfer's own kernels and its XQA.

Every figure is the median of CUDA-graph replays on random bf16 data that rotates
past the L2 cache. Each result is checked before it is timed.
"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import peers
import race
import torch
import ways
from race import GRAFT, Field, Problem, Row
from ways import Pages

DENSE = [
    *(Problem(1, 32, 8, 128, keys) for keys in (1024, 8192, 32768, 131072)),
    *(Problem(batch, 32, 8, 128, keys) for batch in (8, 64) for keys in (1024, 8192)),
    Problem(1, 32, 32, 128, 4096),
    Problem(1, 32, 8, 64, 4096),
    Problem(4, 28, 4, 128, 16384),
    Problem(16, 8, 1, 128, 8192),
    Problem(4, 16, 8, 256, 4096),
    Problem(17, 32, 4, 128, 2500),
    Problem(9, 32, 8, 128, 8192),
    Problem(8, 32, 8, 128, 8192, 4),
]
PAGED = [
    Problem(batch, 32, 8, 128, keys)
    for batch, lengths in {
        1: (1024, 8192, 32768),
        8: (1024, 8192),
        19: (3008,),
        64: (1024, 8192),
        200: (512,),
    }.items()
    for keys in lengths
]


def dense_field(problem: Problem) -> Field:
    """Each library has the cache in the layout that suits it best."""
    # FlashInfer splits a request's keys only between pages.
    flashinfer = {
        f"{units}, {x}": partial(ways.flashinfer_decode, Pages(16, x), units)
        for units in ("tensor cores", "CUDA cores")
        for x in ("HND", "NHD")
    }
    xqa = {x: partial(ways.xqa, Pages(128, x)) for x in ("HND", "NHD")}
    return {
        GRAFT: {"default": ways.graft_dense},
        "cuDNN": {"default": partial(ways.pytorch, "CUDNN_ATTENTION")},
        "FlashInfer": flashinfer,
        # It masks several queries, and these rows have no mask.
        "XQA": xqa if problem.queries == 1 else {},
        "FA2": {"default": partial(ways.pytorch, "FLASH_ATTENTION")},
    }


def paged_field() -> Field:
    """Shuffled pages of 16. The peers may put a page's heads or its tokens first."""
    layouts = {x: Pages(16, x, shuffled=True) for x in ("NHD", "HND")}
    return {
        GRAFT: {"default": partial(ways.graft_paged, layouts["NHD"])},
        "FlashInfer": {
            f"{units}, {name}": partial(ways.flashinfer_decode, pages, units)
            for units in ("tensor cores", "CUDA cores")
            for name, pages in layouts.items()
        },
        "XQA": {name: partial(ways.xqa, pages) for name, pages in layouts.items()},
    }


def measure(suite: str, graft: Path) -> Iterator[Row]:
    if suite == "paged":
        yield from (race.race(problem, paged_field()) for problem in PAGED)
        return
    report = peers.run_graft(graft, "decode", *(problem.flag() for problem in DENSE))
    for problem, own in zip(DENSE, report["rows"], strict=True):
        times = {"read_us": own["read_us"], "bench_us": own["graft_us"]}
        yield race.race(problem, dense_field(problem)) | times


def plot(rows: list[Row], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = sorted(rows, key=lambda row: -row["read_us"])
    names = race.libraries(rows)
    figure = Figure(figsize=(8, 9), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(names)
    for place, name in enumerate(names):
        axes.barh(
            [i + 0.4 - (place + 0.5) * height for i in range(len(rows))],
            [
                100 * row["read_us"] / race.best(row, name, "back_to_back")
                for row in rows
            ],
            height,
            label=name,
        )
    axes.set_yticks(range(len(rows)), [str(Problem(**row["problem"])) for row in rows])
    axes.set_xlim(0, 100)
    axes.set_xlabel("Speed, in % of a kernel that only reads the cache")
    axes.set_title(f"Decode attention, bf16, {device}")
    figure.legend(loc="outside lower center", ncols=len(names))
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = peers.parser(__doc__)
    parser.add_argument("suite", nargs="?", choices=["dense", "paged"], default="dense")
    parser.add_argument("--plot", type=Path, help="draws dense; needs matplotlib")
    options = parser.parse_args()
    if options.plot and options.suite != "dense":
        parser.error("--plot is for the dense suite")
    rows = race.collect(measure(options.suite, options.graft), options.json)
    if options.plot:
        plot(rows, torch.cuda.get_device_name(), options.plot)
    return race.finish(rows)


if __name__ == "__main__":
    sys.exit(main())
