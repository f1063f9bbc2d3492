"""Attention as a PyTorch operator, with autograd and torch.compile."""

from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._errors import Error


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """As `graft.attention`, with gradients for query, key and value.

    The last query is at the position of the last key. With fewer queries than keys
    that differs from `is_causal` of PyTorch's own attention. Under autocast the three
    are cast as they are for that.
    """
    if bias is not None and bias.requires_grad and torch.is_grad_enabled():
        raise Error("the bias needs a gradient, which no kernel gives", "unsupported")
    query, key, value = autocast(query), autocast(key), autocast(value)
    return _forward(query, key, value, bias, mask, None, causal, scale, window, softcap)


def autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    if kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return x
    eligible = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(kind)) if eligible else x


@torch.library.custom_op("graft::attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    with torch.no_grad():
        return _kernels.attention(
            query,
            key,
            value,
            bias=bias,
            mask=mask,
            sinks=sinks,
            causal=causal,
            scale=scale,
            window=window,
            softcap=softcap,
        )


@torch.library.custom_op("graft::attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    output: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    with torch.no_grad():
        return _kernels.attention_backward(
            *(gradient, query, key, value, output),
            bias=bias,
            mask=mask,
            causal=causal,
            scale=scale,
            window=window,
            softcap=softcap,
        )


@_forward.register_fake
def _forward_shape(query: Tensor, _key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


@_backward.register_fake
def _backward_shapes(_gradient: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in rest[:3])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5], output)
    ctx.has_sinks = inputs[5] is not None
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.has_sinks:
        raise Error("the gradients take no sinks", "unsupported")
    gradients = _backward(gradient, *ctx.saved_tensors, *ctx.options)
    return *gradients, None, None, None, *(None for _ in ctx.options)


_forward.register_autograd(_differentiate, setup_context=_remember)
