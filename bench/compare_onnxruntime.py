#!/usr/bin/env python3
"""Runs ONNX models in ONNX Runtime: as they are, spliced, and with the provider.

A model is a file, or a folder with model.onnx and any CASE.in.safetensors. Both
ways must give the original's answers, on those cases and on a long input that is
made up. That one is then timed: the three take turns, and the best time counts.
It needs the Python package, onnx, onnxruntime and safetensors.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import graft
import graft.onnxruntime
import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import load_file

LEVELS = {
    "none": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# Of the largest finite element of an output.
TOLERANCES = {"float16": 4e-3, "float32": 2e-4}
SHORTEST_LONG = 128

Feed = dict[str, Any]


def options(arguments: argparse.Namespace) -> Any:
    result = onnxruntime.SessionOptions()
    result.graph_optimization_level = LEVELS[arguments.level]
    result.intra_op_num_threads = arguments.threads
    result.log_severity_level = 4
    result.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return result


def claims(session: Any) -> int:
    parts = session.get_provider_graph_assignment_info()
    return sum(part.ep_name == graft.onnxruntime.NAME for part in parts)


def extent(declared: int | str | None, axis: int, length: int) -> int:
    """One sequence, with no past."""
    if isinstance(declared, int):
        return declared
    name = declared or ""
    if "batch" in name or (axis == 0 and not name):
        return 1
    return 0 if "past" in name and "+" not in name else length


def made_up(session: Any, example: Feed, length: int) -> Feed:
    """What has a fixed shape comes from the example, if that has it."""
    random = np.random.default_rng(0)
    feed = {}
    for x in session.get_inputs():
        shape = [extent(size, axis, length) for axis, size in enumerate(x.shape)]
        element = getattr(onnx.TensorProto, x.type[len("tensor(") : -1].upper())
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
        if shape == x.shape and x.name in example:
            value = example[x.name]
        elif "position" in x.name:
            value = np.broadcast_to(np.arange(shape[-1]), shape)
        elif "length" in x.name:
            value = np.full(shape, length)
        elif dtype.kind == "f":
            value = random.normal(size=shape)
        elif "input_ids" in x.name:
            value = random.integers(3, 50, shape)
        else:
            value = np.full(shape, "use_cache" not in x.name)
        feed[x.name] = np.array(value, dtype, order="C")
    return feed


def longest(session: Any, example: Feed, length: int) -> tuple[int, Feed] | None:
    """A model's table of positions may be shorter than was asked for."""
    while length >= SHORTEST_LONG:
        feed = made_up(session, example, length)
        if max(size for x in feed.values() for size in (0, *x.shape)) < length:
            return None
        try:
            session.run(None, feed)
            return length, feed
        except Exception:  # ONNX Runtime's errors have no base of their own.
            length //= 2
    return None


def differences(got: list[Any], wanted: list[Any]) -> Iterator[str]:
    for number, (a, b) in enumerate(zip(got, wanted, strict=True)):
        peak = np.abs(b[np.isfinite(b)].astype(float)).max(initial=1)
        bound = TOLERANCES.get(b.dtype.name, 0) * peak
        if a.shape != b.shape or not np.allclose(a, b, 0, bound, equal_nan=True):
            yield f"output {number}"


def best_times(sessions: list[Any], feed: Feed, seconds: float) -> list[float]:
    best = [np.inf] * len(sessions)
    end = time.perf_counter() + seconds
    for turn in range(1000):
        if turn >= 3 and time.perf_counter() > end:
            break
        for i, session in enumerate(sessions):
            start = time.perf_counter()
            session.run(None, feed)
            best[i] = min(best[i], (time.perf_counter() - start) * 1e3)
    return best


def compare(path: Path, scratch: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    model = path / "model.onnx" if path.is_dir() else path
    cases = {x.name: load_file(x) for x in sorted(path.glob("*.in.safetensors"))}
    sites = graft.splice(model, scratch)["sites"]
    onnx.checker.check_model(scratch, full_check=True)
    original = onnxruntime.InferenceSession(model, options(arguments))
    others = {
        "spliced": onnxruntime.InferenceSession(scratch, options(arguments)),
        "provider": graft.onnxruntime.session(model, options(arguments)),
    }
    row: dict[str, Any] = {
        "model": path.name if path.is_dir() else f"{path.parent.name}/{path.stem}",
        "sites": len(sites),
        "spliced": sum(site["spliced"] for site in sites),
        "claimed": claims(others["provider"]),
        "wrong": [],
    }
    example = next(iter(cases.values()), {})
    if long := arguments.length and longest(original, example, arguments.length):
        row["length"], cases["long"] = long
    for name, feed in cases.items():
        wanted = original.run(None, feed)
        for way, session in others.items():
            wrong = differences(session.run(None, feed), wanted)
            row["wrong"] += [f"{way}, {name}, {where}" for where in wrong]
    if long:
        sessions = [original, *others.values()]
        row["ms"] = best_times(sessions, cases["long"], arguments.seconds)
    return row


def line(row: dict[str, Any]) -> str:
    cells = [row["model"], row["sites"], row["spliced"], row["claimed"]]
    cells.append("; ".join(row["wrong"]) or "same")
    if "ms" in row:
        first, *others = row["ms"]
        cells += [row["length"], f"{first:.1f}", *(f"{first / x:.2f}" for x in others)]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--length", type=int, default=2048, help="0 times nothing")
    parser.add_argument("--level", choices=LEVELS, default="all")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=1, help="for each model")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    heads = "Model,Sites,Spliced,Claimed,Answers,Length,ms,Spliced ×,Provider ×"
    if not arguments.json:
        print(f"| {heads.replace(',', ' | ')} |\n{'|---' * 9}|")
    wrong = False
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            row = compare(path, Path(folder, "spliced.onnx"), arguments)
        wrong = wrong or bool(row["wrong"])
        print(json.dumps(row) if arguments.json else line(row), flush=True)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
