"""Has transformers load a checkpoint whose tensors are inputs of the graph."""

import os
from typing import Any
from unittest import mock

import torch
import transformers
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from transformers.models.auto.auto_factory import _get_model_class

from .._errors import Error
from .._pretrained import exact_attention, needs_own_code
from .eager import Eager

# Those of a model with a head for tokens, the plainest first.
MAPPINGS = (
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_MULTIMODAL_LM_MAPPING",
)


class Loading(TorchFunctionMode):
    """Traces what is done to the checkpoint's tensors. Buffers are really computed."""

    def __init__(self, eager: Eager) -> None:
        super().__init__()
        self._eager = eager

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if function is torch.empty_like and isinstance(first, torch.nn.Parameter):
            # For a weight that is missing, which would be drawn at random.
            return self._eager.unknown(first.shape, first.dtype)
        if not has_fake(args) and not has_fake(kwargs.values()):
            return function(*args, **kwargs)
        if function is torch.equal:
            # Weights that would be tied if they were equal give the same, untied.
            return False
        return self._eager.traced(function, args, kwargs)


def has_fake(arguments: Any) -> bool:
    return any(
        has_fake(x) if isinstance(x, list | tuple) else isinstance(x, FakeTensor)
        for x in arguments
    )


def model_classes(name: str, config: Any) -> list[tuple[Any, Any]]:
    """Each with its config, which is that of the text side if it takes no other."""
    if config.is_encoder_decoder:
        raise Error(f"{name} cannot run: it has an encoder", "unsupported")
    mappings = (getattr(transformers, x, {}) for x in MAPPINGS)
    found = [_get_model_class(config, x) for x in mappings if type(config) in x]
    if not found and getattr(config, "auto_map", None):
        raise needs_own_code(name)
    if not found:
        raise Error(
            f"{name} cannot run: transformers has no causal language model of the "
            f"type {config.model_type}",
            "unsupported",
        )
    text = config.get_text_config()
    return [
        (x, text if x.config_class is type(text) else config)
        for x in dict.fromkeys(found)
    ]


def check_complete(name: str, report: dict[str, Any]) -> None:
    """transformers puts random numbers in the place of weights that it cannot load."""
    if missing := sorted(report["missing_keys"]):
        raise Error(f"{name} lacks {len(missing)} of its weights, as {missing[0]}")
    if report["mismatched_keys"]:
        weight, given, needed = min(report["mismatched_keys"])
        raise Error(
            f"{name} has a {weight} of shape {list(given)}, and its config.json "
            f"needs {list(needed)}"
        )


def loaded(
    eager: Eager, name: str, config: Any, weights: dict[str, Any], dtype: Any
) -> Any:
    dtype = dtype or config.dtype or "auto"
    # Other threads would escape the tracer. A kernel from the Hub is remote code.
    settings = {"HF_DEACTIVATE_ASYNC_LOAD": "1", "USE_HUB_KERNELS": "0"}
    for found, its_config in model_classes(name, config):
        with mock.patch.dict(os.environ, settings), Loading(eager):
            model, report = found.from_pretrained(
                None,
                config=its_config,
                state_dict=dict(weights),
                dtype=dtype,
                attn_implementation=exact_attention(its_config),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        if not report["missing_keys"]:
            break
    check_complete(name, report)
    return model
