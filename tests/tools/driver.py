"""Builds small ONNX models and drives the graft command."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from safetensors import deserialize
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("GRAFT_BINARY", ROOT / "build/bin/graft")).resolve()
DEVICE = os.environ.get("GRAFT_TEST_DEVICE", "cpu")
TINY_LLAMA = ROOT / "examples/tiny-llama/model.onnx"

# Both sides round a few times in the type, in orders of their own.
TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}
# Graft's element types, by their names in a safetensors file.
DTYPES = {
    "BOOL": np.dtype(bool),
    "I8": np.dtype(np.int8),
    "I16": np.dtype(np.int16),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
    "U8": np.dtype(np.uint8),
    "U16": np.dtype(np.uint16),
    "U32": np.dtype(np.uint32),
    "U64": np.dtype(np.uint64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
}


def supported_ops(heading="Standard ops"):
    """The ops in one of the manual's tables."""
    manual = (ROOT / "docs/onnx.md").read_text(encoding="utf-8")
    section = manual.split(f"## {heading}")[1].split("\n#")[0]
    rows = [line.split("|") for line in section.splitlines() if line.startswith("|")]
    return {op for row in rows for op in re.findall(r"`([A-Z]\w+)`", row[2])}


def floats(*shape, dtype=np.float32):
    return np.random.default_rng([7, *shape]).normal(size=shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by commas; an empty one omits an input."""
    names = inputs.split(",") if inputs else []
    return helper.make_node(op, names, outputs.split(","), **attributes)


def contrib(op, inputs, outputs="y", **attributes):
    return node(op, inputs, outputs, domain="com.microsoft", **attributes)


def make_model(nodes, inputs, constants=None, shapes=None, opset=21):
    """The outputs are the last node's. `shapes` overrides the inputs' own."""
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(value.dtype),
            (shapes or {}).get(name, value.shape),
        )
        for name, value in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(x) for x in nodes[-1].output if x]
    weights = [
        numpy_helper.from_array(np.asarray(value), name)
        for name, value in (constants or {}).items()
    ]
    graph = helper.make_graph(nodes, "test", declared, outputs, weights)
    versions = {node.domain: 1 for node in nodes} | {"": opset}
    opsets = [helper.make_opsetid(*version) for version in versions.items()]
    return helper.make_model(graph, opset_imports=opsets)


def assert_matches_reference(outputs, model, inputs):
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, inputs)
    assert len(outputs) == len(expected)
    for output, want in zip(model.graph.output, map(np.asarray, expected), strict=True):
        got = outputs[output.name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if tolerance := TOLERANCES.get(want.dtype.name):
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, want)


class Graft:
    """Runs the command in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.prepare = None  # Runs in the child, before the command.

    def __call__(self, *arguments, code=0):
        result = subprocess.run(
            [BINARY, *map(str, arguments)],
            cwd=self.folder,
            preexec_fn=self.prepare,
            restore_signals=False,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        assert code in (None, result.returncode), result.stderr
        return result

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)

    def error(self, *arguments):
        """The one message of a refused command."""
        result = self(*arguments, code=2)
        assert result.stdout == ""
        assert result.stderr.startswith("graft: ")
        assert result.stderr.count("\n") == 1
        return result.stderr

    def peak_megabytes(self, *arguments):
        """Of the resident set. A child inherits its parent's, so that one is small."""
        script = (
            "import resource, subprocess, sys;"
            "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        command = [sys.executable, "-S", "-c", script, BINARY, *map(str, arguments)]
        environment = os.environ | {"GRAFT_THREADS": "2"}
        return (
            int(subprocess.check_output(command, cwd=self.folder, env=environment))
            / 1024
        )

    def save(self, model, name="the model.onnx"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(model.SerializeToString())
        return path

    def run_arguments(self, path, inputs):
        dense = {name: np.array(value, order="C") for name, value in inputs.items()}
        save_file(dense, self.folder / "in")
        return ["run", path, "--inputs", "in", "--outputs", "out", "--device", DEVICE]

    def run(self, path, inputs, *flags):
        self(*self.run_arguments(path, inputs), *flags)
        return self.outputs()

    def outputs(self):
        return {
            name: np.frombuffer(x["data"], DTYPES[x["dtype"]]).reshape(x["shape"])
            for name, x in deserialize((self.folder / "out").read_bytes())
        }

    def check(self, model, inputs):
        assert_matches_reference(self.run(self.save(model), inputs), model, inputs)
