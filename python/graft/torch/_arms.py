"""The two ways to run a host's attention call: a kernel, or PyTorch's own ops."""

import torch
from torch import Tensor

from ._attention import _forward

# The widest heads of the CUDA kernels.
WIDEST = 256
WIDEST_WITH_GRADIENTS = 128


def trains(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in tensors
    )


def kernel_takes(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> bool:
    widest = WIDEST_WITH_GRADIENTS if trains(query, key, value) else WIDEST
    return bool(
        query.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and query.dtype == key.dtype == value.dtype
        and query.device == key.device == value.device
        and (
            query.is_cpu
            or query.is_cuda
            and max(key.size(-1), value.size(-1)) <= widest
        )
        and min(query.numel(), key.numel(), value.numel()) > 0
        and scale != 0
    )


def first_at_first(query: Tensor, key: Tensor) -> Tensor:
    """The causal mask of PyTorch's `is_causal`."""
    shape = (query.size(-2), key.size(-2))
    return torch.ones(shape, dtype=torch.bool, device=query.device).tril()[None, None]


def by_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool,
    scale: float | None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """With the first query at the first key. All but the sinks have rank 4."""
    queries = query.size(2)
    if causal and queries > key.size(2):
        triangle = first_at_first(query, key)
        mask, causal = triangle if mask is None else mask & triangle, False
    if causal:
        key, value = key[:, :, :queries], value[:, :, :queries]
        bias, mask = (x if x is None else x[..., :queries] for x in (bias, mask))
    return _forward(query, key, value, bias, mask, sinks, causal, scale, None, softcap)


def decomposed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool,
    scale: float | None,
    bias: Tensor | None,
    mask: Tensor | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """As `by_kernel`, but it also gives the weights."""
    group = query.size(1) // key.size(1)
    key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32))
    scores = scores * (query.size(-1) ** -0.5 if scale is None else scale)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias
    for shown in (mask, first_at_first(query, key) if causal else None):
        if shown is not None:
            scores = scores.masked_fill(~shown, -torch.inf)
    keys = scores.size(-1)
    if sinks is not None:
        column = sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, column.to(scores.dtype)], -1)
    empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)[..., :keys]
    weights = torch.nn.functional.dropout(weights.to(value.dtype), dropout)
    return weights @ value, weights
