"""The Python API on several ranks, against one device."""

import json
import os
import subprocess
import sys

import graft
import numpy as np
import pytest
from launching import PATIENCE, ending, launched

PROMPT = [5, 17, 42]
GREEDY = [77, 16, 61, 29]


def served(engine):
    requests = [
        engine.add(PROMPT, 6),
        engine.add([9] * 20, 6, top_p=0.9, seed=1, allowed=range(0, 100, 2)),
    ]
    tokens = {request: [] for request in requests}
    while not engine.idle:
        for event in engine.step():
            tokens[event.request].append(event.token)
    return list(tokens.values())


@pytest.mark.parametrize(
    ("devices", "ranks"), [("cpu,cpu", 2), (["cpu"] * 3, 3), ("4xcpu", 4), (["cpu"], 1)]
)
def test_ranks_give_the_tokens_of_one_device(tiny_llama, devices, ranks):
    assert graft.generate(tiny_llama, PROMPT, 4, devices=devices) == GREEDY
    split = graft.Engine(tiny_llama, devices=devices, capacity=32)
    whole = graft.Engine(tiny_llama, device="cpu", capacity=32)
    assert (split.rank, split.ranks, whole.rank, whole.ranks) == (0, ranks, 0, 1)
    assert served(split) == served(whole)


def test_split_keys_divide_the_cache_and_keep_the_logits(tiny_llama):
    def run(**place):
        decoder = graft.Decoder(tiny_llama, capacity=256, **place)
        decoder.feed(range(100))
        return decoder.logits(), sum(tensor.bytes for tensor in decoder.state)

    wanted, whole = run(device="cpu")
    copied, by_heads = run(devices="4xcpu", split_keys=False)
    divided, by_keys = run(devices="4xcpu", split_keys=True)
    assert by_keys < by_heads == whole // 2
    np.testing.assert_allclose([copied, divided], [wanted] * 2, atol=1e-4)


def test_a_session_takes_tensors_through_the_host():
    torch = pytest.importorskip("torch")
    torch.manual_seed(1)
    layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64)
    module, x = torch.nn.Sequential(*layers).requires_grad_(False), torch.randn(3, 64)
    model = graft.Model(module, x)
    assert graft.explain(model, devices="cpu,cpu")["ranks"]["all_reduces"] == 1
    session = graft.Session(model, devices="cpu,cpu")
    (y,) = session.run({model.input_names[0]: x}).values()
    assert (session.rank, session.ranks) == (0, 2)
    torch.testing.assert_close(y, module(x))


@pytest.mark.parametrize("changes", [{}, {"dtype": "bf16"}, {"quantise": "int8"}])
def test_a_lazy_checkpoint_is_read_when_it_is_used(make_model, changes):
    folder, _ = make_model("llama")

    def logits(model, **place):
        decoder = graft.Decoder(model, capacity=16, **place)
        decoder.feed([5, 17, 9])
        return decoder.logits()

    wanted = logits(graft.Model(folder, **changes), device="cpu")
    used, unused = (graft.Model(folder, lazy=True, **changes) for _ in range(2))
    tolerance = 0.1 if "dtype" in changes else 1e-4
    np.testing.assert_allclose(logits(used, devices="2xcpu"), wanted, atol=tolerance)
    os.truncate(folder / "model.safetensors", 100)
    with pytest.raises(graft.Error, match="changed while it was being read"):
        logits(unused, devices="2xcpu")


PEAK = """
import re, sys, graft, numpy as np
place = {sys.argv[2]: sys.argv[3]}
session = graft.Session(sys.argv[1], **place)
sums = [session.run({"x": np.ones((n, 2048), "f")})["y"].sum() for n in (1, 3)]
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(int(peak) >> 10, *sums)
"""


def save_block(path):
    """Of 128 MB."""
    import onnx

    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
        block (float[n, 2048] x) => (float[n, 2048] y) {
            h = MatMul(x, up) a = Relu(h) y = MatMul(a, down) }""")
    for name, shape in ("up", (2048, 8192)), ("down", (8192, 2048)):
        weights = np.full(shape, 2.0**-12, "f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path, save_as_external_data=True, location="weights")


def test_a_session_reads_only_its_shards(tmp_path):
    save_block(path := tmp_path / "block.onnx")
    command = [sys.executable, "-c", PEAK, path]
    whole, split = (
        subprocess.check_output([*command, *place]).split()
        for place in (("device", "cpu"), ("devices", "cpu,cpu"))
    )
    assert list(map(float, split[1:])) == [2048, 3 * 2048]
    assert int(split[0]) < int(whole[0]) + 48
    session = graft.Session(path, devices="cpu,cpu")
    os.truncate(tmp_path / "weights", 100)
    with pytest.raises(graft.Error, match="changed while it was being read"):
        session.run({"x": np.ones((1, 2048), "f")})


def test_a_lazy_checkpoint_needs_no_cache_folder(make_model, monkeypatch, capfd):
    folder, _ = make_model("llama")
    monkeypatch.setenv("GRAFT_CACHE_DIR", str(folder / "config.json" / "cache"))
    tokens = graft.generate(folder, [5, 17], 4, devices="cpu,cpu")
    assert "will not be kept" in capfd.readouterr().err
    assert tokens == graft.generate(folder, [5, 17], 4, device="cpu")


def test_explain_numbers_the_assumed_gpus(tiny_llama):
    report = graft.explain(tiny_llama, "cuda:sm_90", devices=[0, 1])
    assert report == graft.explain(tiny_llama, devices="2xsm_90")
    assert (report["target"], report["ranks"]["count"]) == ("cuda:sm_90", 2)


@pytest.mark.parametrize("make", [graft.Session, graft.Decoder, graft.Engine])
@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ({"device": "cpu", "devices": "cpu,cpu"}, "either device or devices"),
        ({"devices": []}, "is not a list such as"),
        ({"devices": 2}, "is not a list such as"),
        ({"devices": "cpu\0,cpu"}, "is not a list such as"),
        ({"devices": ["cpu", -1]}, '"-1" is not auto, cpu'),
    ],
)
def test_bad_devices_are_refused(tiny_llama, make, place, cause):
    with pytest.raises(graft.Error, match=cause):
        make(tiny_llama, **place)


def test_options_that_would_do_nothing_are_refused(tiny_llama):
    with pytest.raises(graft.Error, match="split_keys needs devices"):
        graft.Decoder(tiny_llama, split_keys=True)
    with pytest.raises(graft.Error, match="only a model from files"):
        graft.Model(tiny_llama, data=tiny_llama.read_bytes(), lazy=True)


PROGRAM = """
import graft, json, sys
decoder = graft.Decoder(sys.argv[1], devices="cpu", capacity=16)
decoder.feed([5, 17, 42])
def fail(sequence, token):
    if decoder.rank == 1 and token == 16:
        raise KeyError
try:
    decoder.generate(4, on_token=fail)
except KeyError:
    pass
decoder.generate(2)
print(json.dumps([decoder.rank, decoder.ranks, decoder.sequences]))
"""


def test_processes_stay_together_when_a_callback_raises(tiny_llama):
    with launched([[sys.executable, "-c", PROGRAM, tiny_llama]] * 2) as ranks:
        for rank, (code, printed, errors) in enumerate(map(ending, ranks)):
            assert code == 0, errors
            assert json.loads(printed) == [rank, 2, [PROMPT + GREEDY]]


def test_the_folder_of_pips_nccl_is_announced(tmp_path):
    folder = tmp_path / "nvidia/nccl/lib"
    folder.mkdir(parents=True)
    program = "import graft, os; print(os.environ['GRAFT_LIBRARY_PATH'])"
    line = [sys.executable, "-c", program]
    printed = subprocess.check_output(line, cwd=tmp_path, text=True, timeout=PATIENCE)
    assert str(folder) in printed.strip().split(os.pathsep)
