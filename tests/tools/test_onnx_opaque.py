"""Models with ops that Graft cannot run are explained and optimised all the same."""

import base64
import re

import numpy as np
import onnx
import pytest
from driver import TINY_LLAMA, floats
from onnx import TensorProto, helper, numpy_helper

QKV = "float[b,2,n,16] q, float[b,2,n,16] k, float[b,2,n,16] v"
# Of %a, which stands for the queries.
ATTEND = """
    kt = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(a, kt)
    p = Softmax<axis=-1>(s)            y = MatMul(p, v)"""
HEADS = """shape = Constant<value_ints=[0,0,2,16]>()
    r = Reshape(h, shape)  a = Transpose<perm=[0,2,1,3]>(r)"""


def parse(nodes, inputs=QKV, outputs="y", values="", **initializers):
    imports = '["": 21, "com.microsoft": 1, "ai.onnx.ml": 3, "my": 1]'
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: {imports}> "
        f"main ({inputs}) => ({outputs}) <{values}> {{{nodes}}}"
    )
    for name, value in initializers.items():
        if not isinstance(value, TensorProto):
            value = numpy_helper.from_array(np.asarray(value))
        model.graph.initializer.append(value)
        model.graph.initializer[-1].name = name
    return model


def optimised(graft, model):
    """The report and the text of the saved graph, which must open again."""
    flags = ["--target", "cuda:sm_90"]
    report = graft.json("opt", graft.save(model), "-o", "m.gir", *flags)
    again = graft.json("explain", "m.gir", *flags)
    for kept, given in zip(again["unsupported"], report["unsupported"], strict=True):
        assert kept | {"node": ""} == given | {"node": ""}
    assert len(again["sites"]) == len(report["sites"])
    return report, (graft.folder / "m.gir").read_text(encoding="utf-8")


def types_of(text, op):
    return re.search(rf'target="{op}".*types=\[(.*?)\], reason', text)[1]


INT4 = helper.make_tensor("w", TensorProto.INT4, [32, 32], np.arange(1024) % 7)
HIDDEN = "float[b,n,32] x, " + QKV
AROUND_ATTENTION = {
    "inferred": (
        parse("a = ai.onnx.ml.Binarizer(q)" + ATTEND),
        {"ai.onnx.ml.Binarizer": "f32[b,2,n,16]"},
    ),
    "declared": (
        parse("a = my.Turn(v)" + ATTEND, values="float[b,2,m,16] a"),
        {"my.Turn": "f32[b,2,a,16]"},
    ),
    "assumed": (parse("a = my.Turn(q)" + ATTEND), {"my.Turn": None}),
    "assumed wrongly": (
        parse(
            "h = my.Embed(ids, w)" + HEADS + ATTEND,
            "int64[b,n] ids, " + QKV,
            w=floats(9, 32),
        ),
        {"my.Embed": None},
    ),
    "int4": (
        parse(
            "d = Cast<to=1>(w) h = MatMul(x, d)" + HEADS + ATTEND,
            HIDDEN,
            w=INT4,
        ),
        {"Cast": "f32[32,32]"},
    ),
    "contrib": (
        parse(
            "h = com.microsoft.MatMulNBits<K=32, N=32, weight_prepacked=1>(x, w, c)"
            + HEADS
            + ATTEND,
            HIDDEN,
            w=np.zeros((32, 1, 16), np.uint8),
            c=floats(32),
        ),
        {"com.microsoft.MatMulNBits": "f32[b,n,32]"},
    ),
    "element type": (
        parse("e = Cast<to=19>(q) a = Cast<to=1>(e)" + ATTEND),
        {"Cast": None},
    ),
    "mode": (
        parse('a = Gelu<approximate="fast">(q)' + ATTEND),
        {"Gelu": "f32[b,2,n,16]"},
    ),
    "strings": (
        parse(
            'ids = ai.onnx.ml.LabelEncoder<keys_strings=["é"], values_int64s=[1]>'
            "(words) h = Gather(w, ids)" + HEADS + ATTEND,
            "string[b,n] words, " + QKV,
            w=floats(9, 32),
        ),
        {"input": None, "ai.onnx.ml.LabelEncoder": "i64[b,n]"},
    ),
    "sequence input": (
        parse(
            "a = SequenceAt(all, i)" + ATTEND, "seq(float[b,2,n,16]) all, " + QKV, i=0
        ),
        {"input": None, "SequenceAt": "f32[b,2,n,16]"},
    ),
    "sequence operand": (
        parse(
            "all = SequenceConstruct(q, k) a = my.Pick(all)" + ATTEND,
            values="float[b,2,n,16] a",
        ),
        {"my.Pick": "f32[b,2,n,16]"},
    ),
    "in a branch": (
        parse(
            """a = If(c) <then_branch = f () => (t) {
                 d = Cast<to=1>(w) m = ReduceMax(d) t = Mul(q, m) },
               else_branch = g () => (e) { e = Neg(q) }>"""
            + ATTEND,
            "bool c, " + QKV,
            w=INT4,
        ),
        {"Cast": "f32[32,32]"},
    ),
}


@pytest.mark.parametrize("name", AROUND_ATTENTION)
def test_attention_fuses_around_it(graft, name):
    model, ops = AROUND_ATTENTION[name]
    report, text = optimised(graft, model)
    assert [site["fused"] for site in report["sites"]] == [True]
    listed = {entry["op"]: entry["reason"] for entry in report["unsupported"]}
    assert set(ops) <= set(listed)
    assert ("assumed" in name) == any("assumed" in why for why in listed.values())
    for op, types in ops.items():
        assert types in (None, types_of(text, op))


def test_the_node_and_what_its_graph_reads_are_kept(graft):
    model = parse(
        "t = Neg(q)y = my.Search<depth=3, body = g (i) => (o) { o = Sum(i, t, v) }>(k)",
        outputs="int32[b,len] y",
    )
    _, text = optimised(graft, model)
    assert "= opaque(%k, %t, %v)" in text
    payload = base64.b64decode(re.search(r'payload="(.*?)"', text)[1])
    kept, given = onnx.NodeProto.FromString(payload), model.graph.node[1]
    assert sorted(kept.attribute, key=str) == sorted(given.attribute, key=str)
    assert types_of(text, "my.Search") == "i32[b,y]"


@pytest.mark.parametrize(
    "nodes, outputs, op",
    [
        ("t = my.Op(q) y = Shape(t)", "y", "my.Op"),
        ("t = my.Op(q) y = Neg(q)", "y", "my.Op"),
        ("y = SequenceConstruct(q)", "seq(float) y", "output"),
        ("t = Neg(q)", "t, w", "output"),
    ],
)
def test_no_op_is_lost_on_the_way(graft, nodes, outputs, op):
    optimised(graft, parse(nodes, "float[2] q", outputs, "float[2] t", w=INT4))
    error = graft.error(*graft.run_arguments("m.gir", {"q": floats(2)}))
    assert f"unsupported ops: {op} (1)" in error


def test_an_unused_initializer_of_any_type_does_no_harm(graft):
    model = parse("y = Neg(q)", "float[2] q", w=INT4)
    assert (graft.run(graft.save(model), {"q": floats(2)})["y"] == -floats(2)).all()


def test_every_way_to_run_lists_them_all(graft):
    model = onnx.load(TINY_LLAMA)
    gates = [node for node in model.graph.node if node.op_type == "Sigmoid"]
    for node in gates:
        node.domain = "my"
    roots = [node for node in model.graph.node if node.op_type == "Sqrt"]
    roots[0].op_type = "Root"
    path = graft.save(model)
    listed = f"unsupported ops: Root (1), my.Sigmoid ({len(gates)})\n"
    for arguments in (
        graft.run_arguments(path, {"x": floats(1)}),
        ["generate", path, "--tokens", "1,2"],
        ["verify", path],
        ["explain", path, "--arm", "measured"],
    ):
        assert graft.error(*arguments).endswith(listed)
    text = graft("explain", path, "--require-fused").stdout
    assert re.search(rf"my\.Sigmoid +{len(gates)} .*unknown op", text)
