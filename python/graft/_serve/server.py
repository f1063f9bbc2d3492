"""The process: its socket, its start, and its end on a signal."""

import argparse
import asyncio
import contextlib
import resource
import signal
import socket
import threading

import uvicorn

from .._engine import Engine
from .._errors import Error
from .._lockstep import follow
from .._store import say
from .guard import Guard, is_loopback
from .model import Served, open_model
from .refusal import Refusal
from .routes import Service, application
from .runner import Runner

# For the errors that end a drain to be sent.
LAST_SECONDS = 3
# Longer than clients and proxies keep a connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75
# Well above that of a schema's trial, whatever the system's default is.
STACK_BYTES = 16 << 20


def bind(host: str, port: int) -> socket.socket:
    """It refuses connections until it listens, once the model has loaded."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        raise Error(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return bound


class Server(uvicorn.Server):
    """On a signal it takes no more requests, and lets those that it has end.

    It also stops once a rank is lost.
    """

    def __init__(
        self, service: Service, guard: Guard, options: argparse.Namespace
    ) -> None:
        config = uvicorn.Config(
            guard,
            # It bounds a request's headers.
            http="h11",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=options.drain_seconds + LAST_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._drain_seconds = options.drain_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for host, port, *_ in (each.getsockname() for each in sockets or ()):
            address = f"[{host}]" if ":" in host else host
            say(f"Serving {self._service.served.name} at http://{address}:{port}/v1")

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.runner.loss is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._service.runner.loss is None:
            say(f"Stopping. Answers have {self._drain_seconds} s to end.")
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        late = Refusal("the server is stopping", status=503)
        end_all = self._service.runner.end_all
        asyncio.get_running_loop().call_later(self._drain_seconds, end_all, late)
        await super().shutdown(sockets)


async def serve(
    options: argparse.Namespace, bound: socket.socket, served: Served, engine: Engine
) -> None:
    local_name = options.host if is_loopback(bound.getsockname()[0]) else None
    if local_name is None and options.api_key is None:
        say("There is no --api-key, so whoever reaches this address can use the model.")
    with contextlib.closing(Runner(engine)) as runner:
        places = options.max_requests + options.max_queue
        service = Service(served, runner, places, options.max_body_bytes)
        app = application(service)
        guard = Guard(app, service.metrics, options.api_key, local_name)
        await Server(service, guard, options).serve([bound])


def run(options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:

        def take_port() -> socket.socket:
            return stack.enter_context(bind(options.host, options.port))

        # Only rank 0 takes it, and a process learns its rank from its engine.
        early = take_port() if options.devices is None else None
        served, engine = open_model(options)
        if served is None:
            follow(engine)
            return
        bound = early or take_port()
        threading.stack_size(STACK_BYTES)
        # Each connection takes a file, and the usual 1,024 are fewer than the queue.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        # A client that has gone must not end the process.
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        # After a drain uvicorn raises its signal again, and the exit code is to be 0.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        asyncio.run(serve(options, bound, served, engine))
