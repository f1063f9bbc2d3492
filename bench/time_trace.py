#!/usr/bin/env python3
"""Times the tracing of Llama checkpoints of 30 and of 80 layers.

Their weights are holes in sparse files. Each trace has a fresh process, and a figure
is the median. It needs the Python package with the chat extra.
"""

import argparse
import json
import multiprocessing
import statistics
import struct
import tempfile
import time
from pathlib import Path

import peers

FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "num_key_value_heads"),
)
SHAPES = {
    "SmolLM2-135M": (30, 576, 1536, 49152, 9, 3),
    "Llama-70B": (80, 8192, 28672, 128256, 64, 8),
}


def save_hollow(folder: Path, sizes: tuple[int, ...]) -> None:
    import torch
    import transformers

    config = transformers.LlamaConfig(**dict(zip(FIELDS, sizes, strict=True)))
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(config).state_dict()
    header, end = {}, 0
    for name, x in tensors.items():
        place = [end, end := end + 2 * x.numel()]
        header[name] = {"dtype": "BF16", "shape": x.shape, "data_offsets": place}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def seconds_to_trace(folder: Path) -> tuple[float, float]:
    """With the imports, and without."""
    start = time.perf_counter()
    import transformers.models.llama.modeling_llama  # noqa: F401
    from graft import _checkpoint

    imported = time.perf_counter()
    _checkpoint.trace(folder)
    end = time.perf_counter()
    return end - start, end - imported


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    rows = []
    for name, sizes in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            save_hollow(Path(scratch), sizes)
            with multiprocessing.get_context("spawn").Pool(
                1, maxtasksperchild=1
            ) as pool:
                times = pool.map(seconds_to_trace, [Path(scratch)] * runs, 1)
        medians = (f"{statistics.median(x):.1f}" for x in zip(*times, strict=True))
        rows.append([name, str(sizes[0]), *medians])
    peers.print_markdown(["Shape", "Layers", "Seconds", "Without the imports"], rows)


if __name__ == "__main__":
    main()
