"""`graft explain --devices`, and the lists of devices that are refused."""

import pytest
from driver import TINY_LLAMA

EIGHT = ("explain", TINY_LLAMA, "--devices", "8xsm_90")
GENERATE = ("generate", TINY_LLAMA, "--tokens", 5, "--devices")
HIDDEN, LAYERS, HEAD, VOCABULARY = 64, 2, 32, 128


def test_eight_assumed_gpus(graft):
    report = graft.json(*EIGHT, "--capacity", 1024)
    ranks = report["ranks"]
    assert (report["target"], ranks["count"]) == ("cuda:sm_90", 8)
    kinds = [split["kind"] for split in ranks["splits"]]
    assert kinds == ["table", *["heads", "projections"] * LAYERS, "outputs"]
    assert all(split["share"] * 8 == split["extent"] for split in ranks["splits"])
    assert ranks["weight_bytes"] < ranks["whole_weight_bytes"] / 4
    # One head's keys and values.
    assert ranks["state_bytes"] == 2 * LAYERS * 1024 * HEAD * 4
    assert (ranks["all_reduces"], ranks["all_gathers"]) == (2 * LAYERS, 2)
    # On a ring, an all-gather sends 7/8 of its tensor, and an all-reduce twice that.
    values = 2 * 2 * LAYERS * HIDDEN + HIDDEN + VOCABULARY
    assert ranks["sent_bytes"] == values * 4 * 7 // 8


def test_the_text_has_the_split_the_memory_and_the_traffic(graft):
    text = " ".join(graft(*EIGHT).stdout.split())
    assert "2 x projections 12 of 96 all-reduce" in text
    assert "Each of 8 ranks holds 84.3 kB of the 409.9 kB of weights" in text
    assert "sends 2464 bytes, in 4 all-reduces and 2 all-gathers" in text


def test_keys_are_split_if_the_cache_does_not_fit_otherwise(graft):
    long = (*EIGHT, "--capacity", 2 * 10**8)
    assert graft.json(*long)["ranks"]["key_parts"] == 4
    assert "has room for 85.9 GB" in graft.error(*long, "--no-split-keys")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*EIGHT[:-1], "cpu,sm_90"), "of one kind, not a CPU and a GPU of sm_90"),
        ((*EIGHT[:-1], "sm_80,sm_90"), "of one kind, not a GPU of sm_80"),
        ((*EIGHT[:-1], "2xsm_90", "--capacity", 5 * 10**8), "256.0 GB of cache"),
        ((*EIGHT[:-1], "cpu,,cpu"), "is not a list of 1 to 256 devices"),
        ((*GENERATE, ""), "is not a list of 1 to 256 devices"),
        ((*GENERATE, "0xcpu"), "is not a list of 1 to 256 devices"),
        ((*GENERATE, "257xcpu"), "is not a list of 1 to 256 devices"),
        ((*GENERATE, "2xsm_90"), '"sm_90" is not auto, cpu, cuda or cuda:N'),
    ],
)
def test_what_cannot_work_is_refused(graft, arguments, cause):
    assert cause in graft.error(*arguments)
