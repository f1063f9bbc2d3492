"""Direct calls on a GPU without memory pools, which a mock driver stands in for."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

MOCK = Path(__file__).resolve().parents[1] / "tools/mocks/driver.c"
CUDA_DEVICE = 2


def as_if_on_gpu(*shape):
    """A DLPack capsule whose device, which follows the data pointer, is changed."""
    capsule = np.zeros(shape, np.float16).__dlpack__()
    open_capsule = ctypes.pythonapi.PyCapsule_GetPointer
    open_capsule.restype = ctypes.c_void_p
    tensor = open_capsule(ctypes.py_object(capsule), b"dltensor")
    device = tensor + ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int32.from_address(device).value = CUDA_DEVICE
    return capsule, None


def attend_on_many_streams():
    """More streams than Graft keeps a workspace for, each with split keys."""
    from graft import _arrays, _native

    _arrays.operand = lambda name, x, written: as_if_on_gpu(*x)
    call = _native.Call("attention", ["out"], None)
    tokens = dict(query=1, key=4096, value=4096, out=1)
    for stream in [*range(100, 200), 100, 199]:
        call.run({name: (1, 2, n, 64) for name, n in tokens.items()}, stream)
    print("done")


def test_calls_need_no_memory_pool(tmp_path):
    driver = tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", MOCK, "-o", driver], check=True)
    folders = filter(None, [str(tmp_path), os.environ.get("GRAFT_LIBRARY_PATH")])
    settings = dict(MOCK_POOLS="0", MOCK_CUDA="13000", MOCK_GPUS="90", GRAFT_CUDNN="0")
    settings |= dict(
        GRAFT_LIBRARY_PATH=":".join(folders), GRAFT_CACHE_DIR=str(tmp_path)
    )
    printed = subprocess.check_output(
        [sys.executable, __file__], env=os.environ | settings, text=True
    )
    assert printed == "done\n"


if __name__ == "__main__":
    attend_on_many_streams()
