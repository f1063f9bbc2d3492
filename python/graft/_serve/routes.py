"""The routes, and the room that they have for requests."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Generic

import anyio
import prometheus_client
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from .exchange import PATIENCE_SECONDS, Exchange
from .fields import B, ChatBody, CompletionBody, parse
from .metrics import Metrics
from .model import Served
from .order import Order, chat_order, check_model, completion_order, set_grammars
from .refusal import Refusal
from .replies import ChatReply, CompletionReply, Json, Reply
from .runner import Runner

# Schemas have threads of their own, so that slow ones hold up no other request.
SCHEMA_THREADS = 4


class Room:
    """A place for each answer, from its request's first byte to its own last."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._taken = 0

    @contextlib.contextmanager
    def take(self, count: int) -> Iterator[None]:
        if self._taken + count > self._places:
            message = f"the server has room for {self._places} answers, and is full"
            raise Refusal(message, status=429, code="queue_full")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count

    def check_fits(self, count: int) -> None:
        """Asking again later would not help."""
        if count > self._places:
            message = f"it asks for {count} answers; the server holds {self._places}"
            raise Refusal(message, "n")


class Service:
    """What the routes share."""

    def __init__(
        self, served: Served, runner: Runner, places: int, body_bytes: int
    ) -> None:
        self.served = served
        self.runner = runner
        self.metrics = Metrics(runner)
        self.room = Room(places)
        self._body_bytes = body_bytes
        self._schema_threads = anyio.CapacityLimiter(SCHEMA_THREADS)
        self._created = int(time.time())

    async def read_body(self, request: Request) -> bytes:
        large = Refusal(f"the body is above {self._body_bytes} bytes", status=413)
        if int(request.headers.get("content-length", 0)) > self._body_bytes:
            raise large
        body = bytearray()
        with anyio.move_on_after(PATIENCE_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > self._body_bytes:
                    raise large
            return bytes(body)
        raise Refusal(f"the body took over {PATIENCE_SECONDS} s to come", status=408)

    async def compile_schema(self, order: Order) -> None:
        if order.schema is not None:
            work = functools.partial(
                set_grammars, self.served, order.schema, order.jobs
            )
            await anyio.to_thread.run_sync(work, limiter=self._schema_threads)

    def _card(self) -> Json:
        return {
            "id": self.served.name,
            "object": "model",
            "created": self._created,
            "owned_by": "graft",
            "max_model_len": self.served.capacity,
        }

    async def list_models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def show_model(self, request: Request) -> Response:
        check_model(self.served, request.path_params["name"])
        return JSONResponse(self._card())

    async def show_health(self, _: Request) -> Response:
        if self.runner.failure:
            raise Refusal("the engine's steps are failing", status=503)
        return JSONResponse({"status": "ok"})

    async def show_metrics(self, _: Request) -> Response:
        kind = prometheus_client.CONTENT_TYPE_LATEST
        return Response(self.metrics.text(), media_type=kind)


class Generation(Generic[B]):
    """A route that generates."""

    def __init__(
        self,
        service: Service,
        body: type[B],
        order_of: Callable[[Served, B], Order],
        reply: type[Reply],
    ) -> None:
        self._service = service
        self._prepare = lambda data: order_of(service.served, parse(body, data))
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, start = self._service, time.monotonic()
        with service.room.take(1), contextlib.suppress(ClientDisconnect, TimeoutError):
            data = await service.read_body(Request(scope, receive))
            order = await run_in_threadpool(self._prepare, data)
            del data
            service.room.check_fits(len(order.jobs))
            with service.room.take(len(order.jobs) - 1):
                await service.compile_schema(order)
                reply = self._reply(service.served, order)
                exchange = Exchange(
                    service.runner, service.metrics, order, reply, start
                )
                await exchange.run(receive, send)


async def report(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return error.response()
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path']}: {error.detail}"
        return Refusal(message, status=error.status_code).response()
    return Refusal("the server failed; its log says why", status=500).response()


def application(service: Service) -> Starlette:
    chat = Generation(service, ChatBody, chat_order, ChatReply)
    text = Generation(service, CompletionBody, completion_order, CompletionReply)
    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", text, methods=["POST"]),
        Route("/v1/models", service.list_models),
        Route("/v1/models/{name:path}", service.show_model),
        Route("/health", service.show_health),
        Route("/metrics", service.show_metrics),
    ]
    handlers = dict.fromkeys((Refusal, HTTPException, Exception), report)
    return Starlette(routes=routes, exception_handlers=handlers)
