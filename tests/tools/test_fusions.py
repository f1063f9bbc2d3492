"""What the command says of the fusions other than attention."""

from driver import TINY_LLAMA

PROMPT = ("--tokens", "5,17,42", "--max-new", 4, "--device", "cpu")


def chosen(report, phase):
    return [x["kind"] for x in report["fusions"] if x["phase"] == phase and x["arm"]]


def test_explain_lists_them_apart_from_attention(graft):
    explain = ("explain", TINY_LLAMA, "--target", "cuda:sm_90")
    report = graft.json(*explain)
    assert [site["kind"] for site in report["sites"]] == ["softmax"] * 2
    layer = ["projection", "append"] + ["projection"] * 3
    assert chosen(report, "decode") == ["chain", *layer, *layer, "projection"]
    assert {x["code"] for x in report["fusions"] if not x["fused"]} == {"rows"}

    assert "append" not in chosen(
        graft.json(*explain, "--no-fusion", "append"), "decode"
    )
    one = graft.json(*explain, "--arm", "projection:node_linear_14=decomposed")
    assert chosen(one, "decode") == ["chain", *layer, *layer]
    assert chosen(graft.json(*explain, "--arm", "decomposed"), "decode") == []
    assert "no site is" in graft.error(*explain, "--arm", "chain:nothing=fused")


def test_verify_checks_those_that_explain_lists(graft):
    listed = graft.json("explain", TINY_LLAMA, "--target", "cpu", "--arm", "fused")
    checked = graft.json("verify", TINY_LLAMA, "--device", "cpu")
    assert checked["passed"]
    assert [(x["phase"], x["node"]) for x in checked["fusions"]] == [
        (x["phase"], x["node"]) for x in listed["fusions"] if x["fused"]
    ]
    for fusion in checked["fusions"]:
        assert fusion["arms"][1]["max_error"] <= fusion["tolerance"]


def test_fused_ops_give_the_same_tokens(graft):
    plain = graft("generate", TINY_LLAMA, *PROMPT, "--arm", "decomposed")
    fused = graft(
        "generate", TINY_LLAMA, *PROMPT, "--arm", "fused", "--dump-after", "inline-arms"
    )
    assert fused.stdout == plain.stdout
    assert "// After inline-arms, in the phase decode" in fused.stderr
    assert fused.stderr.count("{kind=append}") == 2


def test_a_dump_is_a_graph(graft):
    (graft.folder / "a.gir").write_text(
        "graph(%x: f32[4]) { %a = exp(%x) %b = neg(%a) return %b }"
    )
    dump = ("--target", "cuda:sm_90", "--dump-after")
    text = graft("explain", "a.gir", *dump, "fuse-kernels").stderr
    assert "arm 0" in text and "= fused(" in text
    (graft.folder / "b.gir").write_text(text)
    assert len(graft.json("explain", "b.gir", *dump[:2])["fusions"]) == 1
    assert "resolve-branches" in graft.error("explain", "a.gir", *dump, "nothing")
