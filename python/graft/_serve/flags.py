"""The flags of `graft serve`."""

import argparse
import os
import re
from collections.abc import Callable

from .._loading import add_model_flags, check_model_flags

KEY_VARIABLE = "GRAFT_API_KEY"
# Where neither a flag nor a shorter model says.
CAPACITY = 32768
# For a draft model, unless a flag says.
DRAFT_TOKENS = 4


def within(least: int, most: int = 2**30 - 1) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return int(text)

    return integer


def add_number(
    group: argparse._ArgumentGroup,
    flag: str,
    kind: Callable[[str], int],
    default: int | None,
    meaning: str,
) -> None:
    shown = meaning if default is None else f"{meaning}; default: {default}"
    group.add_argument(flag, type=kind, default=default, metavar="N", help=shown)


def add_server_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--host", default="127.0.0.1", help="the address; default: %(default)s")
    add_number(group, "--port", within(0, 65535), 8000, "0 takes a free one")
    add(
        "--api-key",
        metavar="KEY",
        default=os.environ.get(KEY_VARIABLE),
        help=f"that clients must send; default: ${KEY_VARIABLE}",
    )
    add("--name", help="by which clients ask for the model; default: MODEL")
    for row in (
        ("--max-queue", within(0), 1024, "answers that may wait"),
        ("--max-body-bytes", within(1), 4 << 20, "of a request"),
        ("--drain-seconds", within(0), 25, "that answers get to end after SIGTERM"),
    ):
        add_number(group, *row)


def add_engine_flags(group: argparse._ArgumentGroup) -> None:
    capacity = f"the most tokens of a request; default: the model's, up to {CAPACITY}"
    for row in (
        ("--capacity", within(2), None, capacity),
        ("--max-requests", within(1), 256, "answers that run at a time"),
        ("--step-tokens", within(1), None, "the most tokens of a step"),
        ("--cache-tokens", within(1), None, "of all requests; default: what fits"),
        ("--draft-tokens", within(0, 15), None, "to guess ahead of each request"),
    ):
        add_number(group, *row)
    add = group.add_argument
    add("--draft", metavar="MODEL", help="a smaller model that makes the guesses")
    for flag, meaning in (
        ("--fp8-cache", "hold keys and values in 8 bits"),
        ("--no-prefix-cache", "share no work between prompts that start alike"),
        ("--batch-invariant", "give an answer the same bits whatever runs beside it"),
    ):
        add(flag, action="store_true", help=meaning)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "graft serve",
        description="Serve a model over OpenAI's HTTP interface.",
        epilog="What a request does not set, the model's generation config does.",
    )
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a folder, a GGUF or ONNX file, or a name on huggingface.co",
    )
    add("--tokenizer", metavar="MODEL", help="take the tokenizer of this checkpoint")
    add_model_flags(parser)
    add_server_flags(parser.add_argument_group("the server"))
    add_engine_flags(parser.add_argument_group("the engine"))
    options = parser.parse_args(arguments)
    check_model_flags(parser, options)
    # An empty one is most likely a secret that failed to arrive.
    if options.api_key is not None and not re.fullmatch("[!-~]+", options.api_key):
        parser.error("the API key must be printable ASCII, without spaces, not empty")
    if options.draft_tokens is None:
        options.draft_tokens = DRAFT_TOKENS if options.draft else 0
    return options
