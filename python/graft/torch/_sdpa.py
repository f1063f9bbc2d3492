"""A drop-in for PyTorch's scaled_dot_product_attention."""

import torch
from torch import Tensor

from ._arms import by_kernel, kernel_takes, trains
from ._attention import autocast


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """With PyTorch's arguments, and its causal alignment.

    A call that no kernel takes goes to PyTorch's own function, as does a wrong one.
    """
    tensors = [x for x in (query, key, value, attn_mask) if x is not None]
    if dropout_p == 0 and all(map(is_plain, tensors)):
        q, k, v = autocast(query), autocast(key), autocast(value)
        side = None if attn_mask is None else autocast(attn_mask)
        leading = leading_axes(q, k, v, enable_gqa)
        if (
            leading is not None
            and kernel_takes(q, k, v, scale)
            and (side is None or not is_causal and fits(side, leading, q, k))
        ):
            batch, heads = leading[:-1], leading[-1] if leading else 1
            kv_heads = k.size(-3) if enable_gqa else heads
            k, v = (with_rank_4(x, batch, kv_heads) for x in (k, v))
            if side is not None:
                side = with_rank_4(torch.atleast_2d(side), batch, heads)
            is_bool = side is not None and side.dtype == torch.bool
            output = by_kernel(
                *(with_rank_4(q, batch, heads), k, v),
                causal=is_causal,
                scale=scale,
                bias=None if is_bool else side,
                mask=side if is_bool else None,
            )
            return output.view(*leading, *output.shape[2:])
    return torch.nn.functional.scaled_dot_product_attention(
        *(query, key, value, attn_mask, dropout_p, is_causal),
        scale=scale,
        enable_gqa=enable_gqa,
    )


def is_plain(x: Tensor) -> bool:
    return (
        type(x) in (Tensor, torch.nn.Parameter)
        and not x.is_nested
        and x.layout == torch.strided
    )


def stretches(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(
        own == 1 or own == wanted
        for own, wanted in zip(shape[::-1], to[::-1], strict=False)
    )


def leading_axes(
    query: Tensor, key: Tensor, value: Tensor, grouped: bool
) -> tuple[int, ...] | None:
    """The query's, if the others fit them."""
    if min(query.dim(), key.dim(), value.dim()) < (3 if grouped else 2):
        return None
    if query.size(-1) != key.size(-1) or key.size(-2) != value.size(-2):
        return None
    leading = of_keys = tuple(query.shape[:-2])
    if grouped:
        if key.size(-3) == 0 or leading[-1] % key.size(-3) != 0:
            return None
        of_keys = (*leading[:-1], key.size(-3))
    return (
        leading
        if all(stretches(tuple(x.shape[:-2]), of_keys) for x in (key, value))
        else None
    )


def fits(mask: Tensor, leading: tuple[int, ...], query: Tensor, key: Tensor) -> bool:
    return (
        mask.dtype in (torch.bool, torch.float32, query.dtype)
        and mask.device == query.device
        and not trains(mask)
        and stretches(tuple(mask.shape), (*leading, query.size(-2), key.size(-2)))
    )


def with_rank_4(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """A view, unless there are several batch axes that cannot be merged."""
    matrix = x.shape[-2:]
    return x.expand(*batch, heads, *matrix).reshape(-1, heads, *matrix)
