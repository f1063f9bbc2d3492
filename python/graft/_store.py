"""What the entries of the cache folder share: their names, and making one."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from . import _native
from ._errors import Error

PACKAGE = Path(__file__).parent
# The code that decides what an entry holds.
SOURCES: tuple[str, ...] = ("_checkpoint/*.py", "_fx/*.py", "_gguf/*.py")
SOURCES += ("_builder.py", "_pretrained*.py", "_tokenizer.py", "_traceable.py")
LIBRARIES = ("tokenizers", "torch", "transformers")


def cache_folder() -> Path | None:
    folder = _native.cache_folder()
    return Path(os.fsdecode(folder)) if folder else None


def digest(parts: Iterable[bytes]) -> str:
    whole = hashlib.sha256()
    for part in parts:
        whole.update(b"%d:" % len(part))
        whole.update(part)
    return whole.hexdigest()[:16]


def entry_name(label: str, key: str) -> str:
    """`graft cache` lists, and clears, only names of this form."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '_', label)[:48]}-{key}"


@functools.cache
def versions() -> dict[str, str]:
    """Of those libraries that are installed. importlib.metadata is slow to import."""
    found: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for entry in sorted(os.listdir(folder or ".")):
                name, _, version = entry.partition("-")
                if name in LIBRARIES and entry.endswith((".dist-info", ".egg-info")):
                    found.setdefault(name, version)
    return found


@functools.cache
def maker() -> str:
    """It stands for Graft's code and, after the dot, for the libraries' versions."""
    paths = [path for pattern in SOURCES for path in sorted(PACKAGE.glob(pattern))]
    libraries = repr(sorted(versions().items())).encode()
    return f"{digest(path.read_bytes() for path in paths)}.{digest([libraries])}"


def usable(path: Path) -> list[Path]:
    """An entry's file; or, without the libraries, those that any of them have made."""
    if len(versions()) == len(LIBRARIES):
        return [path]
    libraries = maker().partition(".")[2]
    return sorted(path.parent.glob(path.name.replace(libraries, "*")))


def require(name: str, *modules: str, extra: str = "chat") -> None:
    import importlib.util

    if missing := [x for x in modules if not importlib.util.find_spec(x)]:
        raise Error(
            f"{name} needs {', '.join(missing)}: "
            f"install graft-attention with [{extra}]",
            "unavailable",
        )


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def working(task: str) -> Iterator[None]:
    """Names a task on stderr. On a terminal it also counts the seconds."""
    terminal = sys.stderr
    if not terminal.isatty():
        say(task)
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def count() -> None:
        print(task, file=terminal, flush=True)
        while not done.wait(1):
            seconds = time.monotonic() - start
            print(f"{seconds:4.0f} s", end="\r", file=terminal, flush=True)
        print(" " * 8, end="\r", file=terminal, flush=True)

    counter = threading.Thread(target=count, daemon=True)
    counter.start()
    try:
        yield
    finally:
        done.set()
        counter.join()
