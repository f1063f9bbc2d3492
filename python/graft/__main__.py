"""Starts the `graft` command, after any work that a checkpoint needs of Python."""

import os
import signal
import sys
from pathlib import Path

from . import _hub
from ._errors import exit_code

COMMAND = Path(__file__).parent / "bin" / "graft"
TAKE_MODELS = ("explain", "opt", "run", "generate", "verify", "bench step", "bench cpu")
# Every other flag takes a value.
SWITCHES: tuple[str, ...] = ("--all", "--json", "--profile", "--random-weights")
SWITCHES += ("--require-fused", "--split-keys", "--no-split-keys", "--unchecked")
LEFT_ALONE = ("-h", "--help", "--graph")


def find_checkpoint(arguments: list[str]) -> int | None:
    """Where the arguments name a checkpoint as the model."""
    if any(x.partition("=")[0] in LEFT_ALONE for x in arguments):
        return None
    words = []
    is_value = False
    for place, argument in enumerate(arguments):
        if not is_value and not argument.startswith("-"):
            words.append(place)
        is_flag = not is_value and (argument == "-o" or argument.startswith("--"))
        is_value = is_flag and argument not in (*SWITCHES, "--") and "=" not in argument
    count = 2 if arguments[:1] == ["bench"] else 1
    command = " ".join(arguments[place] for place in words[:count])
    if command not in TAKE_MODELS or len(words) <= count:
        return None
    model = arguments[words[count]]
    # A prompt's ids may be several words.
    if model.isdigit() and not os.path.isdir(model):
        return None
    # Of a folder with both weights and an export, only `generate` takes the export.
    prefers_weights = command != "generate" and _hub.has_weights(model)
    takes = _hub.is_checkpoint if prefers_weights else _hub.is_checkpoint_alone
    return words[count] if takes(model) else None


def run_on_checkpoint(arguments: list[str], place: int) -> None:
    from . import _graphs

    with _graphs.ready(_hub.Source(arguments[place])) as ready:
        model = ["--graph", str(ready.graph), str(ready.folder.absolute())]
        line = ["graft", *arguments[:place], *model, *arguments[place + 1 :]]
        if ready.is_kept:
            os.execv(COMMAND, line)
        import subprocess

        sys.exit(subprocess.run(line, executable=COMMAND).returncode)


def main() -> int:
    # Python changes these, and a command is expected to die of them.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    arguments = sys.argv[1:]
    if arguments[:1] == ["chat"]:
        from . import _chat

        return _chat.main(arguments[1:])
    if arguments[:1] == ["serve"]:
        from . import _serve

        return _serve.main(arguments[1:])
    if (place := find_checkpoint(arguments)) is not None:
        return exit_code(lambda: run_on_checkpoint(arguments, place))
    os.execv(COMMAND, ["graft", *arguments])


if __name__ == "__main__":
    sys.exit(main())
