"""The com.microsoft ops, against ONNX Runtime on the CPU."""

import re

import numpy as np
import pytest
from against_runtime import runtime
from driver import ROOT, floats, ints, make_model, node, supported_ops
from onnx import TensorProto, helper

BATCH, HEADS, SHARED, SIZE = 2, 4, 2, 16
WIDTH = HEADS * SIZE
ANGLES = floats(40, SIZE // 2)
ROTARY = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
NORM = {"gamma": floats(WIDTH), "beta": floats(2, WIDTH)[1]}


def int32(*values):
    return np.array(values, np.int32)


def fused(op, inputs, outputs="y", **attributes):
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    return node(op, inputs, outputs, domain=domain, **attributes)


def named(names, *shape):
    """Different random tensors of one shape."""
    return dict(zip(names.split(), floats(len(names.split()), *shape), strict=True))


def one_node_model(op, values, symbolic=False):
    """Tables are weights. With `symbolic`, the batch has a name."""
    values = {name: values[name] for name in op.input if name}
    weights = {k: v for k, v in values.items() if k in ("cos", "sin", "total")}
    inputs = {k: v for k, v in values.items() if k not in weights}
    shapes = {
        name: ["batch", *x.shape[1:]]
        for name, x in inputs.items()
        if symbolic and x.shape[0] == BATCH and name != "past"
    }
    model = make_model([op], inputs, weights, shapes)
    for output in model.graph.output:
        if output.name == "qk":
            output.type.tensor_type.elem_type = TensorProto.FLOAT
    return model, inputs


def check(graft, op, values, specified=None):
    """`specified` cuts an output to the part that ONNX Runtime defines."""
    model, inputs = one_node_model(op, values, symbolic="ends" not in op.input)
    names = [output.name for output in model.graph.output]
    expected = runtime(model).run(names, inputs)
    attends = "Attention" in op.op_type
    for arm in ("decomposed", "fused") if attends else ("auto",):
        report = graft.json(
            *graft.run_arguments(graft.save(model), inputs), "--arm", arm
        )
        assert report["fused_sites"] == (arm == "fused")
        outputs = graft.outputs()
        for name, want in zip(names, expected, strict=True):
            got = outputs[name]
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if specified:
                got, want = specified(name, got), specified(name, want)
            np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, err_msg=name)


def cases(*ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.op_type)


TOKENS = NORM | named("x skip", BATCH, 3, WIDTH)
TOKENS |= ROTARY | named("words places segments", 9, WIDTH)
TOKENS |= {
    "bias": floats(3, WIDTH)[2],
    "row": floats(1, 3, WIDTH),
    "heads": floats(BATCH, HEADS, 3, SIZE),
    "wide": floats(BATCH, HEADS, 3, 2 * SIZE),
    "turned": floats(3, BATCH, HEADS, SIZE),
    "first": ints(7),
    "streams": np.arange(3 * BATCH * 3).reshape(3, BATCH, 3) * 7 % 40,
    "positions": ints([4, 5, 6], [9, 0, 2]),
    "ids": int32([1, 8, 3], [0, 0, 5]),
    "kinds": int32([0, 1, 1], [1, 0, 0]),
    "mask": int32([1, 1, 0], [1, 1, 1]),
    "order": int32([2, 0, 7]),
}
EMBEDDING = "ids,kinds,words,places,segments,gamma,beta"


@cases(
    fused("Gelu", "x"),
    fused("BiasGelu", "x,bias"),
    fused("FastGelu", "x"),
    fused("FastGelu", "x,bias"),
    fused("QuickGelu", "x"),
    fused("QuickGelu", "x", alpha=1.0),
    fused("FusedMatMul", "x,skip", transB=1, alpha=0.25),
    fused("FusedMatMul", "turned,heads", transBatchA=1, transA=1),
    fused("SimplifiedLayerNormalization", "x,gamma", axis=-1, epsilon=0.1),
    fused("SkipLayerNormalization", "x,skip,gamma"),
    fused("SkipLayerNormalization", "x,row,gamma,beta,bias", "y,,,sum", epsilon=0.1),
    fused("SkipSimplifiedLayerNormalization", "x,skip,gamma", "y,,,sum"),
    fused("SkipSimplifiedLayerNormalization", "x,skip,gamma,bias", epsilon=0.1),
    fused("EmbedLayerNormalization", EMBEDDING + ",mask", "y,lengths,sum"),
    fused("EmbedLayerNormalization", "ids,,words,places,,gamma,beta,,order", "y,n"),
    fused("MRotaryEmbedding", "heads,streams,cos,sin", mrope_section=[2, 5, 1]),
    fused(
        "MRotaryEmbedding",
        "x,streams,cos,sin",
        mrope_section=[5, 2, 1],
        mrope_layout=1,
        num_heads=HEADS,
    ),
    fused("RotaryEmbedding", "x,positions,cos,sin"),
    fused("RotaryEmbedding", "x,first,cos,sin", interleaved=1),
    fused("RotaryEmbedding", "heads,first,cos,sin"),
    fused(
        "RotaryEmbedding", "x,positions,cos,sin", num_heads=2, rotary_embedding_dim=16
    ),
    fused(
        "RotaryEmbedding",
        "wide,positions,cos,sin",
        num_heads=4,
        rotary_embedding_dim=16,
        interleaved=1,
    ),
)
def test_op(graft, op):
    check(graft, op, TOKENS)


ATTENDED = named("q k v", BATCH, 3, WIDTH) | named("k5 v5", BATCH, 5, WIDTH)
ATTENDED |= named("past_k past_v", BATCH, HEADS, 2, SIZE)
ATTENDED |= {
    "past": floats(2, BATCH, HEADS, 2, SIZE),
    "narrow": floats(BATCH, 5, WIDTH // 2),
    "weights": floats(WIDTH, 3 * WIDTH) / 8,
    "bias": floats(3 * WIDTH),
    "scores": floats(1, HEADS, 3, 5),
    "mask": int32([0, 0, 1, 0, 1], [1, 1, 1, 1, 0]),
    "full": (floats(BATCH, 3, 5) > -0.8).astype(np.int32),
    "lengths": int32(2, 3),
    "ends": int32(3, 2, 1, 0),
}


def heads(op, inputs, outputs="y", **attributes):
    return fused(op, inputs, outputs, num_heads=HEADS, **attributes)


MHA = "MultiHeadAttention"


@cases(
    heads(MHA, "q,k,v", unidirectional=1),
    heads(MHA, "q,k5,narrow", scale=0.1),
    heads(MHA, "q,k5,v5,bias,lengths"),
    heads(MHA, "q,k5,v5,,mask,scores", mask_filter_value=-2.0),
    heads(MHA, "q,k5,v5,,full", mask_filter_value=-3.0),
    heads(MHA, "q,past_k,past_v,bias"),
    heads(MHA, "q,k,v,bias,,scores,past_k,past_v", "y,key,value,qk"),
    heads(MHA, "q,k,v,,mask,,past_k,past_v", "y,key,value", unidirectional=1),
    heads("Attention", "q,weights,bias"),
    heads("Attention", "q,weights,bias,lengths", qkv_hidden_sizes=[48, 48, 96]),
    heads("Attention", "q,weights,bias,ends", scale=0.5),
    heads("Attention", "q,weights,bias,mask,past", "y,present", unidirectional=1),
)
def test_multi_head_attention(graft, op):
    check(graft, op, ATTENDED)


def test_packed_multi_head_attention(graft):
    """ONNX Runtime's CPU kernel takes these only apart."""
    parts = [ATTENDED[name].reshape(BATCH, 3, HEADS, SIZE) for name in "qkv"]
    values = ATTENDED | {"qkv": np.stack(parts, 3), "kv": np.stack(parts[1:], 3)}
    model, inputs = one_node_model(heads(MHA, "q,k,v"), values)
    (want,) = runtime(model).run(None, inputs)
    for names in ("qkv", "q,kv"):
        model, inputs = one_node_model(heads(MHA, names), values)
        got = graft.run(graft.save(model), inputs)["y"]
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)


def grouped(inputs="q,k,v", extra="", outputs="y,key,value", **attributes):
    names = f"{inputs},past_k,past_v,last,total,{extra}".rstrip(",")
    return heads(
        "GroupQueryAttention", names, outputs, kv_num_heads=SHARED, **attributes
    )


# The size of the past, the new tokens, and each sequence's length after them.
STEPS = {
    "prompt": (0, 5, [5, 5]),
    "padded prompt": (0, 5, [3, 5]),
    "token": (6, 1, [7, 7]),
    "ragged token": (6, 1, [7, 4]),
    "later prompt": (6, 3, [9]),
    "prompt into a buffer": (12, 5, [5, 4]),
    "token into a buffer": (12, 1, [3, 8]),
}


@cases(
    grouped(),
    grouped("qkv,,", "cos,sin", do_rotary=1, local_window_size=3),
    grouped(extra="cos,sin,positions", do_rotary=1, rotary_interleaved=1),
    grouped(extra=",,,bias", scale=0.7, softcap=1.5, smooth_softmax=1),
    grouped(extra=",,,,sinks"),
    grouped(causal=0),
)
@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(graft, op, step):
    past, new, lengths = STEPS[step]
    batch = len(lengths)
    values = ROTARY | named("k v", batch, new, SHARED * SIZE)
    values |= named("past_k past_v", batch, SHARED, past, SIZE)
    values |= {
        "q": floats(batch, new, WIDTH),
        "qkv": floats(batch, new, WIDTH + 2 * SHARED * SIZE),
        "last": int32(*lengths) - 1,
        "total": np.array(max(lengths), np.int32),
        "positions": np.arange(batch * new).reshape(batch, new) * 2 + 3,
        "bias": floats(batch, 1, new, max(lengths)),
        "sinks": floats(HEADS),
    }

    def specified(name, x):
        live = np.arange(x.shape[-2])[:, None] < ints(*lengths)[:, None, None]
        return np.where(live if name == "y" else live[:, None], x, 0)

    check(graft, op, values, specified)


def test_group_query_attention_norms_before_it_rotates(graft):
    """ONNX Runtime's CPU kernel has no gains, so its model applies them first."""
    values = ROTARY | named("past_k past_v", 1, SHARED, 2, SIZE) | named("gq gk", SIZE)
    values |= named("k v", 1, 3, SHARED * SIZE) | {"q": floats(1, 3, WIDTH)}
    values |= {"last": int32(4), "total": np.array(5, np.int32)}
    op = grouped(extra="cos,sin,,,,,,gq,gk", do_rotary=1, qk_norm_epsilon=0.25)
    model, inputs = one_node_model(op, values)
    got = graft.run(graft.save(model), inputs)["y"]
    for name in "qk":
        x = values[name].reshape(1, 3, -1, SIZE)
        x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 0.25) * values["g" + name]
        values[name] = x.reshape(1, 3, -1)
    model, inputs = one_node_model(grouped(extra="cos,sin", do_rotary=1), values)
    want = runtime(model).run(["y"], inputs)[0]
    np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)


def test_group_query_attention_in_padded_chunks(graft):
    values = named("past_k past_v", BATCH, SHARED, 12, SIZE) | ROTARY
    values |= named("k v", BATCH, 4, SHARED * SIZE) | {"q": floats(BATCH, 4, WIDTH)}
    values |= {"last": int32(6, 4), "counts": int32(4, 2)}
    values |= {"total": np.array(12, np.int32)}
    op = grouped(extra="cos,sin,,,,,,,,counts", outputs="y,key,value", do_rotary=1)
    check(graft, op, values, lambda name, x: x[:, :2] if name == "y" else x[:, :, :5])


@pytest.mark.parametrize(
    "op, message",
    [
        (grouped(sliding_window_cache=1), "needs a cache that can grow"),
        (grouped(extra=",,,,,sinks"), "a quantised cache is not supported"),
        (grouped(novelty=1), 'attribute "novelty" is not supported'),
        (grouped(do_rotary=1), "do_rotary needs cos_cache and sin_cache"),
        (grouped("q,k,q"), "the past has shape [1,2,6,16], not [1,2,6,32]"),
        (grouped(), "index 6 is outside an axis of 6 entries"),
        (
            heads("GroupQueryAttention", "q,k,v,,,below,total", kv_num_heads=SHARED),
            "-5 is outside",
        ),
        (heads(MHA, "q,q,q,,,,,,,,last"), "input 10 is not supported"),
    ],
)
def test_refused(graft, op, message):
    values = named("past_k past_v", 1, SHARED, 6, SIZE) | {"sinks": floats(1)}
    values |= named("k v", 1, 1, SHARED * SIZE) | {"q": floats(1, 1, WIDTH)}
    values |= {"last": int32(6), "below": int32(-6), "total": np.array(6, np.int32)}
    model, inputs = one_node_model(op, values)
    assert message in graft.error(*graft.run_arguments(graft.save(model), inputs))


def decoder(attention, room):
    """One layer in the form of ONNX Runtime's model builder."""
    nodes = [
        node("ReduceSum", "attention_mask,v1", "count"),
        node("Sub", "count,v1", "last64"),
        node("Cast", "last64", "last", to=TensorProto.INT32),
        node("Shape", "attention_mask", "shape"),
        node("Gather", "shape,one", "total64"),
        node("Cast", "total64", "total", to=TensorProto.INT32),
        node("Gather", "table,input_ids", "x"),
        *[node("MatMul", f"x,w{name}", name) for name in "qkv"],
        attention,
        fused("SkipSimplifiedLayerNormalization", "y,x,gamma", "normed"),
        node("MatMul", "normed,head", "logits"),
    ]
    width = WIDTH if attention.op_type == MHA else SHARED * SIZE
    cache = {f"past_key_values.0.{x}": ["batch", width // SIZE, room, SIZE] for x in KV}
    shapes = {"input_ids": ["batch", "new"], "attention_mask": ["batch", "all"]} | cache
    inputs = {name: ints(0) if name not in cache else floats(1) for name in shapes}
    weights = ROTARY | {name: x / 4 for name, x in named("wk wv", WIDTH, width).items()}
    weights |= {"table": floats(50, WIDTH), "head": floats(WIDTH, 50)}
    weights |= {"wq": floats(WIDTH, WIDTH) / 8, "gamma": NORM["gamma"]}
    model = make_model(
        nodes, inputs, weights | {"v1": ints(1), "one": np.array(1)}, shapes, 23
    )
    for name in KV:
        model.graph.output.add().name = f"present.0.{name}"
    return model, (1, width // SIZE, 0 if room == "past" else room, SIZE)


KV = ("key", "value")
PAST = "past_key_values.0.key,past_key_values.0.value"
PRESENT = "y,present.0.key,present.0.value"
GROUPED = heads(
    "GroupQueryAttention",
    f"q,k,v,{PAST},last,total,cos,sin",
    PRESENT,
    kv_num_heads=SHARED,
    do_rotary=1,
    local_window_size=5,
)
STANDARD = node(
    "Attention",
    f"q,k,v,,{PAST}",
    PRESENT,
    q_num_heads=HEADS,
    kv_num_heads=SHARED,
    is_causal=1,
)


@pytest.mark.parametrize(
    "attention, room",
    [
        (GROUPED, "past"),
        (GROUPED, 24),
        (heads(MHA, f"q,k,v,,,,{PAST}", PRESENT, unidirectional=1), "past"),
        (STANDARD, "past"),
    ],
    ids=["grouped", "buffer", "multi-head", "standard"],
)
def test_generate(graft, attention, room):
    model, empty = decoder(attention, room)
    session = runtime(model)
    tokens, seen, cache = [5, 17, 42, 8], 0, [np.zeros(empty, np.float32)] * 2
    for _ in range(12):
        feed = dict(zip(PAST.split(","), cache, strict=True))
        feed |= {
            "input_ids": ints(tokens[seen:]),
            "attention_mask": ints([1] * len(tokens)),
        }
        logits, *cache = session.run(None, feed)
        seen = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    assert len(set(tokens)) > 6
    for arm in ("decomposed", "fused"):
        flags = [
            "--tokens",
            "5,17,42,8",
            "--max-new",
            12,
            "--device",
            "cpu",
            "--arm",
            arm,
        ]
        report = graft.json("generate", graft.save(model), *flags)
        assert (report["tokens"], report["fused_sites"]) == (tokens[4:], arm == "fused")


def test_each_op_in_the_manual_is_tested():
    files = ("microsoft_ops", "microsoft_attention", "fused_ops")
    files += ("quantised", "integer_ops", "experts", "linear_attention")
    tests = "".join(
        (ROOT / f"tests/tools/test_onnx_{name}.py").read_text("utf-8") for name in files
    )
    assert supported_ops("ONNX Runtime's ops") <= set(re.findall(r'"(\w+)"', tests))


def test_cache_that_may_evict_keeps_every_key(graft):
    model, _ = decoder(GROUPED, "past")
    flags = ["--tokens", "5,17,42,8", "--max-new", 12, "--device", "cpu"]
    want = graft.json("generate", graft.save(model), *flags)["tokens"]
    model.graph.node[-3].attribute.append(
        helper.make_attribute("sliding_window_cache", 1)
    )
    assert graft.json("generate", graft.save(model), *flags)["tokens"] == want
