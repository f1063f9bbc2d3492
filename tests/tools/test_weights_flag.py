"""`--weights`, which quantises a float model."""

import numpy as np
import pytest
from driver import TINY_LLAMA, floats, make_model, node

DEPTH, COLUMNS = 200, 24


def as_multiplied(graft, weights, format):
    inputs = {"x": np.eye(DEPTH, dtype=np.float32)}
    path = graft.save(make_model([node("MatMul", "x,w")], inputs, {"w": weights}))
    return graft.run(path, inputs, "--weights", format)["y"]


def test_bytes_are_the_nearest_to_each_weight(graft):
    weights = floats(DEPTH, COLUMNS) * np.logspace(-3, 3, COLUMNS, dtype=np.float32)
    largest = np.abs(weights).max(0)
    error = np.abs(as_multiplied(graft, weights, "int8") - weights)
    assert (error <= largest / 127 * 0.501).all()
    error = np.abs(as_multiplied(graft, weights, "fp8") - weights)
    assert (error <= np.maximum(np.abs(weights) / 16, largest / 448 / 1024)).all()


@pytest.mark.parametrize(("format", "group"), [("int4", 128), ("int4:32", 32)])
def test_int4_does_better_than_steps_from_least_to_greatest(graft, format, group):
    weights = floats(DEPTH, COLUMNS)
    weights[:, 0], weights[:, 1] = 0, 0.75
    rounded = as_multiplied(graft, weights, format)
    assert (rounded[:, :2] == weights[:, :2]).all()
    for first in range(0, DEPTH - group, group):
        x, y = (each[first : first + group, 2:] for each in (weights, rounded))
        step = np.ptp(x, 0) / 15
        plain = np.round((x - x.min(0)) / step) * step + x.min(0)
        assert np.linalg.norm(y - x) < np.linalg.norm(plain - x)
        assert all(len(np.unique(column.round(4))) <= 16 for column in y.T)


@pytest.mark.parametrize("format", ["int4", "int8", "fp8"])
def test_a_weight_that_is_not_finite_shows(graft, format):
    weights = floats(DEPTH, COLUMNS)
    weights[5, 3] = np.inf
    lost = np.isnan(as_multiplied(graft, weights, format)).any(0)
    assert np.flatnonzero(lost).tolist() == [3]


@pytest.mark.parametrize("format", ["int8", "int4:16384", "int4:4128"])
def test_a_long_row_of_one_sign_loses_no_digits(graft, format):
    """A kernel may sum the codes' offset apart, which then cancels."""
    inputs = {"x": np.abs(floats(1, 16384))}
    model = make_model([node("MatMul", "x,w")], inputs, {"w": floats(16384, 32)})
    flags = ["--inputs", "in", "--weights", format, "--device", "cpu"]
    graft.run_arguments(path := graft.save(model), inputs)
    (product,) = graft.json("verify", path, *flags)["fusions"]
    assert product["arms"][1]["relative_error"] < product["tolerance"]


def test_a_saved_graph_is_quantised_once_and_never_in_place(graft):
    tokens = ["--tokens", "5,17,42", "--max-new", "8"]
    wanted = graft("generate", TINY_LLAMA, *tokens, "--weights", "int4").stdout
    graft("opt", TINY_LLAMA, "-o", "floats.gir")
    assert "floats.gir" in graft.error(
        "opt", "floats.gir", "--weights", "int4", "-o", "floats.gir"
    )
    graft("opt", "floats.gir", "--weights", "int4", "-o", "small.gir")
    assert graft("generate", "small.gir", *tokens).stdout == wanted
    assert "already" in graft.error(
        "generate", "small.gir", *tokens, "--weights", "int8"
    )
    assert "--weights" in graft.error(
        "opt", TINY_LLAMA, "--weights", "int8", "-o", "m.onnx"
    )


@pytest.mark.parametrize(
    "flags", [(), ("--dtype", "bf16"), ("--dtype", "f16")], ids=str
)
def test_each_product_is_verified(graft, flags):
    report = graft.json(
        "verify", TINY_LLAMA, "--weights", "int8", "--device", "cpu", *flags
    )
    products = [x for x in report["fusions"] if x["kind"] == "packed_product"]
    assert report["passed"]
    assert len(products) == 2 * 15
    assert all("int8" in x["description"] for x in products)


@pytest.mark.parametrize("sm", [75, 80])
def test_a_gpu_has_kernels_from_sm_80_on(graft, sm):
    report = graft.json(
        "explain", TINY_LLAMA, "--weights", "int4", "--target", f"cuda:sm_{sm}"
    )
    packed = [x for x in report["fusions"] if x["kind"] == "packed_product"]
    if sm == 75:
        assert {x["code"] for x in packed} == {"no_kernel"}
        return
    assert {(x["phase"], x["arm"]) for x in packed} == {("prompt", 1)}
    projections = [x for x in report["fusions"] if x["kind"] == "projection"]
    assert [(x["phase"], x["arm"]) for x in projections] == [("decode", 1)] * 9
