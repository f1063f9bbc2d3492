"""Under a launcher, rank 0 leads, and the other processes repeat its calls.

A message is a JSON list: the name of a call, and its arguments.
"""

import base64
import contextlib
import json
import signal
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ._decoder import Decoder
from ._engine import Engine
from ._errors import Error
from ._signals import undisturbed

P = ParamSpec("P")
T = TypeVar("T")

CALLS = ("add", "allow", "cancel", "step", "feed", "generate", "roll_back")
CHECK, DISMISS = "check", "dismiss"
# How often a leader with nothing to do asks whether the ranks are there.
CHECK_SECONDS = 0.25


def to_json(value: object) -> object:
    """A callback is the leader's alone."""
    if isinstance(value, memoryview):
        return {"words": base64.b64encode(value).decode()}
    if callable(value):
        return None
    raise TypeError(f"a {type(value).__name__} cannot be sent to other ranks")


def from_json(fields: dict[str, Any]) -> object:
    """A mask, or else arguments by their names, or biases by their tokens."""
    if "words" in fields:
        return memoryview(base64.b64decode(fields["words"])).cast("I")
    return {key if key.isidentifier() else int(key): x for key, x in fields.items()}


def acknowledge(target: Decoder | Engine) -> None:
    """No process leaves before all have been dismissed. Then any may be first."""
    with contextlib.suppress(Error):
        target._handle.share("")


class Leader:
    """For one thread at a time. In a single process it only makes the calls.

    Ctrl-C waits for the end of a call, or it would leave the followers in another.
    """

    def __init__(self, target: Decoder | Engine) -> None:
        self._target = target
        self._has_followers = target._processes > 1

    def _send(self, name: str, *arguments: object) -> None:
        self._target._handle.share(json.dumps([name, *arguments], default=to_json))

    def call(self, method: Callable[P, T], *given: P.args, **named: P.kwargs) -> T:
        """Calls one of the target's methods, in every process."""
        if not self._has_followers:
            return method(*given, **named)
        with undisturbed():
            self._send(method.__name__, given, named)
            return method(*given, **named)

    def check(self) -> None:
        """Raises if a rank has ended or stalled, also within this process."""
        with undisturbed():
            self._send(CHECK)

    def dismiss(self, result: int | None = None) -> None:
        """The followers' `follow` returns `result`."""
        if self._has_followers:
            with undisturbed():
                self._send(DISMISS, result)
                acknowledge(self._target)


def follow(target: Decoder | Engine) -> int | None:
    """Repeats the leader's calls until it is dismissed, or raises if a rank is lost."""
    # A launcher sends them to all processes, and the leader decides when to end.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    while True:
        name, *arguments = json.loads(target._handle.share(""), object_hook=from_json)
        if name == DISMISS:
            acknowledge(target)
            result: int | None = arguments[0]
            return result
        if name in CALLS:
            given, named = arguments
            # The leader meets the same error, and the next share finds a lost rank.
            with contextlib.suppress(Exception):
                getattr(target, name)(*given, **named)
        elif name != CHECK:
            raise Error(f"rank 0 asks for {name!r}, which is no call of this version")
