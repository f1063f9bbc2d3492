"""All of the onnx package's node tests, as they are shipped. Each passes or is
refused, and those of the ops and types that the manual lists must pass."""

import re
import warnings

import numpy as np
import onnx
import pytest
from driver import DTYPES, supported_ops
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

OPS = supported_ops()
TYPES = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES.values()}
# The inputs that the manual wants constant. A test that is refused for one runs
# again with it as an initializer.
FIXED = {
    "DequantizePacked": (0,),
    "DFT": (2,),
    "Pad": (3,),
    "Resize": (1, 2, 3),
    "Col2Im": (2,),
    "Range": (0, 1, 2),
}
# The manual's other limits.
LIMITED = re.compile(r"test_bitcast_.*float.*|test_scan_sum")
# Only the types and shapes of their outputs are compared.
UNLIKE = {
    "is random": r"test_training_dropout(_default)?(_mask)?|test_bernoulli.*",
    # The expansion fails in ONNX's own evaluator too. The pool counts positions
    # beyond the padding, which PyTorch and ONNX Runtime do not.
    "has a wrong answer": r"test_logsoftmax_small_log_probability_.*_expanded.*"
    r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
}
# Their answers were rounded at each step, which uses up the tolerance. The exact
# answer of the op's own test stands in.
COARSE = re.compile(r"(test_attention_4d_causal_fp16)_expanded|(test_dft_inverse.*)")


def all_nodes(graph):
    for node in graph.node:
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)
        yield node


def ends_of(case):
    return (*case.model.graph.input, *case.model.graph.output)


def excuse(case):
    """Why the manual does not promise that it runs, if so."""
    types = {v.type.tensor_type.elem_type for v in ends_of(case)}
    if types & {TensorProto.UNDEFINED, TensorProto.STRING}:
        return "takes or gives strings, sequences or optionals"
    nodes = list(all_nodes(case.model.graph))
    if unlisted := {node.op_type for node in nodes} - OPS:
        return f"needs {min(unlisted)}"
    for attribute in (a for node in nodes for a in node.attribute):
        if attribute.name == "to":
            types.add(attribute.i)
        if attribute.type == attribute.TENSOR:
            types.add(attribute.t.data_type)
    if not types <= TYPES:
        return "needs another element type"
    return "is beyond an op's limit" if LIMITED.fullmatch(case.name) else None


def fixed_names(graph):
    names = set()
    for node in reversed(list(all_nodes(graph))):
        if names & set(node.output) and node.op_type not in ("Shape", "Size"):
            names.update(node.input)
            names.update(x.name for a in node.attribute for x in a.g.output)
        positions = FIXED.get(node.op_type, ())
        names.update(name for i, name in enumerate(node.input) if i in positions)
    return names


def as_array(value):
    is_proto = isinstance(value, TensorProto)
    return numpy_helper.to_array(value) if is_proto else np.asarray(value)


def inputs_of(case):
    """Empty where a file of tensors cannot hold them."""
    declared = case.model.graph.input
    if any(v.type.tensor_type.elem_type not in TYPES for v in declared):
        return {}
    given, _ = case.data_sets[0]
    return {v.name: as_array(x) for v, x in zip(declared, given, strict=True)}


def runs(graft, path, inputs):
    """False if the model is refused."""
    result = graft(*graft.run_arguments(path, inputs), code=None)
    refused = result.returncode == 2 and "unsupported ops: " in result.stderr
    assert refused or result.returncode == 0, result.stderr
    return not refused


def with_constant_settings(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs = inputs_of(case)
    for name in fixed_names(model.graph) & set(inputs):
        model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    return model, inputs


def compare(outputs, case):
    _, expected = case.data_sets[0]
    if match := COARSE.fullmatch(case.name):
        (own,) = (x for x in CASES if x.name == match[match.lastindex])
        wide = {
            name: x.astype(np.float64) if x.dtype.kind == "f" else x
            for name, x in inputs_of(own).items()
        }
        exact = ReferenceEvaluator(own.model).run(None, wide)[0]
        expected = [exact.astype(expected[0].dtype)]
    unlike = [why for why, names in UNLIKE.items() if re.fullmatch(names, case.name)]
    for output, want in zip(
        case.model.graph.output, map(as_array, expected), strict=True
    ):
        got = outputs[output.name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if unlike:
            continue
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            # As in ONNX's own runner, which allows bf16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if want.dtype == DTYPES["BF16"] else case.rtol
            got, want = got.astype(np.float64), want.astype(np.float64)
            np.testing.assert_allclose(got, want, rtol=rtol, atol=case.atol)
    return f"runs, but the test {unlike[0]}" if unlike else "passes"


with warnings.catch_warnings(), np.errstate(all="ignore"):
    warnings.simplefilter("ignore")
    CASES = collect_testcases()
ATTENTION = [case for case in CASES if re.match("test_(flex)?attention", case.name)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(graft, case, record_property):
    path = graft.save(case.model)
    if why := excuse(case):
        # Whatever is refused must still be optimised, saved and opened again.
        graft("opt", path, "-o", "m.gir", "--target", "cpu")
        path = "m.gir"
    if runs(graft, path, inputs_of(case)):
        outcome = compare(graft.outputs(), case)
    elif why:
        outcome = f"is refused, since it {why}"
    else:
        model, inputs = with_constant_settings(case)
        again = compare(graft.run(graft.save(model), inputs), case)
        outcome = f"is refused, but with constant settings {again}"
    record_property("node test", outcome)


@pytest.mark.parametrize("case", ATTENTION, ids=lambda case: case.name)
def test_fused(graft, case):
    report = graft.json(
        *graft.run_arguments(graft.save(case.model), inputs_of(case)), "--arm", "fused"
    )
    assert compare(graft.outputs(), case) == "passes"
    has_kernel = "_double" not in case.name
    assert report["fused_sites"] == has_kernel


def test_both_forms_of_attention_are_tested():
    expanded = [case for case in ATTENTION if "_expanded" in case.name]
    assert len(ATTENTION) == 2 * len(expanded) > 150
