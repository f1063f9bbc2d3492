"""What the comparison scripts share: running `graft bench`, and timing a call the
way that it does."""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

GRAFT = Path(__file__).parent.parent / "build" / "bin" / "graft"
REPLAYS = 15
TOLERANCE = 2.5e-2

# Given a way and a case, it compiles and checks, and gives what takes the time.
Prepare = Callable[[str, str, argparse.Namespace], Callable[[], float]]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument("--graft", type=Path, default=GRAFT)
    result.add_argument("--json", type=Path, help="also write the figures here")
    return result


def run_graft(graft: Path, *arguments: str) -> dict[str, Any]:
    done = subprocess.run(
        [graft, "bench", *arguments, "--json"], stdout=subprocess.PIPE, check=False
    )
    if done.returncode:
        sys.exit(done.returncode)
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def check(result: Any, expected: Any) -> None:
    error = (result - expected).norm() / expected.norm()
    if not error <= TOLERANCE:
        raise RuntimeError(f"the result is off by {error:.2g}")


def microseconds(attend: Callable[..., Any], inputs: Sequence[Sequence[Any]]) -> float:
    """The median time of a call, over replays of a graph of one call for each input."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for operands in inputs:
            attend(*operands)
    times: list[float] = []
    for _ in range(REPLAYS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1e3 / len(inputs))
    return statistics.median(times)


def print_markdown(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print("| " + " | ".join(heads) + " |\n|---|" + "---:|" * (len(heads) - 1))
    for cells in rows:
        print("| " + " | ".join(cells) + " |")
    print()


def take_turn(prepare: Prepare, job: Any, options: Any, ready: Any, turn: Any) -> float:
    """NaN if it fails."""
    way, case = job
    try:
        try:
            timed = prepare(way, case, options)
        finally:
            ready.wait()
        with turn:
            return timed()
    except Exception as error:  # The compilers raise all kinds.
        print(f"{way}, {case}: {error!r:.2000}", file=sys.stderr)
        return math.nan


def race(prepare: Prepare, options: argparse.Namespace, title: str, form: str) -> int:
    """Prints a table of `options.cases` by `options.ways`, and gives the exit code.

    Each compiles in a process of its own, and they are timed in turn when all have.
    """
    import torch

    jobs = [(way, case) for case in options.cases for way in options.ways]
    # Inductor would start a pool of its own in each process.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(jobs)) as pool:
        shared = options, manager.Barrier(len(jobs)), manager.Lock()
        figures = pool.starmap(take_turn, [(prepare, j, *shared) for j in jobs], 1)
    times: dict[str, dict[str, float]] = {case: {} for case in options.cases}
    for (way, case), figure in zip(jobs, figures, strict=True):
        times[case][way] = figure
    name = "the CPU" if options.device == "cpu" else torch.cuda.get_device_name()
    print(f"{title} on {name}, and each over Graft's\n")
    rows = [
        [case, *(f"{x:{form}} ({x / row.get('Graft', x):.2f})" for x in row.values())]
        for case, row in times.items()
    ]
    print_markdown(["Case", *options.ways], rows)
    if options.json:
        options.json.write_text(json.dumps({"device": name, "times": times}) + "\n")
    return int(any(math.isnan(row.get("Graft", 0)) for row in times.values()))
