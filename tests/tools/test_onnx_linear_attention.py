"""ONNX Runtime's recurrent layers. ONNX's own have their node tests."""

import numpy as np
import pytest
from against_runtime import check, runtime
from driver import contrib, floats, make_model, node

BATCH, WIDTH, VALUES = 2, 8, 12


def symbolic(inputs, axis=1):
    """With symbols for the batch and the tokens."""
    shapes = {name: ["b", *x.shape[1:]] for name, x in inputs.items()}
    for name in shapes.keys() - {"past"}:
        shapes[name][axis] = "n"
    return shapes


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize(
    ("rule", "queries", "keys", "heads", "decays"),
    [
        ("linear", 4, 2, 2, 0),
        ("gated", 2, 2, 2, WIDTH),
        ("delta", 2, 2, 4, 0),
        ("gated_delta", 2, 2, 6, 1),
        ("gated_delta", 3, 3, 3, WIDTH),
    ],
)
def test_linear_attention(graft, tokens, rule, queries, keys, heads, decays):
    inputs = {
        "q": floats(BATCH, tokens, queries * WIDTH)[::-1].copy(),
        "k": floats(BATCH, tokens, keys * WIDTH) / 4,
        "v": floats(BATCH, tokens, heads * VALUES),
        "past": floats(BATCH, heads, WIDTH, VALUES),
        "g": -np.abs(floats(BATCH, tokens, heads * decays)),
        "beta": np.abs(np.sin(floats(BATCH, tokens, heads * ("delta" in rule)))),
    }
    names = ",".join(name if x.size else "" for name, x in inputs.items())
    inputs = {name: x for name, x in inputs.items() if x.size}
    settings = {"q_num_heads": queries, "kv_num_heads": heads, "update_rule": rule}
    op = contrib("LinearAttention", names, "y,present", **settings)
    check(graft, op, inputs, shapes=symbolic(inputs))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("gate", "decays"), [("none", ()), ("softplus", ()), ("kda", (WIDTH,))]
)
def test_gated_delta_net(graft, flat, gate, decays):
    lead = (BATCH * 5,) if flat else (BATCH, 5)
    inputs = {
        "q": floats(*lead, 2, WIDTH)[::-1].copy(),
        "k": floats(*lead, 2, WIDTH),
        "v": floats(*lead, 4, VALUES),
        "g": -np.abs(floats(*lead, 4, *decays)),
        "beta": floats(*lead, 4),
        "past": floats(BATCH, 4, VALUES, WIDTH),
    }
    # A short key shows the norm's epsilon.
    inputs["k"][1] *= 1e-4
    gates = {} if gate == "none" else {"a": floats(4), "dt": floats(2, 4, *decays)[1]}
    op = contrib(
        "GatedDeltaNet",
        ",".join(["q,k,v,,g,beta,past", *gates]),
        "y,present",
        qk_l2_norm=1,
        gate_activation=gate,
        beta_activation="sigmoid",
    )
    check(graft, op, inputs, gates, None if flat else symbolic(inputs))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    "settings",
    [{}, {"activation": "silu", "dilation": 2}, {"channels_last": 1}],
    ids=str,
)
def test_causal_convolution(graft, tokens, settings):
    kept = 3 * settings.get("dilation", 1)
    inputs = {"x": floats(BATCH, 6, tokens), "past": floats(BATCH, 6, kept)}
    time = 2 - settings.get("channels_last", 0)
    inputs = {name: np.moveaxis(x, 2, time).copy() for name, x in inputs.items()}
    op = contrib("CausalConvWithState", "x,w,bias,past", "y,present", **settings)
    check(
        graft,
        op,
        inputs,
        {"w": floats(6, 1, 4), "bias": floats(6)},
        symbolic(inputs, time),
    )


@pytest.mark.parametrize("settings", [{}, {"activation": "sigmoid", "epsilon": 0.1}])
def test_gated_norm(graft, settings):
    inputs = {"x": floats(BATCH, 3, 24) / 300, "z": floats(2, BATCH, 3, 24)[1]}
    op = contrib("GatedRMSNorm", "x,gain,z", **settings)
    check(graft, op, inputs, {"gain": floats(8)}, symbolic(inputs))


def test_gates(graft):
    inputs = {"a": floats(BATCH, 3, 4) * 30, "b": floats(2, BATCH, 3, 4)[1]}
    op = contrib("LinearAttentionGate", "a,bias,scale,b", "decay,beta")
    weights = {"bias": floats(4), "scale": -np.exp(floats(2, 4)[1])}
    check(graft, op, inputs, weights, symbolic(inputs))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"update_rule": "gated"}, "update_rule gated needs a decay"),
        ({"q_num_heads": 0}, "0 is no number of heads"),
        ({"kv_num_heads": 3}, "heads do not share out 3"),
        ({"state_window": 2}, "state_window"),
    ],
)
def test_what_is_refused(graft, settings, message):
    usual = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"}
    op = contrib("LinearAttention", "x,x,x", **usual | settings)
    inputs = {"x": floats(1, 3, 12)}
    path = graft.save(make_model([op], inputs))
    assert message in graft.error(*graft.run_arguments(path, inputs))


@pytest.mark.parametrize(
    ("conv", "state"), [(".0.conv", ".0.sums"), ("_conv.0", "_sums.0")]
)
def test_a_recurrent_decoder_generates(graft, conv, state):
    recurrence = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"}
    nodes = [
        node("Gather", "table,input_ids", "x"),
        node("Transpose", "x", "t", perm=[0, 2, 1]),
        contrib("CausalConvWithState", f"t,w,,past{conv}", f"c,present{conv}"),
        node("Transpose", "c", "h", perm=[0, 2, 1]),
        contrib(
            "LinearAttention", f"h,x,h,past{state}", f"o,present{state}", **recurrence
        ),
        node("MatMul", "o,head", "logits"),
    ]
    inputs = {
        "input_ids": np.array([[3, 9, 4]]),
        f"past{conv}": np.zeros((1, 16, 3), np.float32),
        f"past{state}": np.zeros((1, 2, 8, 8), np.float32),
    }
    weights = {"table": floats(40, 16), "w": floats(16, 1, 4), "head": floats(16, 40)}
    shapes = {name: ["b", *x.shape[1:]] for name, x in inputs.items()}
    model = make_model(nodes, inputs, weights, shapes | {"input_ids": ["b", "n"]})
    for name in (conv, state):
        model.graph.output.add().name = f"present{name}"
    session, wanted = runtime(model), []
    for _ in range(6):
        logits, *states = session.run(None, inputs)
        wanted.append(int(logits[0, -1].argmax()))
        inputs = dict(zip(inputs, [np.array([wanted[-1:]]), *states], strict=True))
    made = graft.json(
        "generate", graft.save(model), "--tokens", "3,9,4", "--max-new", 6
    )
    assert made["tokens"] == wanted
