"""A model with an encoder as one graph, whose decoder has a cache."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache

from .._errors import Error
from .decoder import cache_names, flatten, with_cache
from .onnx_file import Axes, write_onnx


def config_name(path: Path) -> str:
    """Of the generation config beside the graph."""
    return f"{path.stem}.generation_config.json"


class WithEncoder(torch.nn.Module):
    """It caches only self-attention; Graft finds the rest to be the same each step."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(
        self, source: list[Any], decoder_input_ids: Any, past: list[Any]
    ) -> tuple[Any, ...]:
        own = DynamicCache()
        for layer in range(len(past) // 2):
            own.update(past[2 * layer], past[2 * layer + 1], layer)
        output = self.model(
            **dict(zip(self.names, source, strict=True)),
            decoder_input_ids=decoder_input_ids,
            **with_cache(self.model, EncoderDecoderCache(own, DynamicCache())),
        )
        return (output.logits, *flatten(own))


def example_source(model: Any, batch: int) -> dict[str, tuple[Any, Axes]]:
    """The encoder's inputs, with the axes that may vary."""
    name, config = model.main_input_name, model.config
    if name == "input_ids":
        ones, axes = torch.ones(batch, 7, dtype=torch.long), {0: "batch", 1: "source"}
        return {name: (ones, axes), "attention_mask": (ones.clone(), axes)}
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        # The encoder halves the frames, and has a position for each that is left.
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    elif name == "pixel_values" and hasattr(config, "encoder"):
        size = config.encoder.image_size
        sides = (size, size) if isinstance(size, int) else size
        shape = (config.encoder.num_channels, *sides)
    else:
        raise Error(f"the exporter does not know the shape of {name}", "unsupported")
    return {name: (torch.zeros(batch, *shape, dtype=model.dtype), {0: "batch"})}


def generation_settings(model: Any) -> str:
    settings = model.generation_config.to_dict().items()
    return json.dumps({key: x for key, x in settings if x is not None}, indent=1)


@torch.no_grad()
def export_with_encoder(
    model: Any,
    path: Path,
    exporter: str = "dynamo",
    opset: int | None = None,
    *,
    weights: bool = True,
) -> None:
    # Sizes above 1 that all differ, so that the exporter keeps them apart.
    batch, new, past = 2, 3, 5
    source = example_source(model, batch)
    tensors = [tensor for tensor, _ in source.values()]
    module = WithEncoder(model, list(source)).eval()
    _, *cache = module(tensors, torch.zeros(batch, past, dtype=torch.long), [])
    inputs = {name: axes for name, (_, axes) in source.items()}
    inputs["decoder_input_ids"] = {0: "batch", 1: "new"}
    for name in cache_names("past_key_values", len(cache)):
        inputs[name] = {0: "batch", 2: "past"}
    ids = torch.zeros(batch, new, dtype=torch.long)
    write_onnx(
        module,
        (tensors, ids, [tensor.contiguous() for tensor in cache]),
        inputs,
        ["logits", *cache_names("present", len(cache))],
        path,
        exporter,
        opset,
        weights=weights,
        beside={config_name(path): generation_settings(model)},
    )
