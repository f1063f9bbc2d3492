"""Tiny configurations of the architectures that check_architectures.py exports."""

from dataclasses import dataclass, field
from typing import Any

VOCABULARY = 96
# transformers maps these names to each architecture's own.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@dataclass
class Architecture:
    # What it takes: decoder, text, image, waveform, text_pair or speech_pair.
    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    # The attention implementation for the dynamo and for the script exporter;
    # None where that exporter fails.
    attention: tuple[str | None, str | None] = ("sdpa", "eager")
    sites: int = 2
    # Also exported at the opset in which attention is one op.
    as_one_op: bool = False


EAGER = ("eager", "eager")
SWAPPED = ("eager", "sdpa")
MLP = {"intermediate_size": 96}
GROUPED = MLP | {"num_key_value_heads": 2}
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
# Every token goes through its experts in one batched product, with no loop.
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
PAIR = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 96,
    "init_std": 0.2,
    "decoder_start_token_id": 1,
}
PATCHES = MLP | {"image_size": 24, "patch_size": 8}

# By transformers' model type.
ARCHITECTURES = {
    "opt": Architecture(
        "decoder",
        {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2}
        | {"max_position_embeddings": 512},
    ),
    "gptj": Architecture("decoder", {"rotary_dim": 8, "n_positions": 512}, EAGER),
    "gpt_neo": Architecture(
        "decoder",
        {"attention_types": [[["global", "local"], 1]], "window_size": 6}
        | {"num_layers": 2, "max_position_embeddings": 512},
        EAGER,
    ),
    "mpt": Architecture("decoder", {"max_seq_len": 512}, (None, "eager")),
    "starcoder2": Architecture(
        "decoder", GROUPED | {"sliding_window": 6}, SWAPPED, as_one_op=True
    ),
    "gpt_bigcode": Architecture("decoder", {"n_positions": 512}),
    "olmo2": Architecture("decoder", GROUPED, SWAPPED),
    "gemma3_text": Architecture(
        "decoder", GROUPED | WINDOW | {"head_dim": 32}, as_one_op=True
    ),
    "phi3": Architecture("decoder", GROUPED, SWAPPED, as_one_op=True),
    "cohere": Architecture("decoder", GROUPED | {"use_qk_norm": True}, ("sdpa", None)),
    "stablelm": Architecture("decoder", GROUPED, SWAPPED),
    "granite": Architecture("decoder", GROUPED | {"attention_multiplier": 0.3}),
    "gpt_oss": Architecture(
        "decoder",
        GROUPED | WINDOW | EXPERTS | {"head_dim": 16, "num_local_experts": 4},
        EAGER,
    ),
    "deepseek_v3": Architecture(
        "decoder",
        MLP
        | EXPERTS
        | {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16}
        | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
        | {"first_k_dense_replace": 1, "moe_intermediate_size": 32}
        | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1},
    ),
    "mixtral": Architecture("decoder", GROUPED | EXPERTS | {"num_local_experts": 4}),
    "codegen": Architecture("decoder", {"rotary_dim": 8, "n_positions": 512}, EAGER),
    "xglm": Architecture("decoder", {"ffn_dim": 96, "init_std": 0.2}, EAGER),
    "mpnet": Architecture("text", MLP, EAGER),
    "xlnet": Architecture("text", {"d_inner": 96, "d_head": 16}, (None, "eager")),
    "distilbert": Architecture("text", {"hidden_dim": 96}, as_one_op=True),
    "roberta": Architecture("text", MLP, SWAPPED),
    "modernbert": Architecture(
        "text", MLP | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
    ),
    "deberta-v2": Architecture(
        "text",
        MLP
        | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
        | {"position_buckets": 8, "max_relative_positions": 32},
        EAGER,
    ),
    "clip_text_model": Architecture("text", MLP, SWAPPED),
    "clip_vision_model": Architecture("image", PATCHES),
    "vit": Architecture("image", PATCHES, SWAPPED),
    "dinov2": Architecture("image", PATCHES),
    "swin": Architecture(
        "image",
        {"image_size": 16, "patch_size": 2, "window_size": 4, "embed_dim": 32}
        | {"depths": [2], "num_heads": [2], "num_attention_heads": [2]}
        | {"num_hidden_layers": 1},
        EAGER,
    ),
    "wav2vec2": Architecture(
        "waveform",
        MLP
        | {"conv_dim": [16, 16], "conv_kernel": [10, 3], "conv_stride": [5, 2]}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4},
    ),
    "t5": Architecture("text_pair", {"d_kv": 16, "d_ff": 96}, EAGER, sites=14),
    "bart": Architecture("text_pair", PAIR, sites=6),
    "whisper": Architecture(
        "speech_pair",
        PAIR | {"num_mel_bins": 8, "max_source_positions": 15},
        SWAPPED,
        sites=6,
    ),
}
