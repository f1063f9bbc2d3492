"""From a user's text to tokens, and from tokens to the terminal."""

import io
import sys
from collections.abc import Sequence
from typing import Any

from ._errors import Error

# What a tokenizer makes of the first bytes of a character.
UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def read_prompt(text: str) -> str:
    try:
        if text == "-":
            text = sys.stdin.buffer.read().decode("utf-8-sig")
            text = text.replace("\r\n", "\n").removesuffix("\n")
        text.encode()
    except UnicodeError as error:
        raise Error(f"the prompt is not UTF-8: {error}") from None
    if not text:
        raise Error("the prompt is empty")
    return text


def encode_chat(tokenizer: Any, text: str, system: str | None) -> list[int]:
    import jinja2

    messages = [{"role": "user", "content": text}]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    try:
        encoded = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True
        )
    except jinja2.TemplateError as error:
        raise Error(f"the model's chat template says: {error}") from None
    return list(encoded["input_ids"])


def encode_raw(tokenizer: Any, text: str) -> list[int]:
    """A text to continue: with the tokens that start one, once, and no end token."""
    encoded = tokenizer(text, return_special_tokens_mask=True)
    tokens, added = list(encoded["input_ids"]), encoded["special_tokens_mask"]
    own = [token for token, mask in zip(tokens, added, strict=True) if not mask]
    start = tokens[: added.index(0)] if own else []
    return own if own[: len(start)] == start else start + own


class Printer:
    """Prints each character as soon as its tokens are there.

    An answer leaves out all special tokens. What comes `after` a text joins up with
    it, and leaves out only those that start, end or pad a text, or are unknown.
    """

    def __init__(self, tokenizer: Any, after: Sequence[int] | None = None) -> None:
        self._tokenizer = tokenizer
        self._skips_special = after is None
        roles = ("bos", "eos", "pad", "unk")
        named = {getattr(tokenizer, f"{role}_token_id") for role in roles}
        self._hidden = set() if after is None else named
        # A token's text depends on the one before, as its first space does.
        self._printed = [token for token in after or () if token not in self._hidden]
        self._waiting: list[int] = []
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    def _decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(
                tokens,
                skip_special_tokens=self._skips_special,
                clean_up_tokenization_spaces=False,
            )
        )

    def _new_text(self) -> str:
        known = len(self._decode(self._printed))
        return self._decode(self._printed + self._waiting)[known:]

    def put(self, token: int) -> None:
        if token in self._hidden:
            return
        self._waiting.append(token)
        text = self._new_text()
        if text and not text.endswith(UNFINISHED):
            print(text, end="", flush=True)
            self._printed, self._waiting = self._waiting, []

    def end(self) -> None:
        print(self._new_text(), flush=True)
