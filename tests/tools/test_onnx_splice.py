"""`graft opt -o OUT.onnx`: what becomes of the rest of the file."""

import resource
import signal

import numpy as np
import onnx
import onnxruntime
import pytest
from driver import TINY_LLAMA, floats
from onnx import helper, numpy_helper

SITE = """
    [transpose] kt = Transpose <perm = [0, 2, 1]> (k)
    s = MatMul (q, kt)
    [softmax] p = Softmax <axis = 2> (s)
    y = MatMul (p, k)
"""
FEED = {"q": floats(2, 3, 8), "k": floats(2, 5, 8), "x": floats(2, 4, 4, 6)}


def model_of(body, opset=17, outputs="", functions="", ir_version=8):
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1'
    return onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: [{imports}]>
        model (float[2,n,8] q, float[2,m,8] k, float[2,4,4,6] x)
            => (float[2,n,8] y {outputs}) {{ {body} }} {functions}""")


def run(path, feed=FEED):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(path, options).run(None, feed)


def splice(graft, model, sites=1):
    """Checks the file and its answers, and returns it."""
    path = graft.save(model) if isinstance(model, onnx.ModelProto) else model
    out = graft.folder / "out.onnx"
    report = graft.json("opt", path, "-o", out)
    assert [x["reason"] for x in report["sites"]] == [None] * sites
    onnx.checker.check_model(out, full_check=True)
    for got, wanted in zip(run(out), run(path), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, strict=True)
    return onnx.load(out)


def ops_of(body):
    ops = [node.op_type for node in body.node]
    graphs = (x.g for node in body.node for x in node.attribute if x.HasField("g"))
    return ops + [op for graph in graphs for op in ops_of(graph)]


def test_only_the_site_changes(graft):
    body = """
        [mine] graft_Attention_0 = com.microsoft.Gelu (q)
        [unused] idle = Neg (w)
        kt = Transpose <perm = [0, 2, 1]> (k)
        r = MatMul (graft_Attention_0, kt)
        s = Mul (r, scale)
        p = Softmax (s)
        y = MatMul (p, k)
    """
    model = model_of(body, 23, ir_version=11)
    for name in ("w", "scale", "spare"):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(2), name))
    model.doc_string, model.producer_name, model.graph.doc_string = "é", "me", "text"
    helper.set_model_props(model, {"licence": "mine"})
    helper.set_metadata_props(model.graph.node[0], {"line": "41"})
    model.graph.value_info.extend(
        helper.make_tensor_value_info(name, 1, None) for name in ("idle", "p")
    )
    result = splice(graft, model)
    assert ops_of(result.graph).count("Attention") == 1
    del model.graph.node[2:], result.graph.node[2:]
    del model.graph.initializer[1], model.graph.value_info[1]
    assert result == model


# Each op whose meaning or form has changed, in the last opset before it did.
OLD_OPS = {
    7: [
        "Upsample <scales = [1.0, 1.0, 1.5, 2.0]> (x)",
        'Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]> (x)',
        "BatchNormalization <spatial = 1> (x, four, four, four, four)",
    ],
    9: [
        "Slice <starts = [1, -3], ends = [3, 99], axes = [1, 3]> (x)",
        "Upsample (x, grow)",
        "Scatter <axis = 1> (x, places, x)",
        "Dropout <ratio = 0.5> (x)",
        ", where = TopK <k = 2, axis = 2> (x)",
    ],
    10: [
        "Clip <min = -0.5> (x)",
        "Clip <max = 0.25> (x)",
        "Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0> (x)",
        "Resize (x, grow)",
        "Resize (x, shrink)",
        'Resize <mode = "linear"> (x, shrink)',
    ],
    12: [
        "Softmax (x)",
        "LogSoftmax <axis = -2> (x)",
        "Hardmax <axis = 2> (x)",
        "Softmax <axis = 3> (x)",
        "ReduceSum <axes = [1]> (x)",
        "Squeeze <axes = [0]> (five)",
        "Resize (x, none, none, sizes)",
        ", rest = Split <axis = 1, split = [1, 3]> (x)",
    ],
    17: [
        *(f"Reduce{x} <axes = [2]> (x)" for x in ("L1", "L2", "Max", "Mean", "Min")),
        *(f"Reduce{x} <axes = [-1]> (x)" for x in ("LogSumExp", "Prod", "SumSquare")),
        "ReduceMean (x)",
        ", rest = Split <axis = 3> (x)",
    ],
    19: [
        "GridSample (x, pairs)",
        'GridSample <mode = "bicubic"> (x, pairs)',
        "DFT (pairs)",
    ],
}
OPERANDS = {
    "four": np.float32([1, 2, 3, 4]),
    "grow": np.float32([1, 1, 1.5, 2.5]),
    "shrink": np.float32([1, 1, 0.75, 0.6]),
    "none": np.float32([]),
    "sizes": np.int64([2, 4, 7, 3]),
    "places": np.broadcast_to(np.int64([3, 1, 0, 2])[:, None, None], (2, 4, 4, 6)),
    "pairs": floats(2, 3, 3, 2),
}


@pytest.mark.parametrize("opset", OLD_OPS)
def test_old_ops_keep_their_meaning(graft, opset):
    calls = [x if x.startswith(",") else "= " + x for x in OLD_OPS[opset]]
    body = "\n".join(f"out{i} {call}" for i, call in enumerate(calls))
    if "five" in body:
        body = "five = Unsqueeze <axes = [0]> (x)\n" + body
    outputs = "".join(f", float[?,?,?,?] out{i}" for i in range(len(calls)))
    model = model_of(SITE + body, opset, outputs)
    for name, value in OPERANDS.items():
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    assert splice(graft, model).opset_import[0].version == 23


def test_initializers_of_an_old_file_stay_constants(graft):
    model = model_of(SITE.replace("y =", "z =") + "y = Mul (z, w)", 8, ir_version=3)
    model.graph.initializer.append(numpy_helper.from_array(floats(8), "w"))
    model.graph.input.append(helper.make_tensor_value_info("w", 1, [8]))
    assert [x.name for x in splice(graft, model).graph.input] == list(FEED)


def test_a_model_that_cannot_be_lifted_is_kept(graft):
    model = model_of(SITE + "z = RandomNormalLike (q)", 15, ", float[2,n,8] z")
    report = graft.json("opt", graft.save(model), "-o", "out.onnx")
    assert "(RandomNormalLike): ONNX Runtime lacks" in report["sites"][0]["reason"]
    assert onnx.load(graft.folder / "out.onnx") == model


def test_a_shape_that_others_read_ends_the_site(graft):
    body = """
        a = Transpose <perm = [1, 0, 2]> (z)
        shape = Shape (a)
        flat = Flatten <axis = 2> (a)
        b = Neg (flat)
        c = Reshape (b, shape)
        y = Transpose <perm = [1, 0, 2]> (c)
    """
    model = model_of(SITE.replace("y =", "z =") + body)
    assert "MatMul" not in ops_of(splice(graft, model).graph)


@pytest.mark.parametrize("condition", ["Greater (top, zero)", "Equal (zero, zero)"])
def test_sites_within_control_flow(graft, condition):
    inner = SITE.replace("y =", "{0} =")
    body = f"""
        zero = Constant <value_float = 0.0> ()
        top = ReduceMax <keepdims = 0, axes = [0, 1, 2, 3]> (x)
        flag = {condition}
        twice = Constant <value_int = 2> ()
        a = If <
            then_branch = yes () => (float[2,n,8] b) {{ {inner.format("b")} }},
            else_branch = no () => (float[2,n,8] c) {{ c = Neg (q) }}> (flag)
        y = Loop <body = turn (int64 i, bool on, float[2,n,8] h)
            => (bool goes, float[2,n,8] next) {{
                goes = Identity (on)
                {inner.format("next").replace("(q,", "(h,")}
                mean = ReduceMean <axes = [1]> (h)
            }}> (twice, "", a)
    """
    ops = ops_of(splice(graft, model_of(body), sites=2).graph)
    assert ops.count("Attention") == 2 and "MatMul" not in ops


def test_only_functions_that_must_be_are_inlined(graft):
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    functions = f"""
        {header} attend (q, k) => (y) {{ {SITE} }}
        {header} layer (q, k) => (y) {{ a = local.attend (q, k)\n y = local.mean (a) }}
        {header} mean (a) => (y) {{ m = ReduceMean <axes = [2]> (a)\n y = Sub (a, m) }}
        {header} most <axes> (a) => (y) {{ y = ReduceMax <axes: ints = @axes> (a) }}
    """
    body = """
        a = local.layer (q, k)
        b = local.layer (a, k)
        c = local.most <axes = [1]> (b)
        d = local.most (b)
        y = Sum (b, c, d)
    """
    result = splice(graft, model_of(body, functions=functions), sites=2)
    assert [x.name for x in result.functions] == ["mean"]
    assert ops_of(result.graph).count("mean") == 2


@pytest.fixture
def external(graft):
    """With data in an initializer and in an attribute."""
    model = model_of(SITE.replace("y =", "z =") + "a = MatMul (z, w)\n y = Add (a, c)")
    model.graph.initializer.append(numpy_helper.from_array(floats(8, 8), "w"))
    bias = numpy_helper.from_array(floats(8), "c")
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], value=bias))
    path = graft.folder / "source" / "model.onnx"
    path.parent.mkdir()
    options = {"location": "data.onnx", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **options)
    return path


def test_external_data_goes_beside_the_output(graft, external):
    splice(graft, external)
    wanted = run(external)
    (external.parent / "data.onnx").unlink()
    np.testing.assert_allclose(run(graft.folder / "out.onnx"), wanted, 1e-5, 1e-5)
    assert len(list(graft.folder.glob("out.*.data"))) == 1


@pytest.mark.parametrize("name", ["model.onnx", "data.onnx", "link.onnx"])
def test_no_input_is_replaced(graft, external, name):
    (external.parent / "link.onnx").symlink_to("data.onnx")
    before = {x: x.read_bytes() for x in external.parent.iterdir()}
    assert "would replace" in graft.error("opt", external, "-o", external.parent / name)
    assert {x: x.read_bytes() for x in external.parent.iterdir()} == before


def test_a_full_disk_leaves_the_earlier_output(graft):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    (graft.folder / "out.onnx").write_text("earlier")
    graft.prepare = limit
    assert "cannot write" in graft.error("opt", TINY_LLAMA, "-o", "out.onnx")
    assert [x.read_text() for x in graft.folder.iterdir()] == ["earlier"]


def test_the_report_and_pins(graft):
    arguments = ["opt", TINY_LLAMA, "-o", "out.onnx", "--arm", "1=decomposed"]
    text = graft(*arguments, "--require-fused", code=1).stdout
    assert "Spliced 1 of 2 sites" in text and "decomposed arm was requested" in text
    again = graft.json("opt", "out.onnx", "-o", "again.onnx", "--require-fused")
    assert [x["spliced"] for x in again["sites"]] == [False, True]
    assert "--dtype" in graft.error(*arguments, "--dtype", "f16")
