"""Generates tokens."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from . import _hub, _native
from ._errors import Error
from ._model import HALVES, Arm, Model, Path, Pin, encoded, request
from ._ranks import Devices, Ranked, check_one_choice

# `graft chat` starts without NumPy, so _arrays is imported where it is needed.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ._arrays import Array

Half: TypeAlias = Literal["f16", "bf16"]
LEAST_CAPACITY = 256
# Room for the prompt of a generation config.
START_TOKENS = 8


def token_ids(tokens: Iterable[int]) -> list[int]:
    return [operator.index(token) for token in tokens]


def capacity_for(tokens: int) -> int:
    """Kernels are compiled for a capacity, so powers of two let runs share them."""
    return max(1 << (tokens - 1).bit_length(), LEAST_CAPACITY)


def opened(model: Model | Path, dtype: Half | None, lazy: bool) -> Model | bytes:
    """A model, or else the path of files that the library reads itself."""
    if dtype is not None and (dtype not in HALVES or isinstance(model, Model)):
        raise Error(f"dtype {dtype!r} is not f16 or bf16, for a path")
    if isinstance(model, Model):
        return model
    if _hub.is_checkpoint_alone(model):
        return Model(model, dtype=dtype, lazy=lazy)
    return encoded(model)


def sampling(
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
    repetition_penalty: float | None,
    seed: int,
) -> _native._Sampling:
    """As the C interface takes it, to which zero means the default."""
    if not 0 <= seed < 2**64:
        raise Error(f"seed {seed} is out of range")
    if top_p is not None and not 0 < top_p <= 1:
        raise Error(f"top_p {top_p} is not above 0 and at most 1")
    if min_p is not None and not 0 <= min_p <= 1:
        raise Error(f"min_p {min_p} is not from 0 to 1")
    if repetition_penalty is not None and not repetition_penalty > 0:
        raise Error(f"repetition_penalty {repetition_penalty} is not above 0")
    if temperature is None:
        temperature = 0 if (top_k, top_p, min_p) == (None, None, None) else 1
    least = 0 if min_p is None else min_p or -1
    return temperature, top_k or 0, top_p or 1, least, repetition_penalty or 0, seed


class StateTensor(NamedTuple):
    """A tensor that a decoder keeps between calls of its model."""

    name: str
    kind: str  # growing, windowed, fixed or recurrent
    type: str
    bytes: int
    window: int  # If it is windowed, the rows that a token reads.


class Decoder(Ranked):
    """A model with the Hugging Face names, its KV cache, and `batch` sequences.

    The cache holds `capacity` tokens of each. A prompt is fed in parts of
    `prompt_chunk` tokens, to bound memory. Calls from several threads take turns.

    A path may be a checkpoint or Optimum's folder, and `dtype` converts what it loads.
    With an encoder, `encoder_inputs` is not empty, and `encode` comes first.

    `devices`, such as "0,1" or [0, 1], splits it among them. `split_keys` says whether
    ranks with copies of the cache divide its keys; by default they do if they must.
    """

    def __init__(
        self,
        model: Model | Path,
        *,
        device: str = "auto",
        devices: Devices | None = None,
        split_keys: bool | None = None,
        dtype: Half | None = None,
        capacity: int = 2048,
        batch: int = 1,
        prompt_chunk: int = 512,
        arm: Arm = "auto",
        kernel: str | None = None,
        pins: Sequence[Pin] = (),
    ) -> None:
        if prompt_chunk < 1:
            raise Error(f"prompt_chunk {prompt_chunk} is not positive")
        check_one_choice(device, devices)
        options = request(
            device, arm, kernel, pins, capacity, batch, (), devices, split_keys
        )
        source = opened(model, dtype, lazy=devices is not None)
        if isinstance(source, Model):
            with source._lock:
                self._handle = _native.Decoder(source._handle, options, prompt_chunk)
            self._weights = source._weights
        else:
            half = HALVES[dtype] if dtype else None
            self._handle = _native.Decoder(source, half, options, prompt_chunk)
        super().__init__(self._handle.place())
        self.encoder_inputs: list[str] = self._handle.encoder_inputs()
        self._batch = batch
        self._lock = threading.RLock()
        self._busy = False

    @contextlib.contextmanager
    def _alone(self) -> Iterator[_native.Decoder]:
        with self._lock:
            if self._busy:
                raise Error("on_token must not use the decoder")
            try:
                self._busy = True
                yield self._handle
            finally:
                self._busy = False

    @property
    def sequences(self) -> list[list[int]]:
        """A copy of all that was fed to each sequence and generated."""
        with self._alone() as handle:
            return handle.sequences()

    @property
    def capacity(self) -> int:
        """As was asked for, unless the model has a limit or a size of its own."""
        with self._alone() as handle:
            return handle.capacity()

    @property
    def state(self) -> list[StateTensor]:
        """What it holds for the sequences; with an encoder, after `encode`."""
        with self._alone() as handle:
            return [StateTensor(*tensor) for tensor in handle.state()]

    def _for_each(self, prompts: Sequence[Iterable[int]]) -> list[list[int]]:
        lists = [token_ids(prompt) for prompt in prompts]
        if len(lists) not in (1, self._batch):
            raise Error(f"{len(lists)} prompts do not fit a batch of {self._batch}")
        return lists * (self._batch // len(lists))

    def encode(self, *texts: Iterable[int], **inputs: Array) -> None:
        """Runs the encoder, and empties the sequences.

        It takes a list of token ids for each sequence, or the encoder's inputs by
        name. Unless the sequences are then fed, they get the generation config's
        prompt.
        """
        from . import _arrays

        if bool(texts) == bool(inputs):
            raise Error("give the encoder either lists of token ids, or named inputs")
        lists = self._for_each(texts) if texts else None
        with self._alone() as handle:
            if lists:
                handle.encode_tokens(lists)
            else:
                handle.encode(_arrays.on_host(inputs))

    def feed(self, *prompts: Iterable[int]) -> None:
        """Adds a list of token ids to each sequence, or one list to all."""
        lists = self._for_each(prompts)
        with self._alone() as handle:
            handle.feed(lists)

    def generate(
        self,
        max_new: int,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int = 0,
        stop: Iterable[int] = (),
        on_token: Callable[[int, int], bool | None] | None = None,
    ) -> list[list[int]]:
        """Adds up to `max_new` tokens to each sequence, and returns them.

        The temperature is 0, which is greedy, or 1 with `top_k`, `top_p` or `min_p`.
        `min_p` and `repetition_penalty` default to the generation config's.
        `on_token(sequence, token)` sees each token as it comes, and ends that
        sequence by returning False. If it raises, or on Ctrl-C, the sequences keep
        the tokens that it has got, and `sequences` has them.
        """
        if max_new < 0:
            raise Error(f"max_new {max_new} is out of range")
        settings = sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed)
        added: list[list[int]] = [[] for _ in range(self._batch)]

        def ends(sequence: int, token: int) -> bool:
            added[sequence].append(token)
            answer = on_token(sequence, token) if on_token else None
            return answer is not None and not answer

        with self._alone() as handle:
            handle.generate(max_new, *settings, token_ids(stop), ends)
        return added

    def logits(self) -> NDArray[np.float32]:
        """[batch, vocabulary], for the tokens to come."""
        from . import _arrays

        with self._alone() as handle:
            logits: NDArray[np.float32] = _arrays.from_result(handle.logits())
        return logits

    def roll_back(self, length: int, *, sequence: int = 0) -> None:
        """Keeps the first `length` tokens of a sequence."""
        with self._alone() as handle:
            handle.roll_back(sequence, length)

    def reset(self) -> None:
        """Empties every sequence."""
        with self._alone() as handle:
            handle.reset()


def generate(
    model: Model | Path,
    tokens: Iterable[int] | Mapping[str, Array],
    max_new: int = 32,
    *,
    device: str = "auto",
    devices: Devices | None = None,
    split_keys: bool | None = None,
    arm: Arm = "auto",
    **options: Any,
) -> list[int]:
    """The tokens that follow one prompt. `options` go to `Decoder.generate`.

    An encoder is given `tokens`, which may also be its inputs by name.
    """
    prompt = [] if isinstance(tokens, Mapping) else token_ids(tokens)
    capacity = capacity_for(max(len(prompt), START_TOKENS) + max_new)
    decoder = Decoder(
        model,
        device=device,
        devices=devices,
        split_keys=split_keys,
        arm=arm,
        capacity=capacity,
    )
    if isinstance(tokens, Mapping):
        decoder.encode(**tokens)
    elif decoder.encoder_inputs:
        decoder.encode(prompt)
    else:
        decoder.feed(prompt)
    return decoder.generate(max_new, **options)[0]
