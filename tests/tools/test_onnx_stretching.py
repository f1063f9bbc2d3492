"""An axis that is 1 at run time stretches, whatever the model calls it."""

import numpy as np
import pytest
from driver import assert_matches_reference, floats, ints, make_model, node
from onnx import TensorProto, helper

ATTENTION = [
    node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
    node("MatMul", "q,kt", "scores"),
    node("Add", "scores,mask", "masked"),
    node("Softmax", "masked", "p"),
    node("MatMul", "p,v"),
]
SHARED_NAMES = {
    "mask": ["b", 1, "n", "m"],
    "q": ["b", 2, "n", 8],
    "k": ["b", 2, "m", 8],
    "v": ["b", 2, "m", 8],
}
NO_NAMES = {
    name: [None if isinstance(x, str) else x for x in shape]
    for name, shape in SHARED_NAMES.items()
}


def attention_inputs(mask=(3, 1, 5, 7), q=(3, 2, 5, 8), kv=(3, 2, 7, 8)):
    return {"mask": floats(*mask), "q": floats(*q), "k": floats(*kv), "v": -floats(*kv)}


@pytest.mark.parametrize("shapes", [SHARED_NAMES, NO_NAMES], ids=["named", "unnamed"])
@pytest.mark.parametrize(
    "changed",
    [
        {"mask": (3, 1, 1, 7)},
        {"mask": (3, 1, 5, 1)},
        {"mask": (1, 1, 1, 7)},
        {"q": (1, 2, 5, 8)},
        {"kv": (1, 2, 7, 8), "mask": (1, 1, 5, 7)},
    ],
    ids=str,
)
def test_attention_stretches_and_stays_fused(graft, shapes, changed):
    inputs = attention_inputs(**changed)
    model = make_model(ATTENTION, inputs, shapes=shapes)
    report = graft.json(*graft.run_arguments(graft.save(model), inputs))
    assert report["fused_sites"] == 1
    assert_matches_reference(graft.outputs(), model, inputs)


def test_verify_explain_and_a_saved_graph(graft):
    inputs = attention_inputs(mask=(3, 1, 1, 7))
    model = make_model(ATTENTION, inputs, shapes=SHARED_NAMES)
    path = graft.save(model)
    graft.run_arguments(path, inputs)
    report = graft.json("verify", path, "--inputs", "in", "--device", "cpu")
    assert report["passed"] and len(report["sites"][0]["arms"]) == 2
    assert graft.json("explain", path, "--inputs", "in")["sites"][0]["fused"]
    graft("opt", path, "-o", "saved.gir")
    assert "load the ONNX file" in graft.error(
        *graft.run_arguments("saved.gir", inputs)
    )


def test_each_output_has_its_own_shape(graft):
    inputs = {"a": floats(1, 3), "b": floats(4, 3)}
    nodes = [
        node("Shape", "a", "shape"),
        node("ReduceSum", "a", "total"),
        node("Neg", "a", "negated"),
        node("Add", "a,b"),
    ]
    model = make_model(nodes, inputs, shapes={"a": ["n", 3], "b": ["n", 3]})
    for name in ("shape", "total", "negated"):
        model.graph.output.append(helper.make_empty_tensor_value_info(name))
    graft.check(model, inputs)


def test_axes_of_one_name_may_differ(graft):
    inputs = {"a": floats(2, 3), "b": floats(5, 3)}
    shapes = {"a": ["n", 3], "b": ["n", 3]}
    graft.check(make_model([node("Concat", "a,b", axis=0)], inputs, {}, shapes), inputs)


@pytest.mark.parametrize(("start", "step"), [(1, 1), (0, 2)])
def test_a_size_that_works_out_as_one_stretches(graft, start, step):
    inputs = {"a": floats(2), "b": floats(7)}
    nodes = [
        node("Slice", "a,start,end,axis,step", "x"),
        node("Slice", "b,start,end,axis,step", "z"),
        node("Mul", "x,z"),
    ]
    constants = dict(start=ints(start), end=ints(2**62), axis=ints(0), step=ints(step))
    graft.check(make_model(nodes, inputs, constants, {"a": ["n"], "b": ["m"]}), inputs)


@pytest.mark.parametrize("one", ["a", "b"])
@pytest.mark.parametrize("op", ["Loop", "If"])
def test_an_axis_stretches_within_control_flow(graft, op, one):
    def region(nodes, *inputs):
        outputs = [helper.make_empty_tensor_value_info(x.output[0]) for x in nodes]
        declared = [helper.make_tensor_value_info(*x) for x in inputs]
        return helper.make_graph(nodes, "region", declared, outputs)

    inputs = {"a": floats(4, 3), "b": -floats(4, 3), one: floats(1, 3)}
    if op == "Loop":
        body = region(
            [node("Identity", "on", "next"), node("Add", "sum,b", "more")],
            ("i", TensorProto.INT64, []),
            ("on", TensorProto.BOOL, []),
            ("sum", TensorProto.FLOAT, None),
        )
        control = node("Loop", "steer,,a", body=body)
        inputs["steer"], times = np.array(3), 3
    else:
        then, other = (region([node(name, "a,b", name)]) for name in ("Add", "Mul"))
        control = node("If", "steer", then_branch=then, else_branch=other)
        inputs["steer"], times = np.array(True), 1
    model = make_model([control], inputs, {}, {"a": ["n", 3], "b": ["m", 3]})
    np.testing.assert_allclose(
        graft.run(graft.save(model), inputs)["y"],
        inputs["a"] + times * inputs["b"],
        atol=1e-5,
    )


def test_only_a_broadcast_stretches(graft):
    inputs = {"a": floats(4, 3), "b": floats(1, 3)}
    shapes = {"a": ["n", 3], "b": ["m", 3]}
    path = graft.save(make_model([node("Concat", "a,b", axis=1)], inputs, {}, shapes))
    error = graft.error(*graft.run_arguments(path, inputs))
    assert error.endswith("has shape [1,3], but the model takes [n,3], here [4,3]\n")


def test_a_converted_model_stretches(graft):
    inputs = {"x": floats(3, 16), "gain": floats(1, 16)}
    nodes = [node("MatMul", "x,w", "product"), node("Mul", "product,gain")]
    shapes = {"x": ["n", 16], "gain": ["n", 16]}
    path = graft.save(make_model(nodes, inputs, {"w": floats(16, 16)}, shapes))
    repeated = inputs | {"gain": inputs["gain"].repeat(3, 0)}
    expected = graft.run(path, repeated, "--dtype", "bf16")["y"]
    assert not np.allclose(expected, graft.run(path, inputs)["y"])
    np.testing.assert_array_equal(
        graft.run(path, inputs, "--dtype", "bf16")["y"], expected
    )
