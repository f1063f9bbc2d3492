#!/usr/bin/env python3
"""Times a whole decode step side by side: Graft on the exported model, and
transformers in a CUDA graph, with and without a tuned torch.compile.

It also checks Graft's logits against transformers in f32, on the same weights.
"""

import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peers
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache, StaticCache

sys.path.insert(0, str(Path(__file__).parent.parent / "scripts"))
import export_model  # noqa: E402

# Graft's error may be this many times that of transformers in the same type.
ERROR_FACTOR = 1.5
LEAST_BOUND = 1e-4
# Each replay of a peer moves its cache on by a token.
SPARE_TOKENS = 256


def step_logits(model: Any, inputs: dict[str, Any], past: list[Any]) -> Any:
    given = [x.cuda() for x in inputs.values()]
    cache = [x.to("cuda", model.dtype) for x in past]
    return export_model.WithFlatCache(model)(*given, cache)[0].double().cpu()


def logit_errors(
    graft: Path, export: Path, model: Any, prompt: Any
) -> dict[str, float]:
    """Of the step after the prompt, from the same cache."""
    filled = model(prompt, past_key_values=DynamicCache(), use_cache=True)
    past = [x.cpu().contiguous() for x in export_model.flatten(filled.past_key_values)]
    length = prompt.shape[1]
    inputs = {
        "input_ids": prompt[:, :1].cpu(),
        "attention_mask": torch.ones(1, length + 1, dtype=torch.long),
        "position_ids": torch.full((1, 1), length),
    }
    names = export_model.cache_names("past_key_values", len(past))
    with tempfile.TemporaryDirectory() as folder:
        given, taken = f"{folder}/in.safetensors", f"{folder}/out.safetensors"
        save_file(inputs | dict(zip(names, past, strict=True)), given)
        command = [str(graft), "run", str(export), "--device", "cuda"]
        command += ["--inputs", given, "--outputs", taken]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        logits = {"graft": load_file(taken)["logits"].double()}
    logits["transformers"] = step_logits(model, inputs, past)
    exact = step_logits(copy.deepcopy(model).float(), inputs, past)
    return {
        name: float((x - exact).norm() / exact.norm()) for name, x in logits.items()
    }


def peer_step(model: Any, run: Any, prompt: Any) -> Callable[[], Any]:
    length = prompt.shape[1]
    cache = StaticCache(config=model.config, max_cache_len=length + SPARE_TOKENS)
    model(prompt, past_key_values=cache)
    position = torch.full((1, 1), length, device="cuda")
    token = prompt[:, :1].clone()

    def step() -> Any:
        return run(token, position_ids=position, past_key_values=cache)

    step()  # Compiles.
    return step


def main() -> int:
    parser = peers.parser(__doc__)
    export_model.add_model_arguments(parser)
    parser.add_argument("export", type=Path, help="its .onnx file; made if missing")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--no-compile", action="store_true", help="it takes minutes")
    parser.set_defaults(dtype="bf16")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    model = export_model.load_model(options)
    if not options.export.exists():
        export_model.export(model, options.export)
    model.cuda()
    prompt = torch.randint(model.config.vocab_size, (1, options.context), device="cuda")
    steps = {"transformers, CUDA graph": peer_step(model, model, prompt)}
    if not options.no_compile:
        tuning = {"coordinate_descent_tuning": True}
        compiled = torch.compile(model, dynamic=False, options=tuning)
        steps["transformers, compiled"] = peer_step(model, compiled, prompt)
    errors = logit_errors(options.graft, options.export, model, prompt)
    for name, error in errors.items():
        print(f"Relative error of the logits, {name}: {error:.2g}")
    if not errors["graft"] <= max(ERROR_FACTOR * errors["transformers"], LEAST_BOUND):
        return 1
    report = peers.run_graft(
        options.graft, "step", str(options.export), "--context", str(options.context)
    )
    times = {"read": report["read_us"], "Graft": report["graft_us"]}
    for name, step in steps.items():
        times[name] = peers.microseconds(step, [()] * 3)
    if options.json:
        options.json.write_text(
            json.dumps({"us": times, "errors": errors}, indent=2) + "\n"
        )
    print(f"\nA decode step on {report['device']}\n")
    peers.print_markdown(
        ["", "Microseconds", "Over read"],
        [
            [name, f"{us:.0f}", f"{us / times['read']:.2f}"]
            for name, us in times.items()
        ],
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
