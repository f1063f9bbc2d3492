"""Starts the `graft` command, which then finds NVIDIA's pip-installed libraries."""

import os
import signal
import sys
from pathlib import Path

from . import _chat


def main() -> int:
    # Python changes these, and a command is expected to die of them.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    if sys.argv[1:2] == ["chat"]:
        return _chat.main(sys.argv[2:])
    os.execv(Path(__file__).parent / "bin" / "graft", ["graft", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
