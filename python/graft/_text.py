"""From a user's text to tokens, and from tokens to the terminal."""

import contextlib
import io
import sys
from collections.abc import Iterable, Iterator, Sequence

from ._errors import Error
from ._tokenizer import Messages, Tokenizer

# What a tokenizer makes of the first bytes of a character.
UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# Tokens that finish no character are decoded again with each one that follows.
MOST_WAITING = 64


def checked(text: str | bytes) -> str:
    try:
        if isinstance(text, bytes):
            text = text.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
        text.encode()
    except UnicodeError as error:
        raise Error(f"the prompt is not UTF-8: {error}") from None
    return text


def read_prompt(text: str) -> str:
    text = checked(sys.stdin.buffer.read() if text == "-" else text)
    if not text:
        raise Error("the prompt is empty")
    return text


def typed_lines() -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C only drops the line, and an error ends it."""
    if sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except KeyboardInterrupt:
            print("\nCtrl-D ends.", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        except Error:
            print(file=sys.stderr)
            raise


def encode_chat(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    import jinja2

    try:
        return tokenizer.encode_chat(messages)
    except jinja2.TemplateError as error:
        raise Error(f"the model's chat template says: {error}") from None


def encode_raw(tokenizer: Tokenizer, text: str) -> list[int]:
    """A text to continue: with the tokens that start one, once, and no end token."""
    tokens, added = tokenizer.encode_text(text)
    own = [token for token, mask in zip(tokens, added, strict=True) if not mask]
    start = tokens[: added.index(0)] if own else []
    return own if own[: len(start)] == start else start + own


class Detokeniser:
    """Gives each character as soon as its tokens are there.

    An answer leaves out all special tokens. What comes `after` a text joins up with
    it, and leaves out only the `hidden` ones.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        after: Sequence[int] | None = None,
        hidden: Iterable[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._skips_special = after is None
        self._hidden = set(hidden)
        # A token's text depends on the one before, as its first space does.
        self._given = self._ending([x for x in after or () if x not in self._hidden])
        self._waiting: list[int] = []

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skips_special=self._skips_special)

    def _ending(self, tokens: list[int]) -> list[int]:
        """The last few, from where a character starts."""
        for count in range(1, min(len(tokens), MOST_WAITING)):
            text = self._decode(tokens[-count:])
            if text and not text.startswith(UNFINISHED):
                return tokens[-count:]
        return tokens[-MOST_WAITING:]

    def _new_text(self) -> str:
        known = len(self._decode(self._given))
        return self._decode(self._given + self._waiting)[known:]

    def _give(self, text: str) -> str:
        self._given, self._waiting = self._waiting if text else self._given, []
        return text

    def put(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._waiting.append(token)
        text = self._new_text()
        is_whole = text and not text.endswith(UNFINISHED)
        return self._give(text) if is_whole or len(self._waiting) > MOST_WAITING else ""

    def end(self) -> str:
        return self._give(self._new_text())


class Printer:
    """Prints what a `Detokeniser` gives, and keeps the `text`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        after: Sequence[int] | None = None,
        hidden: Iterable[int] = (),
    ) -> None:
        self.text = ""
        self._detokeniser = Detokeniser(tokenizer, after, hidden)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    def _show(self, text: str) -> None:
        self.text += text
        print(text, end="", flush=True)

    def put(self, token: int) -> None:
        self._show(self._detokeniser.put(token))

    def end(self) -> None:
        self._show(self._detokeniser.end())
        print(flush=True)
