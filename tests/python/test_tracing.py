"""From a checkpoint's config and headers to a graph."""

import functools
import json

import graft
import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
import safetensors.torch  # noqa: E402
from graft import _checkpoint  # noqa: E402
from graft._checkpoint.files import convert_pickles  # noqa: E402
from graft._fx.tracer import Tracer  # noqa: E402
from transformers.models.llama.modeling_llama import LlamaMLP  # noqa: E402

TOKENS = [3, 9, 27, 17, 19, 25, 11, 1, 5, 15, 13, 7]


def check_logits(folder, model, prompt=9, dtype=None):
    """After a prompt, and after each later token."""
    _checkpoint.trace(folder, dtype).save(path := folder.parent / "kept.gir")
    decoder = graft.Decoder(graft.Model(folder, graph=path), device="cpu", capacity=16)
    decoder.feed(TOKENS[: prompt - 1])
    for length in range(prompt, len(TOKENS) + 1):
        decoder.feed([TOKENS[length - 1]])
        with torch.no_grad():
            wanted = model(torch.tensor([TOKENS[:length]])).logits[:, -1].float()
        np.testing.assert_allclose(decoder.logits(), wanted, rtol=0, atol=2e-4)


def change_mlp(monkeypatch, change):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: change(forward(self, x)))


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = {key: x.clone() for key, x in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(tensors), path, {"format": "pt"})


def test_like_layers_are_translated_once(make_model, monkeypatch):
    ops, define = [], Tracer.define

    def counted(self, op, *rest):
        ops.append(op)
        define(self, op, *rest)

    monkeypatch.setattr(Tracer, "define", counted)
    products = []
    for layers in (2, 5):
        ops.clear()
        _checkpoint.trace(make_model("llama", num_hidden_layers=layers)[0])
        products.append(ops.count(torch.ops.aten.linear.default))
    assert products[0] == products[1] > 0


def test_layers_that_differ_in_a_number_stay_apart(make_model):
    check_logits(
        *make_model("gpt2", num_hidden_layers=3, scale_attn_by_inverse_layer_idx=True)
    )


def test_a_replayed_call_writes_through_views(make_model, monkeypatch):
    def scribble(x):
        half, other = x[..., 4:20], x.clone()
        half[..., :3] = other[..., 29:]
        half.mul_(2)
        x[..., 5].zero_()
        other.data = other.data * 3
        return x + other + half.sum(-1, keepdim=True)

    change_mlp(monkeypatch, scribble)
    check_logits(*make_model("llama", num_hidden_layers=3))


def test_the_inputs_are_the_tensors_of_the_checkpoint(make_model):
    sizes = dict(num_local_experts=2, num_experts_per_tok=1, tie_word_embeddings=True)
    folder, model = make_model("mixtral", **sizes)
    stored = set(safetensors.torch.load_file(folder / "model.safetensors"))
    assert stored != set(model.state_dict())
    edit_weights(folder, lambda tensors: tensors | {"unused": torch.zeros(1)})
    own = {"input_ids", "attention_mask", "position_ids"}
    own |= {"past_key_values.0.key", "past_key_values.0.value"}
    assert set(_checkpoint.trace(folder).input_names) == own | stored
    check_logits(folder, model)


def test_weights_without_their_prefix_load_in_another_type(make_model):
    folder, model = make_model("llama", tie_word_embeddings=True)
    edit_weights(
        folder, lambda x: {key.removeprefix("model."): x[key].bfloat16() for key in x}
    )
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    check_logits(folder, model, dtype="f32")


def test_a_head_that_differs_from_its_tied_table_is_used(make_model):
    folder, model = make_model("llama", tie_word_embeddings=False)
    edit_config(folder, tie_word_embeddings=True)
    check_logits(folder, model)


def test_longrope_switches_in_the_graph(make_model):
    rope = dict(rope_type="longrope", rope_theta=100.0, factor=4.0)
    rope |= dict(short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    rope |= dict(original_max_position_embeddings=10)
    check_logits(*make_model("llama", max_position_embeddings=40, rope_parameters=rope))


def test_a_branch_on_the_prompts_length_leaves_a_graph_for_one_token(
    make_model, monkeypatch
):
    folder, model = make_model("llama")
    change_mlp(monkeypatch, lambda x: torch.stack(list(x.unbind(1)), 1))
    check_logits(folder, model)


def test_a_state_need_not_start_as_zeros(make_model, monkeypatch):
    folder, model = make_model("llama")
    forward = type(model).forward

    @functools.wraps(forward)
    def with_earlier_tokens(self, input_ids, **named):
        key = "cache" if "cache" in named else "past_key_values"
        earlier = torch.full_like(input_ids[:, :1], 7).repeat(1, 3)
        if named.get(key) is not None:
            earlier = named[key].earlier
        tokens = torch.cat([earlier, input_ids], 1)
        output = forward(self, (tokens[:, :-3] + input_ids) % 32, **named)
        (output.get("cache") or output.past_key_values).earlier = tokens[:, -3:]
        return output

    monkeypatch.setattr(type(model), "forward", with_earlier_tokens)
    check_logits(folder, model)


def on_keys(monkeypatch, change):
    layer = transformers.cache_utils.DynamicLayer
    update = layer.update

    def changed(*args, **kwargs):
        keys, values = update(*args, **kwargs)
        return change(keys, keys.shape[-2] - args[1].shape[-2]), values

    monkeypatch.setattr(layer, "update", changed)


def test_a_graph_ends_where_the_code_would_take_another_branch(make_model, monkeypatch):
    on_keys(monkeypatch, lambda keys, _: keys * 2 if keys.shape[-2] > 300 else keys)
    decoder = graft.Decoder(make_model("llama")[0], device="cpu")
    decoder.feed([1] * 300)
    with pytest.raises(graft.Error, match="300"):
        decoder.feed([1])


def test_a_question_about_a_first_call_is_harmless_if_both_ways_agree(
    make_model, monkeypatch
):
    def add_a_padded_count(keys, past):
        added = torch.ones(keys.shape[-2] - past)
        added = torch.nn.functional.pad(added, (past, 0), value=1.0) if past else added
        return keys + added.cumsum(0)[:, None] / 8

    on_keys(monkeypatch, add_a_padded_count)
    check_logits(*make_model("llama"))


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        (
            lambda x, past: x * 2 if past > 9 else x,
            r"py:\d+ depends on whether past <= 9",
        ),
        (lambda x, past: x if past else x * 2, r"py:\d+ treats a first call apart"),
        (lambda x, _: x if x.sum() > 0 else -x, "branches on the elements of a tensor"),
        (lambda x, _: x + torch.rand_like(x), r"no rule for aten.rand_like.*self_attn"),
    ],
)
def test_no_branch_is_baked_in(make_model, monkeypatch, change, sentence):
    folder, _ = make_model("llama", max_position_embeddings=64)
    on_keys(monkeypatch, change)
    with pytest.raises(graft.Error, match=f"llama cannot run: .*{sentence}"):
        _checkpoint.trace(folder)


@pytest.mark.parametrize(
    ("fields", "sentence"),
    [
        ({"num_hidden_layers": 2}, "lacks 9 of its weights, as model.layers.1"),
        ({"vocab_size": 33}, r"lm_head.weight of shape \[32, 32\].* needs \[33, 32\]"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with .hqq"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}, "code of its own"),
        ({"model_type": "vit"}, "no causal language model of the type vit"),
        ({"sliding_window": 4}, "a window of 4 tokens, and its mask has none"),
    ],
)
def test_a_checkpoint_that_cannot_run_gets_a_sentence(make_model, fields, sentence):
    folder, _ = make_model("llama", max_position_embeddings=64)
    edit_config(folder, **fields)
    with pytest.raises(graft.Error, match=sentence):
        _checkpoint.trace(folder)


def test_pickled_weights_are_converted_and_run_no_code(make_model, tmp_path):
    folder, model = make_model("llama", tie_word_embeddings=True)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (name,) = set(convert_pickles(folder, tmp_path).values())
    written = tmp_path / name
    torch.testing.assert_close(safetensors.torch.load_file(written), model.state_dict())
    torch.save({"weight": print}, folder / "pytorch_model.bin")
    with pytest.raises(graft.Error, match=r"cannot read .*pytorch_model\.bin"):
        convert_pickles(folder, tmp_path)
