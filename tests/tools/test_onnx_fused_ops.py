"""The ops that ONNX Runtime's optimisers make of several standard ones.

Most have no CPU kernel there, so they are compared with what they replace.
"""

import numpy as np
import pytest
from against_runtime import assert_close, check, runtime
from driver import contrib, floats, ints, make_model, node

VALUES = {
    "image": floats(2, 5, 3, 8),
    "other": floats(2, 2, 5, 3, 8)[1],
    "planes": floats(2, 8, 5, 3),
    "kernel": floats(8, 8, 3, 3) / 8,
    "time": floats(2, 8),
    "tokens": floats(2, 5, 8),
    "matrix": floats(8, 8),
    "gain": floats(8),
    "shift": floats(2, 8)[1],
    "bias": floats(3, 8)[2],
    "rows": floats(2, 1, 1, 8),
    "columns": floats(3, 8),
}
FIRST, LAST = {"perm": [0, 3, 1, 2]}, {"perm": [0, 2, 3, 1]}
PADDED = {"pads": [1] * 4}


def model_of(nodes, shapes=None):
    names = {name for op in nodes for name in op.input}
    inputs = {name: x for name, x in VALUES.items() if name in names}
    constants = {"axes": ints(1, 2), "flat": ints(2, 5, -1), "whole": ints(2, 5, 3, 8)}
    return make_model(nodes, inputs, constants, shapes), inputs


def group_norm(x):
    return [
        node("Transpose", x, "a", **FIRST),
        node("GroupNormalization", "a,gain,shift", "b", num_groups=2),
        node("Transpose", "b", "normed", **LAST),
    ]


REPLACED = [
    (
        [contrib("GroupNorm", "image,gain,shift", groups=2, activation=1)],
        [*group_norm("image"), node("Sigmoid", "normed", "s"), node("Mul", "s,normed")],
    ),
    (
        [
            contrib(
                "GroupNorm",
                "planes,gain,shift",
                groups=4,
                activation=0,
                channels_last=0,
                epsilon=0.5,
            )
        ],
        [node("GroupNormalization", "planes,gain,shift", num_groups=4, epsilon=0.5)],
    ),
    (
        [
            contrib(
                "SkipGroupNorm",
                "image,gain,shift,other,bias",
                "y,s",
                groups=2,
                activation=0,
            )
        ],
        [
            node("Sum", "image,other,bias", "sum"),
            *group_norm("sum"),
            node("Identity", "normed"),
        ],
    ),
    (
        [
            contrib(
                "SkipGroupNorm", "image,gain,shift,time", "n,y", groups=2, activation=0
            )
        ],
        [node("Unsqueeze", "time,axes", "t"), node("Add", "image,t")],
    ),
    ([contrib("BiasAdd", "tokens,bias,tokens")], [node("Sum", "tokens,bias,tokens")]),
    (
        [contrib("BiasDropout", "image,bias,other")],
        [node("Sum", "image,bias,other")],
    ),
    (
        [contrib("BiasSplitGelu", "tokens,bias")],
        [
            node("Add", "tokens,bias", "sum"),
            node("Split", "sum", "a,b", axis=2, num_outputs=2),
            node("Gelu", "b", "gate"),
            node("Mul", "a,gate"),
        ],
    ),
    (
        [contrib("SwiGLU", "image,other", activation_alpha=1.5)],
        [contrib("QuickGelu", "image", "gate", alpha=1.5), node("Mul", "gate,other")],
    ),
    (
        [contrib("GemmFastGelu", "tokens,matrix,bias")],
        [node("MatMul", "tokens,matrix", "a"), contrib("FastGelu", "a,bias")],
    ),
    (
        [
            contrib(
                "FusedMatMulActivation",
                "tokens,matrix",
                activation="Softmax",
                activation_axis=1,
            )
        ],
        [node("MatMul", "tokens,matrix", "a"), node("Softmax", "a", axis=1)],
    ),
    (
        [contrib("BiasSoftmax", "image,rows", axis=3, is_inner_broadcast=1)],
        [node("Add", "image,rows", "a"), node("Softmax", "a")],
    ),
    (
        [contrib("BiasSoftmax", "image,columns", axis=2, is_inner_broadcast=0)],
        [
            node("Add", "image,columns", "a"),
            node("Reshape", "a,flat", "b"),
            node("Softmax", "b", "c"),
            node("Reshape", "c,whole"),
        ],
    ),
    (
        [
            node("Transpose", "kernel", "w", **LAST),
            contrib("NhwcConv", "image,w,bias", **PADDED),
        ],
        [
            node("Transpose", "image", "a", **FIRST),
            node("Conv", "a,kernel,bias", "b", **PADDED),
            node("Transpose", "b", **LAST),
        ],
    ),
    (
        [contrib("NhwcFusedConv", "image,kernel,,other", activation="Relu", **PADDED)],
        [
            node("Transpose", "image", "a", **FIRST),
            node("Conv", "a,kernel", "b", **PADDED),
            node("Transpose", "b", "c", **LAST),
            node("Add", "c,other", "d"),
            node("Relu", "d"),
        ],
    ),
    (
        [node("MemcpyFromHost", "tokens", "a"), node("MemcpyToHost", "a")],
        [node("Identity", "tokens")],
    ),
]


@pytest.mark.parametrize("ours, theirs", REPLACED, ids=lambda x: x[-1].op_type)
def test_gives_what_it_replaces(graft, ours, theirs):
    model, inputs = model_of(theirs)
    expected = runtime(model).run(None, inputs)
    model, inputs = model_of(ours, {"image": ["n", "h", "w", 8]})
    assert_close(graft.run(graft.save(model), inputs), "y", expected)


def convolution(activation, *parameters):
    listed = {"activation_params": parameters} if parameters else {}
    names = "planes,kernel,bias,planes"
    return contrib("FusedConv", names, activation=activation, **listed, **PADDED)


NATIVE = [
    convolution("Tanh"),
    convolution("Clip", -0.5, 1.0),
    convolution("LeakyRelu", 0.3),
    convolution("HardSigmoid", 0.3, 0.4),
    contrib("FusedGemm", "time,matrix,bias", activation="Relu", transB=1, beta=2.0),
    contrib(
        "FusedGemm",
        "time,matrix",
        activation="Selu",
        alpha=0.5,
        activation_alpha=1.2,
        activation_gamma=0.7,
    ),
    contrib("TransposeMatMul", "tokens,matrix", transB=1, alpha=0.5),
    contrib("GridSample", "planes,grid", mode="bicubic"),
    contrib("Trilu", "tokens", upper=0),
]


@pytest.mark.parametrize("op", NATIVE, ids=lambda op: op.op_type)
def test_gives_what_its_kernel_does(graft, op):
    values = VALUES | {"grid": floats(2, 3, 4, 2)}
    check(graft, op, {name: values[name] for name in op.input})


def test_clamped_gate(graft):
    x = VALUES["tokens"]
    gate, linear = np.minimum(x[..., :4], 0.5), np.clip(x[..., 4:], -0.5, 0.5)
    op = contrib("SwiGLU", "x", limit=0.5, activation_beta=1.0)
    check(graft, op, {"x": x}, expected=[gate / (1 + np.exp(-gate)) * (linear + 1)])


@pytest.mark.parametrize("both_ways", [0, 1])
def test_relative_position_bias(graft, both_ways):
    table, buckets = floats(32, 3), 16 if both_ways else 32
    ahead = np.arange(150) - np.arange(150)[:, None]
    distance = abs(ahead) if both_ways else np.maximum(-ahead, 0)
    # The least distance in each bucket of T5's, in exact arithmetic.
    half = buckets // 2
    edges = [*range(half)] + [
        next(d for d in range(200) if d**half * half**i >= 128**i * half**half)
        for i in range(half)
    ]
    bucket = np.searchsorted(edges, distance, "right") - 1
    want = table[bucket + both_ways * buckets * (ahead > 0)].transpose(2, 0, 1)
    op = contrib(
        "RelativePositionBias",
        "table,n,n",
        max_distance=128,
        is_bidirectional=both_ways,
    )
    weights = {"table": table.T.reshape(32, 3), "n": np.int64(150)}
    check(graft, op, {}, weights, expected=[want[None]])


def test_gated_relative_position_bias(graft):
    query, bias = VALUES["tokens"], VALUES["bias"]
    weights = {"bias": bias, "places": floats(1, 2, 5, 5), "w": floats(4, 6)}
    weights |= {"b": floats(6), "gain": floats(1, 2, 1, 1)}
    heads = (query + bias).reshape(2, 5, 2, 4).transpose(0, 2, 1, 3)
    logits = (heads @ weights["w"] + weights["b"]).reshape(2, 2, 5, 2, 3).sum(-1)
    update, reset = np.split(1 / (1 + np.exp(-logits)), 2, -1)
    want = (update * (reset * weights["gain"] - 1) + 2) * weights["places"]
    op = contrib("GatedRelativePositionBias", "x,bias,places,w,b,gain", num_heads=2)
    check(graft, op, {"x": query}, weights, {"x": ["n", "t", 8]}, expected=[want])
