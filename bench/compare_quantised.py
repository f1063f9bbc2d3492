"""Times a quantised model on the CPU beside the runtime that its format is from.

That is llama.cpp for a GGUF file, through llama-cpp-python, which pip builds for this
processor. For a folder that onnxruntime-genai's builder wrote it is that package.
The sides take turns, on as many threads, and each figure is the best of its turns.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import graft
import numpy as np

CAPACITY = 2048


class Side(NamedTuple):
    reset: Callable[[], Any]
    feed: Callable[[list[int]], Any]  # It gives the last logits.


def with_graft(model: Path) -> Side:
    decoder = graft.Decoder(model, capacity=CAPACITY, device="cpu")

    def feed(tokens: list[int]) -> Any:
        decoder.feed(tokens)
        return decoder.logits()

    return Side(decoder.reset, feed)


def with_llama_cpp(model: Path, threads: int, flash: bool) -> Side:
    import llama_cpp

    llama = llama_cpp.Llama(
        str(model),
        n_ctx=CAPACITY,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash,
        verbose=False,
    )

    def feed(tokens: list[int]) -> Any:
        llama.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
        return np.ctypeslib.as_array(logits, (llama.n_vocab(),))

    return Side(llama.reset, feed)


def with_genai(folder: Path, threads: int) -> Side:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = genai.Model(config)
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=CAPACITY)
    generator = genai.Generator(model, settings)

    def feed(tokens: list[int]) -> Any:
        generator.append_tokens(tokens)
        return generator.get_logits()

    return Side(lambda: generator.rewind_to(0), feed)


def turn(side: Side, prompt: list[int], steps: list[int]) -> tuple[float, float, Any]:
    """Tokens a second in the prompt and after it, and the last logits."""
    began = time.perf_counter()
    side.reset()
    side.feed(prompt)
    fed = time.perf_counter()
    for token in steps:
        logits = side.feed([token])
    seconds = time.perf_counter() - fed
    return len(prompt) / (fed - began), len(steps) / seconds, np.ravel(logits).copy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model, threads = options.model, options.threads
    os.environ["GRAFT_THREADS"] = str(threads)
    sides = {"Graft": with_graft(model)}
    if model.is_dir():
        sides["onnxruntime-genai"] = with_genai(model, threads)
    else:
        sides["llama.cpp"] = with_llama_cpp(model, threads, flash=False)
        sides["llama.cpp, flash attention"] = with_llama_cpp(model, threads, flash=True)
    random = np.random.default_rng(0)
    prompt = random.integers(100, 1000, options.prompt).tolist()
    steps = random.integers(100, 1000, options.steps).tolist()
    turns: dict[str, list[Any]] = {name: [] for name in sides}
    for _ in range(options.rounds):
        for name, side in sides.items():
            turns[name].append(turn(side, prompt, steps))
    print(f"{'':28}{'prompt':>8}{'tokens':>8}  logits' distance from Graft's")
    own = turns["Graft"][0][2]
    for name, made in turns.items():
        prompts, tokens, logits = zip(*made, strict=True)
        distance = (logits[0] - own).std() / own.std()
        print(f"{name:28}{max(prompts):8.0f}{max(tokens):8.1f}  {distance:.3f}")


if __name__ == "__main__":
    main()
