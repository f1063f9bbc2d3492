"""Finds a checkpoint's files: in a folder, in the Hub's cache, or on the Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from . import _store
from ._errors import Error, reason

CONFIG = "config.json"
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
FILE_TYPES = (".onnx", ".gir", ".json", ".safetensors", ".bin", ".pt", ".pth", ".gguf")


def is_hub_name(source: object) -> bool:
    """A file or a folder of that name comes first."""
    return (
        isinstance(source, str)
        and HUB_NAME.fullmatch(source) is not None
        and not source.lower().endswith(FILE_TYPES)
        and not os.path.lexists(source)
    )


def is_checkpoint(source: str | os.PathLike[str]) -> bool:
    return is_hub_name(source) or os.path.isfile(Path(os.fsdecode(source), CONFIG))


def is_checkpoint_alone(source: str | os.PathLike[str]) -> bool:
    """A decoder takes the ONNX files of a folder that has both."""
    folder = Path(os.fsdecode(source))
    names = ("model.onnx", "decoder*.onnx")
    exports = (x.glob(name) for x in (folder, folder / "onnx") for name in names)
    return is_checkpoint(source) and not any(map(any, exports))


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {reason(error)}") from None
    if not isinstance(fields, dict):
        raise Error(f"{path}: not a JSON object")
    return fields


def cached_snapshot(name: str) -> Path | None:
    """The library's own look-up takes longer to import than a model does to start."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    try:
        commit = (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None
    snapshot = repository / "snapshots" / commit
    return snapshot if (snapshot / CONFIG).is_file() else None


class Source:
    """A checkpoint, whose `folder` has at least its config.json.

    A name stands for the commit that was downloaded last, or with `update` for the
    newest. Only what is missing is asked of the Hub.
    """

    def __init__(self, source: str | os.PathLike[str], *, update: bool = False) -> None:
        self.name = os.fsdecode(source)
        self.commit: str | None = None
        if not is_hub_name(source):
            self.folder = Path(self.name)
            if not (self.folder / CONFIG).is_file():
                raise Error(f"{self.name} is not a folder with a {CONFIG}", "not_found")
            return
        _store.require(f"{self.name} is no file or folder; the Hub", "huggingface_hub")
        snapshot = None if update else cached_snapshot(self.name)
        self.folder = snapshot or self._download(CONFIG).parent
        self.commit = self.folder.name

    def _download(self, file: str) -> Path:
        import huggingface_hub

        try:
            return Path(
                huggingface_hub.hf_hub_download(self.name, file, revision=self.commit)
            )
        except Exception as error:  # It also raises those of its HTTP client.
            what = f"cannot download {file} of {self.name}"
            if self.commit is None:
                what = f"{self.name} is no file or folder, and the Hub does not give it"
            raise Error(f"{what}: {reason(error)}", "not_found") from error

    def fetch(self, file: str) -> bool:
        """Whether the checkpoint has the file, which is then in the folder."""
        if self.commit is not None and not (self.folder / file).is_file():
            from huggingface_hub.errors import EntryNotFoundError

            try:
                self._download(file)
            except Error as error:
                if not isinstance(error.__cause__, EntryNotFoundError):
                    raise
        return (self.folder / file).is_file()

    def _weight_lists(self) -> list[str]:
        """The files that may hold or list the weights, as transformers orders them."""
        named = read_json(self.folder / CONFIG).get("transformers_weights")
        return [str(named)] if named else [*SAFETENSORS, *PICKLES]

    def _files_of(self, name: str) -> list[str]:
        if not name.endswith(".json"):
            return [name]
        places = read_json(self.folder / name).get("weight_map")
        if not isinstance(places, dict) or not places:
            raise Error(f"{self.folder / name}: has no weight_map")
        shards = sorted(set(map(str, places.values())))
        for shard in shards:
            if os.path.isabs(shard) or ".." in Path(shard).parts:
                raise Error(f"{self.folder / name}: {shard} is not in the folder")
        return shards

    def weights(self) -> list[Path]:
        """The files that hold them, which are downloaded if they are not there."""
        lists = self._weight_lists()
        found = next((x for x in lists if (self.folder / x).is_file()), None)
        if found is None and self.commit is not None:
            _store.say(f"Downloading {self.name}.")
            self.fetch("generation_config.json")
            found = next(filter(self.fetch, lists), None)
        if found is None:
            where = "" if self.commit is None else ", or the Hub cannot be reached"
            raise Error(
                f"{self.name} has none of {', '.join(lists)}{where}", "not_found"
            )
        files = [self.folder / name for name in self._files_of(found)]
        for file in files:
            if self.commit is not None and not file.is_file():
                self._download(str(file.relative_to(self.folder)))
        return files
