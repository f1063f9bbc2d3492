"""Exports of Hugging Face models, made once and kept in the cache folder."""

import argparse
import contextlib
import fcntl
import hashlib
import logging
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

EXPORTER = Path(__file__).with_name("_export.py")
GRAPH = "model.onnx"


def cache_folder() -> Path:
    """Below that of the kernels."""
    if own := os.environ.get("GRAFT_CACHE_DIR"):
        return Path(own, "exports")
    shared = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(shared, "graft", "exports")


def entry_name(model: str, dtype: str) -> str:
    """It changes whenever the export would."""
    from transformers.utils import cached_file

    # A snapshot's path holds its commit. A user's own files can change in place.
    folder = Path(cached_file(model, "config.json")).parent.resolve()
    facts: list[object] = [folder, dtype, EXPORTER.read_bytes()]
    if Path(model).is_dir():
        files = sorted(path for path in folder.iterdir() if path.is_file())
        facts += [(x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in files]
    label = re.sub(r"[^\w.-]", "-", Path(model).resolve().name, flags=re.ASCII)
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    return f"{label[:64]}-{dtype}-{digest[:16]}"


def write(model: str, dtype: str, folder: Path) -> None:
    print(f"Exporting {model} in {dtype}. This is done once.", file=sys.stderr)
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        from . import _export

        warnings.simplefilter("ignore")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        options = argparse.Namespace(model=model, dtype=dtype, attention=None)
        _export.export(_export.load_model(options), folder / GRAPH)


@contextlib.contextmanager
def exported(model: str, dtype: str) -> Iterator[Path]:
    """The model's .onnx file. An entry appears whole, and one process makes it."""
    entry = cache_folder() / entry_name(model, dtype)
    if (entry / GRAPH).is_file():
        yield entry / GRAPH
        return
    with contextlib.ExitStack() as stack:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(open(f"{entry}.lock", "w"))
        except OSError as error:
            print(f"The export will not be kept: {error}", file=sys.stderr)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            write(model, dtype, folder)
            yield folder / GRAPH
            return
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (entry / GRAPH).is_file():
            draft = Path(f"{entry}.draft")
            for stale in (entry, draft):
                shutil.rmtree(stale, ignore_errors=True)
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            write(model, dtype, draft)
            draft.rename(entry)
    yield entry / GRAPH
