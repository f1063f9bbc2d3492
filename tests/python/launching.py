"""Starts a process for each rank, as a launcher does. Every wait is bounded."""

import contextlib
import os
import select
import socket
import subprocess
import time

PATIENCE = 60
TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
OPEN_MPI = tuple(
    f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def launched(lines, *, names=TORCHRUN, timeout=PATIENCE, stdin=subprocess.PIPE):
    """A process for each command line that is not None. `stdin` is rank 0's."""
    common = {"MASTER_ADDR": "127.0.0.1", "GRAFT_RANK_TIMEOUT": timeout}
    port = free_port()
    common |= {"MASTER_PORT": port - 1} if names == TORCHRUN else {"GRAFT_PORT": port}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, line in enumerate(lines):
            if line is None:
                continue
            own = common | dict(zip(names, 2 * (rank, len(lines)), strict=True))
            process = subprocess.Popen(
                list(map(str, line)),
                env=os.environ | {name: str(x) for name, x in own.items()},
                # A follower that read its own would wait for ever.
                stdin=subprocess.PIPE if rank else stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def read_until(stream, text="", count=0):
    """It bypasses the stream's buffer, so the rest can still be read."""
    seen, deadline = b"", time.monotonic() + PATIENCE
    while text.encode() not in seen or len(seen) < count:
        left = max(deadline - time.monotonic(), 0)
        assert select.select([stream], [], [], left)[0], seen
        byte = os.read(stream.fileno(), 1)
        assert byte, seen
        seen += byte
    return seen.decode()


def ending(process):
    """Its exit code and the rest of its stdout and stderr. Its stdin stays open."""
    code = process.wait(PATIENCE)
    return code, process.stdout.read(), process.stderr.read()


def failure(process):
    """The last line of one that fails."""
    code, _, errors = ending(process)
    assert code == 2 and "Traceback" not in errors, errors
    return errors.splitlines()[-1]
