"""Attention kernels, called directly.

They read and write the caller's memory, with any strides. On a GPU they only queue
work on PyTorch's current stream, and can be captured into a CUDA graph.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from . import _arrays, _native
from ._arrays import Array
from ._errors import Error

Tensors: TypeAlias = dict[str, Array | None]
# Takes a call, its tensors and the names of those that it writes.
Runner: TypeAlias = Callable[[_native.Call, Tensors, Sequence[str]], None]


def queue(call: _native.Call, tensors: Tensors, written: Sequence[str]) -> None:
    call.run(tensors, _arrays.stream_of(tensors["query"]))


def call(
    run: Runner,
    function: str,
    read: Tensors,
    written: Tensors,
    kernel: str | None,
    **settings: float | str | None,
) -> None:
    # To the library, zero would mean the default.
    if settings.get("scale") == 0:
        raise Error("the scale is 0; leave it out for 1 / sqrt(d)")
    given = {name: value for name, value in settings.items() if value is not None}
    names = list(written)
    run(_native.Call(function, names, kernel, **given), read | written, names)


def output_for(query: Array, value: Array) -> Array:
    if not (hasattr(query, "shape") and hasattr(value, "shape")):
        raise TypeError("queries and values must be NumPy arrays or PyTorch tensors")
    return _arrays.empty(query, (*query.shape[:-1], *value.shape[-1:]))


def attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    sinks: Array | None = None,
    alibi: Array | None = None,
    key_list: Array | None = None,
    latent: bool = False,
    kernel: str | None = None,
    out: Array | None = None,
    log_sum_exp: Array | None = None,
    _run: Runner = queue,
) -> Array:
    """softmax(scale * query @ key.T) @ value, over [batch, heads, tokens, d].

    Keys and values may have fewer heads. The last query is at the position of the
    last key, and a row that sees no key gives zeros. `log_sum_exp`, float32
    [batch, heads, queries], is filled in if it is given.

    `key_list` [batch, 1 or kv_heads, queries, n] names the keys that each query
    sees, padded with -1. If `latent`, a key is its value followed by its row of `key`.
    """
    out = output_for(query, value) if out is None else out
    call(
        _run,
        "attention",
        dict(query=query, key=key, value=value)
        | dict(bias=bias, mask=mask, sinks=sinks, alibi=alibi, key_list=key_list),
        dict(out=out, log_sum_exp=log_sum_exp),
        kernel,
        causal=bool(causal),
        scale=scale,
        window=window,
        softcap=softcap,
        latent=bool(latent),
    )
    return out


def attention_backward(
    output_gradient: Array,
    query: Array,
    key: Array,
    value: Array,
    output: Array,
    log_sum_exp: Array | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    deterministic: bool = True,
    kernel: str | None = None,
    _run: Runner = queue,
) -> tuple[Array, Array, Array]:
    """The gradients of query, key and value, for `attention` with these options."""
    d_query, d_key, d_value = (output_for(x, x) for x in (query, key, value))
    call(
        _run,
        "attention_backward",
        dict(query=query, key=key, value=value, output=output, bias=bias, mask=mask)
        | dict(log_sum_exp=log_sum_exp, output_gradient=output_gradient),
        dict(query_gradient=d_query, key_gradient=d_key, value_gradient=d_value),
        kernel,
        causal=bool(causal),
        scale=scale,
        window=window,
        softcap=softcap,
        nondeterministic=not deterministic,
    )
    return d_query, d_key, d_value


def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    causal: bool = False,
    update_rule: str = "normalised",
    decay: Array | None = None,
    beta: Array | None = None,
    scale: float | None = None,
    state: Array | None = None,
    normaliser: Array | None = None,
    kernel: str | None = None,
    out: Array | None = None,
    _run: Runner = queue,
) -> Array:
    """Linear attention over [batch, heads, tokens, d].

    The rule "normalised" has the feature map elu + 1. `state` [batch, kv_heads, d, dv]
    and `normaliser` [batch, kv_heads, d] are its float32 sums over earlier keys, and
    are updated in place.

    The rules "linear", "gated", "delta" and "gated_delta" are causal recurrences with
    a `state` for each head of the values. The gated ones take `decay`, logarithms for
    each token [batch, heads, tokens] or each channel [batch, heads, tokens, d], and the
    delta rules take `beta` [batch, heads, tokens].
    """
    if out is None:
        out = output_for(query if update_rule == "normalised" else value, value)
    call(
        _run,
        "linear_attention",
        dict(query=query, key=key, value=value, decay=decay, beta=beta),
        dict(out=out, state=state, normaliser=normaliser),
        kernel,
        causal=bool(causal),
        update_rule=update_rule,
        scale=scale,
    )
    return out


def varlen_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    past_key: Array | None = None,
    past_value: Array | None = None,
    kvcache_start: Array | None = None,
    slot_ids: Array | None = None,
    rope_cos: Array | None = None,
    rope_sin: Array | None = None,
    position_ids: Array | None = None,
    q_norm_gain: Array | None = None,
    k_norm_gain: Array | None = None,
    attn_mask: Array | None = None,
    head_sink: Array | None = None,
    kept_prefix: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    kv_position_offset: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    qk_norm_eps: float = 1e-6,
    rotary_interleaved: bool = False,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    batch_invariant: bool = False,
    asynchronous: bool = False,
    kernel: str | None = None,
    out: Array | None = None,
    log_sum_exp: Array | None = None,
    _run: Runner = queue,
) -> Array:
    """Attention for packed requests, over [tokens, heads, d].

    New keys and values are appended in place to a continuous or paged cache. A bad
    index changes nothing; to report it the call waits for the stream, unless it is
    `asynchronous`. The manual's page on packed attention defines each argument.
    """
    if value is None and past_value is None:
        raise Error("there is neither value nor past_value")
    if out is None:
        out = output_for(query, past_value if value is None else value)
    cache = dict(past_key=past_key, past_value=past_value)
    read = dict(
        query=query,
        key=key,
        value=value,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        kvcache_start=kvcache_start,
        slot_ids=slot_ids,
        rope_cos=rope_cos,
        rope_sin=rope_sin,
        position_ids=position_ids,
        q_norm_gain=q_norm_gain,
        k_norm_gain=k_norm_gain,
        attn_mask=attn_mask,
        head_sink=head_sink,
        kept_prefix=kept_prefix,
        k_scale=k_scale,
        v_scale=v_scale,
        kv_position_offset=kv_position_offset,
    )
    written = dict(out=out, log_sum_exp=log_sum_exp)
    (read if key is None else written).update(cache)
    call(
        _run,
        "varlen_attention",
        read,
        written,
        kernel,
        causal=bool(causal),
        scale=scale,
        window=window,
        softcap=softcap,
        qk_norm_eps=qk_norm_eps,
        rotary_interleaved=bool(rotary_interleaved),
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        batch_invariant=bool(batch_invariant),
        asynchronous=bool(asynchronous),
    )
    return out
