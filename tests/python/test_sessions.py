"""One session, on inputs of many shapes."""

import shutil

import graft
import numpy as np
import pytest
from onnx import TensorProto, helper


def llama_inputs(batch, length, position_rows=None):
    rows = batch if position_rows is None else position_rows
    inputs = {
        "input_ids": np.random.default_rng(length).integers(0, 128, (batch, length)),
        "attention_mask": np.ones((batch, length), np.int64),
        "position_ids": np.arange(length)[None].repeat(rows, 0),
    }
    return inputs | {
        f"past_key_values.{layer}.{kind}": np.zeros((batch, 2, 0, 32), np.float32)
        for layer in range(2)
        for kind in ("key", "value")
    }


def test_the_bits_do_not_depend_on_earlier_runs(tiny_llama):
    model = graft.Model(tiny_llama)
    session = graft.Session(model, device="cpu")
    for batch, length in [(1, 40), (1, 5), (3, 33), (1, 32), (1, 1), (1, 35), (2, 5)]:
        inputs = llama_inputs(batch, length)
        logits = session.run(inputs)["logits"]
        fresh = graft.Session(model, device="cpu").run(inputs)["logits"]
        np.testing.assert_array_equal(logits, fresh)
        bounds = {"batch": (batch, batch), "new": (length, length), "past": (0, 0)}
        exact = graft.Session(model, device="cpu", bounds=bounds).run(inputs)["logits"]
        np.testing.assert_allclose(logits, exact, atol=1e-4)


def test_sizes_are_planned_exactly_if_their_bucket_is_too_large(tmp_path):
    path = tmp_path / "power.gir"
    path.write_text(
        "graph(%x: f32[n]) { %b = broadcast(%x) {shape=[n,n,n,n,n,n,n,n]}"
        " %y = neg(%b) return %y }"
    )
    session = graft.Session(path, device="cpu")
    for n in (2, 3, 2):
        x = np.arange(n, dtype=np.float32)
        expected = np.broadcast_to(-x, 8 * [n])
        np.testing.assert_array_equal(session.run({"x": x})["y"], expected, strict=True)


@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_an_axis_of_one_stretches_after_the_file_is_gone(tiny_llama, tmp_path, dtype):
    path = tmp_path / "model.onnx"
    shutil.copy(tiny_llama, path)
    model = graft.Model(path, dtype=dtype)
    path.write_bytes(b"")
    path.unlink()
    model.optimise("cpu")
    session = graft.Session(model, device="cpu", bounds={"new": (1, 16)})

    def inputs(*sizes):
        return {
            name: x.astype("bfloat16") if dtype and x.dtype == np.float32 else x
            for name, x in llama_inputs(*sizes).items()
        }

    for batch, length in [(2, 5), (3, 1), (3, 9), (2, 5)]:
        np.testing.assert_allclose(
            session.run(inputs(batch, length, 1))["logits"],
            session.run(inputs(batch, length))["logits"],
            atol=1e-4,
        )
    assert graft.verify(model, inputs(2, 5, 1), device="cpu")["passed"]
    with pytest.raises(graft.Error, match=r"position_ids.* has shape \[2,5\]"):
        session.run(inputs(3, 5, 2))


def test_a_size_that_is_divided_may_change(tmp_path):
    path = tmp_path / "halve.gir"
    path.write_text(
        "graph(%x: f32[b,n]) {"
        " %y = slice(%x) {axis=1, length=floordiv(n, 2)} return %y }"
    )
    session = graft.Session(path, device="cpu")
    for shape in [(2, 7), (3, 7), (2, 4), (2, 7)]:
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        np.testing.assert_array_equal(session.run({"x": x})["y"], x[:, : shape[1] // 2])


def test_each_run_draws_afresh_and_a_seed_repeats_the_series(tmp_path):
    """The lengths need two plans."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n"])
    y = helper.make_empty_tensor_value_info("y")
    op = helper.make_node("RandomNormalLike", ["x"], ["y"])
    path = tmp_path / "noise.onnx"
    path.write_bytes(
        helper.make_model(
            helper.make_graph([op], "noise", [x], [y]),
            opset_imports=[helper.make_opsetid("", 21)],
        ).SerializeToString()
    )

    def series(seed):
        session = graft.Session(path, device="cpu", seed=seed)
        runs = [session.run({"x": np.zeros(n, np.float32)}) for n in (8, 8, 500, 8)]
        return [tuple(run["y"][:8]) for run in runs]

    assert series(7) == series(7)
    assert len({*series(7), *series(8), *series(None), *series(None)}) == 16
    with pytest.raises(graft.Error, match="seed -1"):
        series(-1)
