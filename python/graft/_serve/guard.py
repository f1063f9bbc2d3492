"""Decides who is answered, before any route sees the request."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .metrics import Metrics
from .refusal import Refusal

HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d*)?")
# Whatever watches the server asks without a key.
OPEN_PATHS = ("/health",)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


class Guard:
    """With a `key`, clients must send it.

    Without one, a server that only this machine reaches has its `local_name`, and
    answers to no other name but localhost. A web page could point its own here.
    """

    def __init__(
        self, app: ASGIApp, metrics: Metrics, key: str | None, local_name: str | None
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._key = key
        self._local_name = local_name

    def _check_key(self, key: str, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "send the server's API key, as Authorization: Bearer KEY"
            raise Refusal(message, status=401, code="invalid_api_key")

    def _check_host(self, own: str, headers: Headers) -> None:
        parts = HOST.fullmatch(headers.get("host", "").lower())
        name = (parts[1] or parts[2] or "") if parts else ""
        if name not in ("localhost", own.lower()) and not is_loopback(name):
            message = "without an API key, this server answers only as localhost"
            raise Refusal(message, status=403)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self._key is not None:
            if scope["path"] not in OPEN_PATHS:
                self._check_key(self._key, headers)
        elif self._local_name is not None:
            self._check_host(self._local_name, headers)
        # A browser sends this type for another site only with leave, which it lacks.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if scope["method"] == "POST" and kind != "application/json":
            raise Refusal("the Content-Type must be application/json", status=415)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        answer = self._app
        try:
            self._check(scope)
        except Refusal as refusal:
            answer = refusal.response()
        await answer(scope, receive, counting)
