"""Attention, written in PyTorch in unusual ways, and two near misses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import elu

HEAD_DIM = 32
SCALE = HEAD_DIM**-0.5


@dataclass
class Spelling:
    function: Callable[..., Any]
    # From the lengths of queries and keys to the arguments.
    inputs: Callable[[int, int], tuple[Any, ...]]
    sites: int


SPELLINGS: dict[str, Spelling] = {}


def operands(
    n: int, m: int, kv_heads: int = 4, d: int = HEAD_DIM, dv: int = HEAD_DIM
) -> tuple[Any, ...]:
    shapes = (2, 4, n, d), (2, kv_heads, m, d), (2, kv_heads, m, dv)
    return tuple(map(torch.randn, shapes))


def spelling(
    inputs: Callable[[int, int], tuple[Any, ...]] = operands, sites: int = 1
) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        SPELLINGS[function.__name__] = Spelling(function, inputs, sites)

    return register


def and_then(more: Callable[[int, int], Any]) -> Callable[[int, int], tuple[Any, ...]]:
    return lambda n, m: (*operands(n, m), more(n, m))


def grouped(n: int, m: int) -> tuple[Any, ...]:
    return operands(n, m, kv_heads=2)


def key_mask(n: int, m: int) -> Any:
    return torch.arange(2 * m).view(2, 1, 1, m) % 3 != 1


def scores(q: Any, k: Any) -> Any:
    return q @ k.transpose(-1, -2) * SCALE


def lead(q: Any, k: Any) -> Any:
    """How far each key is ahead of each query, with the last two level."""
    n, m = q.shape[-2], k.shape[-2]
    keys = torch.arange(m, device=q.device)
    return keys - (torch.arange(n, device=q.device) + m - n)[:, None]


@spelling(and_then(lambda n, m: torch.randn(1, 4, n, m)))
def bias_on_the_left(q: Any, k: Any, v: Any, bias: Any) -> Any:
    return (bias + SCALE * (q @ k.mT)).softmax(-1) @ v


@spelling()
def causal_top_left(q: Any, k: Any, v: Any) -> Any:
    shown = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
    return scores(q, k).masked_fill(~shown, -math.inf).softmax(-1) @ v


@spelling(and_then(lambda n, m: torch.rand(4)))
def custom_score_function(q: Any, k: Any, v: Any, slope: Any) -> Any:
    decay = slope.view(-1, 1, 1) * (1 + lead(q, k).abs()).log()
    return (scores(q, k) - decay).softmax(-1) @ v


@spelling(lambda n, m: (*(x.half() for x in operands(1, m)), torch.tensor(m - 3)))
def decode_over_capacity_fp16(q: Any, k: Any, v: Any, length: Any) -> Any:
    unused = torch.arange(k.shape[2], device=q.device) >= length
    return scores(q, k).float().masked_fill(unused, -math.inf).softmax(-1).half() @ v


@spelling(lambda n, m: tuple(torch.randn(2, n - 1, 4, HEAD_DIM) for _ in range(3)))
def einsum_tokens_equal_heads(q: Any, k: Any, v: Any) -> Any:
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * SCALE).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


@spelling(and_then(lambda n, m: lead(torch.empty(n, 1), torch.empty(m, 1)) < n - m))
def empty_row_finite_fill(q: Any, k: Any, v: Any, shown: Any) -> Any:
    fill = torch.where(shown, 0.0, torch.finfo(q.dtype).min)
    return (scores(q, k) + fill).softmax(-1) @ v


@spelling(grouped)
def gqa_interleaved(q: Any, k: Any, v: Any) -> Any:
    k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
    return scores(q, k).softmax(-1) @ v


@spelling(grouped)
def gqa_rank5_broadcast(q: Any, k: Any, v: Any) -> Any:
    weights = scores(q.unflatten(1, (2, 2)), k[:, :, None]).softmax(-1)
    return (weights @ v[:, :, None]).flatten(1, 2)


@spelling(grouped)
def gqa_tiled_order(q: Any, k: Any, v: Any) -> Any:
    return scores(q, k.repeat(1, 2, 1, 1)).softmax(-1) @ v.repeat(1, 2, 1, 1)


@spelling(lambda n, m: operands(n, m, d=80, dv=48))
def head_80_value_48(q: Any, k: Any, v: Any) -> Any:
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


@spelling(and_then(key_mask))
def key_mask_with_holes(q: Any, k: Any, v: Any, shown: Any) -> Any:
    return torch.where(shown, scores(q, k), -math.inf).softmax(-1) @ v


@spelling(lambda n, m: operands(HEAD_DIM, HEAD_DIM))
def key_not_transposed(q: Any, k: Any, v: Any) -> Any:
    return (q @ k * SCALE).softmax(-1) @ v


@spelling(lambda n, m: operands(m, m))
def linear_causal_quadratic_form(q: Any, k: Any, v: Any) -> Any:
    weights = ((elu(q) + 1) @ (elu(k) + 1).mT).tril()
    return weights @ v / (weights.sum(-1, keepdim=True) + 1e-6)


@spelling()
def linear_state_form(q: Any, k: Any, v: Any) -> Any:
    q, k = elu(q) + 1, elu(k) + 1
    return q @ (k.mT @ v) / (q @ k.sum(2, keepdim=True).mT)


@spelling(and_then(key_mask))
def mask_before_softcap(q: Any, k: Any, v: Any, shown: Any) -> Any:
    masked = scores(q, k).masked_fill(~shown, -math.inf)
    return (2 * torch.tanh(masked / 2)).softmax(-1) @ v


@spelling()
def negative_scale_causal(q: Any, k: Any, v: Any) -> Any:
    return (q @ k.mT * -0.3).masked_fill(lead(q, k) > 0, -math.inf).softmax(-1) @ v


@spelling(sites=0)
def probabilities_escape(q: Any, k: Any, v: Any) -> Any:
    weights = scores(q, k).softmax(-1)
    return weights @ v, weights


@spelling(and_then(lambda n, m: torch.rand(())))
def scale_is_an_input(q: Any, k: Any, v: Any, scale: Any) -> Any:
    return (q @ k.mT * scale).softmax(-1) @ v


@spelling()
def scale_split_over_q_and_k(q: Any, k: Any, v: Any) -> Any:
    return ((q * SCALE**0.5) @ (k * SCALE**0.5).mT).softmax(-1) @ v


@spelling(lambda n, m: tuple(x[0, 0] for x in operands(n, m)))
def single_head_rank2(q: Any, k: Any, v: Any) -> Any:
    return torch.mm(torch.softmax(torch.mm(q, k.t()) / HEAD_DIM**0.5, 1), v)


@spelling(and_then(lambda n, m: torch.randn(4)))
def sink_column(q: Any, k: Any, v: Any, sinks: Any) -> Any:
    column = sinks.view(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[2], -1)
    return torch.cat([scores(q, k), column], -1).softmax(-1)[..., :-1] @ v


@spelling(lambda n, m: operands(m, m), sites=0)
def softmax_over_queries(q: Any, k: Any, v: Any) -> Any:
    return scores(q, k).softmax(-2) @ v


@spelling()
def softmax_written_out(q: Any, k: Any, v: Any) -> Any:
    s = scores(q, k)
    weights = (s - s.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


@spelling()
def window_with_kept_prefix(q: Any, k: Any, v: Any) -> Any:
    first = torch.arange(k.shape[2], device=q.device) < 2
    shown = (lead(q, k) <= 0) & ((lead(q, k) > -3) | first)
    return scores(q, k).masked_fill(~shown, -math.inf).softmax(-1) @ v
