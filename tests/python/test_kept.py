"""What is kept of a checkpoint, and the commands that take one."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import graft
import pytest
from graft import __main__, _store

PROMPT = [5, 17, 9]


def command(*arguments, code=0, program="graft"):
    line = [program, *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == code, result.stderr
    return result.stdout if code == 0 else result.stderr


@pytest.fixture
def traces(capfd):
    """Checks a folder's tokens against a model's, and says whether it was traced."""
    import torch

    def check(folder, model):
        expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=5)[0, 3:]
        capfd.readouterr()
        assert graft.generate(folder, PROMPT, 5) == expected.tolist()
        return "Tracing" in capfd.readouterr().err

    return check


def test_a_graph_serves_fine_tunes_and_nothing_else(make_model, traces, monkeypatch):
    folder, model = make_model("llama")
    assert traces(folder, model)
    model.lm_head.weight.data.neg_()
    model.save_pretrained(folder / "tuned", max_shard_size="8KB")
    assert (folder / "tuned" / "model.safetensors.index.json").is_file()
    assert not traces(folder / "tuned", model)
    assert traces(*make_model("llama", rms_norm_eps=2.0))
    folder, model = make_model("llama")
    for installed, is_traced in (({"transformers": "0"}, True), (None, False)):
        versions = _store.versions() | installed if installed else {}
        with monkeypatch.context() as patch:
            patch.setattr(_store, "versions", versions.copy)
            patch.setattr(_store, "maker", _store.maker.__wrapped__)
            assert traces(folder, model) == is_traced


def test_races_damage_and_an_unwritable_cache_are_harmless(
    make_model, traces, tmp_path, monkeypatch
):
    folder, model = make_model("llama")
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: graft.generate(folder, PROMPT, 5), "ab")
    assert first == second and not traces(folder, model)
    (kept,) = tmp_path.glob("cache/graphs/*/*.gir")
    kept.write_text(kept.read_text().replace("add(", "sub("))
    assert traces(folder, model) and not traces(folder, model)
    monkeypatch.setenv("GRAFT_CACHE_DIR", str(folder / "config.json" / "cache"))
    assert traces(folder, model)


def test_a_pickle_is_converted_once_and_again_when_it_changes(
    make_model, traces, tmp_path
):
    import torch

    folder, model = make_model("llama", tie_word_embeddings=True)
    (folder / "model.safetensors").unlink()
    for is_first in (True, False):
        model.model.norm.weight.data.neg_()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        assert traces(folder, model) == is_first
        (kept,) = tmp_path.glob("cache/weights/*")
        assert kept.stat().st_mode & 0o077 == 0


def test_the_commands_take_a_checkpoint_and_clear_only_their_own(make_model, tmp_path):
    folder, _ = make_model("llama")
    plain = {"program": __main__.COMMAND}
    assert "python -m graft explain" in command("explain", folder, code=2, **plain)
    tokens = graft.generate(folder, PROMPT, 32)
    for how in ({}, plain):
        report = command("explain", "--target", "cuda:sm_90", "--json", folder, **how)
        assert [site["fused"] for site in json.loads(report)["sites"]] == [True]
        report = command("generate", folder, "--tokens", *PROMPT, "--json", **how)
        assert json.loads(report)["tokens"] == tokens
    assert json.loads(command("verify", folder, "--json"))["passed"]
    cache, digits = tmp_path / "cache", "0123456789abcdef"
    others = [cache / "weights" / "mine", cache / "mine.kernel"]
    own = [cache / "exports" / f"old-{digits}" / "lock", cache / f"{2 * digits}.kernel"]
    for path in others + own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")

    def kinds(*words):
        entries = json.loads(command("cache", *words, "--json"))["entries"]
        return [entry["kind"] for entry in entries]

    assert kinds() == ["graphs", "exports", "kernels"]
    assert "no name in the list" in command("cache", "clear", "mine", code=2)
    assert kinds("clear", "exports") == ["exports"]
    assert kinds("clear") == ["graphs", "kernels"] and kinds("list") == []
    assert all(path.exists() for path in others)


def test_the_launcher_knows_which_flags_take_no_value():
    switches = set()
    for words in (*__main__.TAKE_MODELS, "bench"):
        usage = command(*words.split(), "--help", program=__main__.COMMAND)
        switches |= set(re.findall(r"^ +(--[\w-]+)(?:  |$)", usage, re.MULTILINE))
        switches.update(*re.findall(r"(--[\w-]+),(--[\w-]+)\{false}", usage))
    assert switches == set(__main__.SWITCHES)
