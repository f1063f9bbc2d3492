#!/usr/bin/env python3
"""Times hand-written attention under torch.compile, with Graft and without.

FlexAttention stands beside them. Every answer is checked against fp64.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import peers
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

CASES = ("softcap", "alibi", "relative_bias", "grouped")
WAYS = ("Graft", "torch.compile", "FlexAttention")
BATCH, HEADS, HEAD_DIM = 2, 16, 128
CAP = 50.0
FARTHEST = 128


def modified(case: str, score: Any, head: Any, lead: Any, table: Any) -> Any:
    """`lead` is the key's position less the query's."""
    if case == "softcap":
        return CAP * torch.tanh(score / CAP)
    if case == "alibi":
        return score + torch.exp2(-8.0 * (head + 1) / HEADS) * lead
    if case == "relative_bias":
        return score + table[head, lead.clamp(-FARTHEST, FARTHEST) + FARTHEST]
    return score


def by_hand(case: str, q: Any, k: Any, v: Any, table: Any) -> Any:
    """All but the relative bias are causal. The queries are the last tokens."""
    if case == "grouped":
        k, v = (x.repeat_interleave(4, dim=1) for x in (k, v))
    keys = torch.arange(k.shape[2], device=q.device)
    lead = keys - keys[-q.shape[2] :, None]
    head = torch.arange(HEADS, device=q.device)[:, None, None]
    scores = q @ k.transpose(-1, -2) / math.sqrt(HEAD_DIM)
    scores = modified(case, scores, head, lead, table)
    if case != "relative_bias":
        scores = scores.masked_fill(lead > 0, -math.inf)
    return scores.softmax(-1).to(v.dtype) @ v


def compiled(way: str, case: str, tokens: int, device: str) -> Any:
    if way != "FlexAttention":
        backend = "graft" if way == "Graft" else "inductor"
        return torch.compile(lambda *x: by_hand(case, *x), backend=backend)
    blocks = None
    if case != "relative_bias":
        blocks = create_block_mask(
            lambda b, h, i, j: j <= i, None, None, tokens, tokens, device
        )

    def flex(q: Any, k: Any, v: Any, table: Any) -> Any:
        def modify(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
            return modified(case, score, h, j - i, table)

        return flex_attention(q, k, v, modify, blocks, enable_gqa=case == "grouped")

    return torch.compile(flex)


def prepare(way: str, case: str, options: argparse.Namespace) -> Callable[[], float]:
    """Compiles and checks, and gives what takes the time."""
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    kv_heads = HEADS // 4 if case == "grouped" else HEADS
    shapes = [(BATCH, h, options.tokens, HEAD_DIM) for h in (HEADS, kv_heads, kv_heads)]
    q, k, v, table = (
        torch.randn(x, device=options.device).bfloat16()
        for x in (*shapes, (HEADS, 2 * FARTHEST + 1))
    )
    attend = compiled(way, case, options.tokens, options.device)
    result = attend(q, k, v, table)
    for end in (options.tokens // 3, options.tokens):
        seen = options.tokens if case == "relative_bias" else end
        rows = q[-1:, :, end - 8 : seen], k[-1:, :, :seen], v[-1:, :, :seen], table
        want = by_hand(case, *(x.double() for x in rows))[:, :, :8]
        peers.check(result[-1:, :, end - 8 : end].double(), want)

    def on_the_cpu() -> float:
        start = time.perf_counter()
        attend(q, k, v, table)
        return (time.perf_counter() - start) * 1e6

    if options.device == "cpu":
        return on_the_cpu
    return lambda: peers.microseconds(attend, [(q, k, v, table)] * 2)


def main() -> int:
    parser = peers.parser(__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    options = parser.parse_args()
    size = f"{BATCH} × {options.tokens:,} tokens, {HEADS} × {HEAD_DIM}, bf16"
    return peers.race(prepare, options, f"Microseconds at {size}", ",.0f")


if __name__ == "__main__":
    sys.exit(main())
