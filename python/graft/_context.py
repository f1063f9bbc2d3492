"""The tokens that a model has seen in a conversation, and the decoder that has them."""

import argparse
import threading
from typing import Any

from . import _graphs
from ._decoder import Decoder, capacity_for
from ._errors import Error
from ._hub import Source
from ._model import Model
from ._tokenizer import Facts


def open_decoder(model: Model, device: str, **settings: Any) -> tuple[Decoder, str]:
    """With where it runs, and why if that is not the GPU."""
    if device != "auto":
        return Decoder(model, device=device, **settings), device
    try:
        return Decoder(model, device="cuda", **settings), "cuda"
    except Error as error:
        if error.code not in ("unavailable", "out_of_range"):
            raise
        return Decoder(model, device="cpu", **settings), f"cpu ({error})"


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
        wanted, own = self._options.dtype, self._facts.dtype
        # PyTorch's f16 would overflow in sums that Graft's conversion keeps in f32.
        converts = wanted == "f16" and own != "f16"
        traced = None if converts or wanted == own else wanted
        with _graphs.ready(source, traced) as ready:
            dtype = wanted if converts else None
            quantise = self._options.weights
            self._model = Model(
                ready.folder, graph=ready.graph, dtype=dtype, quantise=quantise
            )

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
            self._decoder, self.where = open_decoder(
                self._model,
                self._options.device,
                arm=self._options.arm,
                capacity=capacity,
            )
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
