#!/usr/bin/env python3
"""Checks that Graft generates the same greedy tokens as transformers."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from export_model import add_model_arguments, load_model, load_tokenizer
from transformers import DynamicCache

GRAFT = Path(__file__).parent.parent / "build" / "bin" / "graft"


@torch.no_grad()
def greedy(model: Any, prompt: list[int], count: int) -> list[int]:
    """Without the stop tokens and penalties that `generate` may apply."""
    tokens: list[int] = []
    cache = DynamicCache()
    while len(tokens) < count:
        ids = torch.tensor([tokens[-1:] or prompt])
        step = model(ids, past_key_values=cache, use_cache=True)
        cache = step.past_key_values
        tokens.append(int(step.logits[0, -1].argmax()))
    return tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("export", help="the model's .onnx file")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", default="The memory limit of a GPU matters because")
    source.add_argument("--tokens", help="ids, for a model without a tokenizer")
    parser.add_argument("--max-new", type=int, default=32)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--arm", default="auto")
    parser.add_argument("--graft", type=Path, default=GRAFT)
    options = parser.parse_args()

    if options.tokens:
        prompt = [int(token) for token in options.tokens.split(",")]
    else:
        prompt = load_tokenizer(options.model)(options.text).input_ids
    expected = greedy(load_model(options), prompt, options.max_new)
    command = [options.graft, "generate", options.export, "--json"]
    command += ["--tokens", ",".join(map(str, prompt))]
    command += ["--max-new", str(options.max_new)]
    command += ["--device", options.device, "--arm", options.arm]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        return done.returncode
    report = json.loads(done.stdout)
    print(f"transformers: {expected}\nGraft:        {report['tokens']}")
    same = report["tokens"] == expected
    print(
        f"{'Same' if same else 'DIFFERENT'} on {report['device']}, "
        f"{report['fused_sites']} of {report['sites']} sites fused."
    )
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
