"""The tokens that a model has seen in a conversation, and the decoder that has them."""

import argparse
import functools
import threading
from collections.abc import Callable
from typing import Any

from ._decoder import Decoder, capacity_for
from ._errors import Error
from ._hub import Source
from ._loading import load_checkpoint, on_device
from ._lockstep import Leader, follow
from ._model import Model
from ._signals import is_interrupted, undisturbed
from ._tokenizer import Facts


def common_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class Context:
    """It takes memory for tokens as they come."""

    def __init__(self, options: argparse.Namespace, facts: Facts) -> None:
        self._limit: int | None = min(
            filter(None, (facts.longest, options.capacity)), default=None
        )
        self.where = ""
        self.is_split: bool = options.devices is not None
        self._options = options
        self._facts = facts
        self._model: Model | None = None
        self._decoder: Decoder | None = None
        self._leader: Leader | None = None
        self._loader: threading.Thread | None = None
        self._failure: BaseException | None = None

    def start_loading(self, source: Source, tokens: int) -> None:
        """Reading takes all cores. Planning takes one, so the caller goes on."""
        self._model = load_checkpoint(source, self._options, self._facts)

        def plan() -> None:
            try:
                self._reserve(tokens)
            except BaseException as error:
                self._failure = error

        self._loader = threading.Thread(target=plan, daemon=True)
        self._loader.start()

    def close(self) -> None:
        if self._loader is not None:
            self._loader.join()

    def wait(self) -> None:
        self.close()
        if self._failure is not None:
            raise self._failure

    def _replace(self, tokens: int) -> None:
        """The old decoder gives back its memory first."""
        assert self._model is not None
        self._decoder = self._leader = None
        capacity = min(capacity_for(tokens), self._limit or capacity_for(tokens))
        settings = {"arm": self._options.arm, "capacity": capacity}
        make = functools.partial(Decoder, self._model, **settings)
        decoder, self.where = on_device(make, self._options)
        self._decoder, self._leader = decoder, Leader(decoder)
        # A graph may hold fewer tokens than its config says.
        if decoder.capacity < capacity:
            self._limit = decoder.capacity

    def _reserve(self, tokens: int) -> None:
        tokens = min(tokens, self._limit or tokens)
        if self._decoder is not None and tokens <= self._decoder.capacity:
            return
        if self._decoder is None or self._decoder._processes == 1:
            return self._replace(tokens)
        with undisturbed():
            self.dismiss(tokens)
            try:
                self._replace(tokens)
            except Error as error:
                # Without a decoder, nothing reaches the other processes.
                self._failure = error
                raise

    @property
    def leads(self) -> bool:
        """Under a launcher, only rank 0 does. It waits for the model to know."""
        self.wait()
        return self._decoder is None or self._decoder.rank == 0

    def follow(self) -> None:
        """Does what rank 0 does, until that ends."""
        while self._decoder is not None and (tokens := follow(self._decoder)):
            self._replace(tokens)

    def dismiss(self, tokens: int | None = None) -> None:
        """The other processes end, or make a decoder for so many tokens."""
        if self._leader is not None:
            self._leader.dismiss(tokens)

    def check(self) -> None:
        """Raises if it cannot go on, as when a rank is lost."""
        self.wait()
        if self._leader is not None:
            self._leader.check()

    def make_room(self, tokens: int) -> int | None:
        """As far as the limit allows, which it returns if there is one."""
        self.wait()
        self._reserve(tokens)
        return self._limit

    def hold(self, prompt: list[int]) -> int:
        """Makes these its only tokens, and says how many of them it had."""
        self._reserve(len(prompt))
        assert self._decoder is not None and self._leader is not None
        (held,) = self._decoder.sequences
        kept = common_length(held, prompt[:-1])
        if kept < len(held):
            self._leader.call(self._decoder.roll_back, kept)
        self._leader.call(self._decoder.feed, prompt[kept:])
        return kept

    def generate(
        self, count: int, show: Callable[[int], bool], settings: dict[str, Any]
    ) -> list[int]:
        """It ends once `show` returns False."""
        assert self._decoder is not None and self._leader is not None
        (tokens,) = self._leader.call(
            self._decoder.generate,
            count,
            on_token=lambda _, token: show(token) and not is_interrupted(),
            **settings,
        )
        return tokens
