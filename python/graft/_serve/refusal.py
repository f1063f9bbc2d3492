"""The errors that a client gets, in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

# A message may quote the request.
MOST_CHARACTERS = 600
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class Refusal(Exception):
    """`param` names the field at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
    ) -> None:
        text = f"{param}: {message}" if param else message
        super().__init__(text[:MOST_CHARACTERS].encode(errors="replace").decode())
        self.param = param and param[:MOST_CHARACTERS]
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": str(self), "type": TYPES.get(self.status, usual)}
        return {"error": fields | {"param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, HEADERS.get(self.status))
