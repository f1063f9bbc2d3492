"""Signals for a command's main thread: Ctrl-C put off, and a check while it waits."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

_put_off: list[int] = []


def is_interrupted() -> bool:
    """Whether Ctrl-C is being put off. A callback should then end its call."""
    return bool(_put_off)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """The handler of Ctrl-C runs only after this."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda number, _: _put_off.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        was_interrupted = is_interrupted()
        _put_off.clear()
    if was_interrupted:
        handler(signal.SIGINT, None)


@contextlib.contextmanager
def repeating(check: Callable[[], None], seconds: float) -> Iterator[None]:
    """What `check` raises ends even a read of the terminal, as no thread could."""
    is_on = True

    def ring(*_: object) -> None:
        if not is_on:
            return
        try:
            check()
        finally:
            signal.setitimer(signal.ITIMER_REAL, seconds)

    # The handler stays, for a signal that is on its way at the end.
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        is_on = False
        signal.setitimer(signal.ITIMER_REAL, 0)
