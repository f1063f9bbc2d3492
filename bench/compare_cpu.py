#!/usr/bin/env python3
"""Times causal attention on the CPU side by side: Graft, a plain read of the
keys and values, PyTorch and ONNX Runtime, all on the same number of threads.

Every figure is the best of many calls, in several rounds, on random data that
rotates past the caches. Each result is checked before it is timed.
"""

import argparse
import json
import math
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
import torch
from onnx import TensorProto, helper

TIMER = Path(__file__).parent.parent / "build" / "bin" / "time_cpu_attention"
ROTATED_BYTES = 400 << 20
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
ONNX_TYPES = {"f32": TensorProto.FLOAT, "f16": TensorProto.FLOAT16}
TOLERANCE = 2.5e-2
attend = torch.nn.functional.scaled_dot_product_attention


class Case(NamedTuple):
    dtype: str
    heads: int
    kv_heads: int
    d: int
    keys: int
    queries: int  # One, or as many as there are keys.


CASES = [
    Case("f32", 32, 8, 128, 8192, 1),
    Case("f16", 32, 8, 128, 8192, 1),
    Case("bf16", 32, 8, 128, 8192, 1),
    Case("f32", 32, 32, 128, 2048, 1),
    Case("f32", 9, 3, 64, 1024, 1),
    Case("f32", 32, 8, 128, 1024, 1024),
    Case("bf16", 32, 8, 128, 1024, 1024),
    Case("f32", 9, 3, 64, 512, 512),
]

# Takes keys and values as [1, kv_heads, keys, d]. The call that it returns gives
# [1, heads, queries, d].
Prepare = Callable[[Any, Any], Callable[[], Any]]


def pytorch(case: Case, query: Any, threads: int) -> Iterator[Prepare]:
    torch.set_num_threads(threads)
    causal = case.queries > 1
    yield lambda k, v: lambda: attend(query, k, v, is_causal=causal, enable_gqa=True)
    if not causal:
        # With a group's heads as rows, each KV head is read once.
        rows = query.view(1, case.kv_heads, -1, case.d)
        yield lambda k, v: lambda: attend(rows, k, v).reshape(query.shape)


def onnx_runtime(case: Case, query: Any, threads: int) -> Iterator[Prepare]:
    """GroupQueryAttention, with the cache updated in place."""
    if case.dtype not in ONNX_TYPES:
        return
    floats = ONNX_TYPES[case.dtype]
    inputs = dict.fromkeys(["q", "k", "v", "past_k", "past_v"], floats)
    inputs |= dict.fromkeys(["last", "total"], TensorProto.INT32)
    outputs = dict.fromkeys(["out", "present_k", "present_v"], floats)
    node = helper.make_node(
        "GroupQueryAttention",
        list(inputs),
        list(outputs),
        domain="com.microsoft",
        num_heads=case.heads,
        kv_num_heads=case.kv_heads,
    )
    ends = [
        [helper.make_tensor_value_info(*end, None) for end in side.items()]
        for side in (inputs, outputs)
    ]
    model = helper.make_model(
        helper.make_graph([node], "attention", ends[0], ends[1]),
        ir_version=10,
        opset_imports=[
            helper.make_opsetid("", 21),
            helper.make_opsetid("com.microsoft", 1),
        ],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def new_tokens(x: Any) -> Any:
        return x[:, :, -case.queries :].transpose(1, 2).flatten(2).contiguous()

    def prepare(key: Any, value: Any) -> Callable[[], Any]:
        lengths = torch.tensor([[case.keys - 1], [case.keys]], dtype=torch.int32)
        given = [*map(new_tokens, (query, key, value)), key, value, *lengths]
        taken = [torch.empty_like(given[0]), key, value]
        values = [
            onnxruntime.OrtValue.ortvalue_from_numpy(x.numpy()) for x in given + taken
        ]
        binding = session.io_binding()
        for name, array in zip(inputs, values, strict=False):
            binding.bind_ortvalue_input(name, array)
        for name, array in zip(outputs, values[len(inputs) :], strict=True):
            binding.bind_ortvalue_output(name, array)

        def call(_alive: Any = values) -> Any:
            session.run_with_iobinding(binding)
            return taken[0].view(1, -1, case.heads, case.d).transpose(1, 2)

        return call

    yield prepare


def best_time(calls: list[Callable[[], Any]]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1:
        start = time.perf_counter()
        calls[len(times) % len(calls)]()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times)


def measure(case: Case) -> dict[str, Any]:
    row: dict[str, Any] = json.loads(subprocess.check_output([TIMER, *map(str, case)]))
    dtype = TYPES[case.dtype]
    query = torch.randn(1, case.heads, case.queries, case.d).to(dtype)
    cache = torch.randn(2, 1, case.kv_heads, case.keys, case.d).to(dtype)
    expected = attend(
        query.float(), *cache.float(), is_causal=case.queries > 1, enable_gqa=True
    )
    copies = [cache.clone() for _ in range(ROTATED_BYTES // cache.nbytes + 1)]
    for peer in (pytorch, onnx_runtime):
        times = [math.inf]
        for prepare in peer(case, query, row["threads"]):
            calls = [prepare(*copy) for copy in copies]
            error = (calls[0]() - expected).norm() / expected.norm()
            if not error < TOLERANCE:
                raise SystemExit(f"{peer.__name__} has error {error} on {case}")
            times.append(best_time(calls))
        row[peer.__name__] = min(times)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = max(parser.parse_args().rounds, 1)
    print(
        "| Type | Heads | D | Keys | Queries | read | Graft | PyTorch | ONNX Runtime |"
    )
    print("|---" * 9 + "|")
    for case in CASES:
        rows = [measure(case) for _ in range(rounds)]
        cells = [case.dtype, f"{case.heads}/{case.kv_heads}", *map(str, case[3:])]
        for column in ("read", "graft", "pytorch", "onnx_runtime"):
            best = min(row[column] for row in rows)
            cells.append("-" if math.isinf(best) else f"{best:,.0f}")
        print("|", " | ".join(cells), "|", flush=True)
    print(f"\nMicroseconds, on {rows[0]['threads']} threads with {rows[0]['vectors']}.")


if __name__ == "__main__":
    main()
