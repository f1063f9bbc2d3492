"""The ops that changed between opsets 7 and 11, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from driver import floats, ints, make_model, node

X = floats(2, 3, 4)
IMAGE = floats(1, 4, 5, 6)
EDGES = np.array([-np.inf, -2, -0.25, 0, 3, np.inf], np.float32)
PICKS = ints(2, 0, 1, 1).reshape(1, 1, 4)


def case(opsets, op, *operands, outputs="y", **attributes):
    names = "abc"[: len(operands)]
    inputs = dict(zip(names, operands, strict=True))
    made = node(op, ",".join(names), outputs, **attributes)
    return [pytest.param(made, inputs, opset, id=f"{op}-{opset}") for opset in opsets]


CASES = [
    *case([7, 10], "Clip", EDGES, min=-1.0, max=2.0),
    *case([9], "Clip", EDGES, min=0.0),
    *case([9], "Clip", EDGES),
    *case([7, 9], "Slice", X, starts=[1, -3], ends=[2**62, -1], axes=[0, 2]),
    *case([9], "Slice", X, starts=[0, 1], ends=[1, 9]),
    *case([7, 9], "TopK", X, outputs="y,z", k=2, axis=1),
    *case([10], "TopK", X, ints(3), outputs="y,z"),
    *case([9, 10], "Scatter", X, PICKS, floats(1, 1, 4), axis=1),
    *case([7, 10], "Softmax", X),
    *case([7], "LogSoftmax", X, axis=0),
    *case([7], "Hardmax", X),
    *case([7], "Gemm", X[0], X[1], floats(3), transB=1, alpha=0.5, beta=2.0),
    *case([7], "Split", X, outputs="y,z", axis=2, split=[1, 3]),
    *case([7], "Split", X, outputs="y,z", axis=2),
    *case([7], "Squeeze", IMAGE, axes=[0]),
    *case([7], "Unsqueeze", X, axes=[0, 3]),
    *case([7], "ReduceMean", X, axes=[0, 2], keepdims=0),
    *case([7], "ReduceSum", X),
    *case([7], "ArgMin", X, axis=1),
    *case([7], "Flatten", X, axis=2),
    *case([7], "PRelu", X, floats(3, 1)),
    *case([7], "DepthToSpace", IMAGE, blocksize=2),
    *case([7], "Gather", X, ints(2, 0), axis=1),
    *case([7], "Max", X, -X),
    *case([9], "MeanVarianceNormalization", IMAGE),
    *case([9], "OneHot", ints(0, 5, -1), ints(3), floats(2)),
]


@pytest.mark.parametrize("made, inputs, opset", CASES)
def test_op(graft, made, inputs, opset):
    model = make_model([made], inputs, opset=opset)
    model.ir_version = 4
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs = graft.run(graft.save(model), inputs)
    for name, want in zip(made.output, session.run(None, inputs), strict=True):
        assert (outputs[name].dtype, outputs[name].shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(outputs[name], want, rtol=1e-5, atol=1e-5)


def test_before_opset_7_only_the_ops_that_did_not_change_run(graft):
    graft.check(make_model([node("Relu", "x")], {"x": X}, opset=6), {"x": X})
    inputs = {"x": X, "w": floats(3)}
    old = make_model([node("Add", "x,w", broadcast=1, axis=1)], inputs, opset=6)
    error = graft.error(*graft.run_arguments(graft.save(old), inputs))
    assert "opset 6 is too old" in error
