"""A checkpoint's tokenizer and settings, as transformers makes them, kept for later."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from . import _store
from ._hub import Source, describe, read_json

if TYPE_CHECKING:
    from ._template import Template

Messages: TypeAlias = Sequence[Mapping[str, str]]
# The files from which transformers makes a tokenizer that can be kept.
INGREDIENTS = re.compile(r"config\.json$|token|vocab|merges|template|tekken|\.model$")
# A KeptTokenizer drops this, and makes no token across it. Unicode reserves the two
# for a program's own use.
BREAK = "\ufdd0\ufdef"


class Facts(NamedTuple):
    """What a conversation needs to know of a model."""

    dtype: str | None
    longest: int | None
    stop: list[int]
    max_new: int | None
    sampling: dict[str, Any]  # Empty for a greedy model.
    not_followed: list[str]  # Settings of its sampling.
    template: str | None
    special_tokens: dict[str, Any]
    splits_special_tokens: bool
    boundaries: list[int]  # The tokens that start, end or pad a text, or are unknown.


class Tokenizer(Protocol):
    def encode_chat(self, messages: Messages) -> list[int]: ...

    def encode_text(self, text: str) -> tuple[list[int], list[int]]:
        """The tokens, and for each a 1 if the tokenizer has added it."""

    def decode(self, tokens: list[int], *, skips_special: bool) -> str: ...

    def escape(self, text: str) -> str:
        """For a message, so that the name of a special token in it stays text."""

    def definition(self) -> bytes | None:
        """As a tokenizer.json, if one can say it."""


class KeptTokenizer:
    """It loads at its first use, so that a model can load meanwhile."""

    def __init__(self, facts: Facts, definition: bytes) -> None:
        self._facts = facts
        self._definition = definition

    @functools.cached_property
    def _template(self) -> "Template":
        from ._template import Template

        return Template(self._facts.template or "", self._facts.special_tokens)

    @functools.cached_property
    def _core(self) -> Any:
        import tokenizers

        core = tokenizers.Tokenizer.from_buffer(self._definition)
        core.no_padding()
        core.no_truncation()
        core.encode_special_tokens = self._facts.splits_special_tokens
        steps = [tokenizers.pre_tokenizers.Split(BREAK, "removed"), core.pre_tokenizer]
        core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
            [step for step in steps if step is not None]
        )
        return core

    @functools.cached_property
    def _special_names(self) -> dict[int, str]:
        added = self._core.get_added_tokens_decoder().items()
        return {i: x.content for i, x in added if x.special and len(x.content) > 1}

    def _encode(self, text: str, *, adds_special: bool) -> Any:
        """Only the call for a batch lets other threads run."""
        return self._core.encode_batch([text], add_special_tokens=adds_special)[0]

    def encode_chat(self, messages: Messages) -> list[int]:
        text = self._template.render(messages)
        return list(self._encode(text, adds_special=False).ids)

    def encode_text(self, text: str) -> tuple[list[int], list[int]]:
        encoded = self._encode(text, adds_special=True)
        return encoded.ids, encoded.special_tokens_mask

    def decode(self, tokens: list[int], *, skips_special: bool) -> str:
        return str(self._core.decode(tokens, skip_special_tokens=skips_special))

    def _special_places(self, text: str) -> list[int]:
        """Where each name starts. The unknown token also stands for other texts."""
        names, encoded = self._special_names, self._encode(text, adds_special=False)
        places = (
            text.find(names[token], *encoded.token_to_chars(i))
            for i, token in enumerate(encoded.ids)
            if token in names
        )
        return [place for place in places if place >= 0]

    def escape(self, text: str) -> str:
        # A name that is broken may bare a shorter one within it.
        while cuts := [place + 1 for place in self._special_places(text)]:
            parts = itertools.pairwise([0, *cuts, len(text)])
            text = BREAK.join(text[start:end] for start, end in parts)
        return text

    def definition(self) -> bytes:
        return self._definition


def entry_of(source: Source) -> Path | None:
    """Fine-tunes share one, since it goes by the files' contents."""
    cache, folder = _store.cache_folder(), source.folder
    if cache is None:
        return None
    if source.is_gguf:
        whole = describe(source.path)
        types = sorted(
            {(x["dtype"], x["quantised"]) for x in whole["tensors"].values()}
        )
        parts = [repr((whole["settings"], whole["tokenizer"], types)).encode()]
        label = str(whole["settings"]["architecture"])
    else:
        files = [x for x in folder.iterdir() if INGREDIENTS.search(x.name)]
        files += folder.glob("additional_chat_templates/*")
        parts = [
            part
            for file in sorted(filter(Path.is_file, files))
            for part in (os.fsencode(file.name), file.read_bytes())
        ]
        label = str(read_json(source.config_file).get("model_type", "export"))
    key = _store.digest(parts)
    return cache / "tokenizers" / _store.entry_name(label, key) / _store.maker()


def read_entry(path: Path) -> tuple[Facts, KeptTokenizer] | None:
    """Its lines are a checksum, the facts, and the tokenizer's definition."""
    try:
        checksum, fields, definition = path.read_bytes().split(b"\n", 2)
    except (OSError, ValueError):
        return None
    if checksum != _store.digest([fields, definition]).encode():
        return None
    facts = Facts(**json.loads(fields))
    return facts, KeptTokenizer(facts, definition)


def write_entry(path: Path, facts: Facts, definition: bytes) -> None:
    fields = json.dumps(facts._asdict()).encode()
    checksum = _store.digest([fields, definition]).encode()
    draft = path.with_name(f"draft-{os.urandom(8).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(b"\n".join([checksum, fields, definition]))
        draft.replace(path)
    except OSError as error:
        _store.say(f"The tokenizer will not be kept: {error}")
        with contextlib.suppress(OSError):
            draft.unlink()


def outcomes(tokenizer: Tokenizer, facts: Facts) -> list[object]:
    """What it makes of a few texts, to compare it with another."""
    special = [x for x in facts.special_tokens.values() if isinstance(x, str)]
    text = f" Déjà  vu, 1234 times:\n\t日本語 🙂{' a'.join(special)} it's "
    turns = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
    results: list[object] = []
    for attempt in (
        lambda: tokenizer.encode_text(text),
        lambda: tokenizer.decode(tokenizer.encode_text(text)[0], skips_special=True),
        lambda: facts.template and tokenizer.encode_chat(turns[:1]),
        lambda: facts.template and tokenizer.encode_chat(turns),
    ):
        try:
            results.append(attempt())
        except Exception:  # A template may refuse, and a vocabulary may lack a word.
            results.append(None)
    return results


def tokenizer_of(source: Source) -> tuple[Facts, Tokenizer]:
    _store.require(source.name, "jinja2", "tokenizers")
    before = entry_of(source)
    for path in _store.usable(before) if before else ():
        if kept := read_entry(path):
            return kept
    _store.require(source.name, *source.libraries)
    with _store.working(f"Reading the tokenizer of {source.name} with transformers."):
        from . import _pretrained_text

    # Downloads have progress bars of their own.
    facts, own = _pretrained_text.read(source)
    definition = own.definition()
    if definition is None:
        return facts, own
    tokenizer = KeptTokenizer(facts, definition)
    if outcomes(tokenizer, facts) != outcomes(own, facts):
        return facts, own
    entry = entry_of(source)
    # A snapshot only gains files. A user's own may have been edited meanwhile.
    if entry is not None and (source.commit is not None or entry == before):
        write_entry(entry, facts, definition)
    return facts, tokenizer
