"""The commands, their flags and their exit codes."""

import numpy as np
import onnx
import pytest
from driver import TINY_LLAMA, assert_matches_reference, floats, ints, make_model, node

# What transformers generates for the bundled model after 5,17,42.
GREEDY = [77, 16, 61, 29, 10, 69, 45, 11]
GENERATE = ["--tokens", "5,17,42", "--max-new", len(GREEDY)]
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
    for command in ("explain", "opt", "run", "generate", "devices"):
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
        (["opt", TINY_LLAMA, "-o", "m.onnx"], "ends in .gir"),
        (["opt", TINY_LLAMA, "-o", "absent/m.gir"], "cannot write absent/"),
        (["run", TINY_LLAMA, "--inputs", TINY_LLAMA, "--outputs", "o"], "safetensors"),
        (["generate", TINY_LLAMA, "--tokens", "1,x"], '"x" is not a whole number'),
        (["generate", TINY_LLAMA, "--tokens", "1.5"], '"1.5" is not a whole number'),
        (["generate", TINY_LLAMA, "--tokens", ","], "the prompt is empty"),
        (["generate", TINY_LLAMA, "--tokens", "128"], "outside the vocabulary of 128"),
        (["generate", TINY_LLAMA, "--tokens", "-1"], "token -1 is outside"),
        (["generate", TINY_LLAMA, "--tokens", "1", "--max-new", "-1"], "--max-new"),
        (["generate", TINY_LLAMA, *GENERATE, "--capacity", "9"], "KV capacity of 9"),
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
    assert graft.json(*cpu, code=1)["sites"][0]["remedy"] == "pass --arm fused"
    graft(*cpu, "--arm", "fused")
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
    assert "Remedy: normalise over the keys" in text
    assert "\x1b" not in text


@pytest.mark.parametrize("arm, fused", [("auto", 0), ("decomposed", 0), ("fused", 2)])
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
    original = graft.run(TINY_LLAMA, llama_inputs())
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


def test_generate_needs_a_decoder(graft):
    assert "not a decoder" in graft.error(
        "generate", graft.save(attention()), *GENERATE
    )
