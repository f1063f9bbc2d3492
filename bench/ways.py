"""How each library is called. A library is imported only when it is set up."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from race import Problem, Way, features


def integers(values: Any) -> Any:
    return torch.as_tensor(values).to("cuda", torch.int32)


def starts(problem: Problem, each: int) -> Any:
    return integers(torch.arange(problem.batch + 1) * each)


@cache
def workspace(owner: str) -> Any:
    """XQA counts in its own, and expects to find zeros there."""
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def pack(x: Any) -> Any:
    """To [batch * tokens, heads, d]."""
    return x.transpose(1, 2).flatten(0, 1).contiguous()


def unpacker(problem: Problem) -> Callable[..., Any]:
    shape = (problem.batch, problem.queries, problem.heads, problem.head_dim)
    return lambda result, *operands: result.view(shape).transpose(1, 2)


@dataclass(frozen=True)
class Pages:
    """A cache as [pages, tokens, heads, d] (NHD), or with heads first (HND)."""

    size: int
    layout: str = "NHD"
    shuffled: bool = False

    def table(self, problem: Problem) -> Any:
        count = problem.batch * math.ceil(problem.keys / self.size)
        seeded = torch.Generator().manual_seed(0)
        order = torch.randperm(count, generator=seeded)
        return integers(order if self.shuffled else order.sort().values).view(
            problem.batch, -1
        )

    def way(self, problem: Problem, call: Callable[..., Any]) -> Way:
        """`call` takes packed queries, and the pages of keys and of values."""
        size, places = self.size, self.table(problem).flatten().argsort()

        def paged(x: Any) -> Any:
            x = torch.nn.functional.pad(x, (0, 0, 0, -problem.keys % size))
            x = x.transpose(1, 2).reshape(-1, size, problem.kv_heads, problem.head_dim)
            x = x[places] if self.layout == "NHD" else x[places].transpose(1, 2)
            return x.contiguous()

        return Way(
            call, lambda q, k, v: (pack(q), paged(k), paged(v)), unpacker(problem)
        )


def graft_options(problem: Problem) -> dict[str, Any]:
    known: dict[str, dict[str, Any]] = {
        "plain": {},
        "softcap": {"softcap": 50},
        "window": {"window": 1024},
    }
    return {"causal": problem.causal, **known[problem.score]}


def graft_dense(problem: Problem) -> Way:
    import graft

    options = graft_options(problem)
    return Way(lambda q, k, v: graft.attention(q, k, v, **options))


def graft_with_autograd(problem: Problem) -> Way:
    import graft.torch

    options = graft_options(problem)
    return Way(lambda q, k, v: graft.torch.attention(q, k, v, **options))


def graft_linear(problem: Problem) -> Way:
    import graft

    return Way(lambda q, k, v: graft.linear_attention(q, k, v, causal=problem.causal))


def graft_paged(pages: Pages, problem: Problem) -> Way:
    import graft

    table = pages.table(problem)
    lengths = starts(problem, problem.queries), starts(problem, problem.keys)

    def call(query: Any, keys: Any, values: Any) -> Any:
        return graft.varlen_attention(
            *(query, None, None, *lengths),
            past_key=keys,
            past_value=values,
            kvcache_start=table,
            max_seqlen_q=problem.queries,
            max_seqlen_k=problem.keys,
            asynchronous=True,
        )

    return pages.way(problem, call)


def pytorch(backend: str, problem: Problem) -> Way:
    kernels = torch.nn.attention
    options = {"is_causal": problem.causal}
    options["enable_gqa"] = problem.heads != problem.kv_heads

    def call(*operands: Any) -> Any:
        with kernels.sdpa_kernel(getattr(kernels.SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(
                *operands, **options
            )

    return Way(call)


def flex_attention(problem: Problem) -> Way:
    from torch.nn.attention import flex_attention as flex

    blocks = flex.create_block_mask(
        lambda b, h, q, k: problem.shows(q, k),
        None,
        None,
        problem.queries,
        problem.keys,
    )

    def score_mod(score: Any, batch: Any, head: Any, position: Any, key: Any) -> Any:
        return problem.modify(score, position, key)

    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return Way(lambda q, k, v: compiled(q, k, v, score_mod, blocks))


def flashinfer_decode(pages: Pages, units: str, problem: Problem) -> Way:
    """`units` is "tensor cores" or "CUDA cores"."""
    import flashinfer

    table, size = pages.table(problem), pages.size
    last = integers([(problem.keys - 1) % size + 1] * problem.batch)
    sizes = (problem.heads, problem.kv_heads, problem.head_dim, size)
    arguments = [starts(problem, table.shape[1]), table.flatten(), last, *sizes]
    memory = workspace("FlashInfer")
    if problem.queries > 1:
        # Its decode wrapper would mask them.
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            memory, pages.layout, backend="fa2"
        )
        arguments.insert(0, starts(problem, problem.queries))
    else:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            memory,
            pages.layout,
            use_tensor_cores=units == "tensor cores",
            backend="fa2",
        )
    wrapper.plan(*arguments, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16)
    return pages.way(problem, lambda q, k, v: wrapper.run(q, (k, v)))


def xqa(pages: Pages, problem: Problem) -> Way:
    import flashinfer

    table, lengths = pages.table(problem), integers([problem.keys] * problem.batch)
    memory = workspace("XQA")

    def call(query: Any, keys: Any, values: Any) -> Any:
        return flashinfer.decode.xqa_batch_decode_with_kv_cache(
            *(query, (keys, values), memory, table, lengths, problem.keys),
            bmm1_scale=problem.head_dim**-0.5,
            kv_layout=pages.layout,
        )

    return pages.way(problem, call)


def fa3_planned(problem: Problem) -> Way:
    """Persistent blocks, with a schedule that is made beforehand."""
    import flashinfer

    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(
        workspace("FlashInfer"), backend="fa3"
    )
    wrapper.plan(
        *(starts(problem, problem.queries), starts(problem, problem.keys)),
        *(problem.heads, problem.kv_heads, problem.head_dim),
        causal=problem.causal,
        q_data_type=torch.bfloat16,
    )
    return Way(wrapper.run, lambda *x: [*map(pack, x)], unpacker(problem))


def fa3_single(problem: Problem) -> Way:
    """A block for each tile. It takes one request, so the others are more heads."""
    import flashinfer

    def call(*operands: Any) -> Any:
        return flashinfer.single_prefill_with_kv_cache(
            *operands, causal=problem.causal, backend="fa3"
        )

    return Way(
        call,
        lambda *x: [each.flatten(0, 1).transpose(0, 1) for each in x],
        lambda result, *x: result.transpose(0, 1).unflatten(0, (problem.batch, -1)),
    )


def fla_bare(name: str, problem: Problem) -> Way:
    """Only the product is timed: not the feature map, nor the normaliser."""
    from fla.ops import linear_attn

    function = getattr(linear_attn, f"{name}_linear_attn")

    def arrange(query: Any, key: Any, value: Any) -> Any:
        operands = (features(query), features(key), value)
        return [x.transpose(1, 2).contiguous() for x in operands]

    def normalise(result: Any, query: Any, key: Any, value: Any) -> Any:
        sums = (query.float() * key.float().cumsum(1)).sum(-1, keepdim=True)
        return (result / sums).transpose(1, 2)

    return Way(lambda *x: function(*x, scale=1, normalize=False)[0], arrange, normalise)
