#!/usr/bin/env python3
"""Times whole encoders from Python, in a Graft session and under torch.compile.

The models are transformers' own, in bf16 with random weights. PyTorch runs them
with its scaled_dot_product_attention. A figure is the milliseconds of a call, with
the wait for its result. Each answer is checked against the model in f32.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import peers
import torch
import transformers

Inputs = dict[str, Any]
CASES = ("bert:32x512", "bert:1x128", "vit:32", "whisper:8")
MODES = {"torch.compile": "default", "with CUDA graphs": "reduce-overhead"}
WAYS = ("Graft", *MODES, "Eager")
CALLS = 30


def bert(sizes: list[int], **settings: Any) -> tuple[Any, Inputs]:
    """BERT-base. The rows of a batch are padded, by up to a half."""
    batch, tokens = sizes
    lengths = torch.linspace(tokens, tokens // 2, batch)
    config = transformers.BertConfig(**settings)
    return transformers.BertModel(config, add_pooling_layer=False), {
        "input_ids": torch.randint(config.vocab_size, (batch, tokens)),
        "attention_mask": (torch.arange(tokens) < lengths[:, None]).long(),
    }


def vit(sizes: list[int], **settings: Any) -> tuple[Any, Inputs]:
    """ViT-B/16."""
    config = transformers.ViTConfig(**settings)
    model = transformers.ViTModel(config, add_pooling_layer=False)
    return model, {"pixel_values": torch.randn(*sizes, 3, 224, 224)}


def whisper(sizes: list[int], **settings: Any) -> tuple[Any, Inputs]:
    """The encoder of Whisper-small."""
    config = transformers.WhisperConfig(
        d_model=768, encoder_attention_heads=12, encoder_ffn_dim=3072, **settings
    )
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return model, {"input_features": torch.randn(*sizes, 80, 3000)}


def build(case: str, options: argparse.Namespace) -> tuple[Any, Inputs]:
    name, sizes = case.split(":")
    torch.manual_seed(0)
    make = {"bert": bert, "vit": vit, "whisper": whisper}[name]
    with torch.device(options.device):
        model, inputs = make(
            [int(x) for x in sizes.split("x")], num_hidden_layers=options.layers
        )
    return model.eval().bfloat16(), converted(inputs, torch.bfloat16)


def converted(inputs: Inputs, dtype: Any) -> Inputs:
    return {k: x.to(dtype) if x.is_floating_point() else x for k, x in inputs.items()}


def opened(way: str, model: Any, inputs: Inputs, device: str) -> Callable[[], Any]:
    if way == "Graft":
        import graft

        session = graft.Session(graft.Model(model, inputs), device=device)
        return lambda: session.run(inputs)["last_hidden_state"]
    call = model if way == "Eager" else torch.compile(model, mode=MODES[way])
    return lambda: call(**inputs).last_hidden_state


def milliseconds(call: Callable[[], Any], device: str) -> float:
    times = []
    for _ in range(CALLS if device != "cpu" else 1):
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times)


def prepare(way: str, case: str, options: argparse.Namespace) -> Callable[[], float]:
    torch.set_grad_enabled(False)
    model, inputs = build(case, options)
    call = opened(way, model, inputs, options.device)
    exact = copy.deepcopy(model).float()(**converted(inputs, torch.float32))
    # PyTorch records its CUDA graph in the second call.
    for _ in range(3):
        peers.check(call().float(), exact.last_hidden_state)
    return partial(milliseconds, call, options.device)


def main() -> int:
    parser = peers.parser(__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    options = parser.parse_args()
    return peers.race(prepare, options, "Milliseconds", ",.2f")


if __name__ == "__main__":
    sys.exit(main())
