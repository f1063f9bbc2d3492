"""GGUF files. scripts/make_gguf_samples.py wrote the samples."""

import struct
from pathlib import Path

import graft
import numpy as np
import pytest
from graft import _chat, _hub
from graft._tokenizer import tokenizer_of

pytest.importorskip("transformers")
gguf = pytest.importorskip("gguf")

SAMPLES = Path(__file__).parent / "gguf_samples"
WANTED = np.load(SAMPLES / "logits.npz")
TOKENS = WANTED["tokens"].tolist()
KINDS = gguf.GGMLQuantizationType


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFT_CACHE_DIR", str(tmp_path / "cache"))


def last_logits(model, device="cpu", **options):
    decoder = graft.Decoder(model, capacity=32, device=device, **options)
    logits = []
    for part in (TOKENS[:-3], *([x] for x in TOKENS[-3:])):
        decoder.feed(part)
        logits.append(np.array(decoder.logits())[0])
    return np.stack(logits)


@pytest.mark.parametrize("name", sorted(set(WANTED) - {"tokens"}))
def test_a_converted_model_gives_the_logits_of_its_original(name, device):
    model = graft.Model(SAMPLES / f"{name}.gguf")
    np.testing.assert_allclose(last_logits(model, device), WANTED[name], atol=1e-4)
    if device == "cpu":
        split = last_logits(model, "auto", devices="2xcpu")
        np.testing.assert_allclose(split, WANTED[name], atol=1e-4)


def test_a_softcap_stays_where_transformers_would_choose_sdpa(monkeypatch):
    from transformers.models.gemma2 import Gemma2PreTrainedModel

    monkeypatch.setattr(Gemma2PreTrainedModel, "_supports_sdpa", True)
    logits = last_logits(SAMPLES / "gemma2.gguf")
    np.testing.assert_allclose(logits, WANTED["gemma2"], atol=1e-4)


def test_every_architecture_has_a_sample():
    from graft._gguf.config import ARCHITECTURES

    described = map(_hub.describe, SAMPLES.glob("*.gguf"))
    assert {x["settings"]["architecture"] for x in described} == set(ARCHITECTURES)


def write(path, kinds=None, *, rounded=False, settings=None, extra=None, **options):
    """A Mixtral of one layer, whose matrices take the `kinds` in turn.

    With `rounded` they are the floats that those stand for. Token i is chr(65 + i).
    """
    writer = gguf.GGUFWriter(
        path, (settings or {}).get("architecture", "llama"), **options
    )
    numbers = {
        "block_count": 1,
        "context_length": 64,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "expert_count": 3,
        "expert_used_count": 2,
    }
    for key, number in (numbers | (settings or {})).items():
        if isinstance(number, int):
            writer.add_uint32(f"llama.{key}", number)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre((settings or {}).get("split", "gpt-2"))
    writer.add_token_list([*(chr(65 + i) for i in range(39)), "AB"])
    writer.add_token_types([1] * 40)
    writer.add_bos_token_id(30)
    if "starts" in (settings or {}):
        writer.add_add_bos_token(settings["starts"] == "yes")
    writer.add_token_merges(["A B"])
    shapes = {
        "token_embd": (40, 64),
        "blk.0.attn_q": (64, 64),
        "blk.0.attn_k": (32, 64),
        "blk.0.attn_v": (32, 64),
        "blk.0.attn_output": (64, 64),
        "blk.0.ffn_down_exps": (3, 64, 96),
        "blk.0.ffn_gate_exps": (3, 96, 64),
        "blk.0.ffn_up_exps": (3, 96, 64),
        "blk.0.ffn_gate_inp": (3, 64),
        "blk.0.attn_norm": (64,),
        "blk.0.ffn_norm": (64,),
        "output_norm": (64,),
    } | (extra or {})
    random = np.random.default_rng(0)
    for i, (name, shape) in enumerate(shapes.items()):
        if shape is None:
            continue
        x = (random.normal(size=shape) / 8 + (len(shape) == 1)).astype(np.float32)
        kind = KINDS.F32
        if kinds and x.size > 1000:
            kind = KINDS[kinds[min(i, 6) % len(kinds)]]
            x = gguf.quantize(x, kind)
            if rounded:
                x, kind = gguf.dequantize(x, kind), KINDS.F32
        writer.add_tensor(f"{name}.weight", x, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def kernels(model):
    fusions = graft.explain(model, "cpu")["fusions"]
    return [x["kernel"] for x in fusions if x["phase"] == "decode"]


@pytest.mark.parametrize(
    "kinds", [["Q4_0"], ["Q8_0", "MXFP4", "Q5_1", "Q4_1"]], ids=str
)
def test_quantised_tensors_stay_packed(tmp_path, kinds, device):
    packed = graft.Model(write(tmp_path / "a.gguf", kinds))
    wanted = last_logits(write(tmp_path / "b.gguf", kinds, rounded=True))
    exact = last_logits(packed, device, arm="decomposed")
    np.testing.assert_allclose(exact, wanted, atol=1e-4)
    # As in llama.cpp, the CPU rounds the other side to 8 bits.
    assert (last_logits(packed, device) - wanted).std() < 0.03 * wanted.std()
    assert kernels(packed).count("cpu_packed_product") == 5
    assert kernels(packed).count("cpu_expert_product") == 2
    packed.save(tmp_path / "saved.gir")
    saved = sum(x.stat().st_size for x in tmp_path.glob("saved*.safetensors"))
    assert 0 < saved < 1.1 * (tmp_path / "a.gguf").stat().st_size


def test_a_file_in_parts(tmp_path):
    write(tmp_path / "a.gguf", ["Q4_0"], split_max_tensors=5)
    first, second, _ = sorted(tmp_path.glob("a-*.gguf"))
    wanted = last_logits(write(tmp_path / "b.gguf", ["Q4_0"]))
    assert (last_logits(first) == wanted).all()
    second.unlink()
    with pytest.raises(graft.Error, match=second.name):
        graft.Model(first)


def test_chat_takes_the_files_own_tokenizer(tmp_path, capfd):
    pytest.importorskip("transformers", minversion="5.18")
    path = write(tmp_path / "a model, é.GGUF", ["Q8_0"])
    flags = ["--max-new", "5", "--device", "cpu"]
    assert _chat.main([str(path), "CABD", *flags]) == 0
    tokens = graft.generate(path, [2, 39, 3], 5, device="cpu")
    text = "".join("AB" if x == 39 else chr(65 + x) for x in tokens)
    assert capfd.readouterr().out.strip() == text
    write(path, settings={"split": "new-way"})
    assert _chat.main([str(path), "CABD", *flags]) == 2
    assert "splits text as new-way" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        ({"split": "qwen2"}, []),
        ({"split": "qwen2", "starts": "yes"}, [30]),
        ({"split": "llama-bpe"}, [30]),
        ({"split": "llama-bpe", "starts": "no"}, []),
    ],
    ids=str,
)
def test_a_text_starts_as_in_llama_cpp(tmp_path, settings, first):
    pytest.importorskip("transformers", minversion="5.18")
    source = _hub.Source(write(tmp_path / "a.gguf", settings=settings))
    for _ in ("made", "kept"):
        assert tokenizer_of(source)[1].encode_text("CAB")[0] == [*first, 2, 39]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": {"architecture": "rwkv7"}}, "its architecture is rwkv7"),
        ({"settings": {"attention.novelty": 1}}, "setting llama.attention.novelty"),
        ({"extra": {"blk.0.novelty": (4,)}}, "tensor blk.0.novelty.weight"),
        ({"extra": {"blk.0.attn_v": None}}, "lacks the tensor blk.0.attn_v.weight"),
        ({"extra": {"blk.0.attn_v": (16, 64)}}, r"\[16, 64\], and its settings need"),
        ({"endianess": gguf.GGUFEndian.BIG}, "not little-endian"),
    ],
)
def test_what_is_not_known_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(graft.Error, match=message):
        graft.Model(write(tmp_path / "a.gguf", **changes))


def test_other_formats_and_damaged_files_are_refused(tmp_path):
    path = write(tmp_path / "a.gguf", ["Q4_0"])
    whole = path.read_bytes()
    with pytest.raises(graft.Error, match="quantised already"):
        graft.Model(path, quantise="int8")
    entry = b"token_embd.weight" + struct.pack("<IQQ", 2, 64, 40)
    other = whole.replace(entry + bytes([KINDS.Q4_0]), entry + bytes([KINDS.IQ2_XXS]))
    for damaged, message in [
        (other, "token_embd.weight.*iq2_xxs"),
        (whole[:-40], "cut short"),
        (whole[:300], "cut short"),
        (b"<html>" + whole, "not a GGUF file"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(graft.Error, match=message):
            graft.Model(path)


def test_a_tag_names_one_quantisation():
    files = [
        "m-Q4_K_M.gguf",
        "m-IQ4_K_M.gguf",
        "mmproj-Q8_0.gguf",
        "big/m-q8_0-00001-of-00002.gguf",
        "big/m-q8_0-00002-of-00002.gguf",
    ]
    assert _hub.with_tag(files, "q4_k_m") == files[:1]
    assert _hub.with_tag(files, "Q8_0") == files[3:4]
    assert _hub.with_tag(files, "Q4_K") == []


@pytest.mark.parametrize("name", ["some/repo:Q4_0", "some/repo/m-Q4_0.gguf"])
def test_a_name_on_the_hub_opens_the_downloaded_file(tmp_path, monkeypatch, name):
    repository = tmp_path / "hub" / "models--some--repo"
    (repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    path = write(repository / "snapshots" / "abc" / "m-Q4_0.gguf", ["Q4_0"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert (last_logits(graft.Model(name)) == last_logits(path)).all()
