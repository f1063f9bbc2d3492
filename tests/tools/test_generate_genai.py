"""A folder as onnxruntime-genai's builder writes it, against ONNX Runtime."""

import json

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from driver import floats
from onnx import numpy_helper

MODEL = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
decoder (int64[b, n] input_ids, int64[b, t] attention_mask,
         float[b, 1, p, 16] "past_key_values.0.key",
         float[b, 1, p, 16] "past_key_values.0.value")
     => (float[b, n, 24] logits, float[b, 1, t, 16] "present.0.key",
         float[b, 1, t, 16] "present.0.value") {
    one = Constant<value_int = 1>()
    columns = Constant<value_ints = [1]>()
    lengths = ReduceSum<keepdims = 0>(attention_mask, columns)
    before = Sub(lengths, one)
    last_keys = Cast<to = 6>(before)
    sizes = Shape(attention_mask)
    width = Gather(sizes, one)
    longest = Cast<to = 6>(width)
    x = Gather(words, input_ids)
    heard, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
        (x, "", "", "past_key_values.0.key", "past_key_values.0.value", last_keys,
         longest, cosines, sines)
    logits = MatMul(heard, head)
}"""
ANGLES = np.outer(np.arange(64), 0.7 ** np.arange(8)).astype(np.float32)
WEIGHTS = {"words": floats(24, 64), "head": floats(32, 24)}
WEIGHTS |= {"cosines": np.cos(ANGLES), "sines": np.sin(ANGLES)}
PROMPTS = [3, 9, 4, 17, 1], [8, 2]


@pytest.fixture(scope="module")
def model():
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in WEIGHTS.items()
    )
    return model


def greedy(model, prompt, count):
    """With no cache."""
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    empty = np.zeros((1, 1, 0, 16), np.float32)
    inputs = {f"past_key_values.0.{kind}": empty for kind in ("key", "value")}
    tokens = list(prompt)
    for _ in range(count):
        inputs |= {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)]}
        tokens.append(int(peer.run(["logits"], inputs)[0][0, -1].argmax()))
    return tokens[len(prompt) :]


def lay_out(graft, model, name="tiny-int4.onnx", end=(), **search):
    graft.save(model, "m/tiny-int4.onnx")
    own = {"decoder": {"filename": name}, "eos_token_id": end}
    config = json.dumps({"model": own, "search": search})
    (graft.folder / "m/genai_config.json").write_text(config)


def test_its_tokens_are_packed(graft, model):
    lay_out(graft, model)
    report = graft.json("explain", "m/tiny-int4.onnx", "--capacity", 32)
    assert report["engine"]["packed"]
    flags = [x for own in PROMPTS for x in ("--tokens", ",".join(map(str, own)))]
    report = graft.json("generate", "m", "--device", "cpu", "--max-new", 9, *flags)
    wanted = [greedy(model, prompt, 9) for prompt in PROMPTS]
    assert [x["tokens"] for x in report["sequences"]] == wanted


def test_its_config_is_followed(graft, model):
    arguments = ["generate", "m", "--device", "cpu", "--tokens", "8,2", "--max-new", 9]
    wanted = greedy(model, [8, 2], 9)
    lay_out(graft, model, end=[wanted[4], 99])
    assert graft.json(*arguments)["tokens"] == wanted[: wanted.index(wanted[4]) + 1]
    lay_out(graft, model, repetition_penalty=3)
    assert graft.json(*arguments)["sampling"]["repetition_penalty"] == 3
    for name in ("../m/tiny-int4.onnx", None):
        lay_out(graft, model, name)
        assert "filename must name a file of that folder" in graft.error(*arguments)
