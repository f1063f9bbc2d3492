"""How `graft chat` and `graft serve` load a model, and their flags for that."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from . import _graphs
from ._errors import Error
from ._hub import Source
from ._model import Model
from ._tokenizer import Facts

T = TypeVar("T")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--dtype", choices=["f32", "f16", "bf16"], help="default: the model's own")
    add("--weights", metavar="FORMAT", help="quantise to int8, fp8, int4 or int4:N")
    add("--arm", choices=["auto", "decomposed", "fused"], default="auto")
    add("--update", action="store_true", help="take the Hub's newest commit")


def load_checkpoint(source: Source, options: argparse.Namespace, facts: Facts) -> Model:
    wanted, own = options.dtype, facts.dtype
    # PyTorch's f16 would overflow in sums that Graft's conversion keeps in f32.
    converts = wanted == "f16" and own != "f16"
    traced = None if converts or wanted == own else wanted
    with _graphs.ready(source, traced) as ready:
        dtype = wanted if converts else None
        quantise = options.weights
        return Model(ready.folder, graph=ready.graph, dtype=dtype, quantise=quantise)


def on_device(make: Callable[..., T], device: str) -> tuple[T, str]:
    """What `make(device=)` gives, with where it runs, and why if not on the GPU."""
    if device != "auto":
        return make(device=device), device
    try:
        return make(device="cuda"), "cuda"
    except Error as error:
        if error.code not in ("unavailable", "out_of_range"):
            raise
        return make(device="cpu"), f"cpu ({error})"
