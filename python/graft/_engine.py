"""Continuous batching: requests join and leave between the steps of one model."""

from __future__ import annotations

import array
import contextlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from . import _native
from ._decoder import Half, opened, sampling, token_ids
from ._errors import Error, from_status
from ._model import HALVES, Arm, Model, Path, Pin, check_positive, request
from ._ranks import Devices, Ranked, check_one_choice

if TYPE_CHECKING:
    from ._arrays import Array

Finish: TypeAlias = Literal["stop", "length", "error"] | None
# In the order of graft_finish.
FINISHES: tuple[Finish, ...] = (None, "stop", "length", "error")


class Event(NamedTuple):
    """A request's next token, or the error that ends it."""

    request: int
    token: int  # With an error it is -1.
    finish: Finish = None  # Why this is the request's last event.
    error: Error | None = None
    # With `logprobs`. They are the model's, before penalties and masks.
    logprob: float = 0
    top: Sequence[tuple[int, float]] = ()  # Tokens, from the likeliest on.
    cached_tokens: int = 0  # Of its prompt, from the prefix cache.


class EngineStats(NamedTuple):
    """From `steps` on, they count up."""

    running: int
    waiting: int
    cache_tokens: int  # That the pages hold.
    cache_bytes: int
    pages: int
    used_pages: int  # By requests. The others may hold prefixes.
    steps: int
    computed_tokens: int  # That the model has run on.
    cached_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    preemptions: int
    recordings: int  # Of CUDA graphs.
    step_seconds: float
    wait_seconds: float  # Of those, for the device.


def event_of(fields: _native._Event) -> Event:
    number, token, finish, status, message, logprob, top, cached = fields
    error = from_status(status, message) if status else None
    return Event(number, token, FINISHES[finish], error, logprob, top, cached)


class Engine(Ranked):
    """Generates for many requests at once, each with settings of its own.

    It takes the models that a `Decoder` does, but for those with an encoder. A request
    has at most `capacity` tokens with its prompt, and `max_requests` run at a time. A
    step reads at most `step_tokens`. The cache holds `cache_tokens`, or else as many as
    can be used and fit. `devices` and `split_keys` are as for a `Decoder`.

    `draft_tokens` are guessed ahead of each request, by the model `draft` or else from
    its own tokens, and checked in one step. Calls from several threads take turns.
    """

    def __init__(
        self,
        model: Model | Path,
        *,
        device: str = "auto",
        devices: Devices | None = None,
        split_keys: bool | None = None,
        dtype: Half | None = None,
        capacity: int = 4096,
        max_requests: int = 256,
        step_tokens: int | None = None,
        page_tokens: int | None = None,
        cache_tokens: int | None = None,
        fp8_cache: bool = False,
        prefix_cache: bool = True,
        batch_invariant: bool = False,
        draft_tokens: int = 0,
        draft: Model | Path | None = None,
        arm: Arm = "auto",
        kernel: str | None = None,
        pins: Sequence[Pin] = (),
    ) -> None:
        check_positive(max_requests=max_requests, step_tokens=step_tokens)
        check_positive(page_tokens=page_tokens, cache_tokens=cache_tokens)
        check_one_choice(device, devices)
        options = request(
            device, arm, kernel, pins, capacity, devices=devices, split_keys=split_keys
        )
        sizes = (max_requests, step_tokens or 0, page_tokens or 0, cache_tokens or 0)
        settings = (*sizes, fp8_cache, prefix_cache, batch_invariant, draft_tokens)
        lazy = devices is not None
        main = opened(model, dtype, lazy)
        draft_dtype = None if isinstance(draft, Model) else dtype
        guesser = None if draft is None else opened(draft, draft_dtype, lazy)
        # In one order, so that two threads cannot wait for each other.
        models = sorted({x for x in (main, guesser) if isinstance(x, Model)}, key=id)
        with contextlib.ExitStack() as locks:
            for each in models:
                locks.enter_context(each._lock)
            self._handle = _native.Engine(
                main._handle if isinstance(main, Model) else main,
                HALVES[dtype] if dtype else None,
                options,
                settings,
                guesser._handle if isinstance(guesser, Model) else guesser,
            )
        super().__init__(self._handle.place())
        self._weights = [each._weights for each in models]
        self._lock = threading.Lock()
        # As was asked for, unless the model or the memory allows fewer tokens.
        self.capacity: int = self._handle.capacity()
        self.vocabulary: int = self._handle.vocabulary()
        # Why requests run one at a time. Empty if they are packed into one step.
        self.why_unpacked: str = self._handle.why_unpacked().decode(errors="replace")

    def _mask(self, allowed: Iterable[int] | None, mask: Array | None) -> object:
        if allowed is None:
            return mask
        if mask is not None:
            raise Error("give either allowed tokens or a mask")
        words = array.array("I", [0]) * -(-self.vocabulary // 32)
        for token in token_ids(allowed):
            if not 0 <= token < self.vocabulary:
                raise Error(
                    f"allowed token {token} is outside the vocabulary of "
                    f"{self.vocabulary}"
                )
            words[token // 32] |= 1 << token % 32
        return words

    def add(
        self,
        prompt: Iterable[int],
        max_new: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int = 0,
        frequency_penalty: float = 0,
        presence_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
        stop: Iterable[int] = (),
        ignore_eos: bool = False,
        min_new: int = 0,
        logprobs: int | None = None,
        allowed: Iterable[int] | None = None,
        mask: Array | None = None,
    ) -> int:
        """Queues a request, and returns its number.

        It samples as `Decoder.generate` does. With `ignore_eos`, the generation
        config's stop tokens end nothing. No stop token is picked before it has
        `min_new` tokens. With `logprobs`, each token comes with its log-probability and
        so many of the likeliest. `allowed` and `mask` are as for `allow`.
        """
        check_positive(max_new=max_new)
        biases = logit_bias or {}
        arguments = (
            token_ids(prompt),
            max_new or 0,
            sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed),
            (
                frequency_penalty,
                presence_penalty,
                token_ids(biases),
                [*biases.values()],
            ),
            token_ids(stop),
            bool(ignore_eos),
            min_new,
            logprobs,
            self._mask(allowed, mask),
        )
        with self._lock:
            return self._handle.add(*arguments)

    def allow(
        self,
        request: int,
        allowed: Iterable[int] | None = None,
        *,
        mask: Array | None = None,
    ) -> None:
        """Sets the only tokens that the request may get from now on.

        `allowed` lists them. `mask` is a row of int32 or uint32, as llguidance and
        xgrammar fill it: token t is bit t % 32 of word t // 32. With neither, all
        tokens are allowed again.
        """
        words = self._mask(allowed, mask)
        with self._lock:
            self._handle.allow(request, words)

    def cancel(self, request: int) -> bool:
        """It gets no more events. False if it had ended."""
        with self._lock:
            return self._handle.cancel(request)

    def step(self) -> list[Event]:
        """Runs a step, and gives each request's new tokens in their order.

        A step that only reads prompts has none. If it raises, as on Ctrl-C, the
        requests go on at the next call.
        """
        with self._lock:
            self._handle.step()
            return list(map(event_of, self._handle.take_events()))

    @property
    def idle(self) -> bool:
        """Whether all requests have ended."""
        with self._lock:
            return self._handle.idle()

    @property
    def stats(self) -> EngineStats:
        with self._lock:
            return EngineStats(*self._handle.stats())
