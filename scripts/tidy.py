#!/usr/bin/env python3
"""Runs clang-tidy on sources, in batches that parse their headers once.

A batch is the text of its sources in one file, so the checks that look only at the
main file see all of them. If it has a finding, its sources are checked one by one,
and those results are the ones that count.

Usage: tidy.py BUILD_FOLDER SOURCE...
"""

import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batch_sources import ROOT, make_batches, read

BATCH_BYTES = 150_000
CLANG_TIDY = [sys.executable, str(Path(sys.executable).with_name("clang-tidy"))]

Flags = tuple[str, ...]


def read_flags(build: Path) -> dict[Path, Flags]:
    flags = {}
    for entry in json.loads(read(build / "compile_commands.json")):
        words = shlex.split(entry["command"])
        flags[Path(entry["file"]).resolve()] = tuple(words[1 : words.index("-o")])
    return flags


def join(sources: list[Path]) -> str:
    """An include is repeated only where a source repeats its own."""
    lines: list[str] = []
    for source in sources:
        own = read(source).splitlines()
        earlier = {line for line in lines if line.startswith("#include ")}
        lines += [line for line in own if line not in earlier or own.count(line) > 1]
    return "\n".join(lines) + "\n"


def findings(*arguments: str | Path) -> str:
    result = subprocess.run(
        [*CLANG_TIDY, "--quiet", f"--config-file={ROOT / '.clang-tidy'}", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode == 0:
        return ""
    return result.stdout or f"clang-tidy ended with {result.returncode}\n"


def check(build: Path, flags: Flags, sources: list[Path]) -> bool:
    if len(sources) > 1:
        joined = build / ("_".join(sources[0].relative_to(ROOT).parts))
        joined.write_text(join(sources), encoding="utf-8")
        if not findings(joined, "--", *flags):
            return True
        print(f"Checking the sources of {joined} one by one.", flush=True)
    report = "".join(findings("-p", build, source) for source in sources)
    print(report, end="", flush=True)
    return not report


def main() -> int:
    build, *sources = (Path(name).resolve() for name in sys.argv[1:])
    known = read_flags(build)
    alike: dict[Flags, list[Path]] = defaultdict(list)
    for source in sorted(sources):
        alike[known.get(source, ())].append(source)
    # clang-tidy guesses the flags of a source that this configuration leaves out.
    jobs: list[tuple[Flags, list[Path]]] = [((), [one]) for one in alike.pop((), [])]
    for flags, group in alike.items():
        jobs += [(flags, batch) for batch in make_batches(group, BATCH_BYTES)]
    # The largest go first, so that the cores finish together.
    jobs.sort(key=lambda job: -sum(len(read(source)) for source in job[1]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda job: check(build, *job), jobs))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
