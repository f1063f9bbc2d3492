"""Writes a PyTorch module as an .onnx file."""

from pathlib import Path
from typing import Any

import onnx
import onnx_ir
import torch

from .._errors import Error, reason
from .publish import drafted

# Weights above this size go to a file beside the graph.
INLINE_BYTES = 16 << 20
# A graph without its weights keeps tensors up to this size, such as frequencies.
KEPT_BYTES = 1024
# PyTorch's two exporters, and the opset that each writes unless told otherwise.
OPSETS = {"dynamo": 20, "script": 17}

# The name of each axis that may vary.
Axes = dict[int, str]


def data_name(path: Path) -> str:
    """Of the file beside the graph, as PyTorch calls it."""
    return f"{path.name}.data"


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


def trace(module: Any, example: Any, inputs: dict[str, Axes], **options: Any) -> Any:
    axes = iter(inputs.values())
    shapes = tuple(
        [next(axes) for _ in item] if isinstance(item, list) else next(axes)
        for item in example
    )
    try:
        return torch.onnx.export(
            module,
            example,
            dynamo=True,
            verbose=False,
            dynamic_shapes=shapes,
            **options,
        )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        message = f"PyTorch cannot export the model: {reason(cause)}"
        raise Error(message, "unsupported") from error


def save_program(program: Any, module: Any, path: Path, *, weights: bool) -> None:
    if weights:
        size = sum(p.numel() * p.element_size() for p in module.parameters())
        program.save(path, external_data=size > INLINE_BYTES)
    else:
        # Under the usual name it could find the weights of an earlier export.
        leave_weights_out(program.model.graph, f"{path.name}.no-weights")
        onnx_ir.save(program.model, path)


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
    beside: dict[str, str] | None = None,
) -> None:
    """`inputs` has an entry for each tensor of `example`, those in lists too.

    `beside` has the name and text of files that belong with the graph.
    """
    common = {
        "input_names": list(inputs),
        "output_names": outputs,
        "opset_version": opset or OPSETS[exporter],
    }
    with drafted(Path(path)) as draft:
        if exporter == "script":
            torch.onnx.export(
                module, example, draft, dynamo=False, dynamic_axes=inputs, **common
            )
        else:
            program = trace(module, example, inputs, **common)
            save_program(program, module, draft, weights=weights)
        for name, text in (beside or {}).items():
            draft.with_name(name).write_text(text, encoding="utf-8")
        saved = onnx.load(draft, load_external_data=False)
        drop_debug_notes(saved)
        draft.write_bytes(saved.SerializeToString())
