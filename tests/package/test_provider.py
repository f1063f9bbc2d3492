"""libgraft as a provider in a program of C. tests/python has the rest."""

from pathlib import Path

import onnxruntime
import pytest
from building import BUILD, ROOT, TINY_LLAMA, cached, run


def test_a_host_in_c(tmp_path):
    library = BUILD / "lib/libgraft.so"
    if not library.exists() or "-fsanitize" in cached("CMAKE_CXX_FLAGS_RELEASE"):
        pytest.skip("ONNX Runtime loads only a shared library without sanitizers")
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    headers, host = cached("GRAFT_ONNXRUNTIME_INCLUDE_DIR"), tmp_path / "host"
    source = ROOT / "examples/onnxruntime_host.c"
    run("cc", source, "-I", headers, runtime, f"-Wl,-rpath,{tmp_path}", "-o", host)
    assert run(host, library, TINY_LLAMA).stderr.count(": claimed: ") == 2
