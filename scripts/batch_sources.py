#!/usr/bin/env python3
"""Sorts C++ sources into batches that mean the same as one translation unit.

Most of a compiler's time on a source goes to headers and templates that its
neighbours have too. Joining sources saves that, but shows each one the private names
of those before it. So sources share a batch only if none of them can tell.

It reads declarations from the left margin, where clang-format puts them. As a
command, it prints a batch number for each source, as a CMake list.
"""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# About 15 s of compiling. Larger batches save little more, and leave cores idle.
BUILD_BYTES = 60_000

COMMENT_OR_STRING = re.compile(r'//.*|R"(\w*)\((?s:.*?)\)\1"|"(?:[^"\\\n]|\\.)*"')
INCLUDE = re.compile(r'^#include "graft/(.+)"', re.M)
PRIVATE = re.compile(r"^namespace \{$.*?^\}  // namespace$", re.M | re.S)
# The name of a type, or else the last name before a value or parameters.
DECLARATION = re.compile(
    r"^(?:(?:class|struct|union|concept|enum(?: class)?) (\w+)"
    r"|(?!template|namespace)[A-Za-z\[](?:[^=({;<]|<[^;{=]*?>)*?"
    r"\b(?<!::)(\w+)(?:\[\w*\])*\s*[=({;])",
    re.M,
)
USING = re.compile(r"^using [\w:]*::(\w+);", re.M)
MENTION = re.compile(r"(?<![.\w])(?<!->)\w+")
# These change what the headers mean, or what follows.
STAYS_ALONE = re.compile(r"^#\s*(define|undef|pragma)", re.M)
# These bring in names that the source does not spell out.
COMES_LAST = re.compile(r"^(using (enum|namespace) |enum (?!class)|static )", re.M)


@cache
def read(path: Path) -> str:
    """Generated files may not exist yet."""
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def code(text: str) -> str:
    return COMMENT_OR_STRING.sub("", text)


def declared(text: str) -> set[str]:
    return {kind or other for kind, other in DECLARATION.findall(code(text))}


@cache
def header_names(header: Path) -> set[str]:
    return declared(read(header))


@cache
def mentions(path: Path) -> set[str]:
    return set(MENTION.findall(code(read(path))))


@cache
def headers(path: Path) -> set[Path]:
    """The project's headers that a file includes, directly or not."""
    direct = {ROOT / name for name in INCLUDE.findall(read(path))}
    return direct.union(*map(headers, direct))


@cache
def private_names(source: Path) -> set[str]:
    text = read(source)
    names = set(USING.findall(code(text))) | ({"main"} & declared(text))
    return names.union(*map(declared, PRIVATE.findall(text)))


@dataclass
class Batch:
    sources: list[Path] = field(default_factory=list)
    headers: set[Path] = field(default_factory=set)
    private_names: set[str] = field(default_factory=set)
    size: int = 0
    closed: bool = False

    def can_take(self, source: Path) -> bool:
        new_files = {source} | (headers(source) - self.headers)
        strangers = self.headers - headers(source)
        return not (
            self.closed
            or any(self.private_names & mentions(path) for path in new_files)
            or any(private_names(source) & header_names(path) for path in strangers)
        )

    def add(self, source: Path) -> None:
        self.sources.append(source)
        self.headers |= headers(source)
        self.private_names |= private_names(source)
        self.size += len(read(source))
        self.closed = stays_alone(source) or comes_last(source)


def stays_alone(source: Path) -> bool:
    return not source.is_relative_to(ROOT) or bool(
        not read(source) or STAYS_ALONE.search(code(read(source)))
    )


def comes_last(source: Path) -> bool:
    return bool(COMES_LAST.search(code(read(source))))


def make_batches(sources: Iterable[Path], most_bytes: int) -> list[list[Path]]:
    """Each batch keeps the order of `sources`, and must be joined in it."""
    batches: list[Batch] = []
    for source in sources:
        room = most_bytes - len(read(source))
        fitting = (
            batch
            for batch in ([] if stays_alone(source) else batches)
            if batch.size <= room and batch.can_take(source)
        )
        chosen = next(fitting, None)
        if chosen is None:
            batches.append(chosen := Batch())
        chosen.add(source)
    return [batch.sources for batch in batches]


def main() -> None:
    sources = [Path(name).resolve() for name in sys.argv[1:]]
    batches = make_batches(sources, BUILD_BYTES)
    numbers = {source: i for i, batch in enumerate(batches) for source in batch}
    print(";".join(str(numbers[source]) for source in sources), end="")


if __name__ == "__main__":
    main()
