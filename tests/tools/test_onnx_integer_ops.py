"""ONNX Runtime's ops on 8-bit activations, beside its own kernels."""

import numpy as np
import pytest
from against_runtime import runtime
from driver import contrib, floats, make_model
from test_onnx_quantised import codes, scales

INPUTS = {
    "a": codes(2, 5, 32),
    "b": codes(2, 2, 5, 32)[1],
    "matrix": codes(5, 32),
    "image": codes(2, 4, 6, 4),
    "x": floats(2, 5, 32),
    "flag": floats(2, 5, 32) > 0,
    "ids": np.array([[3, 1, 4], [1, 5, 2]], np.int32),
}
WEIGHTS = {
    "s": np.float32(0.013),
    "z": np.uint8(120),
    "t": np.float32(0.021),
    "u": np.uint8(99),
    "fine": np.float32(1 / 256),
    "coarse": np.float32(0.11),
    # Of 7 bits, since ONNX Runtime's sums of pairs may saturate.
    "w": codes(32, 96, dtype=np.int8) // 2,
    "ws": scales(96),
    "wz": np.zeros(96, np.int8),
    "bias": floats(96),
    "sums": codes(96).astype(np.int32),
    "filters": codes(3, 4, 3, 3),
    "table": codes(8, 32),
    "places": codes(3, 32),
    "gain": codes(32),
    "gates": codes(1, 32, 32, dtype=np.int8) // 2,
    "loops": codes(1, 8, 32, dtype=np.int8) // 2,
    "gs": scales(1),
    "gz": np.zeros(1, np.int8),
}
OPS = [
    contrib("DequantizeLinear", "a,s,z"),
    contrib("QuantizeLinear", "x,s,z"),
    contrib("DynamicQuantizeMatMul", "x,w,ws,wz,bias"),
    contrib("MatMulIntegerToFloat", "a,w,s,ws,z,wz,bias"),
    contrib("QAttention", "a,w,bias,s,ws,,z,wz", num_heads=2),
    contrib("QAttention", "a,w,bias,s,ws,,z,wz", num_heads=4, unidirectional=1),
    contrib(
        "QEmbedLayerNormalization",
        "ids,,table,places,,gain,gain,,s,t,,s,t,z,u,,u,z",
        "y,mask",
    ),
    contrib("QGemm", "matrix,s,z,w,ws,wz,sums", alpha=0.5),
    contrib("QGemm", "matrix,s,z,w,ws,wz,sums,coarse,u"),
    contrib("QLinearAdd", "a,s,z,b,t,u,t,z"),
    contrib("QLinearMul", "a,s,z,b,t,u,t,z"),
    contrib(
        "QLinearAveragePool", "image,s,z,t,u", kernel_shape=[3, 2], channels_last=1
    ),
    contrib("QLinearGlobalAveragePool", "image,s,z,t,u"),
    contrib("QLinearConcat", "t,z,a,s,z,b,t,u", axis=1),
    contrib("QLinearConv", "image,s,z,filters,fine,u,t,z", channels_last=1),
    contrib("QLinearLeakyRelu", "a,s,z,t,u", alpha=0.2),
    contrib("QLinearSigmoid", "a,s,z,fine,u"),
    contrib("QLinearSoftmax", "a,coarse,z,fine,u", opset=13),
    contrib("QLinearWhere", "flag,a,s,z,b,t,u,t,z"),
]


def both(graft, op):
    inputs = {name: x for name, x in INPUTS.items() if name in op.input}
    weights = {name: x for name, x in WEIGHTS.items() if name in op.input}
    model = make_model([op], inputs, weights)
    theirs = runtime(model).run(None, inputs)[0]
    ours = graft.run(graft.save(model), inputs)["y"]
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    return ours, theirs


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.op_type)
def test_an_op_on_bytes(graft, op):
    ours, theirs = both(graft, op)
    assert len(np.unique(theirs)) > 4
    if ours.dtype == np.float32:
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())
    else:
        # A value halfway between two steps may go either way.
        assert np.abs(ours.astype(int) - theirs).max() <= 1
        assert (ours != theirs).mean() < 0.02


def test_an_lstm_whose_rows_stay_floats(graft):
    names = "x,gates,loops,,,,,,gs,gz,gs,gz"
    ours, theirs = both(graft, contrib("DynamicQuantizeLSTM", names, hidden_size=8))
    np.testing.assert_allclose(ours, theirs, atol=0.03)
