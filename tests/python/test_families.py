"""A tiny checkpoint for each kind of state. scripts/check_families.py checks all."""

import json
import subprocess
import sys

import graft
import pytest

pytest.importorskip("transformers")

import check_families
import tiny_checkpoints


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("gpt_oss", ["growing", "windowed"]),
        ("lfm2", ["growing", "recurrent"]),
        ("mamba2", ["recurrent"]),
        # Its state of token ids starts as the stop token, not as zeros.
        ("qwen4_exp_text", ["growing", "recurrent"]),
    ],
)
def test_a_family_gives_transformers_logits(
    family, kinds, device, tmp_path, monkeypatch
):
    if family == "qwen4_exp_text":
        # Earlier releases loop over the keys that each token picks.
        pytest.importorskip("transformers", minversion="5.27")
    monkeypatch.setenv("GRAFT_CACHE_DIR", str(tmp_path / "cache"))
    folder = tmp_path / family
    tiny_checkpoints.save(family, folder)
    wanted = tiny_checkpoints.answers(family, folder)
    error, found = check_families.compared(
        graft.Model(folder), wanted, {"device": device}
    )
    assert error <= check_families.TOLERANCE
    assert found == kinds
    error, _ = check_families.engine_compared(
        graft.Model(folder), wanted, {"device": device}
    )
    assert error <= check_families.TOLERANCE
    if family in ("lfm2", "mamba2"):
        command = [sys.executable, "-m", "graft", "generate", folder, "--tokens", "1,2"]
        report = subprocess.check_output([*command, "--max-new", "1", "--json"])
        assert json.loads(report)["precautions"] == []


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "kimi_linear"])
def test_each_recurrent_layer_of_a_hybrid_fuses(family, device, tmp_path, monkeypatch):
    pytest.importorskip("transformers", minversion="5.27")
    monkeypatch.setenv("GRAFT_CACHE_DIR", str(tmp_path / "cache"))
    tiny_checkpoints.save(family, tmp_path / family)
    model = graft.Model(tmp_path / family)
    wanted = tiny_checkpoints.answers(family, tmp_path / family)
    error, _ = check_families.compared(model, wanted, {"device": device})
    assert error <= check_families.TOLERANCE
    report = graft.explain(model, target="cuda:sm_90")
    states = [x for x in report["state"] if x["name"].endswith(".recurrent")]
    tokens = [x for x in report["fusions"] if x["kind"] == "recurrence"]
    assert len(tokens) == len(states) > 0
    assert all(site["fused"] for site in report["sites"])
