#!/usr/bin/env python3
"""Runs clang-tidy on sources, a group of CMake's unity build at a time.

A group is checked as the text of its sources in one file, so its headers are parsed
once, and the checks that look only at the main file see every source. If it has a
finding, its sources are checked one by one, and those results are the ones that count.

Usage: tidy.py UNITY_BUILD_FOLDER SOURCE...
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLANG_TIDY = [sys.executable, str(Path(sys.executable).with_name("clang-tidy"))]
# nanobind's own definition, which clang-tidy would take for a subtraction.
NOT_OURS = "-DNB_BACKEND_PYPI=nanobind-backend"


@dataclass
class Group:
    sources: list[Path]
    arguments: list[str]  # Those that give clang-tidy the compiler's flags.


def read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def read_groups(build: Path, wanted: set[Path]) -> list[Group]:
    """Each of `wanted` is in one group, though several targets may compile it."""
    groups = []
    left = set(wanted)
    for entry in json.loads((build / "compile_commands.json").read_bytes()):
        members = [unit := Path(entry["file"])]
        if unit.parent.name == "Unity":
            includes = (x for x in read_lines(unit) if x.startswith("#include"))
            members = [Path(line.split('"')[1]) for line in includes]
        if sources := [path for path in map(Path.resolve, members) if path in left]:
            words = [x for x in shlex.split(entry["command"]) if x != NOT_OURS]
            groups.append(Group(sources, ["--", *words[1 : words.index("-o")]]))
            left -= set(sources)
    # clang-tidy guesses the flags of a source that this configuration leaves out.
    return groups + [Group([source], ["-p", str(build)]) for source in sorted(left)]


def join(sources: list[Path]) -> str:
    """An include is repeated only where a source repeats its own."""
    lines: list[str] = []
    for source in sources:
        own = read_lines(source)
        earlier = {line for line in lines if line.startswith("#include ")}
        lines += [line for line in own if line not in earlier or own.count(line) > 1]
    return "\n".join(lines) + "\n"


def findings(source: Path, arguments: list[str]) -> str:
    options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    result = subprocess.run(
        [*CLANG_TIDY, *options, source, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode == 0:
        return ""
    return result.stdout or f"clang-tidy ended with {result.returncode}\n"


def check(build: Path, group: Group) -> bool:
    if len(group.sources) > 1:
        joined = build / ("_".join(group.sources[0].relative_to(ROOT).parts))
        joined.write_text(join(group.sources), encoding="utf-8")
        if not findings(joined, group.arguments):
            return True
        print(f"Checking the sources of {joined} one by one.", flush=True)
    report = "".join(findings(source, group.arguments) for source in group.sources)
    print(report, end="", flush=True)
    return not report


def main() -> int:
    build, *sources = (Path(name).resolve() for name in sys.argv[1:])
    groups = read_groups(build, set(sources))
    # The largest go first, so that the cores finish together.
    groups.sort(key=lambda group: -sum(path.stat().st_size for path in group.sources))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda group: check(build, group), groups))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
