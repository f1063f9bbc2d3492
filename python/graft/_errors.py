"""The exception that the library raises."""

# In the order of graft_status.
CODES = (
    "ok",
    "invalid_argument",
    "not_found",
    "out_of_range",
    "unsupported",
    "unavailable",
    "out_of_memory",
    "failed",
)


class Error(RuntimeError):
    """A call was refused, and changed nothing. `code` names the kind of cause."""

    def __init__(self, message: str, code: str = "invalid_argument") -> None:
        super().__init__(message)
        self.code = code


def from_status(status: int, message: bytes) -> Error:
    return Error(message.decode(errors="replace"), CODES[status])
