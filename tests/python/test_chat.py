"""`graft chat`. With GRAFT_CHAT_MODEL set, also on that pretrained model."""

import importlib.util
import os
import subprocess

import pytest


def chat(*arguments, code=0, **options):
    result = subprocess.run(
        ["graft", "chat", *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        **options,
    )
    assert result.returncode == code, result.stderr
    return result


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


def test_a_folder_is_exported_once_and_again_when_it_changes(folder):
    expected = by_transformers(folder, "wé3 wé7", 9)
    assert len(expected.split()) > 2
    first = chat(folder, "wé3 wé7", "--max-new", 9)
    assert first.stdout == expected + "\n" and "Exporting" in first.stderr
    second = chat(folder, "-", "--max-new", 9, input="\ufeffwé3 wé7\r\n")
    assert second.stdout == first.stdout and "Exporting" not in second.stderr
    stop = int(expected.split()[0].removeprefix("wé")) + 3
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [0, {stop}]}}')
    third = chat(folder, "wé3 wé7")
    assert third.stdout == "\n" and "Exporting" in third.stderr


def test_a_missing_model_or_extra_is_named():
    installed = importlib.util.find_spec("transformers") is not None
    cause = "not a folder with a config.json" if installed else "with [chat]"
    assert cause in chat("./nowhere", "Hello", code=2).stderr


def test_a_pretrained_model_answers_as_in_transformers():
    name = os.environ.get("GRAFT_CHAT_MODEL")
    if not name:
        pytest.skip("needs GRAFT_CHAT_MODEL, as HuggingFaceTB/SmolLM2-135M-Instruct")
    text = "What is the capital of France?"
    printed = chat(name, text, "--dtype", "f32", "--max-new", 40).stdout
    assert printed == by_transformers(name, text, 40) + "\n"
