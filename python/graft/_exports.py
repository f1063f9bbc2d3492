"""Exports of Hugging Face models, made once and kept in the cache folder."""

import argparse
import contextlib
import fcntl
import hashlib
import io
import logging
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from . import _pretrained

PACKAGE = Path(__file__).parent
GRAPH = "model.onnx"


def cache_folder() -> Path:
    """Below that of the kernels."""
    if own := os.environ.get("GRAFT_CACHE_DIR"):
        return Path(own, "exports")
    shared = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(shared, "graft", "exports")


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def family_name(model: str, dtype: str) -> str:
    """It is the same for all versions of a model."""
    source = Path(model).resolve() if Path(model).is_dir() else Path(model)
    label = re.sub(r"[^\w.-]", "-", source.name, flags=re.ASCII)
    return f"{label[:64]}-{dtype}-{digest(source)}"


def version_name(model: str) -> str:
    """It changes whenever the export would."""
    exporter = [PACKAGE / "_pretrained.py", *sorted(PACKAGE.glob("_export/*.py"))]
    # A snapshot's path holds its commit. A user's own files can change in place.
    files = _pretrained.source_files(model) if Path(model).is_dir() else []
    return digest(
        _pretrained.source_folder(model),
        [path.read_bytes() for path in exporter],
        [(x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in files],
    )


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """PyTorch prints whole graphs and tracebacks when an export fails."""
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def write(model: str, dtype: str, folder: Path) -> None:
    print(f"Exporting {model} in {dtype}. This is done once.", file=sys.stderr)
    from . import _export

    options = argparse.Namespace(model=model, dtype=dtype, attention=None)
    loaded = _export.load_model(options)
    with quiet():
        _export.export(loaded, folder / GRAPH)


def add(entry: Path, model: str, dtype: str) -> None:
    """It takes the place of the model's earlier exports, each as large as it is."""
    draft = entry.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        write(model, dtype, draft)
        for earlier in entry.parent.iterdir():
            if earlier.is_dir() and earlier != draft:
                shutil.rmtree(earlier, ignore_errors=True)
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def exported(model: str, dtype: str) -> Iterator[Path]:
    """The model's .onnx file. An entry appears whole, and one process makes it."""
    family = cache_folder() / family_name(model, dtype)
    entry = family / version_name(model)
    if (entry / GRAPH).is_file():
        yield entry / GRAPH
        return
    with contextlib.ExitStack() as stack:
        try:
            # The weights may be private.
            family.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(open(family / "lock", "a"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            print(f"The export will not be kept: {error}", file=sys.stderr)
            entry = Path(stack.enter_context(tempfile.TemporaryDirectory()), "export")
        if not (entry / GRAPH).is_file():
            add(entry, model, dtype)
        yield entry / GRAPH
