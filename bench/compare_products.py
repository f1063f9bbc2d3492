#!/usr/bin/env python3
"""Times products of bf16 rows with int4 weights beside PyTorch's _weight_int4pack_mm.

Both sides have the same codes, in groups of 128. Graft runs a session of MatMulNBits
nodes on PyTorch's tensors. A figure is the microseconds of one product, in a CUDA
graph of so many that the weights rotate past the L2 cache. Each result is checked.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import graft
import onnx
import peers
import torch
from onnx import TensorProto, helper

GROUP = 128
ROTATED_BYTES = 200e6
SHAPES = ("4096x4096", "4096x6144", "14336x4096", "4096x28672")


def initializer(name: str, tensor: Any) -> Any:
    kind = TensorProto.UINT8 if tensor.dtype == torch.uint8 else TensorProto.BFLOAT16
    data = tensor.cpu().view(torch.uint8).numpy().tobytes()
    return helper.make_tensor(name, kind, tensor.shape, data, raw=True)


def as_model(matrices: list[tuple[Any, Any]]) -> Any:
    """Each matrix has rows of its own, so that no two share a launch."""
    nodes, inputs, outputs, weights = [], [], [], []
    for i, (codes, scales) in enumerate(matrices):
        columns, depth = codes.shape
        packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(columns, -1, GROUP // 2)
        weights += [initializer(f"w{i}", packed), initializer(f"s{i}", scales)]
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": GROUP}
        operands = [f"x{i}", f"w{i}", f"s{i}"]
        nodes.append(
            helper.make_node(
                "MatMulNBits", operands, [f"y{i}"], domain="com.microsoft", **sizes
            )
        )
        inputs.append(
            helper.make_tensor_value_info(
                f"x{i}", TensorProto.BFLOAT16, ["rows", depth]
            )
        )
        outputs.append(
            helper.make_tensor_value_info(
                f"y{i}", TensorProto.BFLOAT16, ["rows", columns]
            )
        )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "products", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=opsets)


def for_pytorch(codes: Any, scales: Any) -> tuple[Any, Any]:
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    return packed, torch.stack([scales.T, torch.zeros_like(scales.T)], 2).contiguous()


def compare(shape: str, counts: list[int], folder: Path) -> list[list[str]]:
    depth, columns = (int(x) for x in shape.split("x"))
    matrices = [
        (
            torch.randint(16, (columns, depth), dtype=torch.uint8),
            torch.rand(columns, depth // GROUP).bfloat16(),
        )
        for _ in range(int(ROTATED_BYTES * 2 / depth / columns) + 1)
    ]
    codes, scales = matrices[0]
    exact = (codes.float() - 8) * scales.float().repeat_interleave(GROUP, 1)
    onnx.save(as_model(matrices), folder / f"{shape}.onnx")
    model = graft.Model(folder / f"{shape}.onnx")
    theirs = [for_pytorch(*matrix) for matrix in matrices]
    lines = []
    for rows in counts:
        session = graft.Session(model, device="cuda", bounds={"rows": (rows, rows)})
        inputs = {
            f"x{i}": torch.randn(rows, depth).bfloat16() for i in range(len(matrices))
        }
        calls = [
            (x, w, GROUP, s) for x, (w, s) in zip(inputs.values(), theirs, strict=True)
        ]
        expected = inputs["x0"].float() @ exact.T
        peers.check(session.run(inputs)["y0"].float(), expected)
        peers.check(torch._weight_int4pack_mm(*calls[0]).float(), expected)
        own = peers.microseconds(session.run, [(inputs,)]) / len(matrices)
        peer = peers.microseconds(torch._weight_int4pack_mm, calls)
        lines.append(
            [shape, str(rows), f"{own:.1f}", f"{peer:.1f}", f"{peer / own:.2f}"]
        )
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="DEPTHxCOLUMNS")
    parser.add_argument("--rows", nargs="+", type=int, default=(1, 2, 4, 8, 16, 32))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.device("cuda"):
        lines = [
            x
            for shape in options.shapes
            for x in compare(shape, options.rows, Path(folder))
        ]
    print(f"Microseconds on {torch.cuda.get_device_name()}\n")
    peers.print_markdown(
        ["Shape", "Rows", "Graft", "PyTorch", "PyTorch / Graft"], lines
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
