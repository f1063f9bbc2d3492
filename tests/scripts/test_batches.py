"""Joining sources must change neither their meaning nor what clang-tidy finds."""

import json
import shutil

import batch_sources
import pytest
import tidy


def private(text):
    return f"namespace {{\n{text}\n}}  // namespace\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    shutil.copy(batch_sources.ROOT / ".clang-tidy", tmp_path)
    for module in (batch_sources, tidy):
        monkeypatch.setattr(module, "ROOT", tmp_path)

    def write(**texts):
        paths = [tmp_path / name.replace("_", ".") for name in texts]
        for path, text in zip(paths, texts.values(), strict=True):
            path.write_text(text)
        return paths

    return write


@pytest.mark.parametrize(
    "first, second, joined",
    [
        (private("int Load(int x);"), private("int Store(int x);"), True),
        (private("int Load(int x);"), "int F(G g) { return g.Load(); }  // Load", True),
        (private("int Load(int x);"), private("int Load(double x);"), False),
        (private("std::map<int, A<B>>\nLoad(int x);"), "int x = Load(1.5);", False),
        (private("constexpr int kLimit = 1;"), private("struct kLimit {};"), False),
        (private("using std::vector;"), "std::vector<int> x;", False),
        (private("using enum Colour;"), "int x;", False),
        ("int x;", "#define NDEBUG\n#include <cassert>", False),
        ("int main() {}", "int main() {}", False),
        ('#include "graft/check.h"', private("void Check(long x);"), False),
        (private("void Check(long x);"), '#include "graft/check.h"', False),
    ],
)
def test_sources_are_joined_only_if_they_cannot_tell(write, first, second, joined):
    *sources, _ = write(a_cc=first, b_cc=second, check_h="void Check(int x);")
    assert len(batch_sources.make_batches(sources, 1000)) == (1 if joined else 2)


@pytest.mark.parametrize(
    "flaw, check",
    [
        ("", None),
        ("namespace n { struct S; }\nusing n::S;", "misc-unused-using-decls"),
        ("#include <stddef.h>\n#include <stddef.h>", "readability-duplicate-include"),
        ("int* pointer = 0;", "modernize-use-nullptr"),
    ],
)
def test_a_batch_hides_no_finding(write, tmp_path, capsys, flaw, check):
    sources = write(a_cc="#include <stddef.h>", b_cc="#include <stddef.h>\n" + flaw)
    build = tmp_path / "build"
    build.mkdir()
    commands = [
        {"directory": str(build), "file": str(path), "command": f"c++ -c {path}"}
        for path in sources
    ]
    (build / "compile_commands.json").write_text(json.dumps(commands))
    assert tidy.check(build, ("-std=c++20",), sources) == (check is None)
    printed = capsys.readouterr().out
    assert (check in printed and "b.cc:" in printed) if check else printed == ""
