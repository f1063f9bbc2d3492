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

# Each token of a part copies the weights of its experts.
PROMPT_CHUNK_WITH_EXPERTS = 4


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
    """It holds at most `limit` tokens, and takes memory for them as they come."""

    def __init__(self, options: argparse.Namespace, facts: Facts) -> None:
        self.limit: int | None = min(
            filter(None, (facts.longest, options.capacity)), default=None
        )
        self.where = ""
        self._options = options
        self._facts = facts
        self._model: Model | None = None
        self._decoder: Decoder | None = None
        self._capacity = 0
        self._loader: threading.Thread | None = None
        self._failure: BaseException | None = None

    def start_loading(self, source: Source, tokens: int) -> None:
        """First-time work is done now, and the rest while the caller goes on."""
        wanted, own = self._options.dtype, self._facts.dtype
        # PyTorch's f16 would overflow in sums that Graft's conversion keeps in f32.
        converts = wanted == "f16" and own != "f16"
        traced = None if converts or wanted == own else wanted
        with _graphs.ready(source, traced) as ready:

            def load() -> None:
                try:
                    dtype = wanted if converts else None
                    self._model = Model(ready.folder, graph=ready.graph, dtype=dtype)
                    self._reserve(tokens)
                except BaseException as error:
                    self._failure = error

            self._loader = threading.Thread(target=load, daemon=True)
            self._loader.start()
            if not ready.is_kept:
                self.wait()

    def wait(self) -> None:
        if self._loader is not None:
            self._loader.join()
        if self._failure is not None:
            raise self._failure

    def _reserve(self, tokens: int) -> Decoder:
        tokens = min(tokens, self.limit or tokens)
        if self._decoder is None or tokens > self._capacity:
            assert self._model is not None
            self._decoder = None
            capacity = capacity_for(tokens)
            self._capacity = min(capacity, self.limit or capacity)
            settings = {"arm": self._options.arm, "capacity": self._capacity}
            if self._facts.has_experts:
                settings["prompt_chunk"] = PROMPT_CHUNK_WITH_EXPERTS
            self._decoder, self.where = open_decoder(
                self._model, self._options.device, **settings
            )
        return self._decoder

    def hold(self, prompt: list[int], room: int) -> tuple[Decoder, int]:
        """A decoder with just these tokens and room for more, and how many it read."""
        self.wait()
        decoder = self._reserve(len(prompt) + room)
        (held,) = decoder.sequences
        kept = common_length(held, prompt[:-1])
        if kept < len(held):
            decoder.roll_back(kept)
        decoder.feed(prompt[kept:])
        return decoder, len(prompt) - kept
