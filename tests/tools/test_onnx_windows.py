"""Convolutions and pooling against ONNX Runtime, and the memory that they take."""

import numpy as np
import pytest
from against_runtime import check, check_image
from driver import floats, ints, make_model, node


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
    check_image(graft, node("Conv", "x,w,b", **attributes), floats(*image), weights)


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
    check_image(graft, node(op, "x", outputs, **attributes), with_ties)


@pytest.mark.parametrize(
    "image, kernel, attributes",
    [
        ((2, 4, 9), (4, 3, 16), {"strides": [8], "pads": [4, 4]}),
        ((2, 4, 9), (4, 1, 3), {"group": 4, "strides": [2], "output_padding": [1]}),
        ((1, 3, 5, 4), (3, 2, 2, 2), {"strides": [2, 2]}),
        ((1, 2, 5, 4), (2, 2, 1, 2), {"strides": [3, 5], "output_padding": [2, 0]}),
        (
            (2, 4, 5, 6),
            (4, 3, 5, 4),
            {"group": 2, "strides": [4, 3], "dilations": [6, 2], "pads": [3, 0, 1, 7]},
        ),
        ((1, 2, 5, 4), (2, 1, 3, 3), {"strides": [1, 2], "dilations": [3, 2]}),
        ((1, 2, 5, 4), (2, 3, 3, 4), {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
        ((1, 2, 5, 4), (2, 3, 3, 4), {"strides": [2, 3], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 5, 4), (2, 3, 3, 4), {"strides": [2, 3], "output_shape": [8, 14]}),
        ((2, 2, 3, 4, 2), (2, 2, 3, 2, 3), {"strides": [2, 1, 2]}),
    ],
)
def test_transposed_convolution(graft, image, kernel, attributes):
    bias = floats(kernel[1] * attributes.get("group", 1))
    op = node("ConvTranspose", "x,w,b", **attributes)
    check_image(graft, op, floats(*image), {"w": floats(*kernel), "b": bias})


@pytest.mark.parametrize(
    "image, block, stops, attributes",
    [
        ((9, 8), (3, 2), 4 * 9, {"strides": [2, 1], "pads": [0, 1, 1, 1]}),
        ((20, 9), (4, 3), 4 * 3, {"strides": [3, 2], "dilations": [3, 2]}),
        ((4, 5, 6), (2, 3, 2), 3 * 3 * 2, {"strides": [1, 1, 3]}),
    ],
)
def test_columns_to_image(graft, image, block, stops, attributes):
    op = node("Col2Im", "x,image,block", **attributes)
    x = floats(2, 3 * int(np.prod(block)), stops)
    sizes = {"image": ints(*image), "block": ints(*block)}
    check(graft, op, {"x": x}, sizes, {"x": ["n", x.shape[1], "stops"]})


@pytest.mark.parametrize(
    "op",
    [
        node("LpPool", "x", kernel_shape=[3, 10], strides=[2, 1], pads=[1, 0, 2, 4]),
        node("LpPool", "x", kernel_shape=[2, 3], dilations=[2, 1], p=3),
        node("GlobalLpPool", "x", p=1),
        node("LRN", "x", size=5, alpha=0.5, beta=0.6, bias=2.0),
    ],
    ids=lambda op: op.op_type,
)
def test_norm_of_a_window(graft, op):
    check_image(graft, op, floats(2, 7, 6, 11))


@pytest.mark.parametrize("names", ["x,at", "x,at,shape"])
def test_unpooling(graft, names):
    at = np.random.default_rng(1).permutation(2 * 3 * 4 * 6)[:36]
    inputs = {"x": floats(2, 3, 2, 3), "at": at.reshape(2, 3, 2, 3)}
    op = node("MaxUnpool", names, kernel_shape=[2, 2], strides=[2, 2])
    shapes = dict.fromkeys(inputs, ("n", 3, "h", "w"))
    check(graft, op, inputs, {"shape": ints(2, 3, 5, 7)}, shapes)


@pytest.mark.parametrize(
    "op",
    [
        node("Conv", "x,w", pads=[2] * 4),
        node("ConvTranspose", "x,w", pads=[2] * 4),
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
