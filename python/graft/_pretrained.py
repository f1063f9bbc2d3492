"""Reads Hugging Face models. Nothing else does, so their own code is never run."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from ._errors import Error

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# The layers of transformers' cache that hold keys and values, and nothing else.
KEY_VALUE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")


def needs_own_code(name: str) -> Error:
    message = f"{name} needs Python code of its own, which Graft never runs"
    return Error(message, "unsupported")


def without_own_code(name: str, load: Any, source: Any, **settings: Any) -> Any:
    """Left to itself, transformers asks whether to run the code, and then does."""
    try:
        return load(source, trust_remote_code=False, **settings)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise needs_own_code(name) from None


def is_shape(name: str) -> bool:
    """A configuration alone, which stands for a model with random weights."""
    return name.endswith(".json") and not Path(name).is_dir()


def load_config(name: str) -> Any:
    if is_shape(name):
        fields = json.loads(Path(name).read_text(encoding="utf-8-sig"))
        config = transformers.AutoConfig.for_model(**fields)
    elif name.startswith((".", "/")) and not Path(name, "config.json").is_file():
        raise Error(f"{name} is not a folder with a config.json")
    else:
        config = without_own_code(name, transformers.AutoConfig.from_pretrained, name)
    check_cache(name, config)
    return config


def check_cache(name: str, config: Any) -> None:
    layers = transformers.DynamicCache(config=config).layers
    if any(type(layer).__name__ not in KEY_VALUE_LAYERS for layer in layers):
        raise Error(
            f"{name} cannot be exported: it has layers whose state is not keys and "
            "values, as recurrent ones. Graft takes the checkpoint itself",
            "unsupported",
        )


def load_tokenizer(name: str) -> Any:
    return without_own_code(name, transformers.AutoTokenizer.from_pretrained, name)


def auto_class(config: Any) -> Any:
    """The one that loads the model with its head for tokens."""
    if not config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForImageTextToText


def exact_attention(config: Any) -> str | None:
    """None for the default, in which some releases of transformers drop a softcap."""
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return "eager" if capped else None


def load_model(name: str, dtype: Any, attention: str | None) -> Any:
    config = load_config(name)
    auto = auto_class(config)
    # A configuration may name a kernel on the Hub here, which is code too.
    settings = {
        "dtype": dtype,
        "attn_implementation": attention or exact_attention(config),
    }
    if is_shape(name):
        model = without_own_code(name, auto.from_config, config, **settings)
        model.tie_weights()
        return model.eval()
    model, loading = without_own_code(
        name, auto.from_pretrained, name, output_loading_info=True, **settings
    )
    # transformers fills them with random numbers.
    if missing := sorted(loading["missing_keys"]):
        raise Error(f"{name} lacks {len(missing)} of its weights, as {missing[0]}")
    return model.eval()


def source_folder(name: str) -> Path:
    """The model's own, or its snapshot in the Hub's cache."""
    return Path(transformers.utils.cached_file(name, "config.json")).parent.resolve()


def source_files(name: str) -> list[Path]:
    """What may be read of the model: all in its folder but earlier exports."""
    if is_shape(name):
        return [Path(name)]
    files = source_folder(name).iterdir()
    return sorted(x for x in files if x.is_file() and ".onnx" not in x.suffixes)


def longest_sequence(config: Any) -> int | None:
    """Scaled rotary embeddings reach further than max_position_embeddings says."""
    text = config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None)
    if stated is None or stated < 1:
        return None
    rope = getattr(text, "rope_parameters", None) or {}
    lengths = [stated]
    # There is one set of parameters, or one for each type of layer.
    for scaling in [x for x in rope.values() if isinstance(x, dict)] or [rope]:
        kind = scaling.get("rope_type", "default")
        if kind == "dynamic":
            return None
        if kind != "default":
            original = scaling.get("original_max_position_embeddings") or stated
            lengths.append(original * (scaling.get("factor") or 1))
    return int(max(lengths))
