"""The onnx package's own tests of every op and type that the manual lists."""

import re
import warnings

import numpy as np
import onnx
import pytest
from driver import DTYPES, supported_ops
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

# The inputs that must not depend on tensor data. The tests give them as inputs
# of the graph, so they are turned into initializers.
FIXED = {
    op: positions
    for positions, ops in {
        (0,): "ConstantOfShape",
        (1,): "CumSum Expand OneHot Reshape SequenceAt SequenceErase Split Squeeze "
        "SplitToSequence Tile TopK Unsqueeze ReduceL1 ReduceL2 ReduceLogSum ReduceMax "
        "ReduceLogSumExp ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare",
        (2,): "SequenceInsert DFT Col2Im",
        (1, 2): "Dropout",
        (1, 3): "Pad",
        (0, 1, 2): "Range",
        (1, 2, 3): "Resize",
        (1, 2, 3, 4): "Slice",
    }.items()
    for op in ops.split()
}
OPS = supported_ops()
TYPES = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES.values()}
LEFT_OUT = re.compile(
    # The answers are random.
    r"test_training_dropout(_default)?(_mask)?|test_bernoulli.*"
    # The expansion cannot give the op's answer, in ONNX's own evaluator either.
    r"|test_logsoftmax_small_log_probability_.*_expanded.*"
    # It counts positions beyond the padding; PyTorch and ONNX Runtime do not.
    r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)
# Its answer comes from a softmax that rounds to f16 at each step. That uses up the
# tolerance, so the exact answer stands in for it.
COARSE = "test_attention_4d_causal_fp16_expanded"


def all_nodes(graph):
    for node in graph.node:
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)
        yield node


def is_claimed(case):
    graph = case.model.graph
    nodes = list(all_nodes(graph))
    types = {v.type.tensor_type.elem_type for v in (*graph.input, *graph.output)}
    for attribute in (a for node in nodes for a in node.attribute):
        if attribute.name == "to":
            types.add(attribute.i)
        if attribute.type == attribute.TENSOR:
            types.add(attribute.t.data_type)
    return (
        all(node.domain == "" and node.op_type in OPS for node in nodes)
        and types <= TYPES
        and case.model.opset_import[0].version >= 11
        and not LEFT_OUT.fullmatch(case.name)
    )


def claimed_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases() if is_claimed(case)]


def fixed_names(graph):
    names = set()
    for node in reversed(list(all_nodes(graph))):
        if names & set(node.output) and node.op_type not in ("Shape", "Size"):
            names.update(node.input[:1] if node.op_type == "CastLike" else node.input)
            names.update(x.name for a in node.attribute for x in a.g.output)
        positions = FIXED.get(node.op_type, ())
        names.update(name for i, name in enumerate(node.input) if i in positions)
    return names


def as_array(value):
    is_proto = isinstance(value, TensorProto)
    return numpy_helper.to_array(value) if is_proto else np.asarray(value)


def prepared(case):
    """The model, with its fixed inputs as initializers, and the other inputs."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    given, _ = case.data_sets[0]
    inputs = {v.name: as_array(x) for v, x in zip(graph.input, given, strict=True)}
    for name in fixed_names(graph) & set(inputs):
        graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    return model, inputs


def run_and_compare(graft, case, *flags):
    model, inputs = prepared(case)
    graph = model.graph
    _, expected = case.data_sets[0]
    if case.name == COARSE:
        op = helper.make_node("Attention", list(inputs), ["Y"], is_causal=1)
        wide = {name: x.astype(np.float64) for name, x in inputs.items()}
        expected = [ReferenceEvaluator(op).run(None, wide)[0].astype(np.float16)]
    report = graft.json(*graft.run_arguments(graft.save(model), inputs), *flags)
    outputs = graft.outputs()
    for output, want in zip(graph.output, map(as_array, expected), strict=True):
        got = outputs[output.name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "bi":
            np.testing.assert_array_equal(got, want)
        else:
            # As in ONNX's own runner, which allows bf16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if want.dtype == DTYPES["BF16"] else case.rtol
            got, want = got.astype(np.float64), want.astype(np.float64)
            np.testing.assert_allclose(got, want, rtol=rtol, atol=case.atol)
    return report


CASES = claimed_cases()
ATTENTION = [case for case in CASES if case.name.startswith("test_attention")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(graft, case):
    run_and_compare(graft, case)


@pytest.mark.parametrize("case", ATTENTION, ids=lambda case: case.name)
def test_fused(graft, case):
    report = run_and_compare(graft, case, "--arm", "fused")
    gives_scores = "qk_matmul_output" in (v.name for v in case.model.graph.output)
    assert report["fused_sites"] == 1 or (gives_scores and "_expanded" in case.name)


def test_both_forms_of_attention_are_claimed():
    expanded = [case for case in ATTENTION if "_expanded" in case.name]
    assert len(ATTENTION) == 2 * len(expanded) > 150
