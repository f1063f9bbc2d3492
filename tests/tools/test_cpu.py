"""`graft bench cpu`, the memory that weights take, and progress on a terminal."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from driver import BINARY, TINY_LLAMA, floats, make_model, node


def test_bench_generates_with_both_arms(graft):
    report = graft.json("bench", "cpu", TINY_LLAMA, "--context", 9, "--max-new", 3)
    prompt = ",".join(map(str, report["prompt"]))
    expected = graft.json("generate", TINY_LLAMA, "--tokens", prompt, "--max-new", 4)
    plain, fused = report["arms"]
    assert len(report["prompt"]) == 9
    assert plain["tokens"] == fused["tokens"] == expected["tokens"]
    assert plain["fused_sites"] == 0 < fused["fused_sites"]
    assert 0 < report["weight_bytes"] < report["peak_bytes"]


def test_bench_times_a_shape(graft):
    report = graft.json("bench", "cpu", "--shape", "2,4,2,24,70,3", "--dtype", "f16")
    (row,) = report["attention"]
    assert (row["dtype"], row["keys"], row["queries"]) == ("f16", 70, 3)
    assert min(row["read_us"], row["graft_us"]) > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--shape", "1,1,1,8,2,3"], "3 queries need as many keys"),
        ([TINY_LLAMA, "--shape", "1,1,1,8,2"], "not both"),
        (["--device", "cuda"], "does not run on --device cuda"),
        (["missing.onnx"], "cannot read missing.onnx"),
    ],
)
def test_bench_refuses(graft, arguments, cause):
    assert cause in graft.error("bench", "cpu", *arguments)


def peak_bytes(graft, arguments):
    """Through a small process, since a child's peak starts at its parent's."""
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", script, BINARY, *arguments]
    return 1024 * int(subprocess.check_output(command, cwd=graft.folder))


def test_inline_weights_are_held_once_at_any_alignment(graft):
    def chain(width):
        inputs = {"x0": floats(1, width)}
        # Names of growing length put the weights at every alignment.
        weights = {"w" * (i + 1): floats(width, width) / width**0.5 for i in range(16)}
        nodes = [
            node("MatMul", f"x{i},{name}", "y" if i == 15 else f"x{i + 1}")
            for i, name in enumerate(weights)
        ]
        path = graft.save(make_model(nodes, inputs, weights))
        peak = peak_bytes(graft, graft.run_arguments(path, inputs))
        expected = np.linalg.multi_dot([inputs["x0"], *weights.values()])
        np.testing.assert_allclose(graft.outputs()["y"], expected, atol=1e-4)
        return peak, path.stat().st_size

    (small, _), (large, size) = chain(4), chain(1024)
    assert large - small < 1.5 * size


def test_progress_shows_only_on_a_terminal(graft):
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    shown, count = b"", 10_000
    # The model grows until its import outlasts the delay.
    while not shown and count < 1_000_000:
        count *= 2
        nodes = [node("Neg", f"x{i}", f"x{i + 1}") for i in range(count)]
        nodes.append(node("Neg", f"x{count}"))
        path = graft.save(make_model(nodes, {"x0": floats(2)}))
        command = [BINARY, "explain", path, "--target", "cpu", "--json"]
        json.loads(subprocess.check_output(command, stderr=terminal))
        with contextlib.suppress(BlockingIOError):
            shown = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert re.search(rb"\rReading the model: \d+%", shown)
    assert re.search(rb"%\r +\r$", shown)
    assert graft(*command[1:]).stderr == ""
