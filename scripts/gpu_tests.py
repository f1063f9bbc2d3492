#!/usr/bin/env python3
"""Runs the tests that need a GPU, then some again under compute-sanitizer, and records
the result against a hash of the CUDA sources.

It needs the test programs, these sources and a GPU, but no build folder.
"""

import argparse
import datetime
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
RECORD = ROOT / "tests/gpu_record.json"
CUDA_FOLDERS = ("backends/calls", "backends/cuda", "fusions")
# The slowest come first, so that the cores finish together.
PROGRAMS = (
    "backends_test",
    "calls_test",
    "runtime_test",
    "engine_test",
    "library_test",
    "threads_test",
)
PYTORCH_TESTS = ("tests/package/test_against_pytorch.py", "tests/python")
# A test of each family of kernels that stays quick when it is instrumented.
SANITIZED = {
    "memcheck": (
        "AttentionTest.RandomOptions*/cuda",
        "AttentionTest.RandomPrompts*/cuda",
        "AttentionTest.WideLatent*/cuda",
        "BackwardTest.EachTypeAndHeadDim/cuda",
        "CacheReadsTest.AScattered*/cuda",
        "DecoderTest.GeneratesWhatTransformersDoes/cuda",
        "FiniteFillTest.TilesWithout*/cuda",
        "FusionTest.EachFusion*/cuda",
        "FusionTest.LargeChains*/cuda",
        "FusionTest.TokensOf*/cuda",
        "LinearAttentionTest.RandomOptions*/cuda",
        "LinearAttentionTest.RandomRecurrences*/cuda",
        "OpsTest.StructuralOps*/cuda",
        "ProductTest.Deep*/cuda",
        "ProductTest.P*/cuda",
        "SampleTest.PicksWhat*/cuda",
        "StateTest.WindowsSlideWithinOneRecording/cuda",
        "TopKSoftmaxTest.*/cuda",
        "VarlenDecodeTest.*/cuda",
        "VarlenTest.RandomDirectCalls*/cuda",
        "WeightedSumTest.MatchesTheReference/cuda",
    ),
    "racecheck": (
        "AttentionTest.SinkCountsOnce*/cuda",
        "BackwardTest.EachTensorHasItsOwnStrides/cuda",
        "FusionTest.EachFusion*/cuda",
        "LinearAttentionTest.NormaliserSurvives*/cuda",
        "ProductTest.ABadExpert*/cuda",
        "ProductTest.PackedProjections*/cuda",
        "SampleTest.TiesAndSpecialValues/cuda",
        "VarlenTest.WindowAndKeptPrefix/cuda",
        "WeightedSumTest.MatchesTheReference/cuda",
    ),
}
# The tools are for Graft's own kernels: racecheck reports hazards inside cuDNN's. It
# can also fail with several host threads.
SETTINGS = {
    "memcheck": {"GRAFT_CUDNN": "0"},
    "racecheck": {"GRAFT_CUDNN": "0", "GRAFT_THREADS": "1"},
}


@dataclass
class Shard:
    stage: str
    name: str
    command: list[str]  # Its last word is completed by the path of a JUnit report.
    settings: dict[str, str] = field(default_factory=dict)


@dataclass
class Outcome:
    shard: Shard
    verdict: str  # passed, failed or cut off
    seconds: float = 0
    tests: Counter[str] = field(default_factory=Counter)  # If it passed.


def cuda_sources() -> list[Path]:
    paths = (path for folder in CUDA_FOLDERS for path in (ROOT / folder).rglob("*"))
    return sorted(path for path in paths if path.suffix in (".cc", ".cuh", ".h"))


def hash_sources() -> str:
    digest = hashlib.sha256()
    for path in cuda_sources():
        digest.update(f"{path.relative_to(ROOT)} {path.stat().st_size} ".encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()


def describe_record(path: Path) -> str:
    if not path.exists():
        return "The GPU tests have no record; scripts/gpu_tests.py makes one."
    record = json.loads(path.read_bytes())
    result = "passed" if record["passed"] else "FAILED"
    text = f"The GPU tests {result} on {record['date']} ({record['gpu']})"
    if record["sources"] == hash_sources():
        return f"{text}, with these CUDA sources."
    return f"{text}, but that is STALE: the CUDA sources have changed since."


def check_is_current(program: Path) -> None:
    """A program embeds the kernels' text, which tells what it was built from."""
    image = program.read_bytes()
    for path in cuda_sources():
        if path.suffix == ".cuh" and path.read_bytes() not in image:
            sys.exit(f"{program} was not built from this {path.relative_to(ROOT)}")


def list_tests(program: Path) -> list[str]:
    tests, suite = [], ""
    listing = subprocess.check_output([program, "--gtest_list_tests"], text=True)
    for line in listing.splitlines():
        if line.startswith(" "):
            tests.append(suite + line.split()[0])
        elif line:
            suite = line.split()[0]
    return tests


def gtest(program: Path, tests: list[str]) -> list[str]:
    return [str(program), "--gtest_filter=" + ":".join(tests), "--gtest_output=xml:"]


def plain_shards(program: Path, tests: list[str]) -> list[Shard]:
    """A shard for each test on a GPU, and one for each suite that names no device."""
    parts = defaultdict(list)
    for test in tests:
        if not test.endswith(("/cpu", "xcpu")):
            parts[test if "/" in test else test.split(".")[0]].append(test)
    return [Shard("tests", name, gtest(program, part)) for name, part in parts.items()]


def sanitizer_shards(programs: dict[Path, list[str]]) -> list[Shard]:
    shards = []
    for tool, patterns in SANITIZED.items():
        # Some tests make the driver refuse a call on purpose.
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        sanitizer += ["--report-api-errors=no"] * (tool == "memcheck")
        for pattern in patterns:
            found = [
                Shard(tool, test, sanitizer + gtest(program, [test]), SETTINGS[tool])
                for program, tests in programs.items()
                for test in tests
                if fnmatchcase(test, pattern)
            ]
            if not found:
                sys.exit(f"no test matches {pattern}")
            shards += found
    return shards


def pytorch_shards() -> list[Shard]:
    paths = [ROOT / name for name in PYTORCH_TESTS]
    files = [x for path in paths for x in sorted(path.glob("test_*.py")) or [path]]
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--show-capture=no",
        "-k",
        "not cpu",
    ]
    settings = {"OMP_NUM_THREADS": "2"}
    return [
        Shard("pytorch", file.name, [*pytest, str(file), "--junit-xml="], settings)
        for file in files
    ]


def count_tests(report: Path) -> Counter[str]:
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    return Counter("run" if x.find("skipped") is None else "skipped" for x in cases)


def run_shard(shard: Shard, report: Path, deadline: float) -> Outcome:
    start = time.monotonic()
    if start + 1 > deadline:
        return Outcome(shard, "cut off")
    *command, last = shard.command
    limit = ["timeout", "--kill-after=5", f"{deadline - start:.0f}"]
    # The shards share the cores, and one cache of kernels.
    shared = {"GRAFT_THREADS": "4", "GRAFT_CACHE_DIR": str(report.parent / "kernels")}
    done = subprocess.run(
        [*limit, *command, f"{last}{report}"],
        cwd=ROOT,
        env=shared | os.environ | {"GRAFT_REQUIRE_GPU": "1"} | shard.settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    seconds = time.monotonic() - start
    if done.returncode == 0 and (tests := count_tests(report)):
        return Outcome(shard, "passed", seconds, tests)
    verdict = "cut off" if done.returncode == 124 else "failed"
    print(
        f"--- {shard.stage} {shard.name}: {verdict}\n{done.stdout[-2500:]}", flush=True
    )
    return Outcome(shard, verdict, seconds)


def run_shards(shards: list[Shard], jobs: int, seconds: float) -> list[Outcome]:
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        futures = [
            pool.submit(run_shard, shard, Path(folder, f"{i}.xml"), deadline)
            for i, shard in enumerate(shards)
        ]
        return [future.result() for future in futures]


def make_record(outcomes: list[Outcome], retried: Path | None) -> dict[str, object]:
    stages: dict[str, Counter[str]] = defaultdict(Counter)
    earlier = json.loads(retried.read_bytes()) if retried else {}
    for stage, tests in earlier.get("stages", {}).items():
        stages[stage].update(tests)
    for x in outcomes:
        stages[x.shard.stage] += x.tests
    problems = [
        f"{x.shard.stage} {x.shard.name}: {x.verdict}"
        for x in outcomes
        if x.verdict != "passed"
    ]
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return {
        "sources": hash_sources(),
        "date": datetime.date.today().isoformat(),
        "gpu": subprocess.check_output(query, text=True).splitlines()[0],
        "passed": not problems,
        "stages": stages,
        "problems": problems,
    }


def unfinished(shards: list[Shard], record: Path) -> list[Shard]:
    """Those that failed or were cut off in a run of the same sources."""
    earlier = json.loads(record.read_bytes())
    if earlier["sources"] != hash_sources():
        sys.exit(f"{record} is of other CUDA sources; run all the tests")
    wanted = {problem.rpartition(":")[0] for problem in earlier["problems"]}
    found = [x for x in shards if f"{x.stage} {x.name}" in wanted]
    if missing := wanted - {f"{x.stage} {x.name}" for x in found}:
        sys.exit(f"this run would leave out {', '.join(sorted(missing))}")
    return found


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=ROOT / "build/bin", help="of programs")
    add("--status", action="store_true", help="only say whether the record is stale")
    add("--record", type=Path, default=RECORD)
    add("--pytorch", action="store_true", help="also test the installed Python package")
    add("--only", metavar="PATTERN", help="on 'STAGE NAME'; nothing is recorded")
    add("--retry", action="store_true", help="run what the record lacks, and add it")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    add("--seconds", type=float, default=900, help="what has not ended then fails")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    if options.status:
        print(describe_record(options.record))
        return 0
    paths = [options.folder.resolve() / name for name in PROGRAMS]
    check_is_current(paths[0])
    programs = {path: list_tests(path) for path in paths}
    plain = [x for item in programs.items() for x in plain_shards(*item)]
    # The sanitizer's shards are long, so they do not come last; but the kernels that
    # they need should be in the cache by then.
    shards = pytorch_shards() if options.pytorch else []
    shards += [x for x in plain if x.name.endswith("/cuda")]
    shards += sanitizer_shards(programs)
    shards += [x for x in plain if not x.name.endswith("/cuda")]
    if options.retry:
        shards = unfinished(shards, options.record)
    if options.only:
        shards = [x for x in shards if fnmatchcase(f"{x.stage} {x.name}", options.only)]
    if not shards:
        sys.exit(f"no shard matches {options.only}")
    outcomes = run_shards(shards, options.jobs, options.seconds)
    for x in sorted(outcomes, key=lambda x: -x.seconds)[:15]:
        print(f"{x.seconds:4.0f} s  {x.shard.stage} {x.shard.name}: {x.verdict}")
    record = make_record(outcomes, options.record if options.retry else None)
    text = json.dumps(record, indent=2) + "\n"
    print(text, end="")
    if not options.only:
        options.record.write_text(text, encoding="utf-8")
    return 0 if record["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
