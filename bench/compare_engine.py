#!/usr/bin/env python3
"""Times transformers' continuous batching on the requests of `graft bench engine`.

The report is that command's JSON, and the model is a shape with random weights.
transformers wants the flash-attn package. Where that cannot be had, --stand-ins gives
it PyTorch's FlashAttention-2 for mixed steps and Graft's paged kernel for the others,
through the internals of transformers 5.17. Each --settings is a run of its own.
"""

import argparse
import json
import math
import random
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import graft
import torch
import transformers

WARM_UP = [[64, 8]] * 32
GPU_SETTINGS = {
    # Mixed steps seldom repeat their sizes, so only the others get CUDA graphs.
    "use_cuda_graph": [False, True],
    "use_async_batching": True,
    # The default holds prompts back although they fit, which makes more mixed steps.
    "safety_margin": 0.02,
}


class Run(NamedTuple):
    seconds: float
    tokens: int  # Of the answers so far, and of their prompts.
    finished: int


def packed_attention(
    q: Any, k: Any, v: Any, *lengths: Any, softmax_scale: float, **_: Any
) -> Any:
    flash = torch.ops.aten._flash_attention_forward
    return flash(q, k, v, *lengths, 0.0, True, False, scale=softmax_scale)[0]


def paged_attention(
    q: Any, k: Any, v: Any, block_table: Any, softmax_scale: float, **cache: Any
) -> Any:
    """Rows of padding have a length of -1."""
    keys = (cache["cache_seqlens"] + 1).clamp(min=0)
    starts = torch.stack([keys.clamp(max=1), keys]).cumsum(1)
    starts = torch.nn.functional.pad(starts, (1, 0))
    output = graft.varlen_attention(
        q[:, 0],
        k[:, 0],
        v[:, 0],
        starts[0],
        starts[1],
        past_key=cache["k_cache"],
        past_value=cache["v_cache"],
        kvcache_start=block_table[: len(q)],
        causal=True,
        scale=softmax_scale,
        max_seqlen_q=1,
        asynchronous=True,
        out=torch.zeros_like(q[:, 0]),
    )
    return output[:, None]


def use_stand_ins(model: Any) -> None:
    from transformers.generation.continuous_batching import initialization
    from transformers.integrations import flash_paged

    kernels = packed_attention, paged_attention
    for module in (initialization, flash_paged):
        module.lazy_import_paged_flash_attention = lambda *_: kernels
    model.config._attn_implementation_internal = "paged|flash_attention_2"


def serve(
    manager: Any, requests: list[list[int]], vocabulary: int, limit: float
) -> Run:
    """Until the last answer. After `limit` seconds it stops the manager."""
    prompts = [random.choices(range(vocabulary), k=length) for length, _ in requests]
    start = time.perf_counter()
    answers = {
        manager.add_request(prompt, max_new_tokens=answer): answer
        for prompt, (_, answer) in zip(prompts, requests, strict=True)
    }
    results: list[Any] = []
    while len(results) < len(requests) and time.perf_counter() - start < limit:
        if result := manager.get_result(timeout=0.1):
            got, wanted = len(result.generated_tokens), answers[result.request_id]
            if result.error or got < wanted:
                raise RuntimeError(f"got {got} of {wanted} tokens: {result.error}")
            results.append(result)
        elif not manager.is_running():
            raise RuntimeError("the manager has stopped")
    seconds, finished = time.perf_counter() - start, len(results)
    if finished < len(requests):
        manager.stop(hard_stop=True)
        results += iter(lambda: manager.get_result(timeout=0), None)
    started = [x for x in results if x.generated_tokens]
    tokens = sum(len(x.prompt_ids) + len(x.generated_tokens) for x in started)
    return Run(seconds, tokens, finished)


def measure(
    model: Any, settings: dict[str, Any], requests: list[list[int]], limit: float
) -> Run:
    config = transformers.ContinuousBatchingConfig(**settings)
    if config.max_blocks_per_request is None:
        longest = max(map(sum, requests + WARM_UP))
        config.max_blocks_per_request = longest // config.block_size + 2
    manager = model.init_continuous_batching(
        transformers.GenerationConfig(eos_token_id=-1), config
    )
    manager.warmup()
    used = manager.continuous_batching_config
    print(
        f"\n{model.config._attn_implementation}, {json.dumps(settings)}: steps of "
        f"{used.max_batch_tokens} tokens, {used.num_blocks} pages of {used.block_size}",
        flush=True,
    )
    manager.start()
    try:
        serve(manager, WARM_UP, model.config.vocab_size, math.inf)
        return serve(manager, requests, model.config.vocab_size, limit)
    finally:
        if manager.is_running():
            manager.stop(hard_stop=True)
        manager.destroy()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a file of bench/shapes")
    parser.add_argument("report", type=Path)
    parser.add_argument("--stand-ins", action="store_true")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="after which a run stops"
    )
    parser.add_argument(
        "--settings",
        type=json.loads,
        action="append",
        help="of its ContinuousBatchingConfig, as JSON; may repeat",
    )
    options = parser.parse_args()
    report = json.loads(options.report.read_text())
    config = transformers.AutoConfig.for_model(**json.loads(options.shape.read_text()))
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16
        ).eval()
    if options.stand_ins:
        use_stand_ins(model)
    on_gpu = options.device == "cuda"
    requests = report["requests"]
    tokens = sum(map(sum, requests))
    print("Tokens/s, prompts and answers together")
    print(f"Graft on {report['device']}: {tokens / report['graft_us'] * 1e6:.0f}")
    device = torch.cuda.get_device_name() if on_gpu else "the CPU"
    name = f"transformers {transformers.__version__} on {device}"
    for settings in options.settings or [{}]:
        base = GPU_SETTINGS if on_gpu else {}
        run = measure(model, base | settings, requests, options.seconds)
        if run.finished == len(requests):
            print(f"{name}: {tokens / run.seconds:.0f}, in {run.seconds:.2f} s")
        else:
            print(
                f"{name}: below {tokens / run.seconds:.0f}. It was stopped after "
                f"{run.seconds:.2f} s, with {run.finished} of {len(requests)} requests "
                f"and {run.tokens} of {tokens} tokens done. That is "
                f"{run.tokens / run.seconds:.0f} so far, but prompts come first and "
                "cost less."
            )
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    sys.exit(main())
