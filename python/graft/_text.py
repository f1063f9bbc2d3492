"""From a user's text to tokens, and from tokens to the terminal."""

import contextlib
import io
import sys
from collections.abc import Iterable, Iterator, Sequence

from ._errors import Error
from ._tokenizer import Messages, Tokenizer

# What a tokenizer makes of the first bytes of a character.
UNFINISHED = "\N{REPLACEMENT CHARACTER}"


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
    """Until Ctrl-D. Ctrl-C only drops the line."""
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


class Printer:
    """Prints each character as soon as its tokens are there, and keeps the `text`.

    An answer leaves out all special tokens. What comes `after` a text joins up with
    it, and leaves out only the `hidden` ones.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        after: Sequence[int] | None = None,
        hidden: Iterable[int] = (),
    ) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._skips_special = after is None
        self._hidden = set(hidden)
        # A token's text depends on the one before, as its first space does.
        self._printed = [token for token in after or () if token not in self._hidden]
        self._waiting: list[int] = []
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skips_special=self._skips_special)

    def _new_text(self) -> str:
        known = len(self._decode(self._printed))
        return self._decode(self._printed + self._waiting)[known:]

    def _show(self, text: str) -> None:
        self._printed, self._waiting = self._waiting, []
        self.text += text
        print(text, end="", flush=True)

    def put(self, token: int) -> None:
        if token in self._hidden:
            return
        self._waiting.append(token)
        text = self._new_text()
        if text and not text.endswith(UNFINISHED):
            self._show(text)

    def end(self) -> None:
        self._show(self._new_text())
        print(flush=True)
