"""Runs one order, and sends its answer, for as long as its client is there."""

import asyncio
import time

import anyio
import pydantic_core
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from .._engine import Event
from .metrics import Metrics
from .order import Order
from .refusal import Refusal
from .replies import Json, Reply
from .runner import Outcome, Runner

# A client that takes longer to send its body, or to read, gives up its place.
PATIENCE_SECONDS = 60
JSON_HEADERS = [(b"content-type", b"application/json")]
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def server_event(data: Json) -> bytes:
    """Some clients end a line wherever Unicode does, so it is all ASCII."""
    return b"data: %s\n\n" % pydantic_core.to_json(data, ensure_ascii=True)


class Exchange:
    """`start` is when the request came, by `time.monotonic`."""

    def __init__(
        self, runner: Runner, metrics: Metrics, order: Order, reply: Reply, start: float
    ) -> None:
        self._runner = runner
        self._metrics = metrics
        self._order = order
        self._reply = reply
        self._start = start
        # None says that the client has gone.
        self._inbox: asyncio.Queue[tuple[int, Outcome] | None] = asyncio.Queue()
        self._open = set(range(len(order.jobs)))
        self._first_times: dict[int, float] = {}

    async def run(self, receive: Receive, send: Send) -> None:
        """It raises a `Refusal` only before it has sent anything."""
        body, jobs, *_ = self._order
        # The body has been read, so the next message is that the client has gone.
        watcher = asyncio.ensure_future(receive())
        watcher.add_done_callback(lambda _: self._inbox.put_nowait(None))
        self._metrics.prompt_tokens.inc(sum(len(x.prompt) for x in jobs[:: body.n]))
        self._runner.submit(jobs, lambda *pair: self._inbox.put_nowait(pair))
        ending = "cancelled"
        try:
            await (self._stream(send) if body.stream else self._send_whole(send))
        except Refusal:
            ending = "error"
            raise
        finally:
            watcher.cancel()
            self._close_all(ending)

    def _close(self, index: int, why: str) -> None:
        self._open.remove(index)
        self._runner.cancel(self._order.jobs[index])
        self._metrics.finished.labels(why).inc()

    def _close_all(self, why: str) -> None:
        for index in list(self._open):
            self._close(index, why)

    def _put(self, index: int, event: Event) -> None:
        job, choice = self._order.jobs[index], self._order.choices[index]
        is_text = event.finish != "stop" or event.token not in job.settings["stop"]
        choice.put(event, is_text=is_text, keeps_event=self._order.has_logprobs)
        now = time.monotonic()
        if choice.tokens == 1:
            self._first_times[index] = now
            self._metrics.first_token.observe(now - self._start)
        if choice.finish:
            self._close(index, choice.finish)
            self._metrics.answer.observe(now - self._start)
            if later := choice.tokens - 1:
                self._metrics.token.observe((now - self._first_times[index]) / later)

    async def _advance(self) -> list[int]:
        """Takes all that has come, and says for which choices."""
        items = [await self._inbox.get()]
        items += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
        changed = set()
        for item in items:
            if item is None:
                raise ClientDisconnect
            index, outcome = item
            if index in self._open:
                if isinstance(outcome, Refusal):
                    raise outcome
                self._put(index, outcome)
                changed.add(index)
        return sorted(changed)

    async def _send_whole(self, send: Send) -> None:
        while self._open:
            await self._advance()
        data = await run_in_threadpool(
            lambda: pydantic_core.to_json(self._reply.whole())
        )
        headers = [*JSON_HEADERS, (b"content-length", b"%d" % len(data))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data})

    async def _next_chunks(self) -> bytes:
        """A client that is behind gets several tokens in a chunk."""
        chunks: list[Json] = []
        while not chunks:
            for index in await self._advance():
                piece = self._order.choices[index].take()
                if any(piece):
                    chunks.append(self._reply.chunk(index, piece))
        return b"".join(map(server_event, chunks))

    async def _stream(self, send: Send) -> None:
        # Until there is a first token, an error can still have its own status.
        data = await self._next_chunks()
        start: Json = {"type": "http.response.start", "status": 200}
        await send(start | {"headers": STREAM_HEADERS})
        part: Json = {"type": "http.response.body"}
        try:
            while self._open:
                with anyio.fail_after(PATIENCE_SECONDS):
                    await send(part | {"body": data, "more_body": True})
                data = await self._next_chunks()
            if self._order.body.stream_options.include_usage:
                data += server_event(self._reply.usage_chunk())
            data += b"data: [DONE]\n\n"
        except Refusal as refusal:
            self._close_all("error")
            data = server_event(refusal.body())
        with anyio.fail_after(PATIENCE_SECONDS):
            await send(part | {"body": data})
