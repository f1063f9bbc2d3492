"""Finds a checkpoint's files: in a folder, in the Hub's cache, or on the Hub."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import _native, _store
from ._errors import Error, reason

CONFIG = "config.json"
# An export for onnxruntime-genai has it, often in place of the other.
GENAI_CONFIG = "genai_config.json"
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# A repository and the path of a GGUF file in it, or its quantisation as in llama.cpp.
HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf)|:([\w.-]+))", re.ASCII)
GGUF_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
FILE_TYPES = (".onnx", ".gir", ".json", ".safetensors", ".bin", ".pt", ".pth", ".gguf")


def is_hub_name(source: object) -> bool:
    """A file or a folder of that name comes first."""
    return (
        isinstance(source, str)
        and HUB_NAME.fullmatch(source) is not None
        and not source.lower().endswith(FILE_TYPES)
        and not os.path.lexists(source)
    )


def hub_gguf(source: object) -> re.Match[str] | None:
    """A path that starts in a folder here comes first."""
    if not isinstance(source, str) or os.path.lexists(source.partition("/")[0]):
        return None
    return HUB_GGUF.fullmatch(source) if ".." not in source.split("/") else None


def is_gguf(source: str | os.PathLike[str]) -> bool:
    name = os.fsdecode(source)
    return bool(hub_gguf(source)) or (
        name.lower().endswith(".gguf") and not os.path.isdir(name)
    )


def is_checkpoint(source: str | os.PathLike[str]) -> bool:
    return (
        is_hub_name(source)
        or is_gguf(source)
        or os.path.isfile(Path(os.fsdecode(source), CONFIG))
    )


def has_weights(folder: str) -> bool:
    return any(Path(folder, name).exists() for name in (*SAFETENSORS, *PICKLES))


def describe(checkpoint: Path) -> dict[str, Any]:
    """As graft_checkpoint_describe."""
    return dict(json.loads(_native.describe_checkpoint(os.fsencode(checkpoint))))


def with_tag(files: Iterable[str], tag: str) -> list[str]:
    """The GGUF files of that quantisation, by their first parts."""
    ending = re.compile(rf"(^|[-./]){re.escape(tag)}(-00001-of-\d+)?\.gguf$", re.I)
    return sorted(x for x in files if ending.search(x) and "mmproj" not in x)


def is_checkpoint_alone(source: str | os.PathLike[str]) -> bool:
    """A decoder takes the ONNX files of a folder that has both."""
    folder = Path(os.fsdecode(source))
    names = ("model.onnx", "decoder*.onnx", GENAI_CONFIG)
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
    return repository / "snapshots" / commit


class Source:
    """A checkpoint. Its `path` is a GGUF file in `folder`, or else that folder, which
    has at least its `config_file`.

    A name stands for the commit that was downloaded last, or with `update` for the
    newest. Only what is missing is asked of the Hub.
    """

    def __init__(self, source: str | os.PathLike[str], *, update: bool = False) -> None:
        self.name = self._repository = os.fsdecode(source)
        self.commit: str | None = None
        self.is_gguf = is_gguf(source)
        # What reading it for the first time needs.
        self.libraries = ("torch", "transformers") + ("gguf",) * self.is_gguf
        named = hub_gguf(source)
        if not named and not is_hub_name(source):
            self.path = Path(self.name)
            self.folder = self.path.parent if self.is_gguf else self.path
            if not self.is_gguf and not self.config_file.is_file():
                raise Error(f"{self.name} is not a folder with a {CONFIG}", "not_found")
            return
        _store.require(f"{self.name} is no file or folder; the Hub", "huggingface_hub")
        self._repository = named[1] if named else self.name
        snapshot = None if update else cached_snapshot(self._repository)
        first = (named[2] or self._tagged(named[3], snapshot)) if named else CONFIG
        if snapshot is None or not (snapshot / first).is_file():
            snapshot = self._download(first).parents[first.count("/")]
        self.folder, self.commit = snapshot, snapshot.name
        self.path = snapshot / first if named else snapshot
        if part := GGUF_PART.search(first):
            for number in range(1, int(part[2]) + 1):
                self.fetch(f"{first[: part.start()]}-{number:05}-of-{part[2]}.gguf")

    @property
    def config_file(self) -> Path:
        usual, other = self.folder / CONFIG, self.folder / GENAI_CONFIG
        return other if other.is_file() and not usual.is_file() else usual

    def _tagged(self, tag: str, snapshot: Path | None) -> str:
        if snapshot is not None:
            held = (str(x.relative_to(snapshot)) for x in snapshot.rglob("*.gguf"))
            if len(found := with_tag(held, tag)) == 1:
                return found[0]
        import huggingface_hub

        try:
            files = huggingface_hub.list_repo_files(self._repository)
        except Exception as error:  # It also raises those of its HTTP client.
            what = f"{self.name} is no file, and the Hub does not list its files"
            raise Error(f"{what}: {reason(error)}", "not_found") from error
        if len(found := with_tag(files, tag)) == 1:
            return found[0]
        listed = ", ".join(found or [x for x in files if x.endswith(".gguf")])
        raise Error(
            f"{self._repository} has {len(found)} GGUF files of {tag}; name one as "
            f"{self._repository}/FILE, of: {listed or 'none'}",
            "not_found",
        )

    def _download(self, file: str) -> Path:
        import huggingface_hub

        download = huggingface_hub.hf_hub_download
        try:
            return Path(download(self._repository, file, revision=self.commit))
        except Exception as error:  # It also raises those of its HTTP client.
            what = f"cannot download {file} of {self.name}"
            if self.commit is None:
                what = f"{self.name} is no file or folder, and the Hub does not give it"
                if "gguf" in self.name.lower() and not self.is_gguf:
                    what += f" (name a GGUF file in it, as {self.name}:Q4_K_M)"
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
        named = read_json(self.config_file).get("transformers_weights")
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
        if self.is_gguf:
            return [self.path]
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
