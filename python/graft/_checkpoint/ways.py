"""Tries the ways to call a model, from the fastest to the slowest."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar

from .decoder import Caller, Traced
from .lengths import USEFUL_LENGTH, HoldsOnlyUpTo, Lengths
from .state import MODULES

Way: TypeAlias = Callable[[], Traced]
Kept = TypeVar("Kept")


def ways_with_state(caller: Caller) -> tuple[list[Way], list[Way]]:
    """Those that take several tokens at a time, and those that take one."""
    found = caller.probe()
    if found is None:
        return [], []
    call = partial(caller.with_state, *found)
    scans = any(x.scanned and x.path[0] != MODULES for x in found[1].slots)
    return [] if scans else [call], [
        partial(call, new=1),
        partial(call, new=1, batch=1),
    ]


def fastest(caller: Caller, lengths: Lengths, keep: Callable[[Traced], Kept]) -> Kept:
    """If none serves, raises what went wrong with a step: the model's code may raise
    any kind of error."""
    failures: dict[Way | None, Exception] = {}
    try:
        several, single = ways_with_state(caller)
    except Exception as error:
        several, single, failures[None] = [], [], error
    ways = [*several, *single, caller.without_state]
    # A graph that holds fewer tokens than the config promises is the last resort.
    for needed in (lengths.needed, USEFUL_LENGTH):
        lengths.needed = needed
        for way in ways:
            try:
                return keep(way())
            except Exception as error:
                failures[way] = error
        ways = [way for way in ways if isinstance(failures[way], HoldsOnlyUpTo)]
    raise next(error for way, error in failures.items() if way not in several)
