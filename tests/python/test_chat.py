"""`graft chat`. With GRAFT_CHAT_MODEL set, also on that pretrained model."""

import importlib.util
import io
import json
import os
import subprocess

import pytest
from graft import _chat

PROMPT = [5, 17, 9, 3, 22, 8]


@pytest.fixture
def chat(capfd, monkeypatch):
    """In this process, since importing PyTorch takes longer than a tiny model does."""

    def run(*arguments, code=0, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capfd.readouterr()
        status = _chat.main(list(map(str, arguments)))
        printed = capfd.readouterr()
        assert status == code, printed.err
        return printed

    return run


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


def greedy_words(model, prompt, count):
    import torch

    ids = torch.tensor([prompt])
    tokens = model.generate(ids, max_new_tokens=count, do_sample=False)
    return words(tokens[0, len(prompt) :].tolist())


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def by_transformers(name, text, count):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}],
            add_generation_prompt=True,
            return_tensors="pt",
        )
    else:
        prompt = tokenizer(text, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=count, do_sample=False)[0]
    return tokenizer.decode(
        tokens[prompt.input_ids.shape[1] :], skip_special_tokens=True
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A small model with random weights, a word for each token, and a template."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    monkeypatch.setenv("GRAFT_CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "my modèle"
    words = ["<end>", "<user>", "<model>", *(f"wé{i}" for i in range(29))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "wé0")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<end>",
        chat_template="<user> {{ messages[0].content }} <model>",
    ).save_pretrained(path)
    sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2)
    config = transformers.LlamaConfig(
        vocab_size=32,
        num_hidden_layers=1,
        eos_token_id=0,
        initializer_range=0.3,
        **sizes,
    )
    transformers.set_seed(1)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


def test_a_folder_is_exported_once_and_again_when_it_changes(folder, chat, tmp_path):
    expected = by_transformers(folder, "wé3 wé7", 9)
    assert len(expected.split()) > 2
    first = chat(folder, "wé3 wé7", "--max-new", 9)
    assert first.out == expected + "\n" and "Exporting" in first.err
    second = chat(folder, "-", "--max-new", 9, stdin="\ufeffwé3 wé7\r\n")
    assert second.out == first.out and "Exporting" not in second.err
    stop = int(expected.split()[0].removeprefix("wé")) + 3
    # The vocabulary ends before the other one.
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [99, {stop}]}}')
    third = chat(folder, "wé3 wé7")
    assert third.out == "\n" and "Exporting" in third.err
    (kept,) = tmp_path.glob("cache/exports/*/*/model.onnx")
    assert kept.parents[1].stat().st_mode & 0o077 == 0


def test_the_command_names_a_missing_model_or_extra():
    installed = importlib.util.find_spec("transformers") is not None
    cause = "not a folder with a config.json" if installed else "with [chat]"
    command = ["graft", "chat", "./nowhere", "Hello"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and cause in result.stderr


def test_experts_answer_as_in_transformers_beyond_the_length_before_yarn(
    make_model, chat
):
    yarn = dict(rope_type="yarn", rope_theta=1e4, factor=3.0)
    folder, model = make_model(
        "mixtral", num_local_experts=4, max_position_embeddings=4, rope_parameters=yarn
    )
    printed = chat(folder, words(PROMPT))
    assert printed.out == f" {greedy_words(model, PROMPT, 6)}\n"
    assert "cut off by the model's length" in printed.err


def test_dynamic_rope_answers_as_in_transformers(make_model, chat):
    dynamic = dict(rope_type="dynamic", rope_theta=100.0, factor=4.0)
    folder, model = make_model(
        "llama", max_position_embeddings=8, rope_parameters=dynamic
    )
    # The second is longer than the parts in which other models take a prompt.
    for prompt in (PROMPT, 90 * PROMPT):
        printed = chat(folder, words(prompt), "--max-new", 12)
        assert printed.out == f" {greedy_words(model, prompt, 12)}\n"


def test_f16_keeps_a_residual_that_is_too_large_for_it(make_model, chat):
    def enlarge(model):
        layer = model.model.layers[0]
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm):
            norm.weight.data.fill_(4e4)

    folder, model = make_model("gemma3_text", tie_word_embeddings=False, adjust=enlarge)
    printed = chat(folder, words(PROMPT), "--dtype", "f16", "--max-new", 4)
    assert printed.out == f" {greedy_words(model, PROMPT, 4)}\n"


@pytest.mark.parametrize(
    "rope, longest",
    [
        (dict(rope_type="default"), 64),
        (dict(rope_type="linear", factor=2.0), 128),
        (dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32), 128),
        (dict(rope_type="yarn", factor=2.0, original_max_position_embeddings=16), 64),
        (dict(rope_type="dynamic", factor=2.0), None),
    ],
)
def test_the_length_follows_rope_scaling(rope, longest):
    transformers = pytest.importorskip("transformers")
    from graft._pretrained import longest_sequence

    rope = rope | {"rope_theta": 1e4}
    plain = dict(rope_type="default", rope_theta=1e4)
    by_layer = {"full_attention": dict(rope), "sliding_attention": plain}
    for kind, parameters in (("llama", rope), ("gemma3_text", by_layer)):
        config = transformers.AutoConfig.for_model(
            kind, max_position_embeddings=64, rope_parameters=parameters
        )
        assert longest_sequence(config) == longest


@pytest.mark.parametrize("auto", ["Config", "Tokenizer", "ModelForCausalLM"])
def test_a_models_own_code_is_never_run(make_model, chat, tmp_path, auto):
    folder, _ = make_model("llama")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    if auto == "Tokenizer":
        edit_json(folder / "config.json", model_type="vit")
        own = {"AutoTokenizer": ["own.Own", None]}
        edit_json(folder / "tokenizer_config.json", auto_map=own, tokenizer_class="Own")
    else:
        kind = "unheard_of" if auto == "Config" else "distilbert"
        own = {f"Auto{auto}": "own.Own"}
        edit_json(folder / "config.json", auto_map=own, model_type=kind)
    printed = chat(folder, "w5", code=2, stdin="y\n")
    assert "which Graft never runs" in printed.err and not printed.out
    assert not (tmp_path / "ran").exists()


def test_what_cannot_run_gets_one_line(make_model, chat):
    def refusal(*arguments):
        printed = chat(*arguments, code=2)
        (line,) = (x for x in printed.err.splitlines() if "Exporting" not in x)
        return line

    layers = dict(num_hidden_layers=2, layer_types=["conv", "full_attention"])
    assert "only a KV cache" in refusal(make_model("lfm2", **layers)[0], "w5")
    assert "only a KV cache" in refusal(make_model("mamba")[0], "w5")
    template = "{{ raise_exception('no system') if messages[1] else 'w1' }}"
    folder, _ = make_model("llama", template=template)
    assert "template says: no system" in refusal(folder, "w5", "--system", "w6")
    assert "not UTF-8" in refusal(folder, "w5 \udcff")
    edit_json(folder / "config.json", num_hidden_layers=2)
    assert "lacks 9 of its weights" in refusal(folder, "w5")
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert "header" in refusal(folder, "w5")
    (folder / "tokenizer.json").write_text("{}")
    assert refusal(folder, "w5").startswith("graft: ")


def test_a_pretrained_model_answers_as_in_transformers(chat):
    name = os.environ.get("GRAFT_CHAT_MODEL")
    if not name:
        pytest.skip("needs GRAFT_CHAT_MODEL, as HuggingFaceTB/SmolLM2-135M-Instruct")
    text = "What is the capital of France?"
    printed = chat(name, text, "--dtype", "f32", "--max-new", 40).out
    assert printed == by_transformers(name, text, 40) + "\n"
