"""How `graft chat` starts a raw text, and prints what follows."""

import pytest
from graft._text import Printer, encode_raw

PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "<0xC3>", "<0xA9>", "<mark>"]


@pytest.fixture
def tokenizer():
    return pytest.importorskip("transformers").LlamaTokenizer(
        vocab={piece: i for i, piece in enumerate(PIECES)},
        merges=[("▁", "a")],
        extra_special_tokens=["<mark>"],
        add_bos_token=True,
        add_eos_token=True,
    )


def ids(pieces):
    return [PIECES.index(piece) for piece in pieces.split()]


def test_a_raw_text_starts_once_and_does_not_end(tokenizer):
    assert encode_raw(tokenizer, "a") == ids("<s> ▁a")
    assert encode_raw(tokenizer, "<s> a") == ids("<s> ▁a")
    assert encode_raw(tokenizer, "a</s>") == ids("<s> ▁a </s>")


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
    printer = Printer(tokenizer, after and ids(after))
    printed = []
    for token in ids(pieces):
        printer.put(token)
        printed.append(capsys.readouterr().out)
    printer.end()
    assert [*printed, capsys.readouterr().out] == parts
