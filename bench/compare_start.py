"""Times the first token of `graft chat` beside llama.cpp's, with each one's memory.

    python bench/compare_start.py NAME --llama llama-simple-chat --gguf model.gguf

Both are fresh processes, which take turns, on files that are in the page cache. Build
llama.cpp for this processor (GGML_NATIVE) with GGML_DEFAULT_N_THREADS as here, and
convert the checkpoint in its own type.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROMPT = "What is the capital of France?"
# llama-simple-chat prints colours and a prompt first.
NOT_A_TOKEN = re.compile(rb"\x1b\[?\d*m?|[>\s]")


def first_token(command: list[str], typed: str = "") -> tuple[float, float]:
    """The seconds until it, and the peak resident megabytes of the whole answer."""
    start = time.perf_counter()
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0
    ) as process:
        assert process.stdin and process.stdout
        process.stdin.write(typed.encode())
        process.stdin.close()
        printed = b""
        while not NOT_A_TOKEN.sub(b"", printed):
            if not (more := process.stdout.read(256)):
                sys.exit(f"{command[0]} printed no token")
            printed += more
        seconds = time.perf_counter() - start
        process.stdout.read()
        return seconds, os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hub, or a folder")
    parser.add_argument("--llama", type=Path, required=True, help="llama-simple-chat")
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=9)
    options = parser.parse_args()
    graft = [sys.executable, "-m", "graft", "chat", options.model, "--device", "cpu"]
    llama = [str(options.llama), "-m", str(options.gguf), "-ngl", "0"]
    ways = {
        "llama.cpp": (llama, f"{PROMPT}\n"),
        "graft chat, one prompt": ([*graft, PROMPT], ""),
        "graft chat, conversation": (graft, f"{PROMPT}\n"),
    }
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRAFT_CACHE_DIR"] = cache
        first = first_token([*graft, PROMPT])
        rounds = [
            [first_token(*way) for way in ways.values()] for _ in range(options.runs)
        ]
    print(f"{'graft chat, first use':26}{first[0]:6.2f} s{first[1]:6.0f} MB")
    medians = [
        [statistics.median(figures) for figures in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    ]
    for name, (seconds, megabytes) in zip(ways, medians, strict=True):
        ratios = f"{seconds / medians[0][0]:.2f} and {megabytes / medians[0][1]:.2f}"
        print(f"{name:26}{seconds:6.2f} s{megabytes:6.0f} MB   {ratios} of llama.cpp's")


if __name__ == "__main__":
    main()
