"""The random ops: their distributions, and when they repeat."""

import math

import numpy as np
import onnx
import pytest
from driver import TINY_LLAMA, floats, ints, make_model, node
from onnx import TensorProto, helper

COUNT = 40_000
# Five standard deviations of a mean, or of a correlation, of so many draws.
NOISE = 5 / math.sqrt(COUNT)


def draw(graft, nodes, inputs=None, weights=None, seed=1, shapes=None):
    inputs = inputs or {}
    path = graft.save(make_model(nodes, inputs, weights, shapes))
    return graft.run(path, inputs, *(() if seed is None else ("--seed", seed)))


def assert_uniform(x):
    x = x.ravel().astype(np.float64)
    assert abs(np.sort(x) - np.linspace(0, 1, x.size)).max() < NOISE / 2
    for lag in (1, 2, 256):
        assert abs(np.corrcoef(x[lag:], x[:-lag])[0, 1]) < NOISE


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_uniform(graft, dtype):
    inputs = {"x": np.zeros((4, COUNT // 4), dtype)}
    y = draw(graft, [node("RandomUniformLike", "x")], inputs, shapes={"x": "ab"})["y"]
    assert (y.dtype, y.shape) == (dtype, inputs["x"].shape)
    assert y.min() >= 0
    assert y.max() < 1
    assert_uniform(y)


def test_uniform_between_limits(graft):
    op = node("RandomUniform", "", shape=[COUNT], low=-3.0, high=5.0)
    assert_uniform((draw(graft, [op])["y"] + 3) / 8)


@pytest.mark.parametrize(
    "op",
    [
        node("RandomNormal", "", shape=[COUNT], mean=2.0, scale=3.0),
        node("RandomNormalLike", "x", mean=2.0, scale=3.0, dtype=TensorProto.DOUBLE),
    ],
    ids=lambda op: op.op_type,
)
def test_normal(graft, op):
    y = draw(graft, [op], {"x": np.zeros(COUNT, np.int8)})["y"]
    assert_uniform((1 + np.vectorize(math.erf)((y - 2) / 3 / math.sqrt(2))) / 2)


def test_bernoulli(graft):
    chances = np.float32([0, 0.1, 0.7, 1])
    op = node("Bernoulli", "x", dtype=TensorProto.BOOL)
    y = draw(graft, [op], {"x": np.tile(chances, (COUNT, 1))})["y"]
    assert (abs(y.mean(0) - chances) <= NOISE * np.sqrt(chances * (1 - chances))).all()


@pytest.mark.parametrize("shapes", [None, {"x": ["batch", "classes"]}])
def test_multinomial(graft, shapes):
    logits = floats(2, 7)
    logits[0, [0, 3]] = logits[1, -1] = -np.inf
    op = node("Multinomial", "x", sample_size=COUNT)
    y = draw(graft, [op], {"x": logits + 500}, shapes=shapes)["y"]
    assert y.dtype == np.int32
    shares = np.stack([np.bincount(row, minlength=7) for row in y]) / COUNT
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert (abs(shares - chances) <= NOISE * np.sqrt(chances)).all()


@pytest.mark.parametrize("training", [False, True])
def test_dropout(graft, training):
    inputs = {"x": floats(COUNT), "ratio": np.float32(0.75), "on": np.array(training)}
    inputs["ratio"] = np.asarray(inputs["ratio"])
    outputs = draw(graft, [node("Dropout", "x,ratio,on", "y,kept")], inputs)
    share = 0.25 if training else 1
    assert abs(outputs["kept"].mean() - share) <= NOISE * (1 - share)
    np.testing.assert_array_equal(outputs["y"], inputs["x"] * outputs["kept"] / share)


def noise(output="y", **attributes):
    return node("RandomUniform", "", output, shape=[1, COUNT], **attributes)


def assert_independent(rows):
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < NOISE


def test_equal_nodes_draw_apart(graft):
    nodes = [noise("a"), noise("b"), noise("c", seed=1.0), noise("d", seed=1.0)]
    assert_independent(draw(graft, [*nodes, node("Concat", "a,b,c,d", axis=0)])["y"])


def test_iterations_draw_apart(graft):
    scalar = helper.make_tensor_value_info
    body = helper.make_graph(
        [noise("row"), node("Identity", "on", "more")],
        "body",
        [scalar("i", TensorProto.INT64, []), scalar("on", TensorProto.BOOL, [])],
        [helper.make_empty_tensor_value_info(name) for name in ("more", "row")],
    )
    y = draw(graft, [node("Loop", "n,", body=body)], weights={"n": ints(3)[0]})["y"]
    assert_independent(y[:, 0])


def test_only_a_seed_repeats(graft):
    def twice(op, first, second):
        return [draw(graft, [op], seed=seed)["y"][0] for seed in (first, second)]

    np.testing.assert_array_equal(*twice(noise(), 7, 7))
    np.testing.assert_array_equal(*twice(noise(seed=3.0), None, None))
    assert_independent(twice(noise(), 7, 8))
    assert not np.array_equal(*twice(noise(), None, None))


def test_decoder_that_draws_is_refused(graft):
    model = onnx.load(TINY_LLAMA)
    last = next(op for op in model.graph.node if "logits" in op.output)
    last.output[0] = "plain"
    model.graph.node.extend(
        [
            node("RandomNormalLike", "plain", "noise"),
            node("Add", "plain,noise", "logits"),
        ]
    )
    message = graft.error("generate", graft.save(model), "--tokens", "5,17")
    assert "draws random numbers" in message
