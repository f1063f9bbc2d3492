#!/usr/bin/env python3
"""Times Graft's Python calls for the gated delta rule beside FLA, for latent attention
beside FlashInfer, and for wide heads and listed keys.

Every figure is the median of CUDA-graph replays on random bf16 data that rotates past
the L2 cache. Each result is checked first. The limit is the time to move the bytes.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import graft
import peers
import race
import torch
import ways
from limits import Limits
from torch.nn import functional

RANK, ROTARY = 512, 64
LATENT_SCALE = 192**-0.5
PAGE = 64

Call = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    name: str
    moved: int  # Bytes.
    draw: Callable[[], Sequence[Any]]
    # In fp64, the output of the last request's last head.
    expected: Call
    # How to set up each library's call, which gives [batch, heads, tokens, d].
    libraries: dict[str, Callable[[], Call]]


def normal(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def delta_by_tokens(*operands: Any) -> Any:
    q, k, v, decay, beta = (x[-1, :, -1].double().cpu() for x in operands[:5])
    state, outputs = operands[5][-1, -1].double().cpu(), []
    for t in range(len(q)):
        state = state * decay[t].exp().reshape(-1, 1)
        state = state + k[t].outer(beta[t] * (v[t] - k[t] @ state))
        outputs.append(q[t] @ state / math.sqrt(len(state)))
    return torch.stack(outputs).cuda()


def graft_delta(*operands: Any) -> Any:
    q, k, v, decay, beta = (x.transpose(1, 2) for x in operands[:5])
    gates = {"decay": decay, "beta": beta, "state": operands[5]}
    return graft.linear_attention(q, k, v, update_rule="gated_delta", **gates)


def fla_delta(tokens: int) -> Call:
    from fla.ops import gated_delta_rule as rule

    kind = "chunk" if tokens > 1 else "fused_recurrent"
    run = partial(getattr(rule, f"{kind}_gated_delta_rule"), output_final_state=True)

    def call(q: Any, k: Any, v: Any, decay: Any, beta: Any, state: Any) -> Any:
        return run(q, k, v, g=decay, beta=beta, initial_state=state)[0].transpose(1, 2)

    return call


def delta(batch: int, tokens: int, channels: tuple[int, ...] = ()) -> Case:
    def draw() -> Sequence[Any]:
        q, k = functional.normalize(normal(2, batch, tokens, 16, 128), dim=-1)
        decay = functional.logsigmoid(normal(batch, tokens, 32, *channels).float() + 3)
        beta = normal(batch, tokens, 32).sigmoid()
        state = normal(batch, 32, 128, 128).float()
        return q, k, normal(batch, tokens, 32, 128), decay, beta, state

    libraries: dict[str, Callable[[], Call]] = {"Graft": lambda: graft_delta}
    if not channels:
        libraries["FLA"] = partial(fla_delta, tokens)
    name = f"gated delta, {batch} × {tokens:,}" + ", decay by channel" * len(channels)
    moved = batch * 128 * (2 * 32 * 128 * 4 + tokens * 96 * 2)
    return Case(name, moved, draw, delta_by_tokens, libraries)


def softmax_rows(query: Any, keys: Any, values: Any, scale: float) -> Any:
    return (query.double() @ keys.double().T * scale).softmax(-1) @ values.double()


def graft_latent(query: Any, cache: Any, key_list: Any = None) -> Any:
    value, key = cache.split([RANK, ROTARY], -1)
    return graft.attention(
        query, key, value, latent=True, scale=LATENT_SCALE, key_list=key_list
    )


def flashinfer_latent(batch: int, heads: int, keys: int) -> Call:
    from flashinfer import mla

    pages, starts = keys // PAGE, torch.arange(batch + 1)
    table = starts, starts * pages, torch.arange(batch * pages), [keys] * batch
    wrapper = mla.BatchMLAPagedAttentionWrapper(ways.workspace("mla"), backend="fa3")
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(*map(ways.integers, table)),
        num_heads=heads,
        head_dim_ckv=RANK,
        head_dim_kpe=ROTARY,
        page_size=PAGE,
        causal=False,
        sm_scale=LATENT_SCALE,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.bfloat16,
    )
    return lambda query, cache: wrapper.run(
        query=query[:, :, 0], kv_cache=cache.view(-1, PAGE, RANK + ROTARY)
    )[:, :, None]


def latent(batch: int, heads: int, keys: int, listed: int = 0) -> Case:
    def draw() -> Sequence[Any]:
        order = torch.rand(batch, 1, 1, keys, device="cuda").argsort().int()
        lists = [order[..., :listed].contiguous()] if listed else []
        width = RANK + ROTARY
        return normal(batch, heads, 1, width), normal(batch, 1, keys, width), *lists

    def expected(query: Any, cache: Any, key_list: Any = None) -> Any:
        rows = cache[-1, 0, key_list[-1, 0, 0]] if listed else cache[-1, 0]
        return softmax_rows(query[-1, -1], rows, rows[:, :RANK], LATENT_SCALE)

    name = f"latent, {heads} heads, {batch} × {keys:,}"
    libraries: dict[str, Callable[[], Call]] = {"Graft": lambda: graft_latent}
    if listed:
        name += f", {listed:,} listed"
    else:
        libraries["FlashInfer"] = partial(flashinfer_latent, batch, heads, keys)
    moved = 2 * batch * (listed or keys) * (RANK + ROTARY)
    return Case(name, moved, draw, expected, libraries)


def wide(batch: int, heads: int, kv_heads: int, keys: int) -> Case:
    return Case(
        f"heads of 512, {heads}/{kv_heads}, {batch} × {keys:,}",
        4 * batch * kv_heads * keys * 512,
        lambda: (normal(batch, heads, 1, 512), *normal(2, batch, kv_heads, keys, 512)),
        lambda q, k, v: softmax_rows(q[-1, -1], k[-1, -1], v[-1, -1], 512**-0.5),
        {"Graft": lambda: graft.attention},
    )


def cases() -> Iterator[Case]:
    yield from (delta(*x) for x in [(1, 8192), (8, 4096), (1, 1), (64, 1)])
    yield delta(1, 8192, (128,))
    yield from (latent(*x) for x in [(1, 16, 16384), (8, 16, 16384), (64, 16, 4096)])
    yield from (latent(64, 128, 4096), latent(64, 128, 16384, listed=2048))
    yield from (
        wide(*x) for x in [(1, 8, 1, 32768), (1, 32, 4, 8192), (8, 16, 2, 8192)]
    )


def times_of(case: Case) -> dict[str, float]:
    """A peer that is missing, refuses or is wrong is named on stderr and left out."""
    copies = min(max(race.LEAST_CALLS, race.ROTATED_BYTES // case.moved), 256)
    inputs = [case.draw() for _ in range(copies)]
    first = case.draw()  # A timed call may change its state.
    wanted = case.expected(*first)
    times = {}
    for library, set_up in case.libraries.items():
        try:
            call = set_up()
            peers.check(call(*(x.clone() for x in first))[-1, -1].double(), wanted)
            times[library] = peers.microseconds(call, inputs)
        except Exception as error:  # The libraries raise all kinds.
            print(f"{library}, {case.name}: {error!r:.300}", file=sys.stderr)
    return times


def main() -> int:
    parser = peers.parser(__doc__)
    parser.add_argument("words", nargs="*", help="of the cases to run, such as latent")
    options = parser.parse_args()
    limits = Limits.measure(options.graft)
    rows, complete = [], True
    for case in cases():
        if options.words and not any(word in case.name for word in options.words):
            continue
        times = times_of(case)
        complete &= race.GRAFT in times
        own, limit = times.pop(race.GRAFT, math.nan), limits.microseconds(case.moved)
        others = [f"{name} {x:.1f} ({x / own:.2f})" for name, x in times.items()]
        rows.append([case.name, f"{limit:.1f}", f"{own:.1f}", ", ".join(others)])
        print(*rows[-1], sep="; ", file=sys.stderr)
    print(f"Microseconds on {torch.cuda.get_device_name()}\n")
    peers.print_markdown(["Case", "Limit", "Graft", "Peer (over Graft)"], rows)
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
