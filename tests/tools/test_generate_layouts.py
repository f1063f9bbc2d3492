"""`generate` on the files that Optimum writes, against a loop over ONNX Runtime."""

import json

import numpy as np
import onnxruntime
import pytest
from driver import floats
from models_in_text import parse
from onnx import numpy_helper
from safetensors.numpy import save_file

WEIGHTS = {"words": floats(12, 8), "places": floats(40, 8), "mix": floats(8, 8)}
WEIGHTS["head"] = floats(8, 12)


def embedded(first):
    return f"""
        zero = Constant<value_int = 0>()
        one = Constant<value_int = 1>()
        sizes = Shape(input_ids)
        count = Gather(sizes, one)
        {first}
        end = Add(first, count)
        columns = Range(first, end, one)
        meanings = Gather(words, input_ids)
        where = Gather(places, columns)
        x = Add(meanings, where)"""


def attention(y, x, keys, seen=None):
    masked = f"Where({seen}, {y}_s, {y}_low)" if seen else f"Identity({y}_s)"
    return f"""
        {y}_low = Constant<value_float = -1e30>()
        {y}_t = Transpose<perm = [0, 2, 1]>({keys})
        {y}_s = MatMul({x}, {y}_t)
        {y}_m = {masked}
        {y}_p = Softmax({y}_m)
        {y}_h = MatMul({y}_p, {keys})
        {y} = Sub({x}, {y}_h)"""


def head(cross):
    return f"""
        middle = Constant<value_ints = [1]>()
        real = Cast<to = 9>(encoder_attention_mask)
        unpadded = Unsqueeze(real, middle)
        {attention("y", "own", cross, "unpadded")}
        scores = MatMul(y, head)"""


FROM_START = "first = Identity(zero)"
FIRST = f"""
    {embedded(FROM_START)}
    last = Constant<value_ints = [1]>()
    queries = Unsqueeze(columns, last)
    causal = LessOrEqual(columns, queries)
    keys = Identity(x)
    {attention("own", "x", "x", "causal")}
    cross = MatMul(encoder_hidden_states, mix)
    {head("cross")}"""
# As if traced for one token: it has no causal mask.
LATER = f"""
    {embedded("held = Shape(own_past) first = Gather(held, one)")}
    keys = Concat<axis = 1>(own_past, x)
    {attention("own", "x", "keys")}
    cross = Constant<value = float[0, 1, 8] {{}}>()
    {head("cross_past")}"""
IDS = "int64[b, n] input_ids, int64[b, s] encoder_attention_mask"
STATES = "float[b, s, 8] encoder_hidden_states"
PAST = "float[b, p, 8] own_past, float[b, t, 8] cross_past"
GIVES = "float[b, n, 12] scores, float[b, k, 8] keys"
ALL = f"{GIVES}, float[c, u, 8] cross"
GRAPHS = {
    "encoder_model": f"""(int64[b, n] input_ids, int64[b, n] attention_mask)
        => (float[b, n, 8] last_hidden_state) {{
        {embedded(FROM_START)} last_hidden_state = Tanh(x) }}""",
    "decoder_model": f"({IDS}, {STATES}) => ({ALL}) {{ {FIRST} }}",
    "decoder_with_past_model": f"({IDS}, {PAST}) => ({GIVES}) {{ {LATER} }}",
    "decoder_model_merged": f"""({IDS}, {STATES}, {PAST}, bool[1] use_cache_branch)
        => (float[b, n, 12] a, float[b, k, 8] b, float[c, u, 8] c) {{
        a, b, c = If(use_cache_branch) <
            then_branch = later () => ({ALL}) {{ {LATER} }},
            else_branch = first () => ({ALL}) {{ {FIRST} }}> }}""",
}
RESULTS = ["logits", "present.0.decoder.key", "present.0.encoder.key"]
SEPARATE = ["encoder_model", "decoder_model", "decoder_with_past_model"]


def build(name):
    text = GRAPHS[name].replace("own_past", '"past_key_values.0.decoder.key"')
    model = parse(text.replace("cross_past", '"past_key_values.0.encoder.key"'))
    graph = model.graph
    graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in WEIGHTS.items())
    if name != "encoder_model":
        for output, result in zip(graph.output, RESULTS, strict=False):
            graph.node.add(op_type="Identity", input=[output.name], output=[result])
            output.name = result
    return model


@pytest.fixture(scope="module")
def logits():
    """Of the next token, with no cache."""
    encoder, decoder = (
        onnxruntime.InferenceSession(build(name).SerializeToString())
        for name in SEPARATE[:2]
    )

    def run(text, tokens):
        ones = np.ones((1, len(text)), np.int64)
        (states,) = encoder.run(None, {"input_ids": [text], "attention_mask": ones})
        inputs = {"encoder_hidden_states": states, "encoder_attention_mask": ones}
        return decoder.run(["logits"], inputs | {"input_ids": [tokens]})[0][0, -1]

    return run


def greedy(logits, text, prompt, count, barred=()):
    tokens = list(prompt)
    for _ in range(count):
        scores = logits(text, tokens)
        scores[list(barred)] = -np.inf
        tokens.append(int(scores.argmax()))
    return tokens[len(prompt) :]


def lay_out(graft, names, within="", **config):
    for name in names:
        graft.save(build(name), f"m/{within}{name}.onnx")
    (graft.folder / "m/generation_config.json").write_text(json.dumps(config))


def generate(graft, *flags):
    return graft.json("generate", "m", "--device", "cpu", "--max-new", 6, *flags)


@pytest.mark.parametrize(
    "names, within",
    [
        (SEPARATE, ""),
        (SEPARATE[:2], ""),
        (["encoder_model", "decoder_model_merged"], "onnx/"),
    ],
)
def test_each_layout_generates(graft, logits, names, within):
    lay_out(graft, names, within, decoder_start_token_id=3)
    texts = [[4, 9, 1, 7], [11]]
    for prompt, flags in [([3], []), ([5, 0, 8], ["--decoder-tokens", "5,0,8"])]:
        report = generate(graft, "--tokens", "4,9,1,7;11", "--arm", "fused", *flags)
        got = [(x["prompt"], x["tokens"]) for x in report["sequences"]]
        assert got == [(prompt, greedy(logits, x, prompt, 6)) for x in texts]
        assert (report["fused_sites"], report["prompt_fused_sites"]) == (2, 2)
        assert not report["ran_apart"] and report["allocations"] == 0


@pytest.mark.parametrize("other", ["encoder_model", "decoder_model"])
def test_explain_takes_the_folder_of_a_model_in_one_file(graft, other):
    lay_out(graft, ["decoder_with_past_model"], "onnx/")
    alone = graft.json("explain", "m/onnx/decoder_with_past_model.onnx")["sites"]
    assert len(alone) == 2 and graft.json("explain", "m")["sites"] == alone
    lay_out(graft, [other], "onnx/")
    refusal = graft.error("explain", "m")
    assert "has several graphs" in refusal and f"{other}.onnx" in refusal


def test_the_generation_config_makes_the_prompt_and_bars_tokens(graft, logits):
    text = [4, 9, 1]
    save_file({"input_ids": np.array([text], np.int32)}, graft.folder / "in")
    languages = {"<|a|>": 1, "<|b|>": 6, "<|c|>": 10}
    found = max(languages.values(), key=lambda token: logits(text, [3])[token])
    config = dict(decoder_start_token_id=3, lang_to_id=languages)
    config |= dict(forced_decoder_ids=[[1, None], [2, 7]], no_timestamps_token_id=2)
    config |= dict(task_to_id={"transcribe": 8}, suppress_tokens=[0, 5])
    for more, prompt in [({}, [3, found, 7, 2]), ({"language": "b"}, [3, 6, 8, 2])]:
        wanted = greedy(logits, text, prompt, 6, [0, 5, 9])
        end = wanted[3]
        lay_out(graft, SEPARATE, bad_words_ids=[[9]], eos_token_id=end, **config | more)
        (got,) = generate(graft, "--inputs", "in")["sequences"]
        tokens = wanted[: wanted.index(end) + 1]
        assert got == {"prompt": prompt, "tokens": tokens, "stopped": True}


def test_the_generation_config_has_the_penalty_unless_a_flag_does(graft):
    lay_out(graft, SEPARATE, decoder_start_token_id=3, repetition_penalty=9, min_p=0.1)
    own = generate(graft, "--tokens", "4,9,1")
    assert (own["sampling"]["repetition_penalty"], own["sampling"]["min_p"]) == (9, 0.1)
    plain = generate(graft, "--tokens", "4,9,1", "--repetition-penalty", 1)
    assert len(set(own["tokens"])) > len(set(plain["tokens"]))
    assert {tensor["kind"] for tensor in own["state"]} == {"growing"}
    lay_out(graft, SEPARATE, decoder_start_token_id=3, repetition_penalty=0)
    assert "must be a number above 0" in graft.error("generate", "m", "--tokens", "1")


def test_what_is_missing_or_not_followed_is_named(graft):
    arguments = ["generate", "m", "--device", "cpu", "--tokens", "1"]
    (graft.folder / "m").mkdir()
    assert "decoder_model_merged.onnx" in graft.error(*arguments)
    lay_out(graft, SEPARATE[1:], decoder_start_token_id=3)
    assert "input_ids" in graft.error(*arguments)
    lay_out(graft, SEPARATE)
    assert "decoder_start_token_id" in graft.error(*arguments)
    lay_out(graft, SEPARATE, eos_token_id="end")
    assert "eos_token_id must hold whole numbers" in graft.error(*arguments)
    lay_out(graft, SEPARATE, decoder_start_token_id=3, num_beams=4)
    result = graft(*arguments, "--json")
    assert "num_beams" in result.stderr and json.loads(result.stdout)["tokens"]
