"""A causal language model as a graph with the Hugging Face names."""

import inspect
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

from .. import _pretrained
from .._errors import Error
from .._traceable import traceable
from .onnx_file import write_onnx


def takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def with_cache(model: Any, cache: Any) -> dict[str, Any]:
    """The argument has had two names within transformers 5."""
    name = "cache" if takes(model, "cache") else "past_key_values"
    return {name: cache, "use_cache": True}


class WithFlatCache(torch.nn.Module):
    """Takes and returns the cache as plain tensors: key, value, key, ..."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.positioned = takes(model, "position_ids")

    def forward(
        self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]
    ) -> tuple[Any, ...]:
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        output = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            **with_cache(self.model, cache),
            **({"position_ids": position_ids} if self.positioned else {}),
        )
        return (output.logits, *flatten(cache))


def flatten(cache: Any) -> list[Any]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def cache_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}.{i // 2}.{('key', 'value')[i % 2]}" for i in range(count)]


def example_cache(model: Any, batch: int, length: int) -> list[Any]:
    name = model.name_or_path or "the model"
    _pretrained.check_cache(name, model.config)
    prefix = torch.zeros(batch, length, dtype=torch.long)
    cache = DynamicCache()
    model(prefix, **with_cache(model, cache))
    tensors = flatten(cache)
    if not tensors or any(x is None or x.ndim != 4 for x in tensors):
        raise Error(
            f"{name} cannot be exported: it has layers that keep no keys and values. "
            "Graft takes the checkpoint itself",
            "unsupported",
        )
    return [tensor.contiguous() for tensor in tensors]


@torch.no_grad()
def export(
    model: Any,
    path: Path,
    exporter: str = "dynamo",
    opset: int | None = None,
    *,
    weights: bool = True,
) -> None:
    # Sizes above 1 that all differ, so that the exporter keeps them apart.
    batch, new, past = 2, 3, 5
    with traceable(model):
        cache = example_cache(model, batch, past)
    example = (
        torch.zeros(batch, new, dtype=torch.long),
        torch.ones(batch, past + new, dtype=torch.long),
        torch.arange(past, past + new).repeat(batch, 1),
        cache,
    )
    inputs = {
        "input_ids": {0: "batch", 1: "new"},
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": {0: "batch", 1: "new"},
    }
    for name in cache_names("past_key_values", len(cache)):
        inputs[name] = {0: "batch", 2: "past"}
    outputs = ["logits", *cache_names("present", len(cache))]
    module = WithFlatCache(model).eval()
    with traceable(model):
        write_onnx(
            module, example, inputs, outputs, path, exporter, opset, weights=weights
        )
