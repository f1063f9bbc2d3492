"""LSTM, GRU and RNN against ONNX Runtime."""

import numpy as np
import pytest
from against_runtime import check, runtime
from driver import floats, make_model, node

TIME, BATCH, INPUT, HIDDEN = 5, 3, 4, 6
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
BOTH = {"direction": "bidirectional"}


def case(op, names="x,w,r,b,lengths,h,c,p", **attributes):
    """The node, its inputs and its weights."""
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[op] * HIDDEN
    names = names.split(",")[: 8 if op == "LSTM" else 6]
    inputs = dict(zip("hc", floats(2, ways, BATCH, HIDDEN), strict=True))
    inputs |= {"x": floats(TIME, BATCH, INPUT), "lengths": np.int32([3, 5, 0])}
    weights = {"w": floats(ways, rows, INPUT), "r": floats(ways, rows, HIDDEN) / 3}
    weights |= {"b": floats(ways, 2 * rows), "p": floats(ways, 3 * HIDDEN)}
    outputs = "y,last,cell" if op == "LSTM" else "y,last"
    return (
        node(op, ",".join(names), outputs, hidden_size=HIDDEN, **attributes),
        {name: x for name, x in inputs.items() if name in names},
        weights,
    )


SYMBOLIC = {"x": ["time", "batch", INPUT], "lengths": ["sequences"]}


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize(
    "options",
    [{"names": "x,w,r"}, {}, {"direction": "reverse"}, BOTH | {"clip": 0.7}],
    ids=["bare", "forward", "reverse", "both, clipped"],
)
def test_directions(graft, op, options):
    check(graft, *case(op, **options), SYMBOLIC)


@pytest.mark.parametrize(
    "op, attributes",
    [
        ("GRU", BOTH | {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            BOTH
            | {
                "activations": [
                    "HardSigmoid",
                    "Softsign",
                    "LeakyRelu",
                    "Sigmoid",
                    "ScaledTanh",
                    "Elu",
                ],
                "activation_alpha": [0.3, 0.2, 0.9, 1.2],
                "activation_beta": [0.4, 0.7],
            },
        ),
        (
            "GRU",
            {
                "activations": ["Sigmoid", "Affine"],
                "activation_alpha": [0.3],
                "activation_beta": [0.1],
            },
        ),
        ("RNN", BOTH | {"activations": ["Relu", "Tanh"]}),
    ],
)
def test_variants(graft, op, attributes):
    check(graft, *case(op, **attributes))


@pytest.mark.parametrize("name", GATES)
def test_batch_first(graft, name):
    """ONNX Runtime takes only the other layout."""
    op, inputs, weights = case(name, **BOTH)
    y, *states = runtime(make_model([op], inputs, weights)).run(None, inputs)
    inputs = {k: x.swapaxes(0, 1) if x.ndim == 3 else x for k, x in inputs.items()}
    expected = [y.transpose(2, 0, 1, 3), *(x.swapaxes(0, 1) for x in states)]
    check(graft, case(name, layout=1, **BOTH)[0], inputs, weights, expected=expected)


@pytest.mark.parametrize("length", [-1, TIME + 1])
def test_length_outside_the_sequence_is_refused(graft, length):
    op, inputs, weights = case("GRU")
    inputs["lengths"][1] = length
    path = graft.save(make_model([op], inputs, weights))
    assert f"index {length} is outside" in graft.error(
        *graft.run_arguments(path, inputs)
    )
