"""The exporter's graphs, and how it treats files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import graft
import numpy as np
import pytest

torch = pytest.importorskip("torch")
import onnx  # noqa: E402
from graft import _export  # noqa: E402
from graft._export.publish import drafted  # noqa: E402

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/export_model.py"


def test_the_script_needs_no_package_and_sets_every_tensor_that_it_keeps(tmp_path):
    shape = dict(model_type="qwen2", vocab_size=4096, hidden_size=32)
    shape |= dict(intermediate_size=32, num_hidden_layers=1)
    shape |= dict(num_attention_heads=2, num_key_value_heads=1)
    (config := tmp_path / "shape.json").write_text(json.dumps(shape))
    path = tmp_path / "model.onnx"
    # glibc then fills new memory with a byte that makes huge floats.
    environment = os.environ | {"MALLOC_PERTURB_": "129", "PYTHONPATH": ""}
    command = [sys.executable, SCRIPT, config, path, "--no-weights"]
    subprocess.run(command, env=environment, check=True)
    assert sorted(tmp_path.iterdir()) == [path, config]
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    kept = [x for x in tensors if x.name.startswith("model.") and x.raw_data]
    assert kept and any(x.external_data for x in tensors)
    for tensor in kept:
        assert np.abs(onnx.numpy_helper.to_array(tensor)).max() <= 1, tensor.name


def test_longrope_switches_in_the_graph(make_model, tmp_path):
    rope = dict(rope_type="longrope", rope_theta=100.0, factor=4.0)
    rope |= dict(short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    rope |= dict(original_max_position_embeddings=8)
    _, model = make_model("llama", max_position_embeddings=32, rope_parameters=rope)
    _export.export(model, path := tmp_path / "model.onnx")
    session = graft.Session(path, device="cpu")
    for length in (9, 8):
        ids = torch.arange(length)[None]
        inputs = dict(input_ids=ids, position_ids=ids)
        inputs["attention_mask"] = torch.ones_like(ids)
        for name in _export.cache_names("past_key_values", 2):
            inputs[name] = torch.zeros(1, 1, 0, 16)
        got = session.run(inputs)["logits"]
        torch.testing.assert_close(got, model(ids).logits, rtol=0, atol=2e-4)


def test_it_never_replaces_a_file_of_the_model(make_model, tmp_path, capsys):
    folder, _ = make_model("llama")
    (tmp_path / "link.onnx").symlink_to(folder / "config.json")
    (tmp_path / "pair.onnx.data").hardlink_to(folder / "model.safetensors")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for model, output in [
        (folder, folder / "model.safetensors"),
        (folder, tmp_path / "link.onnx"),
        (folder, tmp_path / "pair.onnx"),
        (folder / "config.json", folder / "config.json"),
    ]:
        assert _export.main([str(model), str(output)]) == 2
        assert "it is the model's" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


def test_files_appear_whole_and_keep_their_mode(tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "model.onnx.data"
    path.write_text("old")
    path.chmod(0o600)
    with pytest.raises(OSError, match="full"), drafted(path) as draft:
        draft.write_text("half")
        raise OSError("the disk is full")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
    with drafted(path) as draft:
        draft.write_text("new")
        draft.with_name(data.name).write_text("weights")
    files = {x: (x.read_text(), x.stat().st_mode & 0o777) for x in tmp_path.iterdir()}
    assert files == {path: ("new", 0o600), data: ("weights", 0o600)}
