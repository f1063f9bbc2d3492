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


@pytest.fixture
def make_model(tmp_path, monkeypatch):
    """Saves a one-layer model with random weights, whose token i is the word "wi"."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    monkeypatch.setenv("GRAFT_CACHE_DIR", str(tmp_path / "cache"))

    def make(model_type, *, template=None, adjust=lambda model: None, **fields):
        folder = tmp_path / model_type
        words = {f"w{i}": i for i in range(32)}
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
        core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, chat_template=template
        ).save_pretrained(folder)
        sizes = dict(vocab_size=32, hidden_size=32, intermediate_size=32)
        sizes |= dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
        sizes |= dict(
            head_dim=16, initializer_range=0.3, pad_token_id=0, eos_token_id=None
        )
        config = transformers.AutoConfig.for_model(model_type, **sizes | fields)
        transformers.set_seed(1)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        adjust(model)
        model.save_pretrained(folder)
        return folder, model

    return make
