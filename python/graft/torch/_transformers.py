"""attn_implementation="graft", for the models of transformers."""

import importlib.util
from typing import Any

import torch
from torch import Tensor

from .._errors import Error
from ._arms import by_kernel, decomposed, kernel_takes, trains
from ._attention import autocast

NAME = "graft"
LISTS = ("indices", "block_indices")


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """The mask is that of `sdpa`: it holds padding and windows, or is left out."""
    # Sparse models list their keys, and put them in the mask too.
    if attention_mask is None and any(others.get(name) is not None for name in LISTS):
        raise Error(
            f'{NAME} attention takes no list of keys; use "sdpa"', "unsupported"
        )
    query, key, value = autocast(query), autocast(key), autocast(value)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    causal = bool(is_causal and attention_mask is None and query.size(2) > 1)
    bias, mask = position_bias, attention_mask
    if mask is not None and mask.dtype != torch.bool:
        bias, mask = mask if bias is None else bias + mask, None
    bias, mask = (x if x is None else x[(None,) * (4 - x.dim())] for x in (bias, mask))
    sinks = others.get("s_aux", others.get("sinks"))
    options: dict[str, Any] = dict(causal=causal, scale=scaling, softcap=softcap)
    options |= dict(bias=bias, mask=mask)
    options["sinks"] = None if sinks is None else sinks.float().flatten()
    if (
        dropout == 0
        and not others.get("output_attentions")
        and kernel_takes(query, key, value, scaling)
        and not trains(bias, sinks)
        and (sinks is None or not trains(query, key, value))
    ):
        output, weights = by_kernel(query, key, value, **options), None
    else:
        output, weights = decomposed(query, key, value, dropout=dropout, **options)
    return output.transpose(1, 2).contiguous(), weights


def register() -> None:
    if importlib.util.find_spec("transformers") is None:
        return
    import transformers

    if not hasattr(transformers, "AttentionMaskInterface"):
        return
    transformers.AttentionInterface.register(NAME, attention_forward)
    # Without a mask function of this name, padding would be ignored.
    masks = transformers.AttentionMaskInterface
    masks.register(NAME, masks()["sdpa"])
