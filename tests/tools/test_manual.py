"""Runs the manual's commands and graphs, and follows its links.

tests/python runs its Python. Its C and C++ are excerpts of programs that other
tests run.
"""

import re
import shlex
import shutil

import numpy as np
import pytest
from driver import TINY_LLAMA
from manual import BLOCK, PAGES, ROOT, blocks
from safetensors.numpy import save_file

COMMAND = re.compile(r"^(?:\$ )?(?:build/bin/)?graft (?!bench|chat|serve)(.*)\n", re.M)
PROGRAMS = [*(ROOT / "examples").glob("*.c*"), ROOT / "tests/docs/snippets_test.cc"]


@pytest.fixture
def with_files(graft):
    """The names that the manual's commands use."""
    (graft.folder / "examples").symlink_to(ROOT / "examples")
    shutil.copy(TINY_LLAMA, graft.folder)
    inputs = {
        name: np.ones((1, 1), np.int64)
        for name in ("input_ids", "attention_mask", "position_ids")
    }
    for name in ("0.key", "0.value", "1.key", "1.value"):
        inputs[f"past_key_values.{name}"] = np.ones((1, 2, 0, 32), np.float32)
    save_file(inputs, graft.folder / "in.safetensors")
    return graft


def without_measurements(text):
    return re.sub(r"\d+\.\d(e-\d+)?", "#", text).split()


@pytest.mark.parametrize("text", blocks("console"))
def test_a_command_prints_what_is_shown(with_files, text, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before, *rest = COMMAND.split(text)
    if before.startswith("$ graft chat"):
        pytest.skip("it needs a pretrained model; see tests/python/test_chat.py")
    assert rest and not before
    for command, shown in zip(rest[::2], rest[1::2], strict=True):
        printed = with_files(*shlex.split(command)).stdout
        assert without_measurements(printed) == without_measurements(shown)


@pytest.mark.parametrize("text", blocks("sh"))
def test_commands_work_and_scripts_exist(with_files, text):
    for command in COMMAND.findall(text):
        with_files(*shlex.split(command, comments=True))
    for script in re.findall(r"\b(?:scripts|bench|tests)/[\w./-]+", text):
        assert (ROOT / script).exists()
    presets = (ROOT / "CMakePresets.json").read_text()
    assert all(f'"{name}"' in presets for name in re.findall(r"--preset (\S+)", text))


@pytest.mark.parametrize("text", blocks("gir"))
def test_a_graph_fuses_and_verifies(graft, text):
    (graft.folder / "a.gir").write_text(text)
    assert graft.json("verify", "a.gir", "--require-fused")["passed"]


@pytest.mark.parametrize("text", blocks("c", "cpp"))
def test_code_is_an_excerpt_of_a_program(text):
    def squeezed(code):
        return re.sub(r"\s+", "", re.sub(r"^#include.*", "", code, flags=re.M))

    includes = re.findall(r"^#include.*", text, re.M)
    assert any(
        squeezed(text) in squeezed(source) and all(line in source for line in includes)
        for source in (path.read_text("utf-8") for path in PROGRAMS)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def prose(path):
        return BLOCK.sub("", path.read_text("utf-8"))

    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(path), re.M)
            slugs = [
                re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles
            ]
            assert anchor in slugs, f"{target}#{anchor}"
