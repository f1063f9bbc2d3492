"""How models are stored, and what is said about those that cannot be used."""

import numpy as np
import onnx
import pytest
from driver import TINY_LLAMA, floats, ints, make_model, node
from models_in_text import parse, refusal
from onnx import TensorProto, helper

INPUTS = {"x": floats(2, 3)}
WEIGHTS = floats(3)


def with_external_weights(location, **fields):
    model = make_model([node("Add", "x,w")], INPUTS, {"w": WEIGHTS})
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def assert_adds_weights(graft, path):
    np.testing.assert_array_equal(graft.run(path, INPUTS)["y"], INPUTS["x"] + WEIGHTS)


def test_external_data_at_an_odd_offset(graft):
    graft.save(with_external_weights("data/w.bin", offset=3), "m.onnx")
    (graft.folder / "data").mkdir()
    (graft.folder / "data/w.bin").write_bytes(b"abc" + WEIGHTS.tobytes() + b"d")
    assert_adds_weights(graft, "m.onnx")


def test_hugging_face_snapshot_of_links(graft):
    graft.save(with_external_weights("model.onnx_data"), "blobs/aa")
    (graft.folder / "blobs/bb").write_bytes(WEIGHTS.tobytes())
    snapshot = graft.folder / "snapshots/main/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/aa")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/bb")
    assert_adds_weights(graft, snapshot / "model.onnx")


@pytest.mark.parametrize("model_is_shared", [False, True])
@pytest.mark.parametrize("data", ["repository", "shared", "unmarked", "outside"])
def test_hugging_face_cache_with_shared_blobs(graft, model_is_shared, data):
    hub = graft.folder / "hub"
    snapshot = hub / "models--a--b/snapshots/0/onnx"
    blobs = hub / "models--a--b/blobs"
    for folder in (snapshot, blobs, hub / "blobs/aa", hub / "blobs/bb"):
        folder.mkdir(parents=True)
    if data != "unmarked":
        (hub / "blobs/.huggingface-shared-blobs").write_text("1")
    if model_is_shared:
        (blobs / "a").symlink_to("../../blobs/aa/a")
    if data != "repository":
        (blobs / "b").symlink_to(
            "../../token" if data == "outside" else "../../blobs/bb/b"
        )
    graft.save(with_external_weights("model.onnx_data"), blobs / "a")
    (blobs / "b").write_bytes(WEIGHTS.tobytes())
    (snapshot / "model.onnx").symlink_to("../../../blobs/a")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/b")
    if data in ("repository", "shared"):
        assert_adds_weights(graft, snapshot / "model.onnx")
    else:
        assert "outside the model's folder" in graft.error(
            "explain", snapshot / "model.onnx"
        )


@pytest.mark.parametrize(
    "location", ["../m2/w", "a/../../m2/w", "{}/m2/w", "link", "up/m2/w", ""]
)
def test_external_data_stays_in_the_models_folder(graft, location):
    path = graft.save(with_external_weights(location.format(graft.folder)), "m/m.onnx")
    (graft.folder / "m2").mkdir()
    (graft.folder / "m2/w").write_bytes(WEIGHTS.tobytes())
    (graft.folder / "m/link").symlink_to("../m2/w")
    (graft.folder / "m/up").symlink_to("..")
    assert "is outside the model's folder" in graft.error("explain", path)


@pytest.mark.parametrize(
    "location, fields, message",
    [
        ("absent", {}, "absent: No such file"),
        ("w", {"offset": 4}, "outside the 12 bytes"),
        ("w", {"offset": -1}, "outside the 12 bytes"),
        ("w", {"length": 8}, "f32[3] needs 12 bytes, but has 8"),
        (".", {}, "not a regular file"),
    ],
)
def test_damaged_external_data(graft, location, fields, message):
    (graft.folder / "w").write_bytes(WEIGHTS.tobytes())
    error = graft.error(
        "explain", graft.save(with_external_weights(location, **fields))
    )
    assert 'initializer "w"' in error
    assert message in error


@pytest.mark.parametrize(
    "dtype",
    [
        "BOOL",
        "INT8",
        "INT32",
        "INT64",
        "FLOAT8E4M3FN",
        "FLOAT16",
        "BFLOAT16",
        "FLOAT",
        "DOUBLE",
    ],
)
def test_tensor_in_typed_fields(graft, dtype):
    model = make_model([node("Cast", "w", to=TensorProto.FLOAT)], {})
    values = [True, False] if dtype == "BOOL" else [-3, 96]
    model.graph.initializer.append(
        helper.make_tensor("w", getattr(TensorProto, dtype), [2], values)
    )
    assert graft.run(graft.save(model), {})["y"].tolist() == values


def test_initializer_may_be_listed_as_an_input(graft):
    model = make_model([node("Add", "x,w")], INPUTS | {"w": WEIGHTS}, {"w": WEIGHTS})
    path = graft.save(model)
    assert_adds_weights(graft, path)
    graft.run(path, INPUTS | {"w": WEIGHTS})
    other = graft.run_arguments(path, INPUTS | {"w": WEIGHTS + 1})
    assert 'input "w" differs from the model\'s constant' in graft.error(*other)


def test_unsupported_ops_are_listed_at_once(graft):
    nodes = [
        node("Turn", "x,x", "a"),
        node("Relu", "a", "b", domain="com.example"),
        node("Turn", "b,b", "c"),
        node("Gelu", "c", approximate="fast"),
    ]
    path = graft.save(make_model(nodes, INPUTS))
    error = graft.error(*graft.run_arguments(path, INPUTS))
    assert "unsupported ops: Gelu (1), Turn (2), com.example.Relu (1); node" in error


def test_nodes_may_come_in_any_order(graft):
    model = parse("""(float[3] x, bool c) => (float[3] y) {
        y = If(c) <then_branch = a () => (float[3] u) { u = Neg(t) t = Add(s, x) },
                   else_branch = b () => (float[3] v) { v = Identity(x) }>
        s = Mul(r, r)
        r = Relu(x) }""")
    inputs = {"x": np.array([-1, 2, 3], np.float32), "c": np.array(True)}
    cycle = "(float[3] x) => (float[3] y) { y = Add(x, z) z = Neg(y) }"
    assert '"z" is read before' in refusal(graft, cycle, {"x": inputs["x"]})
    assert graft.run(graft.save(model), inputs)["y"].tolist() == [1, -6, -12]


@pytest.mark.parametrize(
    "bad, message",
    [
        (node("Add", "x,nothing"), '"nothing" is read before anything defines it'),
        (node("Add", "x"), "input 1 is missing"),
        (node("Relu", "x", "x"), '"x" is defined twice'),
        (node("Relu", "x", "y,z"), "has no output 1"),
        (node("Softmax", "x", axis=2), "axis 2 is outside rank 2"),
        (node("MatMul", "x,x"), "cannot multiply f32[2,3] by f32[2,3]"),
        (node("Reshape", "x,four"), "cannot reshape f32[2,3] to [4]"),
        (node("Pad", "x,pair,,i"), "input 3 must be constant integers"),
        (node("Gather", "x,four"), "index 4 is outside axis 0"),
        (node("Split", "x,four", "y,z"), "cannot split"),
        (node("Squeeze", "open"), "depends on whether n is 1"),
        (node("Cast", "x", to=TensorProto.STRING), "STRING"),
        (
            node("Einsum", "x,x", equation="ij,jk"),
            "an input has shape [2,3], not [3,3]",
        ),
        (node("Einsum", "x", equation="ij->k"), "k is repeated, or in no input"),
        (node("Einsum", "x", equation="ijk"), '"ijk" does not fit f32[2,3]'),
        (node("Conv", "x,x"), "are not those of 1 groups"),
        (node("MaxPool", "x", kernel_shape=[0]), "kernel [0], strides [1]"),
        (node("Pad", "x,four", mode="odd"), 'mode is "odd", not one of constant'),
        (node("TopK", "x,four"), "has fewer than 4 elements"),
        (node("Attention", "x,x,x"), "the query has shape [2,3]"),
    ],
)
def test_bad_node_is_named(graft, bad, message):
    inputs = INPUTS | {"i": ints(6), "open": floats(1)}
    model = make_model(
        [bad], inputs, {"four": ints(4), "pair": ints(1, 1)}, {"open": ["n"]}
    )
    model.graph.node[0].name = "the\nnode"
    error = graft.error(*graft.run_arguments(graft.save(model), inputs))
    assert f'node "the\\x0anode" ({bad.op_type})' in error
    assert message in error


def test_a_newer_opset_is_refused(graft):
    model = make_model([node("Softmax", "x")], INPUTS, opset=30)
    assert "opset 30 is too new" in graft.error("explain", graft.save(model))


def test_inferred_equality_is_checked_when_inputs_bind(graft):
    inputs = {"a": floats(2), "b": floats(3)}
    model = make_model([node("Add", "a,b")], inputs, shapes={"a": ["n"], "b": [None]})
    error = graft.error(*graft.run_arguments(graft.save(model), inputs))
    assert 'input "b" has shape [3], but the model takes [n], here [2]' in error


def test_truncated_model(graft):
    whole = TINY_LLAMA.read_bytes()
    for size in (0, 1, 100, len(whole) // 2, len(whole) * 9 // 10):
        (graft.folder / "m.onnx").write_bytes(whole[:size])
        assert "m.onnx: not an ONNX model" in graft.error("explain", "m.onnx")


def test_git_lfs_pointer(graft):
    (graft.folder / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in graft.error("explain", "m.onnx")


def test_miswired_model_is_run_or_refused(graft):
    random = np.random.default_rng(1)
    original = onnx.load(TINY_LLAMA)
    codes = set()
    for _ in range(60):
        model = onnx.ModelProto()
        model.CopyFrom(original)
        nodes = [n for n in model.graph.node if n.input]
        at = random.integers(1, len(nodes))
        source = nodes[random.integers(max(0, at - 9), at)].output[0]
        nodes[at].input[random.integers(len(nodes[at].input))] = source
        path = graft.save(model)
        flags = ["--tokens", "1,2", "--max-new", 2, "--device", "cpu", "--arm", "fused"]
        codes.add(graft("generate", path, *flags, code=None).returncode)
    assert codes == {0, 2}
