#!/usr/bin/env python3
"""Times transformers' continuous batching on the requests of `graft bench engine`.

The report is that command's JSON, and the model is a shape with random weights.
transformers wants the flash-attn package. Where that cannot be had, --stand-ins gives
it PyTorch's FlashAttention-2 for mixed steps and Graft's paged kernel for the others,
through the internals of transformers 5.17.
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import graft
import torch
import transformers

WARM_UP_REQUESTS = 32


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


def serve(manager: Any, requests: list[list[int]], vocabulary: int) -> float:
    """The seconds until the last answer."""
    prompts = [random.choices(range(vocabulary), k=length) for length, _ in requests]
    start = time.perf_counter()
    for prompt, (_, answer) in zip(prompts, requests, strict=True):
        manager.add_request(prompt, max_new_tokens=answer)
    generated = 0
    for _ in requests:
        result = manager.get_result(timeout=600)
        if result is None or result.error:
            raise RuntimeError(f"a request failed: {result and result.error}")
        generated += len(result.generated_tokens)
    if generated != sum(answer for _, answer in requests):
        raise RuntimeError(f"the answers have {generated} tokens")
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a file of bench/shapes")
    parser.add_argument("report", type=Path)
    parser.add_argument("--stand-ins", action="store_true")
    parser.add_argument(
        "--settings",
        type=json.loads,
        default={"use_cuda_graph": True, "use_async_batching": True},
        help="of its ContinuousBatchingConfig, as JSON",
    )
    options = parser.parse_args()
    report = json.loads(options.report.read_text())
    config = transformers.AutoConfig.for_model(**json.loads(options.shape.read_text()))
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16
        ).eval()
    if options.stand_ins:
        use_stand_ins(model)
    with model.continuous_batching_context_manager(
        generation_config=transformers.GenerationConfig(eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            **options.settings
        ),
    ) as manager:
        serve(manager, [[64, 8]] * WARM_UP_REQUESTS, config.vocab_size)
        seconds = serve(manager, report["requests"], config.vocab_size)
    tokens = sum(map(sum, report["requests"]))
    print(f"Tokens/s on {torch.cuda.get_device_name()}, prompts and answers together")
    print(f"Graft: {tokens / report['graft_us'] * 1e6:.0f}")
    print(f"transformers {transformers.__version__}: {tokens / seconds:.0f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
