"""What transformers makes of a checkpoint's tokenizer and generation config."""

import sys
from typing import Any

import transformers

from . import _pretrained
from ._errors import Error
from ._hub import GENAI_CONFIG, Source, describe, read_json
from ._tokenizer import Facts, Messages

DTYPE_NAMES = {dtype: name for name, dtype in _pretrained.DTYPES.items()}
# What transformers takes where a model that samples does not say.
SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
NEUTRAL = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": 1}
# A class that has its own of these does more than its backend.
TOKENIZING = ("__call__", "_encode_plus", "_decode", "apply_chat_template")


class OwnTokenizer:
    """transformers' own, for the few that the tokenizers library cannot stand for."""

    def __init__(self, tokenizer: Any) -> None:
        self._own = tokenizer

    def encode_chat(self, messages: Messages) -> list[int]:
        encoded = self._own.apply_chat_template(
            list(messages), add_generation_prompt=True, return_dict=True
        )
        return list(encoded["input_ids"])

    def encode_text(self, text: str) -> tuple[list[int], list[int]]:
        encoded = self._own(text, return_special_tokens_mask=True)
        return list(encoded["input_ids"]), list(encoded["special_tokens_mask"])

    def decode(self, tokens: list[int], *, skips_special: bool) -> str:
        return str(
            self._own.decode(
                tokens,
                skip_special_tokens=skips_special,
                clean_up_tokenization_spaces=False,
            )
        )

    def escape(self, text: str) -> str:
        """It has no way to, so it refuses such a text."""
        if name := next((x for x in self._own.all_special_tokens if x in text), None):
            raise Error(f"this tokenizer cannot take {name} as text", "unsupported")
        return text

    def definition(self) -> bytes | None:
        """A tokenizer.json with all that the class has amended, if one can say it."""
        plain, own = transformers.PreTrainedTokenizerFast, self._own
        if getattr(own, "sanitize_control_tokens", False) or any(
            getattr(type(own), name, None) is not getattr(plain, name)
            for name in TOKENIZING
        ):
            return None
        try:
            return str(own.backend_tokenizer.to_str()).encode()
        except Exception:  # It raises no narrower kind for a part written in Python.
            return None


def genai_settings(source: Source) -> dict[str, Any]:
    """Most have the names of a generation config."""
    fields = read_json(source.folder / GENAI_CONFIG)
    return dict(fields.get("model", {}) | fields.get("search", {}))


def config_of(source: Source) -> Any:
    if source.config_file.name == GENAI_CONFIG:
        longest = genai_settings(source).get("context_length")
        return transformers.PretrainedConfig(max_position_embeddings=longest)
    load = transformers.AutoConfig.from_pretrained
    return _pretrained.without_own_code(source.name, load, source.folder)


def generation_config(source: Source, config: Any) -> Any:
    if source.fetch("generation_config.json"):
        return transformers.GenerationConfig.from_pretrained(source.folder)
    if (source.folder / GENAI_CONFIG).is_file():
        return transformers.GenerationConfig(**genai_settings(source))
    return transformers.GenerationConfig.from_model_config(config)


def sampling_of(generation: Any) -> dict[str, Any]:
    if not generation.do_sample:
        return {}
    stated = {name: getattr(generation, name) for name in SAMPLING}
    return SAMPLING | {name: x for name, x in stated.items() if x is not None}


def not_followed(generation: Any) -> list[str]:
    stated = generation.to_dict() if generation.do_sample else {}
    return [name for name, x in NEUTRAL.items() if stated.get(name) not in (None, x)]


def tokens_in(*settings: int | list[int] | None) -> list[int]:
    lists = [ids if isinstance(ids, list) else [ids] for ids in settings]
    return sorted({token for ids in lists for token in ids if token is not None})


def template_of(tokenizer: Any) -> str | None:
    if not hasattr(tokenizer, "chat_template"):
        # Mistral's own library writes the turns in code.
        return "built in"
    return str(tokenizer.get_chat_template()) if tokenizer.chat_template else None


def of_folder(source: Source) -> tuple[Any, Any, Any]:
    """The config, the tokenizer and the generation config."""
    name, config = source.name, config_of(source)
    if config.is_encoder_decoder:
        raise Error(f"{name} has an encoder; only causal language models chat")
    load = transformers.AutoTokenizer.from_pretrained
    tokenizer = _pretrained.without_own_code(name, load, name, revision=source.commit)
    return config, tokenizer, generation_config(source, config)


def of_gguf(source: Source) -> tuple[Any, Any, Any]:
    from ._gguf import config, tokenizer

    description = describe(source.path)
    settings = config.config_of(source.name, description)
    settings.dtype = _pretrained.DTYPES[config.own_dtype(description)]
    # The file states its whole length, which no factor stretches.
    settings.rope_parameters = None
    loaded, stop = tokenizer.load(source.name, source.path)
    generation = transformers.GenerationConfig(eos_token_id=tokens_in(*stop))
    return settings, loaded, generation


def read(source: Source) -> tuple[Facts, OwnTokenizer]:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config, tokenizer, generation = (of_gguf if source.is_gguf else of_folder)(source)
    roles = ("bos", "eos", "pad", "unk")
    facts = Facts(
        dtype=DTYPE_NAMES.get(config.dtype),
        longest=_pretrained.longest_sequence(config),
        stop=tokens_in(generation.eos_token_id, tokenizer.eos_token_id),
        max_new=generation.max_new_tokens,
        sampling=sampling_of(generation),
        not_followed=not_followed(generation),
        template=template_of(tokenizer),
        special_tokens=dict(getattr(tokenizer, "special_tokens_map", {})),
        splits_special_tokens=getattr(tokenizer, "split_special_tokens", False),
        boundaries=tokens_in(*(getattr(tokenizer, f"{x}_token_id") for x in roles)),
    )
    return facts, OwnTokenizer(tokenizer)
