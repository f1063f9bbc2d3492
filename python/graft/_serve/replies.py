"""OpenAI's shapes of an answer, whole and in chunks."""

import abc
import secrets
import time
from typing import Any, TypeAlias

from .choice import Piece
from .model import Served
from .order import Order

Json: TypeAlias = dict[str, Any]
# JSON has no infinity, and OpenAI writes this for a token that cannot be.
LEAST_LOGPROB = -9999.0


def finite(logprob: float) -> float:
    return min(logprob, 0) if logprob > LEAST_LOGPROB else LEAST_LOGPROB


class Reply(abc.ABC):
    PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(self, served: Served, order: Order) -> None:
        self._bytes_of = served.grammars.bytes_of
        self._order = order
        self._head = {
            "id": f"{self.PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": served.name,
        }

    @abc.abstractmethod
    def _content(self, index: int, text: str) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...

    def _choice(self, index: int, piece: Piece) -> Json:
        return {
            "index": index,
            **self._content(index, piece.text),
            "logprobs": self._logprobs(piece) if self._order.has_logprobs else None,
            "finish_reason": piece.finish,
        }

    def _usage(self) -> Json:
        """A prompt counts once, however many answers it has."""
        body, jobs, choices, *_ = self._order
        prompt = sum(len(job.prompt) for job in jobs[:: body.n])
        cached = sum(choice.cached_tokens for choice in choices[:: body.n])
        completion = sum(choice.tokens for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def whole(self) -> Json:
        pieces = [choice.take() for choice in self._order.choices]
        choices = [self._choice(index, piece) for index, piece in enumerate(pieces)]
        rest = {"object": self.WHOLE, "choices": choices, "usage": self._usage()}
        return self._head | rest

    def chunk(self, index: int, piece: Piece) -> Json:
        chunk = {"object": self.CHUNK, "choices": [self._choice(index, piece)]}
        options = self._order.body.stream_options
        if options.include_usage:
            usage = self._usage() if options.continuous_usage_stats else None
            return self._head | chunk | {"usage": usage}
        return self._head | chunk

    def usage_chunk(self) -> Json:
        rest: Json = {"object": self.CHUNK, "choices": [], "usage": self._usage()}
        return self._head | rest


class ChatReply(Reply):
    PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, served: Served, order: Order) -> None:
        super().__init__(served, order)
        self._started: set[int] = set()

    def _content(self, index: int, text: str) -> Json:
        if index in self._started:
            return {"delta": {"content": text}}
        self._started.add(index)
        key = "delta" if self._order.body.stream else "message"
        return {key: {"role": "assistant", "content": text}}

    def _scored(self, token: int, logprob: float) -> Json:
        data = self._bytes_of(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}

    def _logprobs(self, piece: Piece) -> Json:
        content = [
            self._scored(event.token, event.logprob)
            | {"top_logprobs": [self._scored(*pair) for pair in event.top]}
            for event, _ in piece.events
        ]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def _content(self, index: int, text: str) -> Json:
        return {"text": text}

    def _text_of(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")

    def _logprobs(self, piece: Piece) -> Json:
        events = [event for event, _ in piece.events]
        # The likeliest, and always the one that was picked.
        tops = [[*event.top, (event.token, event.logprob)] for event in events]
        return {
            "tokens": [self._text_of(event.token) for event in events],
            "token_logprobs": [finite(event.logprob) for event in events],
            "top_logprobs": [{self._text_of(t): finite(x) for t, x in y} for y in tops],
            "text_offset": [offset for _, offset in piece.events],
        }
