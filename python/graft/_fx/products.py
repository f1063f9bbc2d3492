"""Matrix products, convolutions and PyTorch's own attention."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._builder import Value
from .elementwise import wide
from .layout import padded, windows
from .rules import Call, rule, with_extent
from .sizes import Untranslatable

FEW_TAPS = 8


@rule("mm.default bmm.default")
def product(c: Call, a: Value, b: Value) -> Value:
    return a.apply("matmul", b)


@rule("addmm.default baddbmm.default")
def product_and_sum(
    c: Call, addend: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    beta, alpha = c.sizes.number(beta), c.sizes.number(alpha)
    dtype = c.dtype if alpha == 1 and beta in (0, 1) else wide(c.dtype)
    y = a.apply("matmul", b).cast(dtype)
    y = y if alpha == 1 else y.apply("mul", alpha)
    # With a beta of 0 the addend is not read, and may hold anything.
    if beta == 0:
        return y
    addend = addend.cast(dtype)
    return y.apply("add", addend if beta == 1 else addend.apply("mul", beta))


def depthwise(c: Call, x: Value, weights: Value, bias: Value | None, gap: int) -> Value:
    """A short filter for each channel, as a sum of shifted rows. It fuses."""
    _, channels, stops = c.shape
    terms = [
        x.slice(2, tap * gap, stops)
        .widened()
        .apply("mul", weights.slice(2, tap, 1).reshape([channels, 1]).widened())
        for tap in range(int(c.given[1].shape[2]))
    ]
    if bias is not None:
        terms.append(bias.reshape([channels, 1]).widened())
    return functools.reduce(lambda a, b: a.apply("add", b), terms).cast(x.dtype)


@rule("convolution")
def convolution(
    c: Call,
    x: Value,
    weights: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    if transposed:
        raise Untranslatable("a transposed convolution")
    batch, outputs, *stops = c.shape
    count, groups = len(stops), int(groups)
    *form, taps = c.given[1].shape
    # The decoder follows padded tokens only through the windows below.
    if form == [groups, 1] and (stride[0], padding[0]) == (1, 0) and taps <= FEW_TAPS:
        return depthwise(c, x, weights, bias, int(dilation[0]))
    # The longer of a filter's channels and its last taps go last, to move in runs.
    channels_last = groups == 1 and int(c.given[1].shape[1]) > c.given[1].shape[-1]
    if channels_last:
        x, weights = (y.transpose([0, *range(2, y.rank), 1]) for y in (x, weights))
    first = 1 if channels_last else 2
    for i in reversed(range(count)):
        step, width, gap = (int(s[i % len(s)]) for s in (stride, padding, dilation))
        x = padded(c, x, first + i, width, width, 0)
        x = windows(c, x, first + i, stops[i], weights.shape[first + i], step, gap)
    places = range(first, first + 2 * count, 2)
    x = x.transpose([0, *places, *(i for i in range(1, x.rank) if i not in places)])
    depth, rows = math.prod(weights.shape[1:]), batch * math.prod(stops)
    if groups == 1:
        filters = weights.reshape([outputs, depth]).transpose([1, 0])
        y = x.reshape([rows, depth]).apply("matmul", filters)
    else:
        each = c.sizes.size(c.results[0].shape[1] // groups)
        filters = weights.reshape([groups, each, depth]).transpose([0, 2, 1])
        x = x.reshape([rows, groups, depth]).transpose([1, 0, 2])
        y = x.apply("matmul", filters).transpose([1, 0, 2]).reshape([rows, outputs])
    y = y if bias is None else y.apply("add", bias)
    y = y.reshape([batch, math.prod(stops), outputs])
    return y.transpose([0, 2, 1]).reshape(c.shape)


@rule("scaled_dot_product_attention")
def attention(
    c: Call,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    if c.sizes.number(dropout_p) != 0:
        raise Untranslatable("dropout")
    *outer, heads, queries, _ = (1,) * (4 - len(c.shape)) + c.shape

    def of_rank_4(x: Value, stretched: bool = True) -> Value:
        x = x.reshape((1,) * (len(outer) + 3 - x.rank) + x.shape)
        if stretched or len(outer) > 1:
            x = x.broadcast([*outer, *x.shape[-3:]])
        return x.reshape([math.prod(x.shape[:-3]), *x.shape[-3:]])

    operands = [of_rank_4(x.cast(c.dtype)) for x in (query, key, value)]
    operands[0] = operands[0].broadcast(with_extent(operands[0].shape, 1, heads))
    if scale is None:
        scale = int(c.given[0].shape[-1]) ** -0.5
    options: dict[str, object] = {"scale": c.sizes.number(scale)}
    if attn_mask is not None:
        masks = attn_mask.dtype == "bool"
        if not masks and torch.is_autocast_enabled(c.results[0].device.type):
            attn_mask = attn_mask.cast(c.dtype)
        operands.append(of_rank_4(attn_mask, stretched=False))
        options["inputs"] = ["mask" if masks else "bias"]
    if is_causal:
        # PyTorch puts the first query at the first key.
        options |= {"causal": True, "offset": queries - key.shape[-2]}
    return c.builder.node("attention", operands, **options).reshape(c.shape)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention_on_cpu(
    c: Call, query: Value, key: Value, value: Value, *rest: Any, **options: Any
) -> Value:
    return attention(
        c, query, key, value, options.pop("attn_mask", None), *rest, **options
    )
