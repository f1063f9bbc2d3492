"""No folders include each other, directly or through others."""

import graphlib
import os
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
INCLUDE = re.compile(r'^\s*#\s*include "graft/([^"]+/[^"]+)"', re.M)


def sources(root):
    for folder, below, names in os.walk(root):
        if Path(folder) == root:
            below[:] = [name for name in below if not name.startswith((".", "build"))]
        paths = (Path(folder, name) for name in names)
        yield from (path for path in paths if path.suffix in (".cc", ".cuh", ".h"))


def find_cycle(root):
    """An include for each edge of one cycle; a subfolder is a folder of its own."""
    edges = defaultdict(dict)
    for path in sorted(sources(root)):
        source = path.relative_to(root)
        for header in map(Path, INCLUDE.findall(path.read_text(encoding="utf-8"))):
            if header.parent != source.parent:
                edges[source.parent][header.parent] = f"{source} includes {header}"
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        folders = error.args[1]
        return [edges[b][a] for a, b in zip(folders, folders[1:], strict=False)]
    return []


def test_no_folders_include_each_other():
    assert find_cycle(ROOT) == []


@pytest.mark.parametrize("folders", [["a", "a/b"], ["a", "b", "c"]])
def test_a_cycle_is_found(tmp_path, folders):
    for folder, following in zip(folders, folders[1:] + folders, strict=False):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "x.h").write_text(f'#include "graft/{following}/x.h"\n')
    assert len(find_cycle(tmp_path)) == len(folders)
