"""Times several libraries' Python calls on one problem, each at its best settings."""

import json
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import peers
import torch

ROTATED_BYTES = 400 << 20
# So many calls in a graph hide the time to start it.
LEAST_CALLS = 4
GRAFT = "Graft"

Row = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    keys: int
    queries: int = 1
    causal: bool = False
    dtype: str = "bf16"
    # As bench/suites.h defines them; or "linear", for linear attention.
    score: str = "plain"

    def __str__(self) -> str:
        words = [f"{self.batch} × {self.keys:,}"]
        words += [f"{self.heads}/{self.kv_heads} × {self.head_dim}"]
        words += [f"{self.queries} queries"] * (1 < self.queries < self.keys)
        words += [self.dtype] * (self.dtype != "bf16") + ["causal"] * self.causal
        return ", ".join(words + [self.score] * (self.score not in ("plain", "linear")))

    def flag(self) -> str:
        """For `graft bench decode`."""
        form = "--shape={batch},{heads},{kv_heads},{head_dim},{keys},{queries}"
        return form.format(**asdict(self))

    def modify(self, score: Any, position: Any, key: Any) -> Any:
        if self.score == "softcap":
            return 50 * (score / 50).tanh()
        return score - (position - key).abs() / 256 if self.score == "decay" else score

    def shows(self, position: Any, key: Any) -> Any:
        if self.score == "prefix":
            return (key <= position) | (key < 1024)
        if self.score == "window":
            return (key <= position) & (key > position - 1024)
        return key <= position if self.causal else key + position >= 0


@dataclass(frozen=True)
class Way:
    """One library at one setting. Only `call` is timed."""

    call: Callable[..., Any]
    # From query, key and value as [batch, heads, tokens, d] to the call's operands.
    arrange: Callable[..., Sequence[Any]] = lambda *operands: operands
    # From the call's result and operands to the output as [batch, heads, tokens, d].
    restore: Callable[..., Any] = lambda result, *operands: result


# For each library, how to set up each of its settings.
Field = Mapping[str, Mapping[str, Callable[[Problem], Way]]]
Measure = Callable[[Problem, Way, Sequence[Sequence[Any]]], dict[str, float]]


def features(x: Any) -> Any:
    return (x + 1).where(x > 0, x.exp())


def checked_rows(problem: Problem) -> list[int]:
    return sorted({0, problem.queries // 3, problem.queries - 1})


def expected(problem: Problem, query: Any, key: Any, value: Any) -> Any:
    """In fp64, some rows of the last request's last head."""
    rows = torch.tensor(checked_rows(problem), device=query.device)
    query, key, value = (x[-1, -1].double() for x in (query, key, value))
    positions = rows[:, None] + problem.keys - problem.queries
    keys = torch.arange(problem.keys, device=query.device)
    shown = problem.shows(positions, keys)
    if problem.score == "linear":
        weights = features(query[rows]) @ features(key).T * shown
        return weights @ value / weights.sum(-1, keepdim=True)
    scores = query[rows] @ key.T / math.sqrt(problem.head_dim)
    scores = problem.modify(scores, positions, keys)
    return scores.where(shown, -math.inf).softmax(-1) @ value


def check_rows(problem: Problem, result: Any, wanted: Any) -> None:
    for got, want in zip(result[-1, -1, checked_rows(problem)], wanted, strict=True):
        peers.check(got, want)


def random_inputs(problem: Problem) -> list[tuple[Any, ...]]:
    """Enough copies of query, key and value that none stays in the L2 cache."""
    dtype = torch.float32 if problem.dtype == "f32" else torch.bfloat16
    query = (problem.batch, problem.heads, problem.queries, problem.head_dim)
    cache = (problem.batch, problem.kv_heads, problem.keys, problem.head_dim)
    size = dtype.itemsize * (math.prod(query) + 2 * math.prod(cache))
    return [
        tuple(torch.randn(x, device="cuda", dtype=dtype) for x in (query, cache, cache))
        for _ in range(min(max(2, ROTATED_BYTES // size), 256))
    ]


def both_times(
    call: Callable[..., Any], inputs: Sequence[Sequence[Any]]
) -> dict[str, float]:
    """Back to back, and after an ordinary kernel, less that kernel's own time."""
    inputs = [*inputs] * math.ceil(LEAST_CALLS / len(inputs))
    small = torch.zeros(4096, device="cuda")

    def space() -> None:
        small.add_(1)

    def apart(*operands: Any) -> None:
        space()
        call(*operands)

    space()
    spacer = peers.microseconds(space, [()] * 64)
    return {
        "back_to_back": peers.microseconds(call, inputs),
        "apart": peers.microseconds(apart, inputs) - spacer,
    }


def time_forward(
    problem: Problem, way: Way, inputs: Sequence[Sequence[Any]]
) -> dict[str, float]:
    arranged = [way.arrange(*operands) for operands in inputs]
    result = way.restore(way.call(*arranged[0]), *arranged[0])
    check_rows(problem, result, expected(problem, *inputs[0]))
    return both_times(way.call, arranged)


def time_backward(
    problem: Problem, way: Way, inputs: Sequence[Sequence[Any]]
) -> dict[str, float]:
    """Autograd cannot be recorded without its forward call, so that is subtracted."""
    inputs = [[x.detach().requires_grad_() for x in operands] for operands in inputs]
    upstream = torch.randn_like(inputs[0][0])

    def gradients(*operands: Any) -> Any:
        return torch.autograd.grad(way.call(*operands), operands, upstream)

    last = upstream[-1, -1, checked_rows(problem)].double()
    (wanted,) = torch.autograd.grad(expected(problem, *inputs[0]), inputs[0][0], last)
    got = gradients(*inputs[0])[0]
    peers.check(got[-1, -1, -1].double(), wanted[-1, -1, -1])
    forward, both = (both_times(call, inputs) for call in (way.call, gradients))
    return {mode: both[mode] - forward[mode] for mode in both}


def race(problem: Problem, field: Field, measure: Measure = time_forward) -> Row:
    """A peer that is missing, refuses or is wrong is named on stderr and left out."""
    inputs = random_inputs(problem)
    times: dict[str, dict[str, dict[str, float]]] = {}
    for library, settings in field.items():
        for setting, plan in settings.items():
            try:
                measured = measure(problem, plan(problem), inputs)
            except Exception as error:  # The libraries raise all kinds.
                cause = f"{type(error).__name__}: {str(error)[:200]}"
                print(f"{library} ({setting}), {problem}: {cause}", file=sys.stderr)
            else:
                times.setdefault(library, {})[setting] = measured
    return {"problem": asdict(problem), "us": times}


def best(row: Row, library: str, mode: str) -> float:
    """Infinite if the library has no figure."""
    settings = row["us"].get(library, {}).values()
    return min(
        (float(times.get(mode, math.inf)) for times in settings), default=math.inf
    )


def libraries(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["us"]))


def speedups(rows: Sequence[Row], rivals: Sequence[str], mode: str) -> list[float]:
    """Of Graft over the fastest of `rivals`, on each row that has both."""
    pairs = [
        (min(best(row, name, mode) for name in rivals), best(row, GRAFT, mode))
        for row in rows
    ]
    return [theirs / ours for theirs, ours in pairs if math.isfinite(theirs + ours)]


def print_report(rows: Sequence[Row]) -> None:
    modes = ("back_to_back", "apart")
    names = libraries(rows)
    rivals = [name for name in names if name != GRAFT]

    def cell(figures: Sequence[float], digits: int) -> str:
        return " / ".join(f"{x:,.{digits}f}" for x in figures if math.isfinite(x))

    table = []
    for row in rows:
        digits = int(best(row, GRAFT, "back_to_back") < 200)
        cells = [str(Problem(**row["problem"]))]
        cells += [cell([row["read_us"]], digits)] if "read_us" in row else []
        cells += [cell([best(row, x, mode) for mode in modes], digits) for x in names]
        ratios = [x for mode in modes if rivals for x in speedups([row], rivals, mode)]
        table.append([*cells, cell(ratios, 2)])
    print(f"Microseconds on {torch.cuda.get_device_name()}, back to back / apart\n")
    heads = ["Batch × keys, heads × d", *["Read"] * ("read_us" in rows[0]), *names]
    peers.print_markdown([*heads, "Best peer / Graft"], table)
    for group in [*([name] for name in rivals), *[rivals] * (len(rivals) > 1)]:
        each = [speedups(rows, group, mode) for mode in modes]
        if each[0]:
            means = cell([statistics.geometric_mean(x) for x in each if x], 2)
            name = group[0] if len(group) == 1 else "Best peer"
            print(f"{name} / Graft, geometric mean of {len(each[0])} rows: {means}")


def collect(measured: Iterable[Row], path: Path | None) -> list[Row]:
    """Writes the file after each row, so a run that is stopped keeps its figures."""
    rows = []
    for row in measured:
        rows.append(row)
        if path:
            report = {"device": torch.cuda.get_device_name(), "rows": rows}
            path.write_text(json.dumps(report, indent=2) + "\n")
    return rows


def finish(rows: Sequence[Row]) -> int:
    """Prints the report, and gives the exit status: 1 if Graft lacks a figure."""
    print_report(rows)
    return 0 if all(GRAFT in row["us"] for row in rows) else 1
