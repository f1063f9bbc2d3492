#!/usr/bin/env python3
"""Exports tiny Hugging Face architectures, and checks Graft against PyTorch.

Each export is a folder with model.onnx, cases as CASE.in.safetensors and
CASE.out.safetensors, and expect.json. A folder that exists is not written again.
Needs torch, transformers, onnx, onnxscript and onnxruntime.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from architectures import ARCHITECTURES, COMMON, VOCABULARY, Architecture
from compare_with_transformers import GRAFT, greedy
from export_model import (
    OPSETS,
    WithFlatCache,
    cache_names,
    export,
    flatten,
    write_onnx,
)
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache

ATTENTION_OPSET = 23
TOLERANCE = 2e-4
PROMPT = [5, 17, 42, 8, 77, 23]

Tensors = dict[str, Any]
Case = tuple[str, Tensors, Tensors]


class ByName(torch.nn.Module):
    """Passes its tensors on under `names`, and returns the last hidden state."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, tensors: list[Any]) -> Any:
        named = dict(zip(self.names, tensors, strict=True))
        return self.model(**named).last_hidden_state


def build(model_type: str, attention: str) -> Any:
    architecture = ARCHITECTURES[model_type]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **COMMON | architecture.fields)
    config.use_cache = False
    auto = AutoModelForCausalLM if architecture.kind == "decoder" else AutoModel
    return auto.from_config(config, attn_implementation=attention).eval()


def tokens(batch: int, length: int) -> Any:
    return torch.randint(3, VOCABULARY, (batch, length))


def left_padded(batch: int, length: int, padding: int) -> Any:
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :padding] = 0
    return mask


def decoder_cases(model: Any) -> Iterator[Case]:
    for name, batch, past, new, padding in [
        ("prefill", 1, 0, 11, 0),
        ("decode", 1, 19, 1, 0),
        ("padded", 3, 9, 2, 4),
        ("padded_prefill", 2, 0, 9, 3),
    ]:
        mask = left_padded(batch, past + new, padding)
        inputs = {
            "input_ids": tokens(batch, new),
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, past:],
        }
        earlier = model(
            tokens(batch, past + 1), past_key_values=DynamicCache(), use_cache=True
        )
        cache = [x[:, :, :past] for x in flatten(earlier.past_key_values)]
        results = WithFlatCache(model)(*inputs.values(), cache)
        inputs |= zip(cache_names("past_key_values", len(cache)), cache, strict=True)
        names = ["logits", *cache_names("present", len(cache))]
        yield name, inputs, dict(zip(names, results, strict=True))


def encoder_inputs(model: Any, kind: str, batch: int, length: int, pad: int) -> Tensors:
    config = model.config
    if kind == "image":
        side = config.image_size
        return {"pixel_values": torch.randn(batch, 3, side, side)}
    if kind == "waveform":
        return {"input_values": torch.randn(batch, 17 * length)}
    if kind == "speech_pair":
        frames = 2 * config.max_source_positions
        inputs = {"input_features": torch.randn(batch, config.num_mel_bins, frames)}
    else:
        mask = left_padded(batch, length, pad).flip(1)
        inputs = {"input_ids": tokens(batch, length), "attention_mask": mask}
    if kind.endswith("_pair"):
        inputs["decoder_input_ids"] = tokens(batch, length // 2)
        inputs["decoder_attention_mask"] = left_padded(batch, length // 2, 0)
    return inputs


def export_encoder(
    model: Any, kind: str, path: Path, exporter: str, opset: int | None
) -> list[Case]:
    example = encoder_inputs(model, kind, 2, 14, 3)
    lengths = dict.fromkeys(["input_ids", "attention_mask", "input_values"], "n")
    lengths |= dict.fromkeys(["decoder_input_ids", "decoder_attention_mask"], "m")
    axes = {
        name: {0: "batch"} | ({1: lengths[name]} if name in lengths else {})
        for name in example
    }
    module = ByName(model, list(example)).eval()
    output = "last_hidden_state"
    write_onnx(module, (list(example.values()),), axes, [output], path, exporter, opset)
    plain = encoder_inputs(model, kind, 1, 13, 0)
    padded = encoder_inputs(model, kind, 3, 21, 6)
    return [
        (name, inputs, {output: module(list(inputs.values()))})
        for name, inputs in (("plain", plain), ("padded", padded))
    ]


def take_padding_from_export(folder: Path) -> None:
    """Puts ONNX Runtime's answers in place of PyTorch's, for padding tokens alone.

    For a query that sees no key, PyTorch's sdpa gives zeros and its export does not.
    """
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for path in folder.glob("padded*.in.safetensors"):
        inputs = load_file(path)
        if "attention_mask" not in inputs or "decoder_input_ids" in inputs:
            continue
        answers = path.with_name(path.name.replace(".in.", ".out."))
        wanted = load_file(answers)
        for name, got in zip(wanted, session.run(list(wanted), inputs), strict=True):
            padding = inputs["attention_mask"][:, -got.shape[-2] :, None] == 0
            padding = padding[:, None] if got.ndim == 4 else padding
            wanted[name] = np.where(padding, got, wanted[name])
        save_file(wanted, answers)


@torch.no_grad()
def write_folder(
    folder: Path, model_type: str, exporter: str, attention: str, opset: int | None
) -> None:
    architecture = ARCHITECTURES[model_type]
    model = build(model_type, attention)
    path = folder / "model.onnx"
    expect: dict[str, Any] = {
        "attention_sites": architecture.sites,
        "tolerance": TOLERANCE,
    }
    if architecture.kind == "decoder":
        export(model, path, exporter, opset)
        cases = list(decoder_cases(model))
        expect |= {"prompt": PROMPT, "greedy": greedy(model, PROMPT, 16)}
    else:
        cases = export_encoder(model, architecture.kind, path, exporter, opset)
    # The script exporter drops the inputs that a model does not read.
    graph = onnx.load(path).graph
    kept = {value.name for value in (*graph.input, *graph.output)}
    for name, *sides in cases:
        for side, tensors in zip(("in", "out"), sides, strict=True):
            arrays = {
                k: v.contiguous().numpy() for k, v in tensors.items() if k in kept
            }
            save_file(arrays, folder / f"{name}.{side}.safetensors")
    if attention == "sdpa":
        take_padding_from_export(folder)
    (folder / "expect.json").write_text(json.dumps(expect))


def variants(architecture: Architecture) -> Iterator[tuple[str, str, int | None]]:
    for exporter, attention in zip(OPSETS, architecture.attention, strict=True):
        if attention:
            yield exporter, attention, None
    if architecture.as_one_op:
        yield "dynamo", "sdpa", ATTENTION_OPSET


def graft(options: argparse.Namespace, *words: object) -> Any:
    command = [options.graft, *map(str, words), "--json"]
    command += ["--device", options.device, "--arm", options.arm]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip())
    return json.loads(done.stdout)


def check(options: argparse.Namespace, folder: Path) -> tuple[bool, str]:
    """Whether all is as expected, and a line that says how it is."""
    expect = json.loads((folder / "expect.json").read_text())
    model = folder / "model.onnx"
    errors, fused = [], []
    for inputs in sorted(folder.glob("*.in.safetensors")):
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch) / "out.safetensors"
            report = graft(options, "run", model, "--inputs", inputs, "--outputs", out)
            got = load_file(out)
        fused.append(report["fused_sites"])
        wanted = load_file(inputs.with_name(inputs.name.replace(".in.", ".out.")))
        for name, want in wanted.items():
            if got[name].shape != want.shape:
                return False, f"{name} is {got[name].shape}, not {want.shape}"
            errors.append(np.abs(got[name] - want).max() / max(1, np.abs(want).max()))
    sites = expect["attention_sites"]
    good = bool(np.max(errors) <= expect["tolerance"])
    good &= options.arm != "fused" or min(fused) == sites
    line = f"error {np.max(errors):.1e}, {min(fused)} of {sites} sites fused"
    if "greedy" in expect:
        prompt = ",".join(map(str, expect["prompt"]))
        count = len(expect["greedy"])
        made = graft(options, "generate", model, "--tokens", prompt, "--max-new", count)
        same = made["tokens"] == expect["greedy"]
        return good and same, f"{line}, {'same' if same else 'other'} tokens"
    return good, line


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the exports are kept")
    parser.add_argument("--only", nargs="+", choices=ARCHITECTURES, metavar="TYPE")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--arm", default="fused")
    parser.add_argument("--graft", type=Path, default=GRAFT)
    options = parser.parse_args()
    failed = 0
    for model_type in options.only or ARCHITECTURES:
        for exporter, attention, opset in variants(ARCHITECTURES[model_type]):
            name = f"{model_type}-{exporter}-{attention}{opset or ''}"
            folder = options.folder / name
            try:
                if not (folder / "expect.json").exists():
                    write_folder(folder, model_type, exporter, attention, opset)
                good, line = check(options, folder)
            except Exception as error:  # The exporters raise all kinds.
                good, line = False, f"{type(error).__name__}: {str(error)[:600]}"
            print(f"{'ok    ' if good else 'FAILED'} {name:32} {line}", flush=True)
            failed += not good
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
