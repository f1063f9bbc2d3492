"""Loads the model that is served, with its tokenizer."""

import argparse
import functools
import os
from typing import NamedTuple

from .. import _hub
from .._engine import Engine
from .._errors import Error, reason
from .._loading import load_checkpoint, on_device
from .._model import Model
from .._store import say
from .._tokenizer import Facts, Tokenizer, tokenizer_of
from .flags import CAPACITY
from .grammar import Grammars


class Served(NamedTuple):
    """What any thread may use of a model."""

    name: str
    facts: Facts
    tokenizer: Tokenizer
    grammars: Grammars
    capacity: int
    vocabulary: int
    stop: list[int]  # The tokens that end an answer.


def find_tokenizer(options: argparse.Namespace) -> tuple[Facts, Tokenizer]:
    """An export's is in its folder."""
    name = options.tokenizer or options.model
    if options.tokenizer or _hub.is_checkpoint_alone(name):
        return tokenizer_of(_hub.Source(name, update=options.update))
    if not os.path.exists(name):
        raise Error(f"{name} is no file or folder", "not_found")
    folder = os.path.abspath(name if os.path.isdir(name) else os.path.dirname(name))
    try:
        return tokenizer_of(_hub.Source(folder))
    except Exception as error:  # transformers raises all kinds.
        remedy = "name a checkpoint that has it with --tokenizer"
        message = f"cannot read a tokenizer for {name}; {remedy}"
        raise Error(f"{message} ({reason(error)})", "not_found") from error


def load(name: str, options: argparse.Namespace, facts: Facts) -> Model | str:
    """An exported folder is left to the engine."""
    if _hub.is_checkpoint_alone(name):
        return load_checkpoint(_hub.Source(name, update=options.update), options, facts)
    if options.dtype == "f32":
        raise Error(f"--dtype f32: {name} is exported, and converts only to 16 bits")
    if not os.path.isdir(name):
        lazy = options.devices is not None
        return Model(name, dtype=options.dtype, quantise=options.weights, lazy=lazy)
    if options.weights:
        raise Error(f"--weights takes a checkpoint or one file, not the folder {name}")
    return name


def open_engine(options: argparse.Namespace, facts: Facts) -> tuple[Engine, str]:
    """With where it runs."""
    model = load(options.model, options, facts)
    # Nothing says that a draft model's own type is that of the model.
    unknown = facts._replace(dtype=None)
    draft = load(options.draft, options, unknown) if options.draft else None
    capacity = options.capacity or CAPACITY
    make = functools.partial(
        Engine,
        model,
        dtype=options.dtype if isinstance(model, str) else None,
        capacity=min(capacity, facts.longest or capacity),
        max_requests=options.max_requests,
        step_tokens=options.step_tokens,
        cache_tokens=options.cache_tokens,
        fp8_cache=options.fp8_cache,
        prefix_cache=not options.no_prefix_cache,
        batch_invariant=options.batch_invariant,
        draft_tokens=options.draft_tokens,
        draft=draft,
        arm=options.arm,
    )
    return on_device(make, options)


def open_model(options: argparse.Namespace) -> tuple[Served | None, Engine]:
    """Under a launcher, only rank 0 serves."""
    facts, tokenizer = find_tokenizer(options)
    engine, where = open_engine(options, facts)
    if engine.rank > 0:
        return None, engine
    if facts.not_followed:
        say(f"Not followed in the generation config: {', '.join(facts.not_followed)}")
    # It loads at its first use, which no request is to wait for.
    tokenizer.escape("")
    say(f"Running on {where}, with up to {engine.capacity} tokens a request.")
    if engine.why_unpacked:
        say(f"Requests run one at a time: {engine.why_unpacked}")
    stop = [token for token in facts.stop if 0 <= token < engine.vocabulary]
    grammars = Grammars(tokenizer, engine.vocabulary, stop)
    name = options.name or options.model
    sizes = engine.capacity, engine.vocabulary
    return Served(name, facts, tokenizer, grammars, *sizes, stop), engine
