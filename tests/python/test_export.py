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


def tiny_with_encoder(kind):
    """With the inputs of two rows."""
    import transformers

    transformers.set_seed(3)
    ids = dict(decoder_start_token_id=2, eos_token_id=1, pad_token_id=0)
    if kind == "t5":
        sizes = dict(d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
        config = transformers.T5Config(
            vocab_size=40, initializer_factor=4.0, **sizes, **ids
        )
        tokens = torch.tensor([[5, 17, 9, 30, 1], [8, 1, 0, 0, 0]])
        inputs = dict(input_ids=tokens, attention_mask=(tokens > 0).long())
        return transformers.T5ForConditionalGeneration(config), inputs
    sizes = dict(d_model=32, num_mel_bins=4, max_source_positions=6, init_std=0.4)
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2}
        sizes[f"{part}_ffn_dim"] = 32
    config = transformers.WhisperConfig(vocab_size=40, bos_token_id=1, **sizes, **ids)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        suppress_tokens=[4, 7], begin_suppress_tokens=[1, 12], **ids
    )
    model.generation_config.lang_to_id = {"<|en|>": 30, "<|de|>": 31, "<|fr|>": 32}
    model.generation_config.no_timestamps_token_id = 39
    return model, dict(input_features=torch.randn(2, 4, 12))


@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_a_model_with_an_encoder_gives_the_tokens_of_transformers(kind, tmp_path):
    model, inputs = tiny_with_encoder(kind)
    output = model.eval().generate(
        **inputs, max_new_tokens=8, return_dict_in_generate=True
    )
    wanted = [[x for x in row if x] for row in output["sequences"].tolist()]
    _export.export_with_encoder(model, path := tmp_path / "model.onnx")
    for source in (path, graft.Model(path)):
        decoder = graft.Decoder(source, device="cpu", capacity=16, batch=2)
        assert decoder.encoder_inputs == list(inputs)
        decoder.encode(**inputs)
        decoder.generate(8)
        assert [[x for x in row if x] for row in decoder.sequences] == wanted
    first = (
        inputs["input_ids"][0]
        if kind == "t5"
        else {k: x[:1] for k, x in inputs.items()}
    )
    added = graft.generate(path, first, 8, device="cpu")
    assert decoder.sequences[0][-len(added) :] == added
