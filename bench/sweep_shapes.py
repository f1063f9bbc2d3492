#!/usr/bin/env python3
"""Times graft.attention on random shapes of 1 to 128 queries on a long cache, and
lists those that are furthest from their limit.

The limit is the larger of reading the cache and the arithmetic at 600 TFLOP/s. A ratio
is (time - 3 us) / limit. Each result is checked before it is timed.
"""

import json
import math
import random
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import graft
import peers
import race
import torch
from limits import Limits
from race import Problem

ALLOWED_US = 3
CACHE_BYTES = (16e6, 600e6)


def cache_bytes(problem: Problem) -> int:
    return 4 * problem.batch * problem.kv_heads * problem.keys * problem.head_dim


def draw(rng: random.Random) -> Problem:
    def spread(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while True:
        kv_heads = rng.choice([1, 2, 4, 8, 8, 16])
        heads = kv_heads * rng.choice([1, 2, 3, 4, 5, 7, 8, 16])
        queries = rng.choice([1, spread(2, 128), spread(2, 128)])
        problem = Problem(
            batch=spread(1, 96),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=rng.choice([64, 128, 128, 256]),
            keys=spread(2048, 131072),
            queries=queries,
            causal=queries > 1,
        )
        if heads <= 128 and CACHE_BYTES[0] <= cache_bytes(problem) <= CACHE_BYTES[1]:
            return problem


def attend(problem: Problem, *operands: Any) -> Any:
    return graft.attention(*operands, causal=problem.causal)


def compile_for(problem: Problem) -> None:
    sizes = (problem.heads, problem.queries), *[(problem.kv_heads, problem.keys)] * 2
    shapes = [(problem.batch, *size, problem.head_dim) for size in sizes]
    attend(problem, *(torch.zeros(x, device="cuda").bfloat16() for x in shapes))


def measure(problem: Problem, limits: Limits) -> dict[str, Any]:
    inputs = race.random_inputs(problem)
    wanted = race.expected(problem, *inputs[0])
    race.check_rows(problem, attend(problem, *inputs[0]), wanted)
    calls = [(problem, *x) for x in inputs] * math.ceil(race.LEAST_CALLS / len(inputs))
    time = peers.microseconds(attend, calls)
    group = problem.heads // problem.kv_heads
    moved = cache_bytes(problem)
    limit = limits.microseconds(moved, moved * group * problem.queries)
    ratio = (time - ALLOWED_US) / limit
    return {"problem": asdict(problem), "us": time, "limit_us": limit, "ratio": ratio}


def main() -> int:
    parser = peers.parser(__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worst", type=int, default=15, help="how many to list")
    options = parser.parse_args()
    rng = random.Random(options.seed)
    problems = [draw(rng) for _ in range(options.count)]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(compile_for, problems))
    limits = Limits.measure(options.graft)
    rows = sorted((measure(x, limits) for x in problems), key=lambda x: -x["ratio"])
    if options.json:
        options.json.write_text(json.dumps(rows) + "\n")
    print(f"Microseconds on {torch.cuda.get_device_name()}\n")
    table = [
        [str(Problem(**x["problem"]))]
        + [f"{x['us']:.1f}", f"{x['limit_us']:.1f}", f"{x['ratio']:.2f}"]
        for x in rows[: options.worst]
    ]
    peers.print_markdown(["Batch × keys, heads × d", "Graft", "Limit", "Ratio"], table)
    ratios = [x["ratio"] for x in rows]
    within = sum(x <= 1.15 for x in ratios)
    print(
        f"Median {statistics.median(ratios):.2f}; {within} of {len(rows)} within 1.15"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
