"""The exception that the library raises, and how commands report one."""

import re
import sys
from collections.abc import Callable

BAD_INPUT = 2
COLOUR = re.compile(r"\x1b\[[\d;]*m")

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
    "interrupted",
)


class Error(RuntimeError):
    """A call was refused, and changed nothing. `code` names the kind of cause."""

    def __init__(self, message: str, code: str = "invalid_argument") -> None:
        super().__init__(message)
        self.code = code


def from_status(status: int, message: bytes) -> Error:
    return Error(message.decode(errors="replace"), CODES[status])


def reason(error: BaseException) -> str:
    """On one line. Only a first paragraph counts: the rest is for developers."""
    text = COLOUR.sub("", str(error)).strip().split("\n\n")[0]
    text = " ".join(text.split())
    if text and isinstance(error, RuntimeError | OSError | ValueError):
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def exit_code(command: Callable[[], None]) -> int:
    """A bad model makes its libraries raise all kinds; none ends in a traceback."""
    try:
        command()
    except Exception as error:
        print(f"graft: {reason(error)}", file=sys.stderr)
        return BAD_INPUT
    return 0
