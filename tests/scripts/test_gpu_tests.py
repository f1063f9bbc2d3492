"""The script that runs the GPU tests, as far as that needs no GPU."""

import json
import os
from pathlib import Path

import gpu_tests
import pytest
from gpu_tests import Shard

PROGRAMS = Path(os.environ.get("GRAFT_BUILD", gpu_tests.ROOT / "build")) / "bin"
REPORT = 'echo "<testsuites><testcase/></testsuites>" > "$0"'


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        (REPORT, "passed"),
        (f"{REPORT}; exit 1", "failed"),
        (f"{REPORT}; kill -SEGV $$", "failed"),
        ("exit 0", "failed"),
        ('echo "<testsuites/>" > "$0"', "failed"),
        (f"{REPORT}; sleep 60", "cut off"),
    ],
)
def test_only_a_shard_that_ran_tests_to_the_end_passes(script, verdict):
    shard = Shard("tests", "one", ["sh", "-c", script, ""])
    seconds = 2 if verdict == "cut off" else 60
    (outcome,) = gpu_tests.run_shards([shard], 1, seconds)
    assert outcome.verdict == verdict
    assert outcome.tests.total() == (verdict == "passed")


def test_a_shard_that_never_starts_is_cut_off():
    (outcome,) = gpu_tests.run_shards([Shard("tests", "one", ["true", ""])], 1, 0)
    assert outcome.verdict == "cut off"


def test_a_change_to_a_kernel_makes_the_record_and_the_programs_stale(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(gpu_tests, "ROOT", tmp_path)
    kernel, record = tmp_path / "backends/cuda/flash/a.cuh", tmp_path / "record"
    kernel.parent.mkdir(parents=True)
    kernel.write_text("before")
    (program := tmp_path / "program").write_text("code, before, code")
    facts = {"passed": True, "date": "2026-01-01", "gpu": "H100"}
    record.write_text(json.dumps(facts | {"sources": gpu_tests.hash_sources()}))
    assert "STALE" not in gpu_tests.describe_record(record)
    gpu_tests.check_is_current(program)
    kernel.write_text("after")
    assert "STALE" in gpu_tests.describe_record(record)
    with pytest.raises(SystemExit, match="a.cuh"):
        gpu_tests.check_is_current(program)


def test_every_test_on_a_gpu_is_in_a_shard():
    programs = {x: gpu_tests.list_tests(x) for x in PROGRAMS.glob("*_test")}
    on_gpu = {
        program.name
        for program, tests in programs.items()
        if any(test.endswith("/cuda") for test in tests)
    }
    assert on_gpu == set(gpu_tests.PROGRAMS)
    assert gpu_tests.sanitizer_shards(programs)
