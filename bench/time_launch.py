#!/usr/bin/env python3
"""Times what a call from Python costs the host, in microseconds.

The calls are one decode step's attention. They are queued in bursts that are short
enough never to wait for the GPU; a figure is that of the median burst.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import graft
import peers
import torch

BURSTS, CALLS = 200, 100


def microseconds(call: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(BURSTS):
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) * 1e6 / CALLS)
        torch.get_device_module(device).synchronize()
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--keys", type=int, default=1024)
    options = parser.parse_args()
    q, k, v = (
        torch.randn(1, heads, tokens, 128, device=options.device).bfloat16()
        for heads, tokens in ((32, 1), (8, options.keys), (8, options.keys))
    )
    plan = graft.Plan(graft.attention, q, k, v)
    room, out = plan.new_workspace(), torch.empty_like(q)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    calls: dict[str, Callable[[], Any]] = {
        "Planned, with workspace and out": lambda: plan(
            q, k, v, workspace=room, out=out
        ),
        "Planned, with workspace": lambda: plan(q, k, v, workspace=room),
        "Planned": lambda: plan(q, k, v),
        "graft.attention": lambda: graft.attention(q, k, v),
        "PyTorch's SDPA": lambda: sdpa(q, k, v, enable_gqa=True),
        "torch.neg, with out": lambda: torch.neg(q, out=out),
    }
    for call in list(calls.values())[:-1]:
        peers.check(call().float(), sdpa(q, k, v, enable_gqa=True).float())
    rows = [[n, f"{microseconds(x, options.device):.1f}"] for n, x in calls.items()]
    peers.print_markdown(["Call", "Host µs"], rows)


if __name__ == "__main__":
    main()
