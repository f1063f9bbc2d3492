"""A checkpoint's graph: traced at its first use, and kept by its configuration."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from . import _native, _store
from ._errors import Error
from ._hub import CONFIG, SAFETENSORS, Source


class Ready(NamedTuple):
    """What the library loads. Unless `is_kept`, some of it is soon deleted."""

    folder: Path  # Or a GGUF file.
    graph: Path
    is_kept: bool


def scratch(stack: contextlib.ExitStack, what: str, why: object) -> Path:
    import tempfile

    _store.say(f"{what} will not be kept: {why}")
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="graft-")))


def convert(source: Source, target: Path) -> None:
    """Makes `target` a checkpoint with the same settings, and with safetensors."""
    _store.require(source.name, *source.libraries)
    with _store.working(f"Converting {source.name} to safetensors. This is done once."):
        from ._checkpoint import files

        places = files.convert_pickles(source.folder, target)
    (target / SAFETENSORS[1]).write_text(json.dumps({"weight_map": places}))
    for name in (CONFIG, "generation_config.json"):
        (target / name).symlink_to(source.folder.resolve() / name)


def opens(folder: Path) -> bool:
    try:
        _native.find_graph(os.fsencode(folder), "any")
    except Error:
        return False
    return True


def keep_converted(source: Source, entry: Path) -> None:
    """It appears whole, and takes the place of the folder's earlier ones."""
    import shutil

    draft = entry.with_name(_store.entry_name("draft", os.urandom(8).hex()))
    # The weights may be private.
    draft.mkdir(mode=0o700, parents=True)
    try:
        convert(source, draft)
        for earlier in entry.parent.glob(f"{entry.name.rpartition('-')[0]}-*"):
            if earlier != entry or not opens(entry):
                shutil.rmtree(earlier, ignore_errors=True)
        # Another process may have been faster.
        with contextlib.suppress(OSError):
            draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def converted(
    source: Source, pickles: Sequence[Path], stack: contextlib.ExitStack
) -> tuple[Path, bool]:
    """With whether it is kept."""
    try:
        stamps = [(x.name, x.stat().st_size, x.stat().st_ctime_ns) for x in pickles]
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from None
    place = source.folder.resolve()
    label = f"{Path(source.name).name[:30]}-{_store.digest([os.fsencode(place)])}"
    why: object = "there is no cache folder"
    if cache := _store.cache_folder():
        name = _store.entry_name(label, _store.digest([repr(stamps).encode()]))
        entry = cache / "weights" / name
        try:
            if not opens(entry):
                keep_converted(source, entry)
            return entry, True
        except OSError as error:
            why = error
    folder = scratch(stack, "The converted weights", why)
    convert(source, folder)
    return folder, False


def find(folder: Path, name: str) -> tuple[Path | None, bool]:
    path, is_kept = _native.find_graph(os.fsencode(folder), name)
    return Path(os.fsdecode(path)) if path else None, is_kept


def graph_of(
    source: Source, folder: Path, dtype: str | None, stack: contextlib.ExitStack
) -> tuple[Path, bool]:
    """With whether it is kept."""
    name = f"{dtype or 'own'}.{_store.maker()}"
    path, is_kept = find(folder, name)
    for other in _store.usable(path) if path else ():
        if is_kept if other == path else find(folder, other.stem)[1]:
            return other, True
    _store.require(source.name, *source.libraries)
    if not source.is_gguf:
        source.fetch("generation_config.json")
    with _store.working(f"Tracing {source.name}. This is done once."):
        from . import _checkpoint

        graph = _checkpoint.trace(folder, dtype, name=source.name)._handle
    now, is_kept = find(folder, name)
    if now != path:
        raise Error(f"{source.name} changed while it was being read")
    # Another process was faster, and may be reading its files.
    if path is not None and is_kept:
        return path, True
    why: object = "there is no cache folder"
    if path is not None:
        try:
            graph.keep(os.fsencode(path))
            return path, True
        except Error as error:
            why = error
    path = scratch(stack, "The graph", why) / "model.gir"
    graph.save(os.fsencode(path))
    return path, False


@contextlib.contextmanager
def ready(source: Source, dtype: str | None = None) -> Iterator[Ready]:
    """Does whatever is still to be done. `dtype` is the type to trace in."""
    with contextlib.ExitStack() as stack:
        folder, has_weights = source.path, True
        weights = source.weights()
        if weights[0].suffix == ".bin":
            folder, has_weights = converted(source, weights, stack)
        graph, has_graph = graph_of(source, folder, dtype, stack)
        yield Ready(folder, graph, has_weights and has_graph)
