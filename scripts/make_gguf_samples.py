"""Writes the tests' GGUF files with llama.cpp's own converter.

Each is a tiny model with random weights and no tokenizer. `logits.npz` has what
transformers made of TOKENS before the conversion. LLAMA_CPP is a checkout.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

SAMPLES = Path(__file__).parent.parent / "tests" / "python" / "gguf_samples"
TOKENS = [7 * i % 29 + 3 for i in range(20)]
SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.3,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

Fields = dict[str, Any]


def rotary(kind: str, **fields: Any) -> Fields:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | fields}


def original(length: int) -> Fields:
    return {"original_max_position_embeddings": length}


EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 24}
GEMMA = {"query_pre_attn_scalar": 8, "sliding_window": 6}
DELTA_NET = {
    "head_dim": 16,
    "num_hidden_layers": 4,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
} | rotary("default", mrope_section=[2, 1, 1], partial_rotary_factor=0.5)
# By a name that starts with the model's type.
MODELS: dict[str, Fields] = {
    "gemma": {},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA
    | {
        "num_hidden_layers": 6,
        "rope_parameters": {
            "full_attention": rotary("linear", factor=8.0)["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "gpt_oss": LOCAL_EXPERTS | {"sliding_window": 6, "max_position_embeddings": 2**17},
    "granite": {
        "embedding_multiplier": 3.0,
        "logits_scaling": 2.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.2,
    },
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
        "block_ff_dim": 16,
        "block_multiple_of": 8,
        "block_ffn_dim_multiplier": 1.0,
    },
    "llama": {"head_dim": 12, "attention_bias": True} | rotary("linear", factor=4.0),
    "llama-3": {"tie_word_embeddings": True}
    | rotary(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **original(32)
    ),
    "mixtral": LOCAL_EXPERTS,
    "olmo2": {},
    "phi3": original(128)
    | rotary(
        "longrope",
        partial_rotary_factor=0.75,
        short_factor=[1.0, 1.5, 2.0],
        long_factor=[2.0, 4.0, 8.0],
    ),
    "qwen2": rotary("yarn", factor=4.0, **original(128)),
    "qwen2_moe": SHARED,
    "qwen3": {},
    "qwen3_5_moe_text": DELTA_NET | SHARED,
    "qwen3_5_text": DELTA_NET,
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "smollm3": {"num_hidden_layers": 4},
}


def random_model(name: str) -> Any:
    model_type = name.partition("-")[0]
    config = transformers.AutoConfig.for_model(model_type, **SIZES | MODELS[name])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, x in model.named_parameters():
        if x.ndim == 1 or "bias" in key:
            x.data += torch.randn_like(x) / 8
    return model


def convert(model: Any, target: Path) -> None:
    import gguf

    def no_tokenizer(converter: Any) -> None:
        converter.gguf_writer.add_tokenizer_model("none")
        converter.gguf_writer.add_vocab_size(SIZES["vocab_size"])

    conversion = importlib.import_module("conversion")
    converter = conversion.get_model_class(type(model).__name__)
    converter.set_vocab, converter.no_mtp = no_tokenizer, True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "sample")
        model.save_pretrained(folder)
        # Some converters drop the rows of tokens that this file lacks.
        words = ",".join(f'"{i}":{i}' for i in range(model.config.vocab_size))
        text = f'{{"model":{{"vocab":{{{words}}}}},"added_tokens":[]}}'
        (folder / "tokenizer.json").write_text(text)
        converter(folder, gguf.LlamaFileType.ALL_F32, target).write()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, metavar="LLAMA_CPP")
    checkout = parser.parse_args().llama_cpp
    sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]
    logits = {}
    for name in MODELS:
        model = random_model(name)
        logits[name] = model(torch.tensor([TOKENS])).logits[0, -4:].detach().numpy()
        convert(model, SAMPLES / f"{name}.gguf")
    np.savez(SAMPLES / "logits.npz", tokens=TOKENS, **logits)


if __name__ == "__main__":
    main()
