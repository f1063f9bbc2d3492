"""The tokenizer of a GGUF file, as transformers builds it."""

from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers.integrations.gguf import gguf_tokenizer_mapping, read_gguf_metadata

from .._errors import Error, reason

# Ways to split a text for which transformers takes GPT-2's. That is right for the
# first, and the second split off each digit before it.
LIKE_GPT2 = ("gpt-2", "phi-2")
BY_DIGIT = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone")
# With these, llama.cpp starts a text with its start token, unless the file says not to.
STARTED = ["llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0"]
STARTED += ["jina-v5-nano", "lfm2", "pixtral", "tekken"]


def end_of_turn(tokenizer: Any) -> int | None:
    """A file may not name it, but its chat template writes it after an answer."""
    answer = "the answer"
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False)
    except Exception:  # There may be no template, and one may refuse.
        return None
    after = tokenizer.encode(text.rpartition(answer)[2], add_special_tokens=False)
    added = tokenizer.added_tokens_decoder
    return next((x for x in after if x in added and added[x].content.strip()), None)


def load(name: str, file: Path) -> tuple[Any, list[int | None]]:
    """With the tokens that end an answer."""
    if not hasattr(gguf_tokenizer_mapping, "GGUF_PRE_TOKENIZER_SPLITS"):
        raise Error(f"the tokenizer of {name} needs transformers 5.18 or later")
    metadata, _ = read_gguf_metadata(str(file))
    split = metadata.get("tokenizer.ggml.pre")
    known = (*gguf_tokenizer_mapping.GGUF_PRE_TOKENIZER_SPLITS, *LIKE_GPT2, *BY_DIGIT)
    if metadata.get("tokenizer.ggml.model") == "gpt2" and split not in known:
        raise Error(f"{name} splits text as {split}, which is not known", "unsupported")
    try:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
            file.parent, gguf_file=file.name
        )
    except Exception as error:  # It raises all kinds for a damaged vocabulary.
        raise Error(f"cannot read the tokenizer of {name}: {reason(error)}") from None
    if split in BY_DIGIT:
        ways, core = tokenizers.pre_tokenizers, tokenizer.backend_tokenizer
        digits = ways.Digits(individual_digits=True)
        core.pre_tokenizer = ways.Sequence([digits, core.pre_tokenizer])
    usual = split in STARTED or metadata.get("tokenizer.ggml.model") == "llama"
    tokenizer.add_bos_token = bool(metadata.get("tokenizer.ggml.add_bos_token", usual))
    named = [metadata.get(f"tokenizer.ggml.{x}_token_id") for x in ("eot", "eom")]
    return tokenizer, [*named, end_of_turn(tokenizer)]
