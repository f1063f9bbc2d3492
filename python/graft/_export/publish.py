"""Puts an export's files in place whole, and keeps the modes of those replaced."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._errors import Error


def check_target(path: Path, inputs: Iterable[Path] = ()) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise Error(f"cannot write {path}: it is not a regular file")
    for source in inputs:
        if path.samefile(source):
            raise Error(f"cannot write {path}: it is the model's {source.name}")
    if not os.access(path, os.W_OK):
        raise Error(f"cannot write {path}: it is read-only")


def inherit(draft: Path, old: Path) -> None:
    status = old.stat()
    # Only root may give a file away, but anyone may keep a group of theirs.
    for owner in (status.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(draft, owner, status.st_gid)
    shutil.copymode(old, draft)


def publish(folder: Path, path: Path) -> None:
    graph = folder / path.name
    drafts = [*(x for x in folder.iterdir() if x != graph), graph]
    # A link stays, and the file that it names is replaced.
    targets = [(path.parent / draft.name).resolve() for draft in drafts]
    for draft, target in zip(drafts, targets, strict=True):
        check_target(target)
        # New weights are as private as the graph that they belong to.
        if old := next(filter(Path.exists, (target, path)), None):
            inherit(draft, old)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
    if any(target.exists() for target in targets[:-1]):
        # The old graph must never be found beside the new weights.
        targets[-1].unlink(missing_ok=True)
    for draft, target in zip(drafts, targets, strict=True):
        draft.replace(target)


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Where to write `path`, and the files beside it. A failure leaves no trace."""
    check_target(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    beside = path.resolve().parent
    with tempfile.TemporaryDirectory(prefix=".export-", dir=beside) as folder:
        yield Path(folder, path.name)
        publish(Path(folder), path)
