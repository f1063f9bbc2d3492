"""The command where something is short, and on files as users have them."""

import os
import resource
import signal
import subprocess

import numpy as np
import pytest
from driver import TINY_LLAMA, floats, make_model, node

GENERATE = ["--tokens", "5,17,42", "--max-new", 6]
LIBRARIES = {
    "driver": "libcuda.so.1",
    "NVRTC": "libnvrtc.so.13",
    "cuBLASLt": "libcublasLt.so.13",
    "cuDNN": "libcudnn.so.9",
}


def limit(kind, amount):
    def apply():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(kind, (amount, amount))

    return apply


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_useless_library_is_named_and_changes_no_token(graft, monkeypatch, name):
    expected = graft.json("generate", TINY_LLAMA, *GENERATE)
    empty = ["cc", "-shared", "-xc", os.devnull, "-o", graft.folder / LIBRARIES[name]]
    subprocess.run(empty, check=True)
    monkeypatch.setenv("GRAFT_LIBRARY_PATH", str(graft.folder))
    found = {entry["name"]: entry for entry in graft.json("devices")["libraries"]}
    if name not in found:
        pytest.skip("this build has no CUDA backend")
    assert not found[name]["found"] and found[name]["detail"]
    result = graft("generate", TINY_LLAMA, *GENERATE)
    assert result.stdout.strip() == ",".join(map(str, expected["tokens"]))
    if name in ("driver", "NVRTC"):
        message = graft.error("generate", TINY_LLAMA, *GENERATE, "--device", "cuda")
        assert LIBRARIES[name] in message or "no NVIDIA driver" in message
    if name == "NVRTC" and expected["device"] != "cpu":
        assert "Running on the CPU" in result.stderr


def test_a_full_disk_keeps_the_earlier_files(graft):
    graft("opt", TINY_LLAMA, "-o", "model.gir")
    before = {path: path.read_bytes() for path in graft.folder.iterdir()}
    graft.prepare = limit(resource.RLIMIT_FSIZE, 1000)
    assert "cannot write" in graft.error(
        "opt", TINY_LLAMA, "--dtype", "f16", "-o", "model.gir"
    )
    assert {path: path.read_bytes() for path in graft.folder.iterdir()} == before


def test_a_cache_above_the_memory_is_refused(graft):
    message = graft.error(
        "generate", TINY_LLAMA, *GENERATE, *999 * GENERATE[:2], "--capacity", 10**9
    )
    assert "cannot allocate" in message or "too large" in message


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_a_graph_saved_on_windows(graft, start):
    path = graft.folder / "mon modèle (2).GIR"
    graft("opt", TINY_LLAMA, "--target", "cuda:sm_90", "-o", path)
    expected = graft("generate", path, *GENERATE).stdout
    path.write_bytes(start + path.read_bytes().replace(b"\n", b"\r\n"))
    assert graft("generate", path, *GENERATE).stdout == expected


@pytest.mark.parametrize("op", ["Neg", "Transpose"])
def test_a_deep_graph_needs_no_deep_stack(graft, op):
    """A long chain leads to each operand of attention, and lies within it."""
    depth = 4000

    def chain(name):
        return [node(op, f"{name}{i}", f"{name}{i + 1}") for i in range(depth)]

    def attention(depth):
        return [
            node("MatMul", f"q{depth},k{depth}", "s0"),
            *chain("s")[:depth],
            node("Softmax", f"s{depth}", "p0"),
            *chain("p")[:depth],
            node("MatMul", f"p{depth},v{depth}"),
        ]

    inputs = {"q0": floats(5, 8), "k0": floats(8, 7), "v0": floats(7, 4)}
    expected = graft.run(graft.save(make_model(attention(0), inputs)), inputs)
    nodes = [*chain("q"), *chain("k"), *chain("v"), *attention(depth)]
    path = graft.save(make_model(nodes, inputs))
    graft.prepare = limit(resource.RLIMIT_STACK, 1 << 20)
    graft("opt", path, "--target", "cuda:sm_90", "--dtype", "f16", "-o", "deep.gir")
    graft("opt", "deep.gir", "-o", "deep.dot")
    got = graft.run(path, inputs, "--arm", "fused")
    np.testing.assert_allclose(got["y"], expected["y"], atol=1e-5)
