#!/usr/bin/env python3
"""Times attention over whole prompts, or its gradients, side by side: Graft's
kernels, cuDNN, FlashAttention-2 and the memory-efficient kernel (both through
PyTorch), FlexAttention and, where it is installed, flash-linear-attention.

Every figure is the median of CUDA-graph replays on random data that rotates past
the L2 cache. Each result is checked before it is timed.
"""

import json
import math
import statistics
import sys
from collections.abc import Callable
from typing import Any

import peers
from peers import Attention, Row

# Graft's figure, and the peer that it is held against.
PAIRS = [
    ("routed", "best_peer"),
    ("flash_hopper", "cudnn"),
    ("flash_prompt", "fa2"),
    ("flash_tf32", "efficient"),
    ("routed", "flex"),
    ("backward_mma", "fa2"),
    ("backward_tf32", "efficient"),
    ("routed", "read"),
    ("routed", "fla"),
]


def modify(row: Row) -> Callable[[Any, Any, Any], Any] | None:
    """The row's function of (score, position, key), as bench/suites.h defines it."""
    return {
        "softcap": lambda score, position, key: 50 * (score / 50).tanh(),
        "decay": lambda score, position, key: score - (position - key).abs() / 256,
    }.get(row["score"])


def shows(row: Row, position: Any, key: Any) -> Any:
    if row["score"] == "prefix":
        return (key <= position) | (key < 1024)
    if row["score"] == "window":
        return (key <= position) & (key > position - 1024)
    return key <= position if row["causal"] else key >= 0


def features(x: Any) -> Any:
    return (x + 1).where(x > 0, x.exp())


def last_answer(row: Row, query: Any, key: Any, value: Any) -> Any:
    import torch

    query, key, value = (x[-1, -1].double() for x in (query, key, value))
    if "read" in row["us"]:
        weights = features(key) @ features(query[-1])
        return weights @ value / weights.sum()
    keys = torch.arange(row["length"], device="cuda")
    scores = key @ query[-1] / math.sqrt(row["head_dim"])
    if function := modify(row):
        scores = function(scores, keys[-1], keys)
    return scores.where(shows(row, keys[-1], keys), -math.inf).softmax(-1) @ value


def flex_attention(row: Row) -> Attention:
    import torch
    from torch.nn.attention import flex_attention as flex

    function = modify(row)
    length = row["length"]
    blocks = flex.create_block_mask(
        lambda b, h, q, k: shows(row, q, k), None, None, length, length
    )
    score_mod = (lambda s, b, h, q, k: function(s, q, k)) if function else None
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return lambda q, k, v: compiled(q, k, v, score_mod, blocks)


def flash_linear_attention(row: Row) -> Attention:
    from fla.ops.linear_attn import chunk_linear_attn

    def attend(query: Any, key: Any, value: Any) -> Any:
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        output, _ = chunk_linear_attn(features(q), features(k), v, normalize=True)
        return output.transpose(1, 2)

    return attend


def peer_for(row: Row) -> tuple[str, Callable[[Row], Attention]]:
    if "read" in row["us"]:
        return "fla", flash_linear_attention
    if row["score"] != "plain":
        return "flex", flex_attention
    if row["dtype"] == "f32":
        return "efficient", lambda r: peers.pytorch_kernel(
            "EFFICIENT_ATTENTION", r["causal"]
        )
    return "fa2", lambda r: peers.pytorch_kernel("FLASH_ATTENTION", r["causal"])


def random_inputs(row: Row) -> list[Any]:
    """Copies of query, key and value, stacked."""
    import torch

    dtype = torch.float32 if row["dtype"] == "f32" else torch.bfloat16
    shape = (3, row["batch"], row["heads"], row["length"], row["head_dim"])
    copies = max(2, peers.ROTATED_BYTES // (2 * math.prod(shape)))
    return [torch.randn(*shape, device="cuda", dtype=dtype) for _ in range(copies)]


def time_forward(name: str, attend: Attention, row: Row) -> float:
    inputs = random_inputs(row)
    if name == "fla":  # Its own layout has tokens before heads.
        inputs = [x.transpose(2, 3).contiguous().transpose(2, 3) for x in inputs]
    peers.check(attend(*inputs[0])[-1, -1, -1], last_answer(row, *inputs[0]))
    return peers.microseconds(attend, inputs)


def time_backward(name: str, attend: Attention, row: Row) -> float:
    """Autograd cannot be recorded without its forward call, so that is subtracted."""
    import torch

    inputs = [[x.requires_grad_() for x in stack] for stack in random_inputs(row)]
    upstream = torch.randn_like(inputs[0][0])

    def gradients(query: Any, key: Any, value: Any) -> Any:
        operands = (query, key, value)
        return torch.autograd.grad(attend(*operands), operands, upstream)

    (expected,) = torch.autograd.grad(
        last_answer(row, *inputs[0]), inputs[0][0], upstream[-1, -1, -1].double()
    )
    peers.check(gradients(*inputs[0])[0][-1, -1, -1].double(), expected[-1, -1, -1])
    return peers.microseconds(gradients, inputs) - peers.microseconds(attend, inputs)


def label(row: Row) -> str:
    words = ["{batch} × {length:,}, {heads} × {head_dim}, {dtype}".format(**row)]
    words += ["causal"] * row["causal"] + [row["score"]] * (row["score"] != "plain")
    return ", ".join(words)


def print_report(rows: list[Row]) -> None:
    names = sorted({name for row in rows for name in row["us"]})
    cells = [
        [label(row), row["routed"]]
        + [f"{row['us'][name]:.0f}" if name in row["us"] else "-" for name in names]
        for row in rows
    ]
    peers.print_markdown(["Batch × length, heads × d", "Routed to", *names], cells)
    times = [row["us"] | {"routed": row["us"][row["routed"]]} for row in rows]
    for us in times:
        if "fa2" in us:
            us["best_peer"] = min(
                us.get(peer, math.inf) for peer in ("fa2", "cudnn", "backward_cudnn")
            )
    for own, peer in PAIRS:
        if ratios := [us[peer] / us[own] for us in times if own in us and peer in us]:
            mean = statistics.geometric_mean(ratios)
            print(f"Speed of {own} over {peer}, geometric mean: {mean:.2f}")


def main() -> int:
    parser = peers.parser(__doc__)
    parser.add_argument("suite", choices=["prefill", "backward", "linear"])
    options = parser.parse_args()
    report = peers.run_graft(options.graft, options.suite)
    time_peer = time_backward if options.suite == "backward" else time_forward
    for row in report["rows"]:
        name, plan = peer_for(row)
        if options.suite == "backward" and name == "flex":
            continue
        try:
            row["us"][name] = time_peer(name, plan(row), row)
        except (ImportError, RuntimeError, TypeError, ValueError) as error:
            print(f"{name}, {label(row)}: {error}", file=sys.stderr)
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")
    print(f"Microseconds a call on {report['device']}\n")
    print_report(report["rows"])
    return 0


if __name__ == "__main__":
    sys.exit(main())
