"""The turns of a conversation: from each message to a streamed answer."""

import argparse
import time
from typing import Any

from ._context import Context
from ._errors import Error
from ._store import say
from ._text import Printer, encode_chat, encode_raw
from ._tokenizer import Facts, Tokenizer

FLAGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
# Where neither a flag nor the generation config says.
MAX_NEW_FOR_ONE, MAX_NEW_IN_CONVERSATION = 256, 1024


def sampling(options: argparse.Namespace, facts: Facts) -> dict[str, Any]:
    """The decoder itself has the generation config's min_p and penalty."""
    given = {name: getattr(options, name) for name in FLAGS}
    return facts.sampling | {name: x for name, x in given.items() if x is not None}


def max_new(options: argparse.Namespace, facts: Facts) -> int:
    if options.max_new is not None:
        return int(options.max_new)
    usual = MAX_NEW_IN_CONVERSATION if options.prompt is None else MAX_NEW_FOR_ONE
    return facts.max_new or usual


class Conversation:
    def __init__(
        self,
        options: argparse.Namespace,
        facts: Facts,
        tokenizer: Tokenizer,
        context: Context,
    ) -> None:
        self._is_raw = options.raw or not facts.template
        self._options = options
        self._facts = facts
        self._tokenizer = tokenizer
        self._context = context
        self._max_new = max_new(options, facts)
        self._turns: list[tuple[str, str]] = []

    def _encode(self, turns: list[tuple[str, str]], text: str) -> list[int]:
        if self._is_raw:
            before = "".join(f"{line}{rest}\n" for line, rest in turns)
            return encode_raw(self._tokenizer, before + text)
        said = [("system", self._options.system)] if self._options.system else []
        for question, answer in turns:
            said += [("user", question), ("assistant", answer)]
        messages = [{"role": x, "content": y} for x, y in [*said, ("user", text)]]
        return encode_chat(self._tokenizer, messages)

    def _prompt(self, text: str) -> tuple[list[int], int]:
        """With the most tokens of its answer.

        A full context forgets down to half, so that it is not read at each turn.
        """
        prompt = self._encode(self._turns, text)
        if not prompt:
            raise Error(f"{self._options.model} makes no tokens of the prompt")
        limit = self._context.make_room(len(prompt) + self._max_new)
        if limit is None:
            return prompt, self._max_new
        is_full = len(prompt) + min(self._max_new, limit // 4 or 1) > limit
        dropped = 0
        while is_full and dropped < len(self._turns) and len(prompt) > limit // 2:
            dropped += 1
            prompt = self._encode(self._turns[dropped:], text)
        if len(prompt) >= limit:
            raise Error(f"the prompt has {len(prompt)} tokens; the model holds {limit}")
        if dropped:
            say(
                f"The context of {limit} tokens is full: forgetting the oldest "
                f"{dropped} of {len(self._turns)} turns."
            )
            del self._turns[:dropped]
        return prompt, min(self._max_new, limit - len(prompt))

    def _stream(self, prompt: list[int], count: int, printer: Printer) -> str:
        """Prints the answer, and returns a line about it."""
        stop = set(self._facts.stop)
        cached = self._context.hold(prompt)

        # The decoder takes no stop token from outside its vocabulary, as some are.
        def show(token: int) -> bool:
            if token not in stop:
                printer.put(token)
            return token not in stop

        settings = sampling(self._options, self._facts)
        start = time.perf_counter()
        tokens = self._context.generate(count, show, settings)
        rate = max(len(tokens) - 1, 0) / (time.perf_counter() - start)
        cause = "--max-new" if count == self._max_new else "the model's length"
        cut = f", cut off by {cause}"
        if len(tokens) < count or stop & set(tokens[-1:]):
            cut = ""
        speed = f"{rate:.0f} a second on {self._context.where}"
        reuse = f"; {cached} of the prompt's {len(prompt)} were cached"
        return f"{len(tokens)} tokens{cut}; {speed}{reuse if self._turns else ''}"

    def answer(self, text: str) -> None:
        """Ctrl-C stops it, and what was printed is then the answer."""
        prompt, count = self._prompt(text)
        if self._is_raw:
            printer = Printer(self._tokenizer, prompt, self._facts.boundaries)
        else:
            printer = Printer(self._tokenizer)
        try:
            summary = self._stream(prompt, count, printer)
        except KeyboardInterrupt:
            summary = None
        printer.end()
        if summary or printer.text:
            self._turns.append((text, printer.text))
        say(summary or "Stopped.")
