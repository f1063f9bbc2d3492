#!/usr/bin/env python3
"""Exports a Hugging Face causal language model to ONNX, with its KV cache.

Needs torch, transformers, onnx and onnxscript.
"""

import argparse
import contextlib
import inspect
import json
import sys
from pathlib import Path
from typing import Any

import onnx
import onnx_ir
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache
from transformers.initialization import no_init_weights

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Weights above this size go to a file beside the graph.
INLINE_BYTES = 16 << 20
# A graph without its weights keeps tensors up to this size, such as frequencies.
KEPT_BYTES = 1024
# PyTorch's two exporters, and the opset that each writes unless told otherwise.
OPSETS = {"dynamo": 20, "script": 17}

# The name of each axis that may vary.
Axes = dict[int, str]


class WithFlatCache(torch.nn.Module):
    """Takes and returns the cache as plain tensors: key, value, key, ..."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.positioned = "position_ids" in inspect.signature(model.forward).parameters

    def forward(
        self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]
    ) -> tuple[Any, ...]:
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        output = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            past_key_values=cache,
            use_cache=True,
            **({"position_ids": position_ids} if self.positioned else {}),
        )
        return (output.logits, *flatten(output.past_key_values))


def flatten(cache: Any) -> list[Any]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="a name on huggingface.co, a folder, or a config .json for random weights",
    )
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument(
        "--attention", choices=["sdpa", "eager"], help="default: the model's own"
    )


def load_model(options: argparse.Namespace) -> Any:
    settings = {
        "dtype": DTYPES[options.dtype],
        "attn_implementation": options.attention,
    }
    if not options.model.endswith(".json"):
        return AutoModelForCausalLM.from_pretrained(options.model, **settings).eval()
    fields = json.loads(Path(options.model).read_text(encoding="utf-8-sig"))
    torch.manual_seed(0)
    config = AutoConfig.for_model(**fields)
    model = AutoModelForCausalLM.from_config(config, **settings)
    model.tie_weights()
    return model.eval()


def drop_debug_notes(model: onnx.ModelProto) -> None:
    """The exporter's notes are large, and hold paths of the exporting machine."""
    graph = model.graph
    del graph.value_info[:]
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")


def leave_weights_out(graph: Any, location: str) -> None:
    """Points the weights at a file, without writing it."""
    offset = 0
    for name, value in graph.initializers.items():
        tensor = value.const_value
        if tensor.nbytes > KEPT_BYTES and tensor.dtype.is_floating_point():
            value.const_value = onnx_ir.ExternalTensor(
                location,
                offset,
                tensor.nbytes,
                tensor.dtype,
                shape=tensor.shape,
                name=name,
            )
            offset += tensor.nbytes


def write_onnx(
    module: Any,
    example: tuple[Any, ...],
    inputs: dict[str, Axes],
    outputs: list[str],
    path: Path,
    exporter: str,
    opset: int | None = None,
    *,
    weights: bool = True,
) -> None:
    """`inputs` has an entry for each tensor of `example`, those in lists too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    common = {
        "input_names": list(inputs),
        "output_names": outputs,
        "opset_version": opset or OPSETS[exporter],
    }
    if exporter == "script":
        torch.onnx.export(
            module, example, path, dynamo=False, dynamic_axes=inputs, **common
        )
    else:
        axes = iter(inputs.values())
        shapes = tuple(
            [next(axes) for _ in item] if isinstance(item, list) else next(axes)
            for item in example
        )
        program = torch.onnx.export(
            module, example, dynamo=True, verbose=False, dynamic_shapes=shapes, **common
        )
        weight_bytes = sum(p.numel() * p.element_size() for p in module.parameters())
        if weights:
            program.save(path, external_data=weight_bytes > INLINE_BYTES)
        else:
            leave_weights_out(program.model.graph, path.name + ".data")
            onnx_ir.save(program.model, path)
    saved = onnx.load(path, load_external_data=False)
    drop_debug_notes(saved)
    path.write_bytes(saved.SerializeToString())


def cache_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}.{i // 2}.{('key', 'value')[i % 2]}" for i in range(count)]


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
    prefix = torch.zeros(batch, past, dtype=torch.long)
    filled = model(prefix, past_key_values=DynamicCache(), use_cache=True)
    cache = flatten(filled.past_key_values)
    example = (
        torch.zeros(batch, new, dtype=torch.long),
        torch.ones(batch, past + new, dtype=torch.long),
        torch.arange(past, past + new).repeat(batch, 1),
        [tensor.contiguous() for tensor in cache],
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
    write_onnx(module, example, inputs, outputs, path, exporter, opset, weights=weights)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("output", type=Path, help="the .onnx file to write")
    parser.add_argument("--exporter", choices=OPSETS, default="dynamo")
    parser.add_argument("--opset", type=int, help="23 writes ONNX's Attention op")
    parser.add_argument(
        "--no-weights",
        action="store_true",
        help="write only the graph, for `graft bench step --random-weights`",
    )
    options = parser.parse_args()
    if options.no_weights and options.exporter != "dynamo":
        parser.error("--no-weights needs the dynamo exporter")
    with no_init_weights() if options.no_weights else contextlib.nullcontext():
        model = load_model(options)
    export(
        model,
        options.output,
        options.exporter,
        options.opset,
        weights=not options.no_weights,
    )
    print(f"Wrote {options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
