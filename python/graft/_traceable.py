"""Forms of transformers' modules that do not branch on a tensor's values."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Rotary embeddings whose frequencies depend on the sequence's length.
BY_LENGTH = ("dynamic", "longrope")


def rope_types(module: Any) -> dict[str | None, str]:
    """By the type of layer, which is None if they are all alike."""
    kinds = getattr(module, "rope_type", "default")
    return kinds if isinstance(kinds, dict) else {None: kinds}


def frequencies(config: Any, kind: str, layer_type: str | None, length: Any) -> Any:
    compute = functools.partial(
        ROPE_INIT_FUNCTIONS[kind], config, length.device, layer_type=layer_type
    )
    if kind == "dynamic":
        return compute(seq_len=length)[0]
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    original = rope["original_max_position_embeddings"]
    short, long = (compute(seq_len=n)[0] for n in (original, original + 1))
    return torch.where(length > original, long, short)


def rotate_by_length(
    module: Any, x: Any, position_ids: Any, layer_type: str | None = None
) -> Any:
    """The module's own forward, which would keep its frequencies between calls."""
    kind = rope_types(module)[layer_type]
    fixed = copy.copy(module)
    fixed.rope_type = {layer_type: "default"} if layer_type else "default"
    if kind in BY_LENGTH:
        name = f"{layer_type}_inv_freq" if layer_type else "inv_freq"
        length = position_ids.max() + 1
        # This hides the buffer, which the copy shares, and leaves it unchanged.
        vars(fixed)[name] = frequencies(module.config, kind, layer_type, length)
    layer = {"layer_type": layer_type} if layer_type else {}
    return type(module).forward(fixed, x, position_ids, **layer)


@contextlib.contextmanager
def traceable(model: Any) -> Iterator[None]:
    """The model computes what it did, and is as it was afterwards."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if any(kind in BY_LENGTH for kind in rope_types(module).values()):
                module.forward = functools.partial(rotate_by_length, module)
                undo.callback(delattr, module, "forward")
            config: Any = getattr(module, "config", None)
            chooses = hasattr(config, "_experts_implementation")
            if chooses and hasattr(module, "num_experts"):
                # Each token gathers its experts' weights; no loop sorts the tokens.
                before = config._experts_implementation
                undo.callback(setattr, config, "_experts_implementation", before)
                config._experts_implementation = "batched_mm"
        yield
