"""`graft generate` and `graft run` with a process for each rank, and their faults."""

import json
import os
import signal
import subprocess
import sys

import graft
import numpy as np
import pytest
from graft.__main__ import COMMAND
from launching import (
    OPEN_MPI,
    PATIENCE,
    TORCHRUN,
    ending,
    failure,
    free_port,
    launched,
    read_until,
)

# Long enough for processes to start on a busy machine.
TIMEOUT = 2


def generate(model, *flags, tokens="5,17,42", count=4, devices="cpu"):
    line = [COMMAND, "generate", model, "--tokens", tokens, "--max-new", count]
    return [*line, "--devices", devices, *flags]


@pytest.mark.parametrize(
    ("count", "names", "devices"),
    [(2, TORCHRUN, "cpu,cpu"), (3, TORCHRUN, "cpu"), (3, OPEN_MPI, "3xcpu")],
)
def test_rank_0_alone_prints_the_tokens(tiny_llama, count, names, devices):
    line = generate(tiny_llama, "--json", "--top-p", 0.9, devices=devices)
    with launched([line] * count, names=names) as ranks:
        (code, printed, errors), *others = map(ending, ranks)
    assert code == 0 and others == [(0, "", "")] * (count - 1), errors
    report = json.loads(printed)
    assert report["device"].startswith(f"{count} ranks")
    wanted = graft.generate(tiny_llama, [5, 17, 42], 4, device="cpu", top_p=0.9)
    assert report["tokens"] == wanted


def test_under_torchrun_itself(tiny_llama):
    pytest.importorskip("torch")
    line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    line += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--no-python"]
    printed = subprocess.check_output(
        list(map(str, line + generate(tiny_llama, "--json"))),
        env=os.environ | {"GRAFT_PORT": str(free_port())},
        timeout=PATIENCE,
    )
    assert json.loads(printed)["tokens"] == [77, 16, 61, 29]


@pytest.mark.parametrize("count", [2, 3])
def test_rank_0_alone_writes_the_outputs(tiny_llama, tmp_path, count):
    files = pytest.importorskip("safetensors.numpy")
    model = graft.Model(tiny_llama)
    past = np.random.default_rng(1).normal(size=(1, 2, 2, 32)).astype(np.float32)
    inputs = dict.fromkeys(model.input_names, past) | {
        "input_ids": np.array([[5, 17, 42]]),
        "position_ids": np.array([[2, 3, 4]]),
        "attention_mask": np.ones((1, 5), np.int64),
    }
    inputs = {name: inputs[name] for name in model.input_names}
    files.save_file(inputs, tmp_path / "in")
    line = [COMMAND, "run", tiny_llama, "--devices", "cpu", "--inputs", tmp_path / "in"]
    lines = [[*line, "--outputs", tmp_path / f"out{rank}"] for rank in range(count)]
    with launched(lines) as ranks:
        (code, _, errors), *others = map(ending, ranks)
    assert code == 0 and others == [(0, "", "")] * (count - 1), errors
    assert [path.name for path in tmp_path.glob("out*")] == ["out0"]
    outputs = files.load_file(tmp_path / "out0")
    for name, wanted in graft.Session(model, device="cpu").run(inputs).items():
        np.testing.assert_allclose(outputs[name], wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        (0, signal.SIGKILL, "rank 0 has ended"),
        (2, signal.SIGKILL, "rank 2 has ended"),
        (0, signal.SIGSTOP, "rank 0 stalled for 3 seconds"),
        (1, signal.SIGSTOP, "rank 1 stalled for 2 seconds"),
    ],
)
def test_a_lost_rank_ends_the_others(tiny_llama, victim, number, cause):
    with launched([generate(tiny_llama, count=10**5)] * 3, timeout=TIMEOUT) as ranks:
        read_until(ranks[0].stdout, "77,16")
        ranks.pop(victim).send_signal(number)
        assert all(failure(rank).endswith(cause) for rank in ranks)


def test_processes_on_one_device_decode_until_one_is_lost(
    tiny_llama, device, monkeypatch
):
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    monkeypatch.setenv("NCCL_MAX_CTAS", "2")
    name = {"cpu": "cpu", "cuda": "0"}[device]
    with launched([generate(tiny_llama, "--json", devices=name)] * 2) as ranks:
        (code, printed, errors), (other, _, _) = map(ending, ranks)
    if "which NCCL allows from" in errors:
        pytest.skip(errors)
    assert code == other == 0, errors
    assert json.loads(printed)["tokens"] == [77, 16, 61, 29]
    with launched([generate(tiny_llama, count=10**5, devices=name)] * 2) as ranks:
        read_until(ranks[0].stdout, "77,16")
        ranks[1].kill()
        assert failure(ranks[0]).endswith("rank 1 has ended")


def test_a_rank_that_never_starts_is_named(tiny_llama):
    line = generate(tiny_llama)
    with launched([line, None, line], timeout=TIMEOUT) as ranks:
        assert all("rank 1 did not come" in failure(rank) for rank in ranks)


def test_a_rank_without_its_model_ends_the_others(tiny_llama, tmp_path):
    missing = tmp_path / "missing.onnx"
    with launched(list(map(generate, [tiny_llama, missing, tiny_llama]))) as ranks:
        first, own, last = map(failure, ranks)
    assert "missing.onnx: No such file" in own
    assert "rank 1 " in first and "rank 1 " in last


def test_ranks_with_different_prompts_are_refused(tiny_llama):
    lines = [generate(tiny_llama, tokens=x) for x in ("5,17", "5,17", "5,18")]
    with launched(lines) as ranks:
        cause = "ranks 0 and 2 were given different arguments for feeding"
        assert all(failure(rank).endswith(cause) for rank in ranks)


def test_a_list_must_have_the_launchers_count(tiny_llama):
    with launched([generate(tiny_llama, devices="3xcpu")] * 2) as ranks:
        cause = "3 devices are named, but 2 ranks were started"
        assert all(cause in failure(rank) for rank in ranks)
