"""`graft chat`: its flags, and the loop over the user's messages."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from ._context import Context
from ._conversation import Conversation, max_new
from ._errors import Error, exit_code
from ._hub import Source
from ._loading import add_model_flags, check_model_flags
from ._lockstep import CHECK_SECONDS
from ._signals import repeating
from ._store import say
from ._text import checked, read_prompt, typed_lines
from ._tokenizer import Facts, tokenizer_of

T = TypeVar("T")

MOST_TOKENS = 2**31 - 1
# Room at the start. A context that outgrows it is read again, into twice as much.
CONVERSATION_TOKENS = 4096
TEMPLATE_TOKENS = 128


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "graft chat",
        description="Talk with a Hugging Face model.",
        epilog="What no flag sets, the model's generation config does.",
    )
    add = parser.add_argument
    add("model", help="a folder, a GGUF file, or a name on huggingface.co")
    add("prompt", nargs="?", help="one text, or - for all of stdin; default: converse")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message")
    form.add_argument(
        "--raw", action="store_true", help="continue the text, without a chat template"
    )
    add("--max-new", type=int, metavar="N", help="the most tokens of an answer")
    add("--capacity", type=int, metavar="N", help="the most tokens of the context")
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="or from those that hold this share")
    add("--min-p", type=float, metavar="P", help="or have this share of the likeliest")
    add("--repetition-penalty", type=float, metavar="R", help="1 is none")
    add("--seed", type=int, default=0, metavar="S", help="default: %(default)s")
    add_model_flags(parser)
    options = parser.parse_intermixed_args(arguments)
    check_model_flags(parser, options)
    for flag, number, least in (
        ("--max-new", options.max_new, 0),
        ("--top-k", options.top_k, 0),
        ("--capacity", options.capacity, 2),
    ):
        if number is not None and not least <= number <= MOST_TOKENS:
            parser.error(f"{flag} {number} is not from {least} to {MOST_TOKENS}")
    return options


def awaited(read: Callable[[], T], context: Context) -> T:
    """What the user gives, unless a rank is lost first."""
    if not context.is_split:
        return read()
    with repeating(context.check, CHECK_SECONDS):
        return read()


def converse(conversation: Conversation, context: Context) -> None:
    """Each line is a message. At a terminal, one that is refused ends nothing."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        say("Ctrl-C stops an answer, and Ctrl-D ends.")
    lines: Iterator[str | bytes] = typed_lines() if is_typed else iter(sys.stdin.buffer)
    while (line := awaited(lambda: next(lines, None), context)) is not None:
        # Between the answers to a pipe, Ctrl-C does what it does to any command.
        outside = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            if (text := checked(line)).strip():
                conversation.answer(text)
        except KeyboardInterrupt:
            say("Stopped.")
        except Error as error:
            if not is_typed:
                raise
            context.check()
            say(f"graft: {error}")
        finally:
            signal.signal(signal.SIGINT, outside)


def given_text(options: argparse.Namespace) -> str | None:
    return None if options.prompt is None else read_prompt(options.prompt)


def first_room(options: argparse.Namespace, facts: Facts, text: str | None) -> int:
    if text is None:
        return CONVERSATION_TOKENS
    guess = len(text + (options.system or "")) // 3 + TEMPLATE_TOKENS
    return guess + max_new(options, facts)


def chat(options: argparse.Namespace) -> None:
    source = Source(options.model, update=options.update)
    # Only rank 0 reads stdin, and a process learns its rank from its decoder.
    reads_late = options.devices is not None and options.prompt == "-"
    text = None if reads_late else given_text(options)
    facts, tokenizer = tokenizer_of(source)
    if options.system and not facts.template:
        raise Error(f"--system: {source.name} has no chat template")
    with contextlib.closing(Context(options, facts)) as context:
        context.start_loading(source, first_room(options, facts, text))
        if context.is_split and not context.leads:
            return context.follow()
        if facts.not_followed and options.temperature != 0:
            names = ", ".join(facts.not_followed)
            say(f"Not followed in the generation config: {names}")
        if reads_late:
            text = awaited(lambda: given_text(options), context)
        conversation = Conversation(options, facts, tokenizer, context)
        if text is None:
            # At a terminal, a model that cannot load says so before anything is typed.
            if sys.stdin.isatty():
                context.wait()
            converse(conversation, context)
        else:
            conversation.answer(text)
        context.dismiss()


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    return exit_code(lambda: chat(options))
