"""--dtype f16 gives the model's answer, or fails and names bf16."""

import numpy as np
import pytest
from driver import floats, make_model, node

# 16 * 50 * 100 is above the largest f16.
X = np.full((2, 16), 50, np.float32)
WEIGHTS = {
    "up": np.full((16, 16), 100, np.float32),
    "down": np.eye(16, dtype=np.float32) / 1000,
    "small": np.float32(1e-5),
    "large": np.float32(1e4),
}
UP = node("MatMul", "x,up", "h")


def assert_names_bf16(graft, path, inputs, *flags):
    message = graft.error(*graft.run_arguments(path, inputs), *flags)
    assert "overflows f16" in message and "bf16" in message
    assert not (graft.folder / "out").exists()
    return message


@pytest.mark.parametrize(
    "nodes",
    [
        [UP, node("MatMul", "h,down")],
        [UP, node("Mul", "h,small", "s"), node("Sigmoid", "s")],
        [UP, node("ArgMax", "h", axis=1)],
        [UP, node("Div", "large,h")],
        [
            node("Mul", "x,large", "h"),
            node("MatMul", "h,down", "s"),
            node("IsNaN", "s"),
        ],
    ],
    ids=["product", "sigmoid", "argmax", "quotient", "cast"],
)
def test_overflow_is_an_error_whatever_becomes_of_it(graft, nodes):
    path = graft.save(make_model(nodes, {"x": X}, WEIGHTS))
    assert_names_bf16(graft, path, {"x": X}, "--dtype", "f16")
    graft("opt", path, "--dtype", "f16", "-o", "m.gir")
    assert_names_bf16(graft, "m.gir", {"x": X})
    for inputs, flags in [
        ({"x": X}, [path, "--dtype", "bf16"]),
        ({"x": X / 100}, ["m.gir"]),
    ]:
        got = graft.run(flags[0], inputs, *flags[1:])["y"]
        np.testing.assert_allclose(
            got * 1.0, graft.run(path, inputs)["y"] * 1.0, rtol=2e-2
        )


@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_infinities_of_the_models_own_pass(graft, special):
    nodes = [UP, node("Log", "h", "logs"), node("MatMul", "logs,up")]
    x = np.stack([X[0] * special, X[0] * 0, X[0] / 100])
    path = graft.save(make_model(nodes, {"x": x}, WEIGHTS))
    got = graft.run(path, {"x": x}, "--dtype", "f16")["y"]
    np.testing.assert_allclose(
        got[:, 0], [special, -np.inf, 1600 * np.log(800)], rtol=2e-3
    )
    (graft.folder / "out").unlink()
    x[2] = X[0]
    assert "%h = matmul" in assert_names_bf16(graft, path, {"x": x}, "--dtype", "f16")


@pytest.mark.parametrize("weight", [1e6, 1e-9, -np.inf])
def test_weights_that_do_not_fit_stay_wide(graft, weight):
    weights = {"w": np.full((16, 16), weight, np.float32)}
    path = graft.save(make_model([node("MatMul", "x,w")], {"x": X}, weights))
    got = graft.run(path, {"x": X}, "--dtype", "f16")["y"]
    np.testing.assert_allclose(got, 800 * weight, rtol=1e-5)


def test_both_arms_of_attention_are_watched(graft):
    nodes = [
        node("MatMul", "q,k", "s"),
        node("Softmax", "s", "p"),
        node("MatMul", "p,v"),
    ]
    inputs = {"q": floats(3, 8), "k": floats(8, 5), "v": floats(5, 4)}
    path = graft.save(make_model(nodes, inputs))
    decomposed, fused = (
        ["--dtype", "f16", "--arm", x] for x in ("decomposed", "fused")
    )
    for flags in (decomposed, fused):
        assert_names_bf16(graft, path, inputs | {"v": inputs["v"] * 1e6}, *flags)
    inputs |= {"q": inputs["q"] * 1000, "k": inputs["k"] * 1000}
    assert_names_bf16(graft, path, inputs, *decomposed)
    # A fused kernel keeps its scores in f32.
    assert graft.json(*graft.run_arguments(path, inputs), *fused)["fused_sites"] == 1
    got = graft.outputs()
    assert list(got) == ["y"]
    np.testing.assert_allclose(got["y"], graft.run(path, inputs)["y"], atol=4e-3)


def test_cache_that_does_not_fit_is_refused(graft):
    inputs = {"past_key_values.0.key": X * 1e4, "x": X}
    nodes = [node("Concat", ",".join(inputs), "present.0.key", axis=0)]
    assert_names_bf16(
        graft, graft.save(make_model(nodes, inputs)), inputs, "--dtype", "f16"
    )


def test_empty_product_does_not_overflow(graft):
    inputs = {"x": X, "w": floats(16, 0)}
    path = graft.save(make_model([node("MatMul", "x,w")], inputs))
    assert graft.run(path, inputs, "--dtype", "f16")["y"].shape == (2, 0)
