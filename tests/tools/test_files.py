"""What the commands do to the files that they read and write."""

import os
import resource
import stat
import subprocess

import numpy as np
import onnx
import pytest
from driver import BINARY, floats, make_model, node
from safetensors.numpy import load

INPUTS = {"x": floats(2, 16)}
WEIGHTS = floats(16, 16)
RUN = ["run", "--inputs", "in", "--device", "cpu", "--outputs"]


@pytest.fixture
def folder(graft):
    """Has m.onnx with its data in m.data, m.gir with its weights, and inputs."""
    model = make_model([node("MatMul", "x,w")], INPUTS, {"w": WEIGHTS})
    onnx.save(
        model,
        graft.folder / "m.onnx",
        save_as_external_data=True,
        location="m.data",
        size_threshold=0,
    )
    graft("opt", "m.onnx", "--target", "cpu", "-o", "m.gir")
    graft.run_arguments("m.onnx", INPUTS)
    return graft.folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_is_answer(data):
    np.testing.assert_allclose(load(data)["y"], INPUTS["x"] @ WEIGHTS, atol=1e-5)


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
@pytest.mark.parametrize(
    "model, victim",
    [
        ("m.onnx", "m.onnx"),
        ("m.onnx", "m.data"),
        ("m.onnx", "in"),
        ("m.gir", "m.gir"),
        ("m.gir", "m.*.safetensors"),
    ],
)
def test_run_replaces_nothing_that_it_reads(graft, folder, model, victim, link):
    (output,) = folder.glob(victim)
    if link:
        link(output, output := folder / "other")
    before = contents(folder)
    assert "it would replace the input" in graft.error(*RUN, output, model)
    assert contents(folder) == before


@pytest.mark.parametrize("output", ["link.gir", "link.dot"])
def test_opt_replaces_nothing_that_it_reads(graft, folder, output):
    (folder / output).symlink_to("m.data")
    before = contents(folder)
    assert "it would replace the input" in graft.error("opt", "m.onnx", "-o", output)
    assert contents(folder) == before


def test_opt_works_in_place_if_that_loses_nothing(graft, folder):
    assert "would replace" in graft.error(
        "opt", "m.gir", "--dtype", "f16", "-o", "m.gir"
    )
    graft("opt", "m.gir", "--target", "cuda:sm_90", "-o", "m.gir")
    graft(*RUN, "out", "m.gir")
    assert_is_answer((folder / "out").read_bytes())


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_replaced_file_keeps_its_mode(graft, folder, mode):
    for name in ("out", "new.gir", "new.dot"):
        (folder / name).touch()
        (folder / name).chmod(mode)
    graft(*RUN, "out", "m.onnx")
    graft("opt", "m.onnx", "-o", "new.gir")
    graft("opt", "m.onnx", "-o", "new.dot")
    written = [folder / "out", *folder.glob("new.*")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in written] == 4 * [mode]


def test_links_are_written_through(graft, folder):
    (folder / "store").mkdir()
    for name in ("out", "new.gir"):
        (folder / name).symlink_to(f"store/{name}")
    graft("opt", "m.onnx", "-o", "new.gir")
    for model in ("new.gir", "store/new.gir"):
        graft(*RUN, "out", model)
        assert_is_answer((folder / "store/out").read_bytes())
    assert (folder / "out").is_symlink() and (folder / "new.gir").is_symlink()


def test_streams_are_written_to_and_not_replaced(graft, folder):
    (folder / "stdout").symlink_to("/proc/self/fd/1")  # As /dev/stdout is.
    command = [BINARY, *RUN, "stdout", "m.onnx"]
    assert_is_answer(subprocess.check_output(command, cwd=folder))
    (folder / "log").write_bytes(b"earlier")
    with open(folder / "log", "ab") as log:
        subprocess.run(command, cwd=folder, stdout=log, check=True)
    assert_is_answer((folder / "log").read_bytes().split(b"earlier")[1])
    assert "stdout holds only JSON" in graft.error(*RUN, "stdout", "m.onnx", "--json")
    os.mkfifo(folder / "pipe")
    assert "nothing reads from it" in graft.error(*RUN, "pipe", "m.onnx")
    assert (folder / "stdout").is_symlink() and (folder / "pipe").is_fifo()


def test_more_data_files_than_descriptors(graft):
    weights = {f"w{i}": floats(2, 16) * i for i in range(100)}
    model = make_model([node("Sum", ",".join(["x", *weights]))], INPUTS, weights)
    onnx.save(
        model,
        graft.folder / "m.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=False,
        size_threshold=0,
    )
    graft.prepare = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    expected = INPUTS["x"] + sum(weights.values())
    np.testing.assert_allclose(graft.run("m.onnx", INPUTS)["y"], expected, rtol=1e-5)


def test_weights_are_held_once_and_only_when_needed(graft):
    count, size, megabytes = 8, 1024, 32
    inputs = {"h0": floats(1, size)}
    nodes = [node("MatMul", f"h{i},w{i}", f"h{i + 1}") for i in range(count)]

    def peaks(size):
        inputs["h0"] = floats(1, size)
        weights = {f"w{i}": np.eye(size, dtype=np.float32) for i in range(count)}
        path = graft.save(make_model(nodes, inputs, weights))
        run = graft.run_arguments(path, inputs)
        commands = [
            ["explain", path, "--target", "cpu"],
            run,
            [*run, "--dtype", "bf16"],
        ]
        return np.array([graft.peak_megabytes(*command) for command in commands])

    assert all((peaks(size) - peaks(16)) / megabytes < [0.2, 1.2, 0.7])
