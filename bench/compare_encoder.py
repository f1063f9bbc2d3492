#!/usr/bin/env python3
"""Times an ONNX text encoder on the CPU, in Graft and in ONNX Runtime.

Each is called from Python, on as many threads, and they take turns. A figure is
the milliseconds of a call in the best turn, and in brackets in the median turn.
A turn at a fixed shape takes the median call. One with new lengths starts a
session, calls it once, and takes the mean call over lengths that it has not seen.
Each result is checked before it is timed.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

Feed = dict[str, Any]
Call = Callable[[Feed], Any]
TURN_SECONDS = 0.1
# Idle threads of both poll for a while, which would slow the other's turn.
PAUSE_SECONDS = 0.06
TOLERANCE = 1e-4


def open_graft(model: Path) -> Call:
    import graft  # It reads GRAFT_THREADS.

    session = graft.Session(model, device="cpu")
    return lambda feed: next(iter(session.run(feed).values()))


def open_onnx_runtime(model: Path, threads: int) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def make_feed(names: Sequence[str], batch: int, length: int) -> Feed:
    shape = (batch, length)
    feed = {
        "input_ids": np.random.default_rng(length).integers(1000, 2000, shape),
        "attention_mask": np.ones(shape, np.int64),
        "token_type_ids": np.zeros(shape, np.int64),
    }
    return {name: feed[name] for name in names}


def seconds(call: Call, feed: Feed) -> float:
    start = time.perf_counter()
    call(feed)
    return time.perf_counter() - start


def fixed_turn(call: Call, feed: Feed) -> float:
    call(feed)
    times: list[float] = []
    while len(times) < 3 or sum(times) < TURN_SECONDS:
        times.append(seconds(call, feed))
    return statistics.median(times)


def changing_turn(start: Callable[[], Call], feeds: Sequence[Feed]) -> float:
    call = start()
    call(feeds[0])
    return statistics.mean(seconds(call, feed) for feed in feeds[1:])


def race(label: str, turns: Sequence[Callable[[], float]], rounds: int) -> None:
    times: list[list[float]] = [[] for _ in turns]
    for _ in range(rounds):
        for turn, taken in zip(turns, times, strict=True):
            time.sleep(PAUSE_SECONDS)
            taken.append(1e3 * turn())
    cells = [f"{min(t):.2f} ({statistics.median(t):.2f})" for t in times]
    ratio = min(times[0]) / min(times[1])
    print("|", " | ".join([label, *cells, f"{ratio:.2f}"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--shapes", nargs="*", default=["1x16", "8x128"])
    parser.add_argument("--lengths", nargs="*", default=["8-40", "8-128"])
    options = parser.parse_args()
    os.environ["GRAFT_THREADS"] = str(options.threads)
    import graft

    names = graft.Model(options.model).input_names
    starts = [
        partial(open_graft, options.model),
        partial(open_onnx_runtime, options.model, options.threads),
    ]
    calls = [start() for start in starts]

    def checked_feed(batch: int, length: int) -> Feed:
        feed = make_feed(names, batch, length)
        ours, theirs = (call(feed) for call in calls)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)
        return feed

    print("| Input | Graft | ONNX Runtime | Ratio |\n|---|--:|--:|--:|")
    for shape in options.shapes:
        feed = checked_feed(*map(int, shape.split("x")))
        race(shape, [partial(fixed_turn, c, feed) for c in calls], options.rounds)
    for span in options.lengths:
        least, greatest = map(int, span.split("-"))
        lengths = np.random.default_rng(0).permutation(range(least, greatest + 1))
        feeds = [checked_feed(1, int(length)) for length in lengths[:33]]
        turns = [partial(changing_turn, start, feeds) for start in starts]
        race(f"1x{span}, new each call", turns, options.rounds)


if __name__ == "__main__":
    main()
