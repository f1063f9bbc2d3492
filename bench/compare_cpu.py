#!/usr/bin/env python3
"""Runs `graft bench cpu` beside PyTorch and ONNX Runtime, on as many threads.

Without a model it times causal attention and matrix products: the best of many
calls, on random data that rotates past the caches. With one it times a prompt
and greedy generation. Each result is checked before it is timed.
"""

import argparse
import json
import math
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper

GRAFT = Path(__file__).parent.parent / "build" / "bin" / "graft"
ROTATED_BYTES = 512 << 20
SECONDS = 0.15
RUNS = 2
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


Row = dict[str, Any]
# Takes keys and values as [1, kv_heads, keys, d]. The call that it returns gives
# [1, heads, queries, d].
Prepare = Callable[[Any, Any], Callable[[], Any]]


def pytorch(case: Case, query: Any, _threads: int) -> Iterator[Prepare]:
    causal = case.queries > 1
    yield lambda k, v: lambda: attend(query, k, v, is_causal=causal, enable_gqa=True)
    if not causal:
        # With a group's heads as rows, each KV head is read once.
        rows = query.view(1, case.kv_heads, -1, case.d)
        yield lambda k, v: lambda: attend(rows, k, v).reshape(query.shape)


def open_session(model: bytes | Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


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
    session = open_session(model.SerializeToString(), threads)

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
    while len(times) < 3 or sum(times) < SECONDS:
        start = time.perf_counter()
        calls[len(times) % len(calls)]()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times)


def rotated(tensor: Any) -> list[Any]:
    return [tensor.clone() for _ in range(math.ceil(ROTATED_BYTES / tensor.nbytes))]


def time_attention(case: Case, threads: int) -> list[float]:
    dtype = TYPES[case.dtype]
    query = torch.randn(1, case.heads, case.queries, case.d).to(dtype)
    cache = torch.randn(2, 1, case.kv_heads, case.keys, case.d).to(dtype)
    expected = attend(
        query.float(), *cache.float(), is_causal=case.queries > 1, enable_gqa=True
    )
    copies = rotated(cache)
    best = []
    for peer in (pytorch, onnx_runtime):
        times = [math.inf]
        for prepare in peer(case, query, threads):
            calls = [prepare(*copy) for copy in copies]
            error = (calls[0]() - expected).norm() / expected.norm()
            if not error < TOLERANCE:
                raise SystemExit(f"{peer.__name__} has error {error} on {case}")
            times.append(best_time(calls))
        best.append(min(times))
    return best


def time_product(row: Row) -> float:
    """In PyTorch."""
    dtype = TYPES[row["dtype"]]
    left = torch.randn(row["rows"], row["depth"]).to(dtype)
    right = torch.randn(row["depth"], row["columns"]).to(dtype)
    if row["transposed"]:
        right = right.T.contiguous().T
    return best_time([partial(torch.mm, left, copy) for copy in rotated(right)])


def print_row(labels: list[Any], times: list[float]) -> None:
    cells = ["-" if math.isinf(us) else f"{us:,.0f}" for us in times]
    print("|", " | ".join([*map(str, labels), *cells]), "|", flush=True)


def print_heading(*names: str) -> None:
    print("\n|", " | ".join(names), "|\n" + "|---" * len(names) + "|")


def compare_kernels(report: Row) -> None:
    peers = ("read", "Graft", "PyTorch", "ONNX Runtime")
    print_heading("Type", "Heads", "D", "Keys", "Queries", *peers)
    for row in report["attention"]:
        fields = ("dtype", "heads", "kv_heads", "head_dim", "keys", "queries")
        case = Case(*(row[field] for field in fields))
        print_row(
            [case.dtype, f"{case.heads}/{case.kv_heads}", *case[3:]],
            [row["read_us"], row["graft_us"], *time_attention(case, report["threads"])],
        )
    print_heading("Type", "Rows", "Weights", *peers[:3])
    for row in report["products"]:
        print_row(
            [row["dtype"], row["rows"], "[N, K]" if row["transposed"] else "[K, N]"],
            [row["read_us"], row["graft_us"], time_product(row)],
        )


def generate(session: Any, prompt: list[int]) -> Iterator[int]:
    """Greedily, with each step's cache handed to the next without a copy."""
    inputs = {item.name: item for item in session.get_inputs()}
    pasts = [name for name in inputs if name.startswith("past_key_values")]
    presents = [name.replace("past_key_values", "present") for name in pasts]
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    cache = []
    for name in pasts:
        _, heads, _, d = inputs[name].shape
        dtype = np.float16 if "float16" in inputs[name].type else np.float32
        cache.append(wrap(np.zeros((1, heads, 0, d), dtype)))
    new, length = prompt, 0
    while True:
        length += len(new)
        given = {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - len(new), length)[None],
        }
        feed = {name: wrap(array) for name, array in given.items() if name in inputs}
        logits, *cache = session.run_with_ort_values(
            ["logits", *presents], feed | dict(zip(pasts, cache, strict=True))
        )
        new = [int(logits.numpy()[0, -1].argmax())]
        yield new[0]


def compare_generation(report: Row, model: Path) -> None:
    session = open_session(model, report["threads"])
    count = report["new_tokens"]
    prompt_us = token_us = math.inf
    for _ in range(RUNS):
        steps = generate(session, report["prompt"])
        start = time.perf_counter()
        tokens = [next(steps)]
        fed = time.perf_counter()
        tokens += islice(steps, count)
        token_us = min(token_us, 1e6 * (time.perf_counter() - fed) / count)
        prompt_us = min(prompt_us, 1e6 * (fed - start))
    print_heading("Runs", "Same tokens", "Prompt", "A token")
    print_row(["read", ""], [math.inf, report["read_us"]])
    for row in report["arms"]:
        same = sum(a == b for a, b in zip(row["tokens"], tokens, strict=True))
        print_row(
            [f"Graft, {row['arm']}", f"{same} of {len(tokens)}"],
            [row["prompt_us"], row["token_us"]],
        )
    print_row(["ONNX Runtime", ""], [prompt_us, token_us])
    print(f"\nGraft's peak resident set is {report['peak_bytes'] / 1e6:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `graft bench cpu`."
    )
    parser.add_argument("--graft", type=Path, default=GRAFT)
    parser.add_argument("--model", type=Path, help="a decoder's .onnx file")
    options, others = parser.parse_known_args()
    model = [options.model] if options.model else []
    command = [options.graft.resolve(), "bench", "cpu", *model, "--json", *others]
    report = json.loads(subprocess.check_output(command))
    print(f"Microseconds, on {report['threads']} threads with {report['vectors']}.")
    torch.set_num_threads(report["threads"])
    if options.model:
        compare_generation(report, options.model)
    else:
        compare_kernels(report)


if __name__ == "__main__":
    main()
