"""`graft serve`: OpenAI's HTTP interface over an `Engine`."""

import argparse

from .. import _store
from .._errors import exit_code
from .flags import parse

LIBRARIES = ("llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")


def serve(options: argparse.Namespace) -> None:
    _store.require("graft serve", *LIBRARIES, extra="serve")
    from . import server

    server.run(options)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    return exit_code(lambda: serve(options))
