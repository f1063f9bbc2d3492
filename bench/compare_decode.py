#!/usr/bin/env python3
"""Times decode attention side by side: Graft, the read limit, cuDNN,
FlashAttention-2 (through PyTorch) and, where it is installed, FlashInfer.

Every figure is the median of CUDA-graph replays on random bf16 data that
rotates past the L2 cache. Each result is checked before it is timed.
"""

import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import peers
from peers import Attention, Row

COLUMNS = {
    "read": "read",
    "graft": "Graft",
    "cudnn": "cuDNN",
    "fa2": "FlashAttention-2",
    "flashinfer": "FlashInfer",
}


def flash_attention_2(row: Row) -> Attention:
    return peers.pytorch_kernel("FLASH_ATTENTION")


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
    copies = max(2, peers.ROTATED_BYTES // (2 * math.prod(shape)))
    caches = [random(*shape) for _ in range(copies)] * math.ceil(8 / copies)

    group = row["heads"] // row["kv_heads"]
    key, value = caches[0][:, -1, -1].double()
    scores = query[-1, -group:].double() @ key.T / math.sqrt(row["head_dim"])
    expected = scores.softmax(-1) @ value
    peers.check(attend(query, *caches[0])[-1, -group:], expected)
    return peers.microseconds(attend, [(query, *cache) for cache in caches])


def measure(graft: Path) -> dict[str, Any]:
    report = peers.run_graft(graft, "decode")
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
    table = []
    for row in rows:
        times = [row.get(f"{name}_us") for name in names]
        best = min((time for time in times[2:] if time), default=math.nan)
        cells = [f"{time:.1f}" if time else "-" for time in times]
        cells += [f"{times[1] / times[0]:.2f}", f"{best / times[1]:.2f}"]
        table.append([label(row), *cells])
    peers.print_markdown(heads, table)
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
    parser = peers.parser(__doc__)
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
