"""Tries the ways to call a model, from the fastest to the slowest."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar

from .decoder import Caller, Traced
from .lengths import Lengths
from .state import MODULES

USEFUL_LENGTH = 256

Way: TypeAlias = Callable[[], Traced]
Kept = TypeVar("Kept")


def ways_to_call(caller: Caller) -> tuple[list[Way], list[Way]]:
    """Any that only a prompt needs, and those that serve for a step."""
    found = caller.probe()
    if found is None:
        return [], [caller.without_state]
    call = partial(caller.with_state, *found)
    scans = any(x.scanned and x.path[0] != MODULES for x in found[1].slots)
    return [] if scans else [call], [
        partial(call, new=1),
        partial(call, new=1, batch=1),
    ]


def fastest(caller: Caller, lengths: Lengths, keep: Callable[[Traced], Kept]) -> Kept:
    """If none serves, it raises what went wrong with a step."""
    for_prompts, for_steps = ways_to_call(caller)
    failures: dict[Way, Exception] = {}
    # A graph that holds fewer tokens than the config promises is the last resort.
    for needed in sorted({lengths.needed, min(lengths.needed, USEFUL_LENGTH)})[::-1]:
        lengths.needed = needed
        for way in for_prompts + for_steps:
            try:
                return keep(way())
            except Exception as error:  # The model's own code raises all kinds.
                failures.setdefault(way, error)
    raise failures[for_steps[0]]
