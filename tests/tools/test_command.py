"""The commands, their flags and their exit codes."""

import os
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from driver import TINY_LLAMA, assert_matches_reference, floats, ints, make_model, node

# What transformers generates for the bundled model after 5,17,42.
GREEDY = [77, 16, 61, 29, 10, 69, 45, 11]
GENERATE = ["--tokens", "5,17,42", "--max-new", len(GREEDY)]
CPU = ["--device", "cpu"]
SM_90 = ["--target", "cuda:sm_90"]


def attention(axis=-1, name="softmax"):
    nodes = [
        node("MatMul", "q,k", "s"),
        node("Softmax", "s", "p", axis=axis, name=name),
        node("MatMul", "p,v"),
    ]
    return make_model(nodes, {name: floats(4, 4) for name in "qkv"})


def llama_inputs():
    inputs = {
        "input_ids": ints([5, 17, 42]),
        "attention_mask": ints([0, 1, 1, 1, 1]),
        "position_ids": ints([1, 2, 3]),
    }
    for declared in onnx.load(TINY_LLAMA).graph.input:
        if declared.name not in inputs:
            dims = declared.type.tensor_type.shape.dim
            inputs[declared.name] = floats(1, dims[1].dim_value, 2, dims[3].dim_value)
    return inputs


def test_help_and_version(graft):
    for command in ("explain", "opt", "run", "generate", "verify", "devices"):
        assert command in graft("--help").stdout
        assert "--json" in graft(command, "--help").stdout
    assert graft("--version").stdout.startswith("graft ")
    assert "explain" in graft(code=2).stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["frobnicate"], "frobnicate"),
        (["explain"], "model is required"),
        (["explain", "absent.onnx"], "cannot read absent.onnx: No such file"),
        (["explain", "model.pt"], "ends in .onnx or .gir"),
        (["explain", TINY_LLAMA, "--target", "cuda:90"], 'target "cuda:90"'),
        (["explain", TINY_LLAMA, "--dtype", "i4"], "--dtype"),
        (["explain", TINY_LLAMA, "--arm", "2"], "--arm"),
        (["explain", TINY_LLAMA, "--capacity", "0"], "--capacity"),
        (["explain", TINY_LLAMA, "--arm", "2=fused"], "numbered 0 to 1"),
        (["explain", TINY_LLAMA, "--arm", "0=fast"], '"fast" is not one of auto'),
        (["explain", TINY_LLAMA, *SM_90, "--kernel", "x"], "there are: "),
        (["explain", TINY_LLAMA, *SM_90, "--arm", "measured"], "a real device"),
        (["verify", TINY_LLAMA, "--size", "3"], "of the form NAME=N"),
        (["verify", TINY_LLAMA, "--size", "n=3"], "it has: batch, new, past"),
        (["verify", TINY_LLAMA, "--size", "new=9", "--capacity", "8"], "in 1..8"),
        (["verify", TINY_LLAMA, "--size", "past=999999999"], "cannot make up"),
        (["verify", TINY_LLAMA, "--size", "new=3", "--inputs", "x"], "excludes"),
        (["verify", TINY_LLAMA, "--inputs", "absent"], "cannot read absent"),
        (["opt", TINY_LLAMA, "-o", "m.pb"], "ends in .gir, .onnx or .dot"),
        (["opt", TINY_LLAMA, "-o", "absent/m.dot"], "cannot write absent/"),
        (["opt", TINY_LLAMA, "-o", "absent/m.gir"], "cannot write absent/"),
        (["run", TINY_LLAMA, "--inputs", TINY_LLAMA, "--outputs", "o"], "safetensors"),
        (["generate", TINY_LLAMA, "--tokens", "1,x"], '"x" is not a whole number'),
        (["generate", TINY_LLAMA, "--tokens", "1.5"], '"1.5" is not a whole number'),
        (["generate", TINY_LLAMA, "--tokens", ","], "the prompt is empty"),
        (["generate", TINY_LLAMA, "--tokens", "[[1,2],[3]]"], "repeat the flag"),
        (["generate", TINY_LLAMA, "--tokens", "128"], "outside the vocabulary of 128"),
        (["generate", TINY_LLAMA, "--tokens", "-1"], "token -1 is outside"),
        (["generate", TINY_LLAMA, "--tokens", "1", "--max-new", "-1"], "--max-new"),
        (["generate", TINY_LLAMA, *GENERATE, "--capacity", "9"], "KV capacity of 9"),
        (["generate", TINY_LLAMA, *GENERATE, "--top-p", "2"], "top-p 2 must be"),
        (["generate", TINY_LLAMA, *GENERATE, "--stop", "128"], "stop token 128"),
        (["generate", TINY_LLAMA, *GENERATE, "--seed", "-1"], "--seed"),
        (["generate", TINY_LLAMA, *GENERATE, "--device", "tpu"], 'device "tpu"'),
        (["generate", TINY_LLAMA, *GENERATE, "--device", "cuda:999"], "cuda:999"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(graft, arguments, message):
    assert message in graft.error(*arguments, "--json")
    assert not list(graft.folder.iterdir())


def test_devices(graft):
    found = graft.json("devices")
    assert found["devices"][-1]["device"] == "cpu"
    assert {"name": "cpu_flash", "devices": ["cpu"]} in found["kernels"]
    assert "cpu_flash" in graft("devices").stdout


def test_explain_for_an_assumed_gpu(graft):
    flags = [*SM_90, "--dtype", "bf16", "--require-fused"]
    sites = graft.json("explain", TINY_LLAMA, *flags)["sites"]
    assert len(sites) == 2
    for site in sites:
        assert (site["kind"], site["fused"]) == ("softmax", True)
        assert site["kernel"] == site["phases"]["decode"]["kernel"] == "flash_decode"
        assert site["phases"]["prompt"]["arm"] == 1
    assert "2 of 2 sites" in graft("explain", TINY_LLAMA, *flags).stdout


def test_require_fused_fails_with_1(graft):
    cpu = ["explain", TINY_LLAMA, "--target", "cpu", "--require-fused"]
    graft(*cpu)
    near_miss = graft.save(attention(axis=0, name="softmax"))
    assert not graft.json("explain", near_miss, *cpu[2:], code=1)["sites"][0]["fused"]
    plain = graft.save(make_model([node("Relu", "x")], {"x": floats(1)}))
    assert (
        graft.json("explain", plain, *SM_90, "--require-fused", code=1)["sites"] == []
    )


def test_near_miss_is_explained_with_its_name_escaped(graft):
    name = 'a "b"\n\x1b[2J'
    path = graft.save(attention(axis=0, name=name))
    (site,) = graft.json("explain", path, *SM_90)["sites"]
    assert (site["node"], site["fused"], site["code"]) == (name, False, "softmax_axis")
    text = graft("explain", path, *SM_90).stdout
    assert f"Remedy:     {site['remedy']}" in text
    assert "Stopped at: " in text
    assert "\x1b" not in text


@pytest.mark.parametrize("arm, fused", [("auto", 2), ("decomposed", 0), ("fused", 2)])
def test_run_matches_the_onnx_reference(graft, arm, fused):
    inputs = llama_inputs()
    outputs = graft.run(TINY_LLAMA, inputs, "--arm", arm)
    assert_matches_reference(outputs, onnx.load(TINY_LLAMA), inputs)
    report = graft.json(*graft.run_arguments(TINY_LLAMA, inputs), "--arm", arm)
    assert (report["sites"], report["fused_sites"]) == (2, fused)
    assert report["outputs"]["logits"] == "f32[1,3,128]"


def test_converted_model_keeps_the_types_of_its_files(graft):
    wide = graft.run(TINY_LLAMA, llama_inputs())
    half = graft.run(TINY_LLAMA, llama_inputs(), "--dtype", "f16")
    for name, value in wide.items():
        assert half[name].dtype == np.float32
        # f16 has 11 bits, and two layers round some twenty times.
        assert 0 < np.abs(half[name] - value).max() < 20 * 2**-11 * np.abs(value).max()


def test_failed_run_keeps_the_earlier_output(graft):
    (graft.folder / "out").write_text("earlier")
    inputs = llama_inputs() | {"input_ids": ints([5, 500, 42])}
    assert "index 500 is outside" in graft.error(
        *graft.run_arguments(TINY_LLAMA, inputs)
    )
    assert (graft.folder / "out").read_text() == "earlier"


def test_graph_for_cuda_gives_the_same_bytes_on_a_cpu(graft):
    graft("opt", TINY_LLAMA, *SM_90, "-o", "for gpu.gir")
    assert (graft.folder / "for gpu.gir").read_text().count("= branch(") == 2
    original = graft.run(TINY_LLAMA, llama_inputs(), "--arm", "decomposed")
    for name, value in graft.run("for gpu.gir", llama_inputs()).items():
        assert value.tobytes() == original[name].tobytes()


def test_saved_choice_is_used_and_can_be_overridden(graft):
    graft("opt", TINY_LLAMA, "--target", "cpu", "--arm", "fused", "-o", "m.gir")
    for arm, fused in (("auto", 2), ("decomposed", 0)):
        report = graft.json(
            "generate", "m.gir", *GENERATE, "--device", "cpu", "--arm", arm
        )
        assert (report["tokens"], report["fused_sites"]) == (GREEDY, fused)


def test_opt_of_its_own_output_changes_nothing(graft):
    graft("opt", TINY_LLAMA, *SM_90, "-o", "m.gir")
    first = (graft.folder / "m.gir").read_text()
    graft("opt", "m.gir", *SM_90, "-o", "m.gir")
    assert (graft.folder / "m.gir").read_text() == first
    assert len(list(graft.folder.iterdir())) == 2


@pytest.mark.parametrize(
    "tokens",
    [
        ["5,17,42"],
        ["5 17 42"],
        ["[5, 17, 42]"],
        ["5", "17", "42"],
        ["5,", "17,", "42\r\n"],
    ],
)
def test_token_spellings(graft, tokens):
    result = graft("generate", TINY_LLAMA, "--max-new", 3, "--tokens", *tokens)
    assert result.stdout == "77,16,61\n"


def test_generate_fills_its_capacity_exactly(graft):
    report = graft.json("generate", TINY_LLAMA, *GENERATE, "--capacity", 10)
    assert (report["tokens"], report["capacity"]) == (GREEDY, 10)
    assert (
        graft.json("generate", TINY_LLAMA, "--tokens", 5, "--max-new", 0)["tokens"]
        == []
    )


def generate(graft, *flags):
    return graft.json("generate", TINY_LLAMA, "--max-new", len(GREEDY), *flags)


def test_sampling_follows_its_seed(graft):
    flags = ["--tokens", "5,17,42", "--top-k", 40, "--top-p", 0.9, "--seed"]
    report = generate(graft, *flags, 7)
    assert report["sampling"] == dict(
        temperature=1, top_k=40, top_p=0.9, min_p=0, repetition_penalty=1, seed=7
    )
    assert (report["allocations"], report["kernel_loads"]) == (0, 0)
    assert generate(graft, *flags, 7)["tokens"] == report["tokens"] != GREEDY
    assert generate(graft, *flags, 8)["tokens"] != report["tokens"]
    assert generate(graft, *flags, 7, "--temperature", 0)["tokens"] == GREEDY


def test_batch_with_stop_tokens(graft):
    alone = generate(graft, "--tokens", 9)["tokens"]
    stop = ["--stop", "0,61", "--stop", 1, "--prompt-chunk", 2]
    report = generate(graft, "--tokens", 5, 17, 42, "--tokens", 9, *stop)
    assert report["sequences"] == [
        {"tokens": GREEDY[:3], "stopped": True, "prompt": [5, 17, 42]},
        {"tokens": alone, "stopped": False, "prompt": [9]},
    ]
    assert report["tokens"] == GREEDY[:3]
    result = graft("generate", TINY_LLAMA, "--tokens", "9; 5,17,42", "--max-new", 2)
    assert result.stdout == f"{alone[0]},{alone[1]}\n77,16\n"


def test_generate_needs_a_decoder(graft):
    assert "not a decoder" in graft.error(
        "generate", graft.save(attention()), *GENERATE
    )


def tower(layers, miss_every=0):
    """Like layers, of which some are near misses."""
    nodes = []
    for i in range(layers):
        axis = 0 if miss_every and i % miss_every == 0 else -1
        nodes += [
            node("MatMul", f"x{i},k", f"s{i}"),
            node("Softmax", f"s{i}", f"p{i}", axis=axis, name=f"layer{i}/softmax"),
            node("MatMul", f"p{i},v", f"x{i + 1}"),
        ]
    return make_model(nodes, {name: floats(4, 4) for name in ("x0", "k", "v")})


def test_like_sites_share_rows_and_causes(graft):
    path = graft.save(tower(80, miss_every=2))
    for command in (["explain", path, *SM_90], ["verify", path, "--device", "cpu"]):
        text = graft(*command).stdout
        assert len(text.splitlines()) < 16
        assert "1,3,..,79" in text
        assert "Sites 0,2,..,78 (layer0/softmax and 39 more)" in text
        assert graft(*command, "--all").stdout.count("layer77/softmax") == 1


def test_pins_are_baked_into_the_graph(graft):
    pins = ["--arm", "layer1*=decomposed", "--arm", "fused", "--arm", "3-4=decomposed"]
    graft("opt", graft.save(tower(6)), "--target", "cpu", *pins, "-o", "m.gir")
    sites = graft.json("explain", "m.gir", "--target", "cpu", "--arm", "layer0*=auto")
    fused = [s["node"] for s in sites["sites"] if s["phases"]["run"]["arm"] == 1]
    assert fused == ["layer0/softmax", "layer2/softmax", "layer5/softmax"]


def test_pins_reach_the_decoder(graft):
    (first, _) = graft.json("explain", TINY_LLAMA)["sites"]
    kernel = ["--kernel", first["node"] + "=cpu_flash", "--arm", "1=decomposed"]
    for flags in (["--arm", "decomposed", "--arm", "1=fused"], kernel):
        report = graft.json("generate", TINY_LLAMA, *GENERATE, *CPU, *flags)
        assert (report["tokens"], report["fused_sites"]) == (GREEDY, 1)


def test_named_kernel_never_gives_way_in_silence(graft):
    flags = [*SM_90, "--dtype", "bf16", "--kernel", "flash_decode"]
    assert "prompt phase" in graft("explain", TINY_LLAMA, *flags).stdout
    generate = ["generate", TINY_LLAMA, *GENERATE, *CPU, "--kernel", "cpu_linear"]
    assert "does not compute softmax attention" in graft.error(*generate)
    result = graft(*generate, "--kernel", "0=cpu_flash")
    assert "Site 1" in result.stderr and "1 of 2 sites fused" in result.stderr


def test_measured_choice_is_baked(graft):
    flags = ["--target", "cpu", "--arm", "measured", "--size", "new=8"]
    measured = graft.json("opt", TINY_LLAMA, *flags, "-o", "m.gir")["sites"]
    saved = graft.json("explain", "m.gir", "--target", "cpu")["sites"]
    for site, again in zip(measured, saved, strict=True):
        for name, phase in site["phases"].items():
            assert phase["measured"]
            assert phase["arm"] == (phase["fused_us"] < phase["decomposed_us"])
            assert phase["arm"] == again["phases"][name]["arm"]


def test_measuring_changes_no_answer(graft):
    report = graft.json("generate", TINY_LLAMA, *GENERATE, "--arm", "measured")
    assert report["tokens"] == GREEDY
    outputs = graft.run(TINY_LLAMA, llama_inputs(), "--arm", "measured")
    assert_matches_reference(outputs, onnx.load(TINY_LLAMA), llama_inputs())


def test_bits_do_not_depend_on_the_number_of_threads(graft, monkeypatch):
    inputs = {"q": floats(4, 64), "k": floats(64, 9000), "v": floats(9000, 64)}
    path = graft.save(make_model(attention().graph.node, inputs))
    results = set()
    for threads in (1, 2, 7):
        monkeypatch.setitem(os.environ, "GRAFT_THREADS", str(threads))
        assert graft.json("devices")["devices"][-1]["threads"] == threads
        results.add(graft.run(path, inputs, "--kernel", "cpu_flash")["y"].tobytes())
    assert len(results) == 1


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_shows_the_arms_and_every_name_as_it_is(graft):
    name = 'a "b" \\N &amp; <i>{|} é\\'
    model = attention(name=name)
    model.graph.node[0].name = "\n" + "long" * 9000
    model.graph.node[2].name = "bytes"
    path = graft.save(model)
    path.write_bytes(path.read_bytes().replace(b"bytes", b"\xff\xfe\0ab"))
    graft("opt", path, "--target", "cpu", "--arm", "fused", "-o", "m.dot")
    drawn = subprocess.run(
        ["dot", "-Tsvg", graft.folder / "m.dot"], capture_output=True
    )
    assert (drawn.returncode, drawn.stderr) == (0, b"")
    texts = set(ElementTree.fromstring(drawn.stdout).itertext())
    assert {name, "arm 0", "arm 1 (cpu): run by cpu_flash"} <= texts


def test_verify_checks_both_phases_of_a_decoder(graft):
    report = graft.json("verify", TINY_LLAMA, "--size", "past=70", "--require-fused")
    assert report["passed"]
    assert report["phases"]["decode"] == {
        "sizes": {"batch": 2, "new": 1, "past": 70},
        "made_up": True,
    }
    assert [s["phase"] for s in report["sites"]] == ["prompt"] * 2 + ["decode"] * 2
    for site in report["sites"]:
        assert site["nan_share"] == 0
        assert [arm["arm"] for arm in site["arms"]][:2] == [0, 1]
        for arm in site["arms"]:
            assert 0 < arm["relative_error"] < site["tolerance"] and arm["us"] > 0


def test_verify_takes_real_inputs_and_some_sites(graft):
    graft.run_arguments(TINY_LLAMA, llama_inputs())
    flags = ["--inputs", "in", "--dtype", "f16", "--arm", "0=decomposed"]
    report = graft.json("verify", TINY_LLAMA, *flags)
    assert not report["phases"]["prompt"]["made_up"]
    assert [(s["site"], s["tolerance"]) for s in report["sites"]] == [(1, 4e-3)]


def test_verify_fails_with_1_on_a_wrong_arm(graft):
    graft(
        "opt", graft.save(tower(2)), "--target", "cpu", "--arm", "fused", "-o", "m.gir"
    )
    path = graft.folder / "m.gir"
    before, _, after = path.read_text().rpartition("empty_row=")
    path.write_text(before + "softcap=30, empty_row=" + after)
    report = graft.json("verify", path, *CPU, code=1)
    assert [site["passed"] for site in report["sites"]] == [True, False]
    result = graft("verify", path, *CPU, code=1)
    assert "FAILED" in result.stdout
    assert "cpu_flash at site 1 (layer1/softmax)" in result.stderr


def test_verify_says_when_it_checked_nothing(graft):
    path = graft.save(attention(axis=0))
    assert "Nothing was checked" in graft("verify", path).stdout
    graft("verify", path, "--require-fused", code=1)
