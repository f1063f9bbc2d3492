import importlib
import os
from pathlib import Path

import pytest


@pytest.fixture
def tiny_llama():
    return Path(__file__).resolve().parents[2] / "examples/tiny-llama/model.onnx"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Of PyTorch, which is optional."""
    required = request.param == "cuda" and os.environ.get("GRAFT_REQUIRE_GPU") == "1"
    torch = (
        importlib.import_module("torch") if required else pytest.importorskip("torch")
    )
    if request.param == "cuda" and not required and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param
