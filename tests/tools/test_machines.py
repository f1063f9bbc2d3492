"""The command on other drivers and GPUs, which tests/tools/mocks stands in for."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from driver import BINARY, ROOT, TINY_LLAMA

MOCKS = Path(__file__).with_name("mocks")
# scripts/setup --tests puts NVRTC 12.0 there.
LEAST_NVRTC = ROOT / ".deps/least-nvrtc/nvidia/cuda_nvrtc/lib"
GENERATE = ["generate", TINY_LLAMA, "--tokens", "5,17,42", "--max-new", 3]
PROMPT = """graph(%q: f16[1,4,256,64]) {
  %o = attention(%q, %q, %q) {causal=true}
  return %o
}"""


def compile_library(source, path, *needed):
    command = ["cc", "-shared", "-fPIC", "-xc", source, "-xnone", *needed, "-o", path]
    subprocess.run(command, check=True)


class Machine:
    """Has the least driver's functions, whichever version it reports."""

    def __init__(self, graft, monkeypatch):
        self.graft, self.set = graft, monkeypatch.setenv
        self.log = graft.folder / "log"
        self.log.touch()
        compile_library(MOCKS / "driver.c", graft.folder / "libcuda.so.1")
        # It takes no product, since the real one would start the real driver.
        for major in (12, 13):
            compile_library(os.devnull, graft.folder / f"libcublasLt.so.{major}")
        self.set("MOCK_LOG", str(self.log))
        self.set("GRAFT_CACHE_DIR", str(graft.folder / "cache"))
        self.set("GRAFT_CUDNN", "0")

    def has(self, cuda, gpus, nvrtc_12=True):
        self.set("MOCK_CUDA", str(cuda))
        self.set("MOCK_GPUS", gpus)
        self.set("GRAFT_LIBRARY_PATH", f"{self.graft.folder}:{LEAST_NVRTC}")
        if not nvrtc_12:
            compile_library(os.devnull, self.graft.folder / "libnvrtc.so.12")

    def has_cudnn_for(self, cuda):
        compile_library(MOCKS / "cudnn.c", self.graft.folder / "libcudnn.so.9")
        self.set("GRAFT_CUDNN", "1")
        self.set("MOCK_CUDNN_CUDA", str(cuda))

    def has_nccl(self, version):
        folder = self.graft.folder
        compile_library(
            MOCKS / "nccl.c", folder / "libnccl.so.2", folder / "libcuda.so.1"
        )
        self.set("MOCK_NCCL", str(version))

    def survey(self):
        """The usable GPUs' architectures, and what is said of each library."""
        report = self.graft.json("devices")
        gpus = [x["sm"] for x in report["devices"] if x["device"] != "cpu"]
        return gpus, {x["name"]: x["detail"] for x in report["libraries"]}

    def events(self):
        return set(self.log.read_text().splitlines())


@pytest.fixture
def machine(graft, monkeypatch):
    if "no CUDA backend" in graft("devices").stdout:
        pytest.skip("this build has no CUDA backend")
    return Machine(graft, monkeypatch)


@pytest.mark.parametrize(
    ("cuda", "gpus", "nvrtc"),
    [
        (12000, "80", "12"),
        (12070, "90", "12"),
        (13000, "90", "13"),
        (13000, "120", "13"),
        (13000, "70", "12"),
        (13000, "90 70", "12"),
        (13000, "70 120", "12"),
    ],
)
def test_nvrtc_suits_the_driver_and_every_gpu(machine, cuda, gpus, nvrtc):
    machine.has(cuda, gpus)
    usable, libraries = machine.survey()
    assert usable == list(map(int, gpus.split()))
    assert libraries["NVRTC"].startswith(nvrtc)
    assert f"libcublasLt.so.{nvrtc}" in libraries["cuBLASLt"]


@pytest.mark.parametrize(
    ("cuda", "sm", "events"),
    [
        (12000, 70, {"cubin 70"}),
        (12000, 90, {"cubin 90"}),
        (12080, 120, {"ptx 90", "launch 1"}),
    ],
)
def test_the_least_nvrtc_serves_a_decoder(graft, machine, cuda, sm, events):
    """A launch overlaps the one before it only on a driver that can record that."""
    machine.has(cuda, str(sm))
    report = graft.json(*GENERATE, "--dtype", "bf16", "--arm", "fused")
    assert report["device"].startswith("cuda")
    assert machine.events() - {"launch 0"} == events


def test_the_least_nvrtc_compiles_every_family_of_kernels(machine):
    machine.has(12000, "70")
    families = ("Fused*", "Linear*", "Packed*", "*RandomOptions")
    tests = ":".join(["*/sm_70", *(f"CompileTest.{name}/sm_90" for name in families)])
    command = [BINARY.with_name("compiler_test"), f"--gtest_filter={tests}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "OK ]" in result.stdout and "SKIPPED" not in result.stdout


@pytest.mark.parametrize(("cuda", "taken"), [(13000, True), (12080, False)])
def test_embedded_kernels_follow_the_driver_and_not_nvrtc(machine, cuda, taken):
    """NVRTC 13 made them, and for the sake of sm_70 the process loads NVRTC 12."""
    machine.has(cuda, "70 80")
    only = "--gtest_filter=*.AnEmbeddedKernelIsNotCompiledAgain"
    command = [BINARY.with_name("precompiled_test"), only]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert ("OK ]" if taken else "Expected: is empty") in printed


@pytest.mark.parametrize(
    ("cuda", "gpus", "start", "cause"),
    [
        (11080, "80", 0, "runs CUDA 11.8; Graft needs 12.0"),
        (13000, "80", 803, "does not start"),
        (12040, "80", 0, "CUDA 12.4 cannot use NVRTC 13"),
        (13000, "70", 0, "install NVRTC 12"),
        (13000, "61", 0, "needs sm_70"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_named(graft, machine, cuda, gpus, start, cause):
    machine.has(cuda, gpus, nvrtc_12=False)
    machine.set("MOCK_START", str(start))
    result = graft(*GENERATE)
    assert result.stdout == graft(*GENERATE, "--device", "cpu").stdout
    assert "Running on the CPU" in result.stderr and cause in result.stderr
    assert cause in graft.error(*GENERATE, "--device", "cuda")


def test_a_driver_without_a_gpu_is_passed_over_in_silence(graft, machine):
    machine.has(13000, "")
    machine.set("MOCK_START", "100")  # CUDA_ERROR_NO_DEVICE
    assert "Running on the CPU" not in graft(*GENERATE).stderr


def test_cudnn_for_a_later_cuda_is_not_listed(machine):
    machine.has(12040, "80")
    machine.has_cudnn_for(13000)
    assert "built for CUDA 13, and the driver runs 12.4" in machine.survey()[1]["cuDNN"]
    machine.has_cudnn_for(12090)
    assert machine.survey()[1]["cuDNN"] == "9.19"


def test_cudnn_is_asked_whichever_runtime_libraries_there_are(graft, machine):
    """Its front end, as it comes, refuses to choose between these two."""
    machine.has(13000, "80")
    machine.has_cudnn_for(13000)
    (runtimes := graft.folder / "runtimes").mkdir()
    for major in (12, 13):
        compile_library(os.devnull, runtimes / f"libcudart.so.{major}")
    machine.set("LD_LIBRARY_PATH", str(runtimes), prepend=os.pathsep)
    (graft.folder / "prompt.gir").write_text(PROMPT)
    query = np.zeros((1, 4, 256, 64), np.float16)
    arguments = graft.run_arguments("prompt.gir", {"q": query})[:-1]
    result = graft(*arguments, "cuda", "--arm", "fused", "--kernel", "cudnn", code=None)
    assert result.returncode >= 0
    assert any(event.startswith("cudnn") for event in machine.events()), result.stderr


def test_each_rank_captures_its_collectives(machine):
    machine.has(13000, "90 90")
    machine.has_nccl(22809)
    assert machine.survey()[1]["NCCL"] == "2.28.9"
    report = machine.graft.json(*GENERATE, "--devices", "0,1")
    assert report["device"] == "2 ranks, the first on cuda:0 (sm_90)"
    assert report["cuda_graphs"] == 1
    for rank in (0, 1):
        assert machine.events() >= {
            f"all-reduce {rank} captured",
            f"all-gather {rank} captured",
            f"abort {rank}",
        }


@pytest.mark.parametrize("options", [[], ["--tokens", "9,2"]])
def test_a_slow_rank_does_not_wait_for_a_collective_that_lacks_it(machine, options):
    machine.has(13000, "90")
    machine.has_nccl(23000)
    machine.set("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    machine.graft(*GENERATE, "--devices", "0,0", *options)
    assert {"all-reduce 0", "all-reduce 1"} <= machine.events()
    assert "deadlock 0" not in machine.events()


@pytest.mark.parametrize(
    ("gpus", "nccl", "devices", "reason"),
    [
        ("90 80", 23000, "0,1", "not a GPU of sm_90 with 80 multiprocessors and a GPU"),
        ("90", 23000, "0,cpu", "and a CPU"),
        ("90", 23000, "0,1", "there is no cuda:1"),
        ("90", 22809, "0,0", "two ranks have the same GPU"),
        ("90 90", 20900, "0,1", "NCCL is older than 2.10"),
    ],
)
def test_ranks_that_cannot_work_are_refused(machine, gpus, nccl, devices, reason):
    machine.has(13000, gpus)
    machine.has_nccl(nccl)
    assert reason in machine.graft(*GENERATE, "--devices", devices, code=2).stderr
