"""Every attention op over unequal lengths, pasts, masks and layouts, against
ONNX Runtime. One model holds all the options for one set of lengths."""

import itertools

import numpy as np
import onnxruntime
import pytest
from driver import make_model, node
from onnx import helper
from onnx.reference import ReferenceEvaluator

BATCH, HEADS, SHARED, SIZE = 2, 2, 1, 16
WIDTH = HEADS * SIZE
# Queries, new keys, and past keys.
EQUAL = [(1, 1, None), (3, 3, None), (1, 1, 4), (3, 3, 0), (3, 3, 4)]
UNEQUAL = [(1, 5, None), (3, 5, None), (5, 3, None), (1, 5, 4), (3, 5, 4), (5, 3, 4)]


def runtime(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


class Sweep:
    """Collects nodes that share inputs. An axis may be given by a length's name."""

    def __init__(self, queries, keys, past):
        self.lengths = {"q": queries, "k": keys, "p": past, "t": keys + (past or 0)}
        self.random = np.random.default_rng(queries * 10 + keys)
        self.inputs, self.constants, self.shapes, self.nodes = {}, {}, {}, []

    def input(self, name, *shape, make=lambda x: x.astype(np.float32)):
        if name not in self.inputs:
            extents = [self.lengths.get(axis, axis) for axis in shape]
            self.inputs[name] = make(self.random.normal(size=extents))
            self.shapes[name] = [
                0 if x == "k" and not self.lengths["k"] else x for x in shape
            ]
        return name

    def given(self, name, values, dtype=np.int32):
        self.inputs[name] = np.array(values, dtype)
        return name

    def past(self, heads):
        if self.lengths["p"] is None:
            return ["", ""]
        return [self.input(name, BATCH, heads, "p", SIZE) for name in ("pk", "pv")]

    def add(self, op, inputs, outputs=1, domain="com.microsoft", **attributes):
        label = " ".join(
            [*(name or "-" for name in inputs), *map(str, attributes.items())]
        )
        names = ",".join(f"{label.replace(',', '')} #{i}" for i in range(outputs))
        self.nodes.append(
            node(op, ",".join(inputs).rstrip(","), names, domain=domain, **attributes)
        )

    def model(self, shapes):
        model = make_model(self.nodes, self.inputs, self.constants, shapes, opset=24)
        model.ir_version = 10
        del model.graph.output[:]
        model.graph.output.extend(
            helper.make_tensor_value_info(name, 1, None)
            for x in self.nodes
            for name in x.output
        )
        return model

    def check(self, graft, oracle=runtime):
        fixed = self.model({})
        expected = oracle(fixed).run(None, self.inputs)
        for model, arm in [
            (fixed, "decomposed"),
            (fixed, "fused"),
            (self.model(self.shapes), "fused"),
        ]:
            arguments = graft.run_arguments(graft.save(model), self.inputs)
            report = graft.json(*arguments, "--arm", arm)
            assert report["fused_sites"] == report["sites"] * (arm == "fused")
            got = graft.outputs()
            wrong = [
                output.name
                for output, want in zip(model.graph.output, expected, strict=True)
                if got[output.name].shape != want.shape
                or not np.allclose(got[output.name], want, rtol=2e-5, atol=2e-5)
            ]
            assert not wrong, f"{arm}: " + "\n".join(wrong)

    def paddings(self):
        total = self.lengths["t"]

        def kept(x):
            return (x > -0.5).astype(np.int32)

        return [
            "",
            self.input("keys", BATCH, "t", make=kept),
            self.input("pairs", BATCH, "q", "t", make=kept),
            self.given("ends", [total, max(total - 2, 1)]),
        ]

    def biases(self):
        return [
            "",
            self.input("by_head", 1, HEADS, "q", "t"),
            self.input("by_batch", BATCH, 1, "q", "t"),
        ]


@pytest.mark.parametrize("lengths", EQUAL + UNEQUAL, ids=str)
def test_multi_head_attention(graft, lengths):
    s = Sweep(*lengths)
    query, past = s.input("q", BATCH, "q", WIDTH), s.past(HEADS)
    layouts = [
        [s.input(name, BATCH, "k", WIDTH) for name in "kv"],
        [s.input(name, BATCH, HEADS, "k", SIZE) for name in ("k4", "v4")],
    ]
    scores = [*((x, "") for x in s.paddings()), *(("keys", x) for x in s.biases()[1:])]
    for kv, bias, (padding, added), causal in itertools.product(
        layouts, ["", s.input("bias", 3 * WIDTH)], scores, [0, 1]
    ):
        if bias and padding:
            continue
        s.add(
            "MultiHeadAttention",
            [query, *kv, bias, padding, added, *past],
            3 if past[0] else 1,
            num_heads=HEADS,
            unidirectional=causal,
            mask_filter_value=-3.0,
        )
    s.check(graft)


@pytest.mark.parametrize("lengths", EQUAL, ids=str)
def test_projecting_attention(graft, lengths):
    s = Sweep(*lengths)
    x, bias = s.input("x", BATCH, "q", WIDTH), s.input("bias", 3 * WIDTH)
    weights = s.input("w", WIDTH, 3 * WIDTH, make=lambda x: x.astype(np.float32) / 8)
    past = "" if lengths[2] is None else s.input("past", 2, BATCH, HEADS, "p", SIZE)
    total = s.lengths["t"]
    spans = s.given("ends_starts", [total, max(total - 1, 1), total // 2, 0])
    for padding, added, causal in itertools.product(
        [*s.paddings(), spans], [""] if past else s.biases(), [0, 1]
    ):
        s.add(
            "Attention",
            [x, weights, bias, padding, past, added],
            2 if past else 1,
            num_heads=HEADS,
            unidirectional=causal,
            mask_filter_value=-3.0,
        )
    s.check(graft)


@pytest.mark.parametrize("lengths", [*EQUAL, (1, 0, 4), (3, 0, 4)], ids=str)
def test_group_query_attention(graft, lengths):
    """Without new keys, the queries read a cache that another layer has filled."""
    s = Sweep(*lengths)
    batch = 1
    total = s.lengths["t"]
    qkv = [
        s.input("q", batch, "q", WIDTH),
        *(s.input(x, batch, "k", SHARED * SIZE) for x in "kv"),
    ]
    past = (
        ["", ""]
        if lengths[2] is None
        else [s.input(x, batch, SHARED, "p", SIZE) for x in ("pk", "pv")]
    )
    ends = [s.given("last", [total - 1]), "total"]
    s.constants["total"] = np.int32(total)
    tables = [s.input(name, 16, SIZE // 2) for name in ("cos", "sin")]
    bias = s.input("bias", batch, HEADS, "q", "t")
    for rotary, added, band in itertools.product(
        [0, 1], ["", bias], [{}, {"local_window_size": 2}, {"causal": 0}]
    ):
        s.add(
            "GroupQueryAttention",
            [*qkv, *past, *ends, *(tables if rotary else ["", ""]), "", added],
            3,
            num_heads=HEADS,
            kv_num_heads=SHARED,
            do_rotary=rotary,
            **band,
        )
    s.check(graft)


@pytest.mark.parametrize("lengths", EQUAL + UNEQUAL, ids=str)
def test_standard_attention(graft, lengths):
    s = Sweep(*lengths)
    past = s.past(SHARED)
    merged = [
        s.input("q", BATCH, "q", WIDTH),
        *(s.input(x, BATCH, "k", SHARED * SIZE) for x in "kv"),
    ]
    apart = [
        s.input("q4", BATCH, HEADS, "q", SIZE),
        *(s.input(x, BATCH, SHARED, "k", SIZE) for x in ("k4", "v4")),
    ]
    masks = [*s.biases(), s.input("plane", "q", "t", make=lambda x: x > -0.5)]
    live = (
        [""]
        if past[0]
        else ["", s.given("live", [lengths[1], max(lengths[1] - 2, 1)], np.int64)]
    )
    for qkv, mask, count, causal in itertools.product(
        [merged, apart], masks, live, [0, 1]
    ):
        heads = {"q_num_heads": HEADS, "kv_num_heads": SHARED} if qkv is merged else {}
        s.add(
            "Attention",
            [*qkv, mask, *past, count],
            3 if past[0] else 1,
            domain="",
            is_causal=causal,
            **heads,
        )
    # After a past, ONNX Runtime shows a lone query every key, against the standard.
    s.check(graft, ReferenceEvaluator if lengths == (1, 5, 4) else runtime)
