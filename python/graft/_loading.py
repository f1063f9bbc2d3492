"""How `graft chat` and `graft serve` load a model, and their flags for that."""

import argparse
import contextlib
from collections.abc import Callable
from typing import TypeVar

from . import _graphs
from ._errors import Error
from ._hub import Source
from ._model import Model
from ._ranks import Ranked
from ._tokenizer import Facts

T = TypeVar("T", bound=Ranked)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    where = parser.add_mutually_exclusive_group().add_argument
    where("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    where("--devices", metavar="LIST", help="split among these, as 0,1,2,3 or cpu,cpu")
    add(
        "--split-keys",
        action=argparse.BooleanOptionalAction,
        help="whether ranks with copies of a cache divide its keys; "
        "default: if it does not fit otherwise",
    )
    add("--dtype", choices=["f32", "f16", "bf16"], help="default: the model's own")
    add("--weights", metavar="FORMAT", help="quantise to int8, fp8, int4 or int4:N")
    add("--arm", choices=["auto", "decomposed", "fused"], default="auto")
    add("--update", action="store_true", help="take the Hub's newest commit")


def check_model_flags(
    parser: argparse.ArgumentParser, options: argparse.Namespace
) -> None:
    if options.split_keys is not None and options.devices is None:
        parser.error("--split-keys and --no-split-keys need --devices")


def load_checkpoint(source: Source, options: argparse.Namespace, facts: Facts) -> Model:
    wanted, own = options.dtype, facts.dtype
    # PyTorch's f16 would overflow in sums that Graft's conversion keeps in f32.
    converts = wanted == "f16" and own != "f16"
    traced = None if converts or wanted == own else wanted
    lazy = options.devices is not None
    with contextlib.ExitStack() as files:
        ready = files.enter_context(_graphs.ready(source, traced))
        model = Model(
            ready.folder,
            graph=ready.graph,
            dtype=wanted if converts else None,
            quantise=options.weights,
            lazy=lazy,
        )
        if lazy:
            model._keep(files)
        return model


def on_device(make: Callable[..., T], options: argparse.Namespace) -> tuple[T, str]:
    """What `make` gives, with where it runs, and why if not on the GPU."""
    if (devices := options.devices) is not None:
        made = make(devices=devices, split_keys=options.split_keys)
        return made, f"{made.ranks} ranks ({devices})" if made.ranks > 1 else devices
    if (device := options.device) != "auto":
        return make(device=device), device
    try:
        return make(device="cuda"), "cuda"
    except Error as error:
        if error.code not in ("unavailable", "out_of_range"):
            raise
        return make(device="cpu"), f"cpu ({error})"
