"""Convolutions and pooling against ONNX Runtime, and the memory that they take."""

import numpy as np
import onnxruntime
import pytest
from driver import floats, make_model, node


def check(graft, op, x, weights=None):
    """With constant sizes, and with symbols for all but the channels."""
    inputs = {"x": x}
    model = make_model([op], inputs, weights)
    model.ir_version = 10
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    symbols = ["n", x.shape[1], *"dhw"[: x.ndim - 2]]
    for shapes in ({}, {"x": symbols}):
        outputs = graft.run(
            graft.save(make_model([op], inputs, weights, shapes)), inputs
        )
        for name, want in zip(op.output, expected, strict=True):
            assert outputs[name].shape == want.shape
            np.testing.assert_allclose(outputs[name], want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "image, kernel, attributes",
    [
        ((3, 4, 101, 97), (6, 2, 7, 7), {"group": 2, "pads": [3, 2, 1, 0]}),
        ((2, 3, 20011), (3, 1, 31), {"group": 3, "dilations": [2]}),
        (
            (2, 2, 5, 6, 7),
            (3, 2, 2, 3, 2),
            {"strides": [1, 2, 3], "auto_pad": "SAME_UPPER"},
        ),
        ((2, 4, 5, 6), (3, 4, 1, 1), {"strides": [2, 2]}),
    ],
)
def test_convolution(graft, image, kernel, attributes):
    """The first two are gathered in several runs."""
    weights = {"w": floats(*kernel) / 8, "b": floats(kernel[0])}
    check(graft, node("Conv", "x,w,b", **attributes), floats(*image), weights)


@pytest.mark.parametrize(
    "attributes",
    [
        {
            "kernel_shape": [3, 2],
            "strides": [2, 1],
            "pads": [1, 0, 2, 1],
            "ceil_mode": 1,
        },
        {"kernel_shape": [19, 10], "strides": [2, 3], "pads": [9, 0, 4, 5]},
        {"kernel_shape": [9, 13], "dilations": [2, 3]},
        {"kernel_shape": [12, 41], "strides": [12, 1]},
    ],
)
@pytest.mark.parametrize(
    "op, outputs", [("MaxPool", "y"), ("MaxPool", "y,at"), ("AveragePool", "y")]
)
def test_pooling(graft, op, outputs, attributes):
    if op == "AveragePool":
        attributes = attributes | {
            "count_include_pad": int("ceil_mode" not in attributes)
        }
    with_ties = np.round(floats(2, 3, 38, 41))
    check(graft, node(op, "x", outputs, **attributes), with_ties)


@pytest.mark.parametrize(
    "op",
    [
        node("Conv", "x,w", pads=[2] * 4),
        node("MaxPool", "x", kernel_shape=[5, 5], pads=[2] * 4),
        node("AveragePool", "x", kernel_shape=[15, 15], pads=[7] * 4),
    ],
    ids=lambda op: op.op_type,
)
def test_memory_does_not_grow_with_the_window(graft, op):
    def peak(side):
        inputs = {"x": floats(1, 8, side, side)}
        model = make_model(
            [op], inputs, {"w": floats(8, 8, 5, 5)}, {"x": ["n", 8, side, side]}
        )
        return graft.peak_megabytes(*graft.run_arguments(graft.save(model), inputs))

    # The caller's input and output and the session's are 4 images of 8 MB.
    assert peak(512) - peak(16) < 11 * 8
