"""What the comparison scripts share: running `graft bench`, and timing a call the
way that it does."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

GRAFT = Path(__file__).parent.parent / "build" / "bin" / "graft"
REPLAYS = 15
TOLERANCE = 2.5e-2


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
