"""`graft chat`: from a Hugging Face model and a text to a streamed answer."""

import argparse
import importlib.util
import sys
import time
from typing import Any

from ._decoder import Decoder, capacity_for
from ._errors import Error, exit_code
from ._model import Model
from ._text import Printer, encode_chat, encode_raw, read_prompt

NEEDED = ("torch", "transformers", "onnx", "onnxscript")
DTYPES = {"torch.float16": "f16", "torch.bfloat16": "bf16"}
MOST_TOKENS = 2**31 - 1
# Each token of a part copies the weights of its experts.
PROMPT_CHUNK_WITH_EXPERTS = 4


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
    for flag, number in (("--max-new", options.max_new), ("--top-k", options.top_k)):
        if not 0 <= (number or 0) <= MOST_TOKENS:
            parser.error(f"{flag} {number} is not from 0 to {MOST_TOKENS}")
    return options


def room_after(prompt: list[int], limit: int | None, wanted: int) -> int:
    if limit is None:
        return wanted
    if len(prompt) >= limit:
        raise Error(f"the prompt has {len(prompt)} tokens; the model holds {limit}")
    return min(wanted, limit - len(prompt))


def open_decoder(model: Model, device: str, **settings: Any) -> tuple[Decoder, str]:
    """With where it runs, and why if that is not the GPU."""
    if device != "auto":
        return Decoder(model, device=device, **settings), device
    try:
        return Decoder(model, device="cuda", **settings), "cuda"
    except Error as error:
        if error.code not in ("unavailable", "out_of_range"):
            raise
        return Decoder(model, device="cpu", **settings), f"cpu ({error})"


def load(options: argparse.Namespace, config: Any, tokens: int) -> tuple[Decoder, str]:
    from . import _exports, _pretrained

    own = DTYPES.get(str(config.dtype), "f32")
    # PyTorch's f16 would overflow in sums that Graft's conversion keeps in f32.
    converts = options.dtype == "f16" and own != "f16"
    exported = own if converts else options.dtype or own
    settings = {"arm": options.arm, "capacity": capacity_for(tokens)}
    if _pretrained.has_experts(config):
        settings["prompt_chunk"] = PROMPT_CHUNK_WITH_EXPERTS
    with _exports.exported(options.model, exported) as path:
        model = Model(path, dtype="f16" if converts else None)
        return open_decoder(model, options.device, **settings)


def stream(
    decoder: Decoder,
    options: argparse.Namespace,
    count: int,
    stop: set[int],
    printer: Printer,
) -> str:
    """Prints the answer, and returns a line about it."""

    # The decoder takes no stop token from outside its vocabulary, as some are.
    def show(_sequence: int, token: int) -> bool:
        if token not in stop:
            printer.put(token)
        return token not in stop

    start = time.perf_counter()
    (tokens,) = decoder.generate(
        count,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        seed=options.seed,
        on_token=show,
    )
    rate = max(len(tokens) - 1, 0) / (time.perf_counter() - start)
    printer.end()
    limit = "--max-new" if count == options.max_new else "the model's length"
    cut = "" if stop & set(tokens[-1:]) else f", cut off by {limit}"
    return f"{len(tokens)} tokens{cut}; {rate:.0f} a second"


def chat(options: argparse.Namespace) -> None:
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        raise Error(
            f"chat needs {', '.join(missing)}: install graft-attention with [chat]"
        )
    import transformers

    from . import _pretrained

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    name = options.model
    if _pretrained.is_shape(name):
        raise Error(f"{name} is not a folder with a config.json")
    config = _pretrained.load_config(name)
    if config.is_encoder_decoder:
        raise Error(f"{name} has an encoder; only causal language models chat")
    tokenizer = _pretrained.load_tokenizer(name)
    text = read_prompt(options.prompt)
    if tokenizer.chat_template and not options.raw:
        prompt = encode_chat(tokenizer, text, options.system)
        printer = Printer(tokenizer)
    elif options.system:
        raise Error(f"--system: {name} has no chat template")
    else:
        prompt = encode_raw(tokenizer, text)
        printer = Printer(tokenizer, after=prompt)
    if not prompt:
        raise Error(f"the tokenizer of {name} makes no tokens of the prompt")
    count = room_after(prompt, _pretrained.longest_sequence(config), options.max_new)
    stop = _pretrained.stop_tokens(name, config, tokenizer)
    decoder, where = load(options, config, len(prompt) + count)
    decoder.feed(prompt)
    summary = stream(decoder, options, count, stop, printer)
    print(f"{summary} on {where}", file=sys.stderr)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    return exit_code(lambda: chat(options))
