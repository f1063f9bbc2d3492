"""Explaining, verifying, running and generating, beside the `graft` command."""

import ast
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import graft
import ml_dtypes
import numpy as np
import pytest

PROMPT = [5, 17, 42]


def command(*arguments):
    return json.loads(
        subprocess.check_output(["graft", *map(str, arguments), "--json"])
    )


@pytest.fixture
def greedy(tiny_llama):
    report = command("generate", tiny_llama, "--tokens", PROMPT, "--max-new", 8)
    return report["tokens"]


@pytest.fixture
def doubler(tmp_path):
    path = tmp_path / "a graph é.gir"
    path.write_text(
        "graph(%x: bf16[n,2]) { %y = add(%x, %x)"
        " %c = constant() {value=i64[] [7]} return %y, %c }"
    )
    return path


@pytest.mark.parametrize("name", ["u8", "i16", "u16", "u32", "u64"])
def test_integers_keep_their_type_and_wrap(tmp_path, name):
    path = tmp_path / "m.gir"
    path.write_text(f"graph(%x: {name}[2]) {{ %y = add(%x, %x) return %y }}")
    dtype = np.dtype(f"{name[0]}{int(name[1:]) // 8}")
    x = np.array([np.iinfo(dtype).max, 3], dtype)
    y = graft.Session(path).run({"x": x})["y"]
    np.testing.assert_array_equal(y, x + x, strict=True)


def test_an_unsupported_op_is_explained_but_not_run(tmp_path):
    path = tmp_path / "m.gir"
    path.write_text(
        'graph(%x: f32[2]) { %y = opaque(%x) {target="my.Op", types=[f32[2]],'
        ' reason="unknown op"} return %y }'
    )
    assert [entry["op"] for entry in graft.explain(path)["unsupported"]] == ["my.Op"]
    with pytest.raises(graft.Error, match=r"unsupported ops: my\.Op \(1\)"):
        graft.Session(path).run({"x": np.zeros(2, np.float32)})


def test_explain_is_the_commands(tiny_llama):
    model = graft.Model(tiny_llama, dtype="bf16")
    report = graft.explain(model, "cuda:sm_90", pins=[graft.Pin(1, "decomposed")])
    flags = ["--dtype", "bf16", "--target", "cuda:sm_90", "--arm", "1=decomposed"]
    assert report == command("explain", tiny_llama, *flags)
    assert report["fusions"]
    assert [site["phases"]["decode"]["arm"] for site in report["sites"]] == [1, 0]


def test_the_command_explains_an_export_that_has_a_config(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama.parent, tmp_path / "export")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    assert command("explain", folder)["sites"] == graft.explain(tiny_llama)["sites"]


def test_verify(tiny_llama, tmp_path):
    report = graft.verify(tiny_llama, device="cpu")
    assert report["passed"] and [len(site["arms"]) for site in report["sites"]] == 4 * [
        2
    ]
    path = tmp_path / "site.gir"
    path.write_text("graph(%x: f32[1,1,n,8]) { %o = attention(%x, %x, %x) return %o }")
    given = graft.verify(path, {"x": np.ones((1, 1, 3, 8), np.float32)})
    assert given["phases"]["run"] == {"sizes": {"n": 3}, "made_up": False}


def test_a_saved_model_keeps_its_choices(tiny_llama, tmp_path, greedy):
    model = graft.Model(tiny_llama)
    assert model.input_names[0] == "input_ids" and model.output_names[0] == "logits"
    model.optimise("cpu", arm="fused")
    model.save(path := tmp_path / "saved.gir")
    report = command("generate", path, "--tokens", PROMPT, "--device", "cpu")
    assert report["fused_sites"] == 2 and report["tokens"][:8] == greedy


def test_a_session_follows_the_sizes_of_its_inputs(doubler):
    session = graft.Session(doubler)
    for rows in (3, 0, 5):
        x = np.arange(2 * rows).reshape(2, rows).astype(ml_dtypes.bfloat16).T
        outputs = session.run({"x": x})
        assert outputs["y"].dtype == x.dtype and outputs["c"] == 7
        np.testing.assert_array_equal(outputs["y"], x + x, strict=True)
        outputs["c"][...] = 0
    assert list(session.run({"x": x}, ["c"])) == ["c"]
    with pytest.raises(graft.Error, match="n must be in 1..4"):
        graft.Session(doubler, bounds={"n": (1, 4)}).run({"x": x})


def test_a_session_gives_tensors_for_tensors(doubler, device):
    import torch

    x = torch.randn(3, 2, device=device).bfloat16()
    outputs = graft.Session(doubler, device=device).run({"x": x})
    assert torch.equal(outputs["y"], x + x) and outputs["c"].item() == 7


def test_generation_is_the_commands(tiny_llama, greedy):
    assert graft.generate(tiny_llama, np.array(PROMPT), 8) == greedy
    assert graft.generate(tiny_llama, PROMPT, 8, stop=[greedy[2]]) == greedy[:3]
    sampled = command(
        "generate", tiny_llama, "--tokens", PROMPT, "--top-k", 9, "--seed", 3
    )
    assert graft.generate(tiny_llama, PROMPT, top_k=9, seed=3) == sampled["tokens"]


def test_a_batch_streams_and_rolls_back(tiny_llama, greedy):
    decoder = graft.Decoder(tiny_llama, capacity=32, batch=2)
    decoder.feed(PROMPT, [9])
    assert decoder.logits().argmax(1)[0] == greedy[0]
    seen = []

    def listen(sequence, token):
        seen.append(token)
        return sequence == 0

    first, second = decoder.generate(8, on_token=listen)
    assert first == greedy and len(second) == 1 and len(seen) == 9
    decoder.roll_back(5)
    assert decoder.generate(2)[0] == greedy[2:4]
    decoder.reset()
    decoder.feed(PROMPT)
    assert decoder.generate(8) == [greedy, greedy]


def test_a_penalty_and_min_p_follow_the_logits(tiny_llama, greedy):
    decoder = graft.Decoder(tiny_llama, capacity=32)
    decoder.feed(PROMPT)
    assert decoder.generate(8, temperature=9, min_p=1) == [greedy]
    for _ in range(8):
        logits, seen = decoder.logits()[0].copy(), decoder.sequences[0]
        logits[seen] *= np.where(logits[seen] < 0, 3, 1 / 3)
        assert decoder.generate(1, repetition_penalty=3) == [[logits.argmax()]]
    assert decoder.state[0] == (
        ("past_key_values.0.key", "growing", "f32[1,2,32,32]", 8192, 0)
    )


def test_a_callback_that_raises_leaves_the_decoder_usable(tiny_llama, greedy):
    decoder = graft.Decoder(tiny_llama, capacity=16)
    decoder.feed(PROMPT)
    with pytest.raises(graft.Error, match="must not use the decoder"):
        decoder.generate(8, on_token=lambda *_: decoder.reset())
    with pytest.raises(graft.Error, match="capacity") as caught:
        decoder.generate(99)
    assert caught.value.code == "out_of_range"
    assert decoder.generate(7) == [greedy[1:]]


@pytest.mark.parametrize("calls", [1, 4, 5])
def test_a_callback_that_raises_leaves_only_what_it_got(tiny_llama, greedy, calls):
    decoder = graft.Decoder(tiny_llama, capacity=16, batch=2, prompt_chunk=2)
    decoder.feed(PROMPT)
    seen = [list(PROMPT), list(PROMPT)]

    def listen(sequence, token):
        seen[sequence].append(token)
        if sum(map(len, seen)) == 2 * len(PROMPT) + calls:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        decoder.generate(8, on_token=listen)
    assert decoder.sequences == seen
    decoder.generate(3)
    assert decoder.sequences == [(PROMPT + greedy)[: len(x) + 3] for x in seen]


def test_threads_share_a_model(tiny_llama, greedy):
    model = graft.Model(tiny_llama)
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda _: graft.generate(model, PROMPT, 8), range(4))
    assert list(runs) == 4 * [greedy]


def test_a_missing_file_is_named():
    with pytest.raises(graft.Error, match="cannot read nowhere.onnx") as caught:
        graft.Model("nowhere.onnx")
    assert caught.value.code == "not_found"


def test_nvidias_wheels_are_searched(tmp_path):
    folder = tmp_path / "nvidia/cu13/lib"
    folder.mkdir(parents=True)
    empty = ["cc", "-shared", "-xc", os.devnull, "-o", folder / "libnvrtc.so.13"]
    subprocess.run(empty, check=True)
    # An own folder comes first in the path, before any real wheel.
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "GRAFT_LIBRARY_PATH": ""}
    text = subprocess.check_output(["graft", "devices"], env=environment, text=True)
    if "no CUDA backend" in text:
        pytest.skip("this build has no CUDA backend")
    assert "libnvrtc.so.13 is too old" in text


def test_the_stub_names_what_the_module_has():
    def names(body):
        kinds = (ast.FunctionDef, ast.ClassDef)
        return {x.name: x for x in body if isinstance(x, kinds) and x.name[0] != "_"}

    def public(thing):
        return {name for name in dir(thing) if name[0] != "_"}

    body = ast.parse(Path(graft.__file__).with_name("_native.pyi").read_text()).body
    classes = {x.name: x for x in body if isinstance(x, ast.ClassDef)}
    assert set(names(body)) == public(graft._native)
    for name in ("Model", "Session", "Decoder", "Engine"):
        owners = [name, *(base.id for base in classes[name].bases)]
        methods = {method for x in owners for method in names(classes[x].body)}
        assert methods == public(getattr(graft._native, name))
    assert graft.__version__ == metadata.version("graft-attention")
