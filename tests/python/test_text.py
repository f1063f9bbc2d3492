"""How `graft chat` starts a raw text, and prints what follows."""

import types

import pytest
from graft._text import MOST_WAITING, Detokeniser, Printer, encode_raw
from graft._tokenizer import KeptTokenizer

PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "<0xC3>", "<0xA9>", "<mark>"]


@pytest.fixture
def tokenizer():
    own = pytest.importorskip("transformers").LlamaTokenizer(
        vocab={piece: i for i, piece in enumerate(PIECES)},
        merges=[("▁", "a")],
        extra_special_tokens=["<mark>"],
        add_bos_token=True,
        add_eos_token=True,
    )
    facts = types.SimpleNamespace(splits_special_tokens=False)
    return KeptTokenizer(facts, own.backend_tokenizer.to_str().encode())


def ids(pieces):
    return [PIECES.index(piece) for piece in pieces.split()]


def test_a_raw_text_starts_once_and_does_not_end(tokenizer):
    assert encode_raw(tokenizer, "a") == ids("<s> ▁a")
    assert encode_raw(tokenizer, "<s> a") == ids("<s> ▁a")
    assert encode_raw(tokenizer, "a</s>") == ids("<s> ▁a </s>")


def test_an_escaped_text_has_no_special_token(tokenizer):
    text = "a</s><mark> a"
    assert {*ids("</s> <mark>")} <= {*encode_raw(tokenizer, text)}
    assert not {*ids("</s> <mark>")} & {*encode_raw(tokenizer, tokenizer.escape(text))}
    assert tokenizer.escape("a é ?") == "a é ?"


def test_bytes_that_finish_no_character_do_not_pile_up(tokenizer):
    detokeniser = Detokeniser(tokenizer, ids("▁a") * 1000)
    parts = [detokeniser.put(*ids("<0xA9>")) for _ in range(MOST_WAITING + 1)]
    assert "".join(parts) == "\ufffd" * len(parts)


@pytest.mark.parametrize(
    "after, pieces, parts",
    [
        ("<s> ▁a", "▁a a", [" a", "a", "\n"]),
        ("<s>", "▁ ▁a", ["", " a", "\n"]),
        ("▁a", "<s> ▁a <mark> ▁a", ["", " a", "<mark>", " a", "\n"]),
        ("▁ <0xC3> <0xA9>", "<0xC3> <0xA9> ▁a <0xC3>", ["", "é", " a", "", "\ufffd\n"]),
        (None, "▁a <mark> ▁a", ["a", "", " a", "\n"]),
    ],
)
def test_each_token_prints_its_own_text(tokenizer, capsys, after, pieces, parts):
    printer = Printer(tokenizer, after and ids(after), ids("<unk> <s> </s>"))
    printed = []
    for token in ids(pieces):
        printer.put(token)
        printed.append(capsys.readouterr().out)
    printer.end()
    assert [*printed, capsys.readouterr().out] == parts


@pytest.mark.parametrize(
    "text",
    [
        "{% for m in messages %}\n  {% generation %}{{ m | tojson(indent=1) }}\n"
        "  {% endgeneration %}\n{% break %}{% endfor %}\n{{ eos_token }}",
        "{% set n = namespace(x=1) %}{% set n.x = n.x + 1 %}{{ dict(a=n.x) }}"
        "{{ dict.fromkeys('ab') }}{{ tools is none and add_generation_prompt }}",
        "{{ strftime_now('%Y') | length }}{{ unknown is defined }}",
    ],
)
def test_templates_render_as_in_transformers(text):
    pytest.importorskip("transformers")
    from graft._template import Template
    from transformers.utils.chat_template_utils import render_jinja_template

    messages = [{"role": "user", "content": "<é> & {{ x }}"}] * 2
    (expected,), _ = render_jinja_template(
        [messages], chat_template=text, add_generation_prompt=True, eos_token="</s>"
    )
    assert Template(text, {"eos_token": "</s>"}).render(messages) == expected


@pytest.mark.parametrize(
    "text",
    ["messages.__class__.__name__", "messages.clear()", "namespace(__html__=1)"],
)
def test_templates_stay_in_their_sandbox(text):
    sandbox = pytest.importorskip("jinja2.sandbox")
    from graft._template import Template

    with pytest.raises(sandbox.SecurityError):
        Template("{{ " + text + " }}", {}).render([])
