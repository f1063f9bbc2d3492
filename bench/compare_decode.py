#!/usr/bin/env python3
"""Times decode attention side by side: Graft, the read limit, cuDNN,
FlashAttention-2 (through PyTorch) and, where it is installed, FlashInfer.

Every figure is the median of CUDA-graph replays on random bf16 data that
rotates past the L2 cache. Each result is checked before it is timed.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

GRAFT = Path(__file__).parent.parent / "build" / "bin" / "graft"
ROTATED_BYTES = 400 << 20
REPLAYS = 15
TOLERANCE = 2.5e-2
COLUMNS = {
    "read": "read",
    "graft": "Graft",
    "cudnn": "cuDNN",
    "fa2": "FlashAttention-2",
    "flashinfer": "FlashInfer",
}

Row = dict[str, Any]
# Takes query, key and value as [batch, heads, tokens, d].
Attention = Callable[[Any, Any, Any], Any]


def flash_attention_2(row: Row) -> Attention:
    import torch

    def attend(query: Any, key: Any, value: Any) -> Any:
        kernels = torch.nn.attention
        with kernels.sdpa_kernel(kernels.SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, enable_gqa=True
            )

    return attend


def flash_infer(row: Row) -> Attention:
    import flashinfer
    import torch

    # Each request's keys are one page, so the tensors need no copy.
    batch, queries = row["batch"], row["queries"]
    starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
    wrapper.plan(
        starts * queries,
        starts,
        starts[:-1],
        torch.full_like(starts[:-1], row["keys"]),
        *(row[name] for name in ("heads", "kv_heads", "head_dim", "keys")),
        q_data_type=torch.bfloat16,
    )

    def attend(query: Any, key: Any, value: Any) -> Any:
        packed = wrapper.run(query.transpose(1, 2).flatten(0, 1), (key, value))
        return packed.unflatten(0, (batch, queries)).transpose(1, 2)

    return attend


def time_peer(attend: Attention, row: Row) -> float:
    import torch

    def random(*shape: int) -> Any:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    query = random(row["batch"], row["heads"], row["queries"], row["head_dim"])
    shape = (2, row["batch"], row["kv_heads"], row["keys"], row["head_dim"])
    copies = max(2, ROTATED_BYTES // (2 * math.prod(shape)))
    caches = [random(*shape) for _ in range(copies)] * math.ceil(8 / copies)

    group = row["heads"] // row["kv_heads"]
    key, value = caches[0][:, -1, -1].double()
    scores = query[-1, -group:].double() @ key.T / math.sqrt(row["head_dim"])
    expected = scores.softmax(-1) @ value
    error = (attend(query, *caches[0])[-1, -group:] - expected).norm() / expected.norm()
    if not error <= TOLERANCE:
        raise RuntimeError(f"the result is off by {error:.2g}")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for cache in caches:
            attend(query, *cache)
    times: list[float] = []
    for _ in range(REPLAYS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1e3 / len(caches))
    return statistics.median(times)


def measure(graft: Path) -> dict[str, Any]:
    done = subprocess.run(
        [graft, "bench", "decode", "--json"], stdout=subprocess.PIPE, check=False
    )
    if done.returncode:
        sys.exit(done.returncode)
    report: dict[str, Any] = json.loads(done.stdout)
    for name, plan in (("fa2", flash_attention_2), ("flashinfer", flash_infer)):
        for row in report["rows"]:
            try:
                row[f"{name}_us"] = time_peer(plan(row), row)
            except ImportError as error:
                print(f"{COLUMNS[name]} is left out: {error}", file=sys.stderr)
                break
            except (RuntimeError, TypeError, ValueError) as error:
                print(f"{COLUMNS[name]}, {label(row)}: {error}", file=sys.stderr)
    return report


def label(row: Row) -> str:
    text = "{batch} × {keys:,}, {heads}/{kv_heads} × {head_dim}".format(**row)
    return text if row["queries"] == 1 else f"{text}, {row['queries']} queries"


def measured(rows: list[Row]) -> list[str]:
    return [name for name in COLUMNS if any(row.get(f"{name}_us") for row in rows)]


def print_table(report: dict[str, Any]) -> None:
    rows = report["rows"]
    names = measured(rows)
    heads = ["Batch × keys, heads × d", *(COLUMNS[name] for name in names)]
    heads += ["Graft / read", "Best peer / Graft"]
    print(f"Microseconds a call on {report['device']}\n")
    print("| " + " | ".join(heads) + " |\n|---|" + "---:|" * (len(heads) - 1))
    for row in rows:
        times = [row.get(f"{name}_us") for name in names]
        best = min((time for time in times[2:] if time), default=math.nan)
        cells = [f"{time:.1f}" if time else "-" for time in times]
        cells += [f"{times[1] / times[0]:.2f}", f"{best / times[1]:.2f}"]
        print("| " + " | ".join([label(row), *cells]) + " |")
    print()
    for name in names[2:]:
        ratios = [
            row[f"{name}_us"] / row["graft_us"]
            for row in rows
            if row["queries"] == 1 and row.get(f"{name}_us")
        ]
        mean = statistics.geometric_mean(ratios)
        print(f"{COLUMNS[name]} / Graft, one-query rows, geometric mean: {mean:.2f}")


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = sorted(report["rows"], key=lambda row: -row["read_us"])
    names = measured(rows)[1:]
    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(names)
    for place, name in enumerate(names):
        axes.barh(
            [i + 0.4 - (place + 0.5) * height for i in range(len(rows))],
            [
                100 * row["read_us"] / (row.get(f"{name}_us") or math.inf)
                for row in rows
            ],
            height,
            label=COLUMNS[name],
        )
    axes.set_yticks(range(len(rows)), [label(row) for row in rows])
    axes.set_xlim(0, 100)
    axes.set_xlabel("Speed, in % of a kernel that only reads the cache")
    axes.set_title(f"Decode attention, bf16, {report['device']}")
    figure.legend(loc="outside lower center", ncols=len(names))
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graft", type=Path, default=GRAFT)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--plot", type=Path, help="also draw them; needs matplotlib")
    options = parser.parse_args()
    report = measure(options.graft)
    print_table(report)
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    if options.plot:
        plot(report, options.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
