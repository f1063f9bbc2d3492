"""The exporter's command line."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .. import _errors, _pretrained
from .decoder import export
from .encoder_decoder import config_name, export_with_encoder
from .onnx_file import OPSETS, data_name
from .publish import check_target

# Far above what the exporter folds into constants or keeps in the graph.
DRAWN_ELEMENTS = 1 << 16


class WithoutLargeDraws(TorchDispatchMode):
    """Leaves large weights unset, which saves their time and their memory."""

    def __torch_dispatch__(
        self, op: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        draws = op.overloadpacket in (torch.ops.aten.normal_, torch.ops.aten.uniform_)
        if draws and args[0].numel() > DRAWN_ELEMENTS:
            return args[0]
        return op(*args, **(kwargs or {}))


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="a name on huggingface.co, a folder, or a config .json for random weights",
    )
    parser.add_argument("--dtype", choices=_pretrained.DTYPES, default="f32")
    parser.add_argument(
        "--attention",
        choices=["sdpa", "eager"],
        help="default: the model's own, or eager for a softcap",
    )


def load_model(options: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    dtype = _pretrained.DTYPES[options.dtype]
    return _pretrained.load_model(options.model, dtype, options.attention)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Export a Hugging Face causal or encoder-decoder model to ONNX."
    )
    add_model_arguments(parser)
    parser.add_argument("output", type=Path, help="the .onnx file to write")
    parser.add_argument("--exporter", choices=OPSETS, default="dynamo")
    parser.add_argument("--opset", type=int, help="23 writes ONNX's Attention op")
    parser.add_argument(
        "--no-weights",
        action="store_true",
        help="write only the graph, for `graft bench step --random-weights`",
    )
    options = parser.parse_args(arguments)
    if options.no_weights and options.exporter != "dynamo":
        parser.error("--no-weights needs the dynamo exporter")
    return options


def run(options: argparse.Namespace) -> None:
    unset = options.no_weights and _pretrained.is_shape(options.model)
    with WithoutLargeDraws() if unset else contextlib.nullcontext():
        model = load_model(options)
    path = options.output
    for target in (path, *(path.parent / x(path) for x in (data_name, config_name))):
        check_target(target, _pretrained.source_files(options.model))
    write = export_with_encoder if model.config.is_encoder_decoder else export
    write(model, path, options.exporter, options.opset, weights=not options.no_weights)
    print(f"Wrote {path}")


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    return _errors.exit_code(lambda: run(options))
