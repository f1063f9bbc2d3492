"""Compares a model of a few nodes with ONNX Runtime."""

import numpy as np
import onnxruntime
from driver import make_model


def runtime(model, optimise=True):
    model.ir_version = 10
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    if not optimise:
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_close(outputs, names, expected, tolerance=1e-5):
    for name, want in zip(names, expected, strict=True):
        got = outputs[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(
            got, want, rtol=tolerance, atol=tolerance, err_msg=name
        )


def check(graft, op, inputs, weights=None, shapes=None, opset=21, expected=None):
    """With constant sizes, and then with `shapes` if there are any."""
    model = make_model([op], inputs, weights, opset=opset)
    if expected is None:
        expected = runtime(model).run(None, inputs)
    for declared in (None, shapes) if shapes else (None,):
        path = graft.save(make_model([op], inputs, weights, declared, opset))
        assert_close(graft.run(path, inputs), filter(None, op.output), expected)


def check_image(graft, op, x, weights=None, opset=21):
    """With symbols for all but the channels."""
    shapes = {"x": ["n", x.shape[1], *"dhw"[: x.ndim - 2]]}
    check(graft, op, {"x": x}, weights, shapes, opset)
