"""Holds an answer to a JSON schema, by a mask for each of its tokens."""

import copy
import functools
import subprocess
import sys
import time
from typing import Any

import llguidance

from .._errors import reason
from .._tokenizer import Tokenizer
from . import trial
from .refusal import Refusal

FIELD = "response_format"
MOST_SCHEMA_BYTES = 64 << 10
KEPT_SCHEMAS = 32
# Every request waits for the masks, so an answer has only so much time for its own.
# A usual mask takes well under a millisecond.
MASK_SECONDS, MASK_SECONDS_A_TOKEN = 0.5, 0.01
# Where a model may write white space freely, it may never stop.
LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class Grammar:
    """Where one answer is in its schema. `mask` is for its next token."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._seconds_left = MASK_SECONDS
        self.mask = memoryview(matcher.compute_bitmask()).cast("I")
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())
            cause = cause.removesuffix(" <non-verbose/>")
            raise Refusal(f"the schema cannot be followed: {cause}", FIELD)
        if self._seconds_left < 0:
            raise Refusal("the schema takes too long to follow", FIELD)

    def copy(self) -> "Grammar":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def take(self, token: int) -> bool:
        """Whether the answer is then whole, and nothing may follow."""
        start = time.thread_time()
        self._matcher.consume_token(token)
        if not (is_whole := self._matcher.is_stopped()):
            self.mask = memoryview(self._matcher.compute_bitmask()).cast("I")
        self._seconds_left += MASK_SECONDS_A_TOKEN - (time.thread_time() - start)
        self._seconds_left = min(self._seconds_left, MASK_SECONDS)
        self._check()
        return is_whole


def check_by_trial(grammar: str) -> None:
    # Its own session keeps Ctrl-C from it.
    finished = subprocess.run(
        [sys.executable, trial.__file__],
        input=grammar.encode(),
        capture_output=True,
        start_new_session=True,
    )
    if finished.returncode > 0:
        raise RuntimeError(f"the trial of a schema failed: {finished.stderr!r}")
    if finished.returncode < 0:
        raise Refusal("the schema is too deep or too complex to compile", FIELD)


class Grammars:
    """Those for one vocabulary. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, stop: list[int]) -> None:
        self._tokenizer = tokenizer
        self._compiled = functools.lru_cache(KEPT_SCHEMAS)(self._compile)
        self._tokens: llguidance.LLTokenizer | None = None
        self._why_not = "it runs Python code of transformers'"
        if definition := tokenizer.definition():
            try:
                self._tokens = llguidance.LLTokenizer(
                    definition.decode(), n_vocab=vocabulary, eos_token=stop or None
                )
            except ValueError as error:
                self._why_not = reason(error)

    def bytes_of(self, token: int) -> bytes:
        """A token may be part of a character."""
        if self._tokens is None:
            return self._tokenizer.decode([token], skips_special=False).encode()
        return self._tokens.decode_bytes([token])

    def _compile(self, schema: str) -> Grammar:
        if self._tokens is None:
            message = f"the model's tokenizer takes no schema: {self._why_not}"
            raise Refusal(message, FIELD, code="unsupported_parameter")
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, LAYOUT)
        except ValueError as error:
            raise Refusal(reason(error), FIELD) from None
        check_by_trial(grammar)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return Grammar(
            llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        )

    def start(self, schema: str, count: int) -> list[Grammar]:
        """For so many answers. It may take seconds."""
        if (size := len(schema.encode())) > MOST_SCHEMA_BYTES:
            message = f"the schema has {size} bytes; the limit is {MOST_SCHEMA_BYTES}"
            raise Refusal(message, FIELD)
        first = self._compiled(schema)
        return [first.copy() for _ in range(count)]
