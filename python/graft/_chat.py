"""`graft chat`: from a Hugging Face model and a text to a streamed answer."""

import argparse
import importlib.util
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from . import _exports
from ._decoder import Decoder, capacity_for
from ._errors import Error
from ._model import Model

NEEDED = ("torch", "transformers", "onnx", "onnxscript")
DTYPES = {"torch.float16": "f16", "torch.bfloat16": "bf16"}
BAD_INPUT = 2


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "graft chat", description="Stream a Hugging Face model's answer to a text."
    )
    add = parser.add_argument
    add("model", help="a name on huggingface.co, or a folder")
    add("prompt", help="the text, or - to read it from stdin")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message")
    form.add_argument(
        "--raw", action="store_true", help="continue the text, without a chat template"
    )
    add("--max-new", type=int, default=256, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, metavar="T", help="default: 0, or 1 with --top-*")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="or from those that hold this share")
    add("--seed", type=int, default=0, metavar="S", help="default: %(default)s")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--dtype", choices=["f32", "f16", "bf16"], help="default: the model's own")
    add("--arm", choices=["auto", "decomposed", "fused"], default="auto")
    options = parser.parse_args(arguments)
    if options.max_new < 0:
        parser.error(f"--max-new {options.max_new} is negative")
    return options


def encode(tokenizer: Any, options: argparse.Namespace) -> list[int]:
    text = options.prompt
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig")
        text = text.replace("\r\n", "\n").removesuffix("\n")
    if not text:
        raise Error("the prompt is empty")
    if options.raw or not tokenizer.chat_template:
        if options.system:
            raise Error(f"--system: {options.model} has no chat template")
        return list(tokenizer(text).input_ids)
    messages = [{"role": "user", "content": text}]
    if options.system:
        messages.insert(0, {"role": "system", "content": options.system})
    encoded = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True
    )
    return list(encoded["input_ids"])


def stop_tokens(model: str, config: Any, tokenizer: Any) -> set[int]:
    from transformers import GenerationConfig

    try:
        generation = GenerationConfig.from_pretrained(model)
    except OSError:
        generation = GenerationConfig.from_model_config(config)
    named = [generation.eos_token_id, tokenizer.eos_token_id]
    return {int(token) for ids in named if ids is not None for token in np.ravel(ids)}


def room_after(prompt: list[int], config: Any, wanted: int) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit is None:
        return wanted
    if len(prompt) >= limit:
        raise Error(f"the prompt has {len(prompt)} tokens; the model holds {limit}")
    return int(min(wanted, limit - len(prompt)))


def open_decoder(
    model: Model, options: argparse.Namespace, tokens: int
) -> tuple[Decoder, str]:
    """With where it runs, and why if that is not the GPU."""
    settings = {"arm": options.arm, "capacity": capacity_for(tokens)}
    if options.device != "auto":
        return Decoder(model, device=options.device, **settings), options.device
    try:
        return Decoder(model, device="cuda", **settings), "cuda"
    except Error as error:
        if error.code not in ("unavailable", "out_of_range"):
            raise
        return Decoder(model, device="cpu", **settings), f"cpu ({error})"


def chat(options: argparse.Namespace) -> None:
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        raise Error(
            f"chat needs {', '.join(missing)}: install graft-attention with [chat]"
        )
    name = options.model
    if name.startswith((".", "/")) and not Path(name, "config.json").is_file():
        raise Error(f"{name} is not a folder with a config.json")
    import transformers

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise Error(f"{name} has an encoder; chat takes causal language models")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, trust_remote_code=False
    )
    prompt = encode(tokenizer, options)
    if not prompt:
        raise Error(f"the tokenizer of {name} makes no tokens of the prompt")
    count = room_after(prompt, config, options.max_new)
    stop = stop_tokens(name, config, tokenizer)
    dtype = options.dtype or DTYPES.get(str(config.dtype), "f32")
    with _exports.exported(name, dtype) as path:
        decoder, where = open_decoder(Model(path), options, len(prompt) + count)
    decoder.feed(prompt)
    streamer = transformers.TextStreamer(
        tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )

    def show(_sequence: int, token: int) -> None:
        if token not in stop:
            streamer.put(np.array([token]))

    start = time.perf_counter()
    (tokens,) = decoder.generate(
        count,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        seed=options.seed,
        stop=stop,
        on_token=show,
    )
    rate = max(len(tokens) - 1, 0) / (time.perf_counter() - start)
    streamer.end()
    limit = "--max-new" if count == options.max_new else "the model's length"
    cut = "" if stop & set(tokens[-1:]) else f", cut off by {limit}"
    print(f"{len(tokens)} tokens{cut}; {rate:.0f} a second on {where}", file=sys.stderr)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    try:
        chat(options)
    except (RuntimeError, OSError, ValueError) as error:
        # PyTorch's exporter and transformers raise these too.
        print(f"graft: {error}", file=sys.stderr)
        return BAD_INPUT
    return 0
