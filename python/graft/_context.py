"""The tokens that a model has seen in a conversation, and the decoder that has them."""

import argparse
import functools
import threading

from ._decoder import Decoder, capacity_for
from ._hub import Source
from ._loading import load_checkpoint, on_device
from ._model import Model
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
        self._options = options
        self._facts = facts
        self._model: Model | None = None
        self._decoder: Decoder | None = None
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

    def _reserve(self, tokens: int) -> Decoder:
        tokens = min(tokens, self._limit or tokens)
        if self._decoder is None or tokens > self._decoder.capacity:
            assert self._model is not None
            self._decoder = None
            capacity = min(capacity_for(tokens), self._limit or capacity_for(tokens))
            settings = {"arm": self._options.arm, "capacity": capacity}
            make = functools.partial(Decoder, self._model, **settings)
            self._decoder, self.where = on_device(make, self._options.device)
            # A graph may hold fewer tokens than its config says.
            if self._decoder.capacity < capacity:
                self._limit = self._decoder.capacity
        return self._decoder

    def make_room(self, tokens: int) -> int | None:
        """As far as the limit allows, which it returns if there is one."""
        self.wait()
        self._reserve(tokens)
        return self._limit

    def hold(self, prompt: list[int]) -> tuple[Decoder, int]:
        """The decoder with just these tokens, and how many of them it had."""
        decoder = self._reserve(len(prompt))
        (held,) = decoder.sequences
        kept = common_length(held, prompt[:-1])
        if kept < len(held):
            decoder.roll_back(kept)
        decoder.feed(prompt[kept:])
        return decoder, kept
