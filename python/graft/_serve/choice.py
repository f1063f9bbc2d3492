"""One answer, from its tokens to its text, up to the first stop string."""

from typing import NamedTuple

from .._engine import Event
from .._text import Detokeniser
from .fields import Body


class Piece(NamedTuple):
    """What an answer has gained."""

    text: str
    events: list[tuple[Event, int]]  # Each with where its token starts in the answer.
    finish: str | None


def held_back(text: str, stop: str) -> int:
    """How many of the last characters could be the start of the stop string."""
    place = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) - place if place >= 0 else 0


class Choice:
    def __init__(self, detokeniser: Detokeniser, body: Body) -> None:
        self.tokens = 0
        self.cached_tokens = 0
        self.finish: str | None = None
        self._detokeniser = detokeniser
        self._stops = body.stop
        self._min_tokens = body.min_tokens
        self._length = 0
        self._ready: list[str] = []
        self._held = ""
        self._events: list[tuple[Event, int]] = []

    def put(self, event: Event, *, is_text: bool, keeps_event: bool) -> None:
        """A stop token counts, but is not text."""
        self.tokens += 1
        self.cached_tokens = max(self.cached_tokens, event.cached_tokens)
        self.finish = event.finish
        if is_text and keeps_event:
            self._events.append((event, self._length))
        new = self._detokeniser.put(event.token) if is_text else ""
        if self.finish:
            new += self._detokeniser.end()
        self._length += len(new)
        text = self._held + new
        end = len(text)
        places = [text.find(stop) for stop in self._stops if stop in text]
        if places and self.tokens > self._min_tokens:
            end, self.finish = min(places), "stop"
        elif not self.finish:
            end -= max((held_back(text, stop) for stop in self._stops), default=0)
        self._ready.append(text[:end])
        self._held = text[end:]

    def take(self) -> Piece:
        """All since the last call that no stop string can take back."""
        piece = Piece("".join(self._ready), self._events, self.finish)
        self._ready, self._events = [], []
        return piece
