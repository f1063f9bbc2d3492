"""Runs the manual's Python."""

import pytest
from manual import ROOT, blocks


@pytest.mark.parametrize("text", blocks("python"))
def test_snippet_runs(text, tmp_path, monkeypatch):
    if "import torch" in text:
        pytest.importorskip("torch")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    assert "assert " in text, "a snippet states its result"
    exec(text, {})
