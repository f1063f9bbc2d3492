"""Spliced files and the provider, against ONNX Runtime on the original model."""

from concurrent.futures import ThreadPoolExecutor

import graft
import graft.onnxruntime
import numpy as np
import onnx
import onnxruntime
import pytest

LOWEST = "-3.4028235e38"
LEVELS = list(onnxruntime.GraphOptimizationLevel.__members__.values())
CONSTANTS = """
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    two = Constant <value_int = 2> ()
    first = Constant <value_ints = [0]> ()
    last = Constant <value_ints = [-1]> ()
    unit = Constant <value_float = 1.0> ()
    inf = Constant <value_float = -inf> ()
    qs = Shape (q)
    ks = Shape (k)
    n = Gather (qs, two)
    m = Gather (ks, two)
    keys = Range (zero, m, one)
    rows = Range (zero, n, one)
    column = Unsqueeze (rows, last)
    past = Sub (m, n)
    position = Add (column, past)
    causal = LessOrEqual (keys, position)
"""
INPUTS = {
    "keep": "bool[b,1,n,m]",
    "live": "bool[b,1,1,m]",
    "bias": "float[b,1,n,m]",
    "factor": "float[1,4,1,1]",
}


def number(name, value):
    return f"{name} = Constant <value_float = {value}> ()\n"


def filled(condition, fill, scores="s"):
    return number("f", fill) + f"t = Where ({condition}, {scores}, f)\n"


def site(scores, after="p = Softmax (t)", keys="m", dtype="float"):
    """`scores` makes t of s, and `after` makes p of t."""
    used = [f"{kind} {x}" for x, kind in INPUTS.items() if x in scores]
    text = f"""<ir_version: 10, opset_import: ["": 18]>
        site (float[b,4,n,8] q, float[b,4,{keys},8] k, float[b,4,{keys},8] v
              {"".join(", " + x for x in used)}) => (float[b,4,n,8] y) {{
            {CONSTANTS}
            kt = Transpose <perm = [0,1,3,2]> (k)
            s = MatMul (q, kt)
            {scores}
            {after}
            y = MatMul (p, v)
        }}"""
    return onnx.parser.parse_model(text.replace("float[", dtype + "["))


def feed_for(model, n=5, m=7, batch=2):
    """Some rows see no key, by each kind of mask."""
    random = np.random.default_rng([n, m])
    sizes = {"b": batch, "n": n, "m": m}
    feed = {}
    for x in model.graph.input:
        kind = x.type.tensor_type
        shape = [sizes.get(d.dim_param, d.dim_value) for d in kind.shape.dim]
        value = random.normal(size=shape) * 2
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        feed[x.name] = value > -1 if dtype.kind == "b" else value.astype(dtype)
    if "keep" in feed:
        feed["keep"][0, 0, 0] = False
    if "live" in feed:
        feed["live"][0, ..., : m - 2] = feed["live"][-1] = False
    if "bias" in feed:
        feed["bias"][0, 0, 0], feed["bias"][-1, 0, -1] = float(LOWEST), -np.inf
    return feed


def settings(level=LEVELS[-1]):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.intra_op_num_threads = 2
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def plain(model):
    return onnxruntime.InferenceSession(model.SerializeToString(), settings())


def provided(model, claims=1, level=LEVELS[-1], **options):
    session = graft.onnxruntime.session(
        model.SerializeToString(), settings(level), **{"arm": "fused"} | options
    )
    parts = session.get_provider_graph_assignment_info()
    assert sum(x.ep_name == graft.onnxruntime.NAME for x in parts) == claims
    return session


def spliced(model, folder):
    onnx.save(model, folder / "in.onnx")
    report = graft.splice(folder / "in.onnx", folder / "out.onnx")
    result = onnx.load(folder / "out.onnx")
    onnx.checker.check_model(result, full_check=True)
    return result, report["sites"]


def assert_same(session, model, *feeds, tolerance=2e-5):
    original = plain(model)
    for feed in feeds:
        pairs = zip(session.run(None, feed), original.run(None, feed), strict=True)
        for got, wanted in pairs:
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(got, wanted, tolerance, tolerance)


GUARD = "u = Softmax (t)\n nan = IsNaN (u)\n" + number("z", 0.0)
SINK = """
    sinks = Constant <value = float[1,4,1,1] {0.5, -1, 2, 9}> ()
    ts = Shape <end = 3> (t)
    single = Constant <value_ints = [1]> ()
    wide = Concat <axis = 0> (ts, single)
    sink = Expand (sinks, wide)
    all = Concat <axis = -1> (t, sink)
    u = Softmax (all)
    p = Slice (u, first, last, last)
"""
SAYABLE = {
    "plain": site("t = Mul (s, unit)"),
    "negative scale": site(number("c", -0.5) + "t = Mul (s, c)"),
    "scale of each head": site("t = Mul (s, factor)"),
    "causal after a past": site("t = Where (causal, s, inf)"),
    "rows of NaN": site("t = Where (keep, s, inf)"),
    "rows of zeros": site("t = Where (keep, s, inf)", GUARD + "p = Where (nan, z, u)"),
    "rows of the mean": site(filled("keep", LOWEST)),
    "a fill that does not absorb": site(filled("keep", -1e4)),
    "a high fill for keys": site(filled("live", -3.0)),
    "causal and padded": site("both = And (causal, live)\n" + filled("both", LOWEST)),
    "two fills": site("r = Where (causal, s, inf)\n" + filled("live", LOWEST, "r")),
    "a product as bias, and a fill": site(
        "vt = Transpose <perm = [0,1,3,2]> (v)\n g = MatMul (q, vt)\n r = Add (s, g)\n"
        + filled("keep", -1e4, "r")
    ),
    "bias": site("t = Add (bias, s)"),
    "a bias that is assigned to": site(
        "place = Constant <value = int64[1,1] {1}> ()\n row = Gather (bias, first)\n"
        "g = ScatterND (bias, place, row)\n t = Add (s, g)"
    ),
    "softcap": site(
        number("c", 5.0) + "r = Div (s, c)\n h = Tanh (r)\n g = Mul (h, c)\n"
        "t = Where (causal, g, inf)"
    ),
    "window": site(
        "edge = Sub (position, two)\n near = Greater (keys, edge)\n"
        "band = And (near, causal)\n t = Where (band, s, inf)"
    ),
    "distances": site(
        "d = Sub (keys, position)\n e = Abs (d)\n g = Cast <to = 1> (e)\n"
        "h = Sqrt (g)\n t = Sub (s, h)"
    ),
    "sinks": site("t = Where (keep, s, inf)", SINK),
}
UNSAYABLE = {
    "apply this sin": site("t = Sin (s)"),
    "a fill of -3 is too high": site(filled("keep", -3.0)),
    "a fill of -10000": site("r = Add (s, bias)\n" + filled("keep", -1e4, "r")),
    "sums of its weights": site("t = Mul (s, unit)", "p = Sigmoid (t)"),
}


@pytest.mark.parametrize("name", SAYABLE)
def test_a_spliced_site_gives_the_same(name, tmp_path):
    model = SAYABLE[name]
    result, (remark,) = spliced(model, tmp_path)
    assert remark["spliced"], remark["reason"]
    ops = [node.op_type for node in result.graph.node]
    assert ops.count("Attention") == 1 and "Softmax" not in ops
    assert ops.count("MatMul") == ("product" in name)
    feeds = feed_for(model), feed_for(model, 1, 9), feed_for(model, 6, 3)
    assert_same(plain(result), model, *feeds)


@pytest.mark.parametrize("reason", UNSAYABLE)
def test_what_attention_cannot_say_is_left_alone(reason, tmp_path):
    result, (remark,) = spliced(UNSAYABLE[reason], tmp_path)
    assert not remark["spliced"] and reason in remark["reason"]
    assert result == UNSAYABLE[reason]


@pytest.mark.parametrize("name", SAYABLE | UNSAYABLE)
def test_the_provider_gives_the_same(name):
    model = (SAYABLE | UNSAYABLE)[name]
    assert_same(provided(model), model, feed_for(model), feed_for(model, 40, 70))


def test_a_causal_mask_without_a_past_is_the_attribute(tmp_path):
    model = site("t = Where (causal, s, inf)", keys="n")
    result, _ = spliced(model, tmp_path)
    (node,) = (x for x in result.graph.node if x.op_type == "Attention")
    assert len(node.input) == 3 and onnx.helper.get_node_attr_value(node, "is_causal")
    assert_same(plain(result), model, feed_for(model))


def test_half_precision_rows_without_a_key(tmp_path):
    scores = number("w", -65504.0) + "f = CastLike (w, s)\n t = Where (keep, s, f)"
    model = site(scores, dtype="float16")
    feed = feed_for(model)
    feed["q"] /= 4
    for session in (plain(spliced(model, tmp_path)[0]), provided(model)):
        assert_same(session, model, feed, tolerance=1e-2)


def test_a_mask_of_one_row_stretches(tmp_path):
    model = SAYABLE["rows of the mean"]
    feed = feed_for(model)
    feed["keep"] = feed["keep"][1:, :, :1]
    for session in (plain(spliced(model, tmp_path)[0]), provided(model)):
        assert_same(session, model, feed)


def test_keys_that_the_data_selects_may_be_none(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        site (float[n,8] q, float[m,8] x, bool[m] chosen) => (float[n,8] y) {
            k = Compress <axis = 0> (x, chosen)
            kt = Transpose (k)
            s = MatMul (q, kt)
            p = Softmax (s)
            y = MatMul (p, k)
        }""")
    feed = feed_for(model)
    result, (remark,) = spliced(model, tmp_path)
    assert remark["spliced"]
    for session in (plain(result), provided(model)):
        assert_same(session, model, feed, feed | {"chosen": np.zeros(7, bool)})


def test_an_initializer_that_is_an_input_can_be_overridden(tmp_path):
    model = site("t = Mul (s, factor)")
    default = np.full((1, 4, 1, 1), 0.5, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(default, "factor"))
    feed = feed_for(model)
    without = {name: x for name, x in feed.items() if name != "factor"}
    for session in (plain(spliced(model, tmp_path)[0]), provided(model)):
        assert_same(session, model, feed, without)


def prompt_and_steps(model, batch=2, length=9):
    """The first sequence is padded on the left."""
    session = plain(model)
    caches = [x for x in session.get_inputs() if x.name.startswith("past")]
    outputs = [x.name.replace("past_key_values", "present") for x in caches]
    past = [np.zeros((batch, x.shape[1], 0, x.shape[3]), np.float32) for x in caches]
    for new in (length, 1, 3):
        start = past[0].shape[2]
        mask = np.ones((batch, start + new), np.int64)
        mask[0, :3] = 0
        feed = {x.name: value for x, value in zip(caches, past, strict=True)} | {
            "input_ids": np.arange(batch * new).reshape(batch, new) % 50,
            "attention_mask": mask,
            "position_ids": np.tile(np.arange(start, start + new), (batch, 1)),
        }
        yield feed
        past = session.run(outputs, feed)


@pytest.mark.parametrize("level", LEVELS)
def test_a_decoder_at_each_level(tiny_llama, level):
    model = onnx.load(tiny_llama)
    session = provided(model, 2, level)
    assert_same(session, model, *prompt_and_steps(model), tolerance=1e-4)


def test_a_spliced_decoder_everywhere(tiny_llama, tmp_path):
    model = onnx.load(tiny_llama)
    result, remarks = spliced(model, tmp_path)
    assert [x["spliced"] for x in remarks] == [True, True]
    feeds = list(prompt_and_steps(model))
    for session in (plain(result), provided(result, 2)):
        assert_same(session, model, *feeds, tolerance=1e-4)
    own = graft.Session(tmp_path / "out.onnx", device="cpu").run(feeds[0])["logits"]
    np.testing.assert_allclose(own, plain(model).run(None, feeds[0])[0], 1e-4, 1e-4)


def test_the_provider_on_each_device(tiny_llama, device):
    model = onnx.load(tiny_llama)
    session = provided(model, 2, device=device)
    assert_same(session, model, *prompt_and_steps(model), tolerance=1e-3)


@pytest.mark.parametrize("window", [None, 20])
def test_a_shared_mask_that_is_a_band(window):
    """As an output, the mask is not the site's alone."""
    band = f"size = Constant <value_int = {window or 999}> ()\n"
    band += "edge = Sub (position, size)\n"
    band += "near = Greater (keys, edge)\n band = And (near, causal)\n"
    band += "both = And (band, live)\n" + number("z", 0.0) + number("f", LOWEST)
    model = site(band + "mask = Where (both, z, f)\n t = Add (s, mask)")
    model.graph.output.append(onnx.helper.make_tensor_value_info("mask", 1, None))
    feeds = [
        feed_for(model, *sizes) for sizes in ((70, 70), (40, 150), (50, 33), (3, 9))
    ]
    feeds.append(feeds[0] | {"live": np.ones_like(feeds[0]["live"])})
    assert_same(provided(model), model, *feeds)


@pytest.mark.parametrize("dtype", ["bool", "float"])
def test_a_shared_mask_that_is_no_band(dtype):
    scores = "r = Where (causal, s, inf)\n both = Or (keep, live)\n"
    if dtype == "bool":
        model = site(scores + filled("both", LOWEST, "r"))
    else:
        model = site(
            scores
            + filled("both", -9.0, "unit").replace("t =", "g =")
            + "t = Add (r, g)"
        )
    shared = "both" if dtype == "bool" else "g"
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(shared))
    feed = feed_for(model, 40, 60)
    rows_alike = feed | {"keep": np.zeros_like(feed["keep"])}
    assert_same(provided(model), model, feed, rows_alike)


def test_runs_at_the_same_time():
    model = SAYABLE["causal and padded"]
    session = provided(model)
    feeds = [feed_for(model, n, n + 3) for n in range(20, 44)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda feed: assert_same(session, model, feed), feeds))


def test_an_error_names_the_site_and_leaves_the_session_usable():
    model = SAYABLE["bias"]
    session, feed = provided(model), feed_for(model)
    with pytest.raises(Exception, match='site "p"'):
        session.run(None, feed | {"v": feed["v"][:, :, :3].copy()})
    assert_same(session, model, feed)


def test_an_output_may_be_bound_at_any_address():
    model = SAYABLE["plain"]
    session, feed = provided(model), feed_for(model)
    memory = np.zeros(feed["q"].size + 4, np.float32)
    start = 1 if memory[1:].ctypes.data % 16 else 2
    y = memory[start : start + feed["q"].size].reshape(feed["q"].shape)
    binding = session.io_binding()
    for name, x in feed.items():
        binding.bind_cpu_input(name, x)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y, session.run(None, feed)[0])


def test_sizes_that_are_not_as_presumed():
    """The site reads a size that is the other input's, by a name that lies."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        site (float[n,8] q, float[n] other) => (float[n,8] y, int64[1] count) {
            count = Shape (other)
            scale = Cast <to = 1> (count)
            qt = Transpose (q)
            s = MatMul (q, qt)
            t = Div (s, scale)
            p = Softmax (t)
            y = MatMul (p, q)
        }""")
    feed = feed_for(model)
    assert_same(provided(model), model, feed, feed | {"other": feed["other"][:2]})


@pytest.mark.parametrize("option", ["device", "arm"])
def test_a_bad_option_is_refused(option):
    with pytest.raises(Exception, match="nonsense"):
        provided(SAYABLE["plain"], **{option: "nonsense"})
