"""`graft chat`. With GRAFT_CHAT_MODEL set, also on that pretrained model."""

import io
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from graft import _chat
from graft._hub import Source
from graft._text import Printer
from graft._tokenizer import KeptTokenizer, tokenizer_of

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
    # Without a mask, it would take w0 for padding.
    settings = dict(attention_mask=torch.ones_like(ids), do_sample=False)
    tokens = model.generate(ids, max_new_tokens=count, **settings)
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


def test_a_folder_is_traced_once_and_its_settings_are_never_stale(folder, chat):
    expected = by_transformers(folder, "wé3 wé7", 9)
    assert len(expected.split()) > 2
    first = chat(folder, "wé3 wé7", "--max-new", 9)
    assert first.out == expected + "\n" and "Tracing" in first.err
    second = chat(folder, "--max-new", 9, "-", stdin="\ufeffwé3 wé7\r\n")
    assert second.out == first.out and len(second.err.splitlines()) == 1
    stop = int(expected.split()[0].removeprefix("wé")) + 3
    # The vocabulary ends before the other one.
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [99, {stop}]}}')
    third = chat(folder, "wé3 wé7")
    assert third.out == "\n" and "Tracing" not in third.err


def test_a_warm_start_imports_little_and_needs_no_hub(folder, chat, tmp_path):
    expected = chat(folder, "wé3", "--max-new", 5).out
    repository = tmp_path / "hub" / "models--some--name"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("a" * 40)
    shutil.copytree(
        folder, repository / "snapshots" / ("a" * 40), copy_function=os.symlink
    )
    script = """if True:
        import sys, graft.__main__
        status = graft.__main__.main()
        slow = {"torch", "transformers", "numpy", "huggingface_hub.file_download"}
        sys.exit(status or " ".join(slow & set(sys.modules)) or 0)"""
    result = subprocess.run(
        [sys.executable, "-c", script, "chat", "some/name", "wé3", "--max-new=5"],
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, expected), result.stderr


def test_sampling_follows_the_generation_config_unless_flags_say(make_model, chat):
    folder, model = make_model("llama")

    def answer(*flags):
        return chat(folder, words(PROMPT), *flags).out

    settings = folder / "generation_config.json"
    edit_json(settings, max_new_tokens=12, repetition_penalty=3.0)
    model.generation_config.repetition_penalty = 3.0
    penalised = answer()
    assert penalised == f" {greedy_words(model, PROMPT, 12)}\n"
    assert answer("--repetition-penalty", 1) != penalised
    sampled = answer("--temperature", 5, "--top-k", 9)
    edit_json(settings, do_sample=True, temperature=5.0, top_k=9)
    assert answer() == sampled != penalised
    assert answer("--temperature", 0) == answer("--min-p", 1) == penalised


# It leaves "w17" out of earlier answers, as a template does with a model's thoughts.
TURNS = """{% for m in messages %} w{{ ['system', 'user', 'assistant'].index(m.role) }}
{{ m.content.split() | reject('eq', 'w17') | join(' ') }} {% endfor %} w2"""


def conversation_by_transformers(folder, model, messages, count):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    return greedy_words(model, prompt["input_ids"], count)


def test_a_conversation_keeps_its_cache_and_forgets_when_full(make_model, chat):
    folder, model = make_model("llama", template=TURNS, max_position_embeddings=40)
    lines = ["w5 w6", "w9", "w11 w12 w13", "w14", "w15"]
    flags = ("--max-new", 8, "--system", "w4")
    printed = chat(folder, *flags, stdin="\ufeff" + "\r\n\r\n".join(lines))
    messages = [{"role": "system", "content": "w4"}]
    notes = [x for x in printed.err.splitlines() if " tokens" in x]
    for line, answer in zip(lines, printed.out.splitlines(), strict=True):
        if full := re.search(r"is full: forgetting the oldest (\d)", notes[0]):
            del messages[1 : 1 + 2 * int(full[1])], notes[0]
        del notes[0]
        messages.append({"role": "user", "content": line})
        assert answer == conversation_by_transformers(folder, model, messages, 8)
        messages.append({"role": "assistant", "content": answer})
    assert "w17" in printed.out.splitlines()[0].split()[:-1]
    assert "is full" in printed.err
    assert int(re.search(r"(\d+) of the prompt's", printed.err)[1]) >= 6
    assert "holds 40" in chat(folder, stdin="w5 " * 40, code=2).err


def test_ctrl_c_stops_an_answer_and_the_conversation_goes_on(
    make_model, chat, monkeypatch
):
    folder, model = make_model("llama", template=TURNS)
    put, count = Printer.put, itertools.count(1)

    def interrupting(printer, token):
        put(printer, token)
        if next(count) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Printer, "put", interrupting)
    monkeypatch.setattr(_chat, "CONVERSATION_TOKENS", 1)
    # The second message outgrows the first decoder.
    long = words(50 * PROMPT)
    printed = chat(folder, "--max-new", 6, stdin=f"w5\n{long}\n")
    first, second = printed.out.splitlines()
    said = [("user", "w5"), ("assistant", first), ("user", long)]
    messages = [{"role": role, "content": text} for role, text in said]
    assert first == conversation_by_transformers(folder, model, messages[:1], 3)
    assert second == conversation_by_transformers(folder, model, messages, 6)


def test_a_tokenizer_without_its_json_is_kept_and_a_python_one_runs(make_model, chat):
    import transformers

    folder, _ = make_model("llama")
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2, "Ġ": 3}')
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    for kind, is_kept in (("GPT2Tokenizer", True), ("ByT5Tokenizer", False)):
        fields = {"tokenizer_class": kind, "add_prefix_space": True}
        (folder / "tokenizer_config.json").write_text(json.dumps(fields))
        own = transformers.AutoTokenizer.from_pretrained(folder)
        assert type(own).__name__ == kind
        for _ in range(2):
            tokenizer = tokenizer_of(Source(folder))[1]
            assert tokenizer.encode_text("ab a")[0] == own("ab a").input_ids
        assert isinstance(tokenizer, KeptTokenizer) == is_kept


def test_the_command_names_a_missing_model():
    cause = "not a folder with a config.json"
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
        lines = printed.err.splitlines()
        (line,) = (x for x in lines if not x.startswith(("Tracing", "Reading")))
        return line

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
