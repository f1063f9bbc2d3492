"""The sizes of the tiny checkpoints. Graft itself knows no family."""

from typing import Any

VOCABULARY = 128
WINDOW = 8
HEAD_DIM = 32


def by_name(table: dict[str, Any]) -> dict[str, Any]:
    return {name: x for names, x in table.items() for name in names.split()}


# The most that a config's field may be, by the first pattern that its name matches.
SIZES: dict[str, float] = {
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(num_(hidden_|decoder_|encoder_)?|n_|decoder_|encoder_)?layers?|num_blocks": 2,
    r"first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size": WINDOW,
    r"keep_window_size|local_attention|(mamba_)?chunk_size|block_size": WINDOW,
    r"floor_scale|log_scaling_n_floor|rel_extent|index_topk|indexer_budget": WINDOW,
    r"\w*softcap\w*|\w*soft_cap": 2.0,
    r"swiglu_limit": 1.0,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_groups?|num_expert_group|o_groups": 2,
    r"topk_group": 1,
    r"(n_routed|num|num_local|moe_num)_experts": 8,
    r"index(er)?_n(um)?_heads": 16,
    r"\w*num_(key_value|kv|key)_heads": 2,
    r"\w*heads(_per_layer)?|n_head": 4,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 16,
    r"\w*head_dim|d_head|d_kv|dim_head|kv_channels|query_pre_attn_scalar": HEAD_DIM,
    r"\w*_rank|\w*(state_size|d_state)|hidden_size_per_layer_input": 16,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_inner|dff|dim_ff": 48,
    r"(moe_|router_)hidden_size|share_expert_dim|mlp_dim": 48,
    r"\w*(hidden_size|embed_dim|embedding_size|embedding_dim|projection_dim)": 128,
    r"d_model|n_embd|emb_dim|word_embed_proj_dim|lru_width": 128,
}

# A tower is saved but never runs.
TOWER_SIZES: dict[str, float] = {
    r"\w*layers|depth": 1,
    r"(base|latent|output)_channels|\w*_(in|out|output|input|hidden)_dim": 32,
    r"vocab_size|\w*embedding_size|num_embeddings|codebook_size": 32,
}

SLIDING_AND_FULL = ["sliding_attention", "full_attention"]
GROUPED = dict(n_group=2, topk_group=1, num_experts_per_tok=2)
MAMBA2 = dict(mamba_n_heads=8, mamba_d_head=32, mamba_n_groups=2)
ZAMBA = dict(
    num_hidden_layers=3, layers_block_type=["linear_attention"] + ["hybrid"] * 2
)
GEMMA_EXPERTS = dict(num_experts=8, top_k_experts=2, moe_intermediate_size=48)
SHARING = dict(
    num_hidden_layers=4,
    layer_types=SLIDING_AND_FULL * 2,
    num_kv_shared_layers=2,
    global_head_dim=64,
)
INDEXER = dict(
    indexer_n_heads=16,
    indexer_kv_heads=1,
    indexer_head_dim=32,
    indexer_budget=WINDOW,
    indexer_compress_ratio=2,
)
SECTIONS = dict(rope_type="default", rope_theta=1e4, mrope_section=[6, 6, 4])
STRETCHED = dict(rope_theta=1e4, factor=8.0, original_max_position_embeddings=64)
YARN = STRETCHED | dict(rope_type="yarn", mscale=1.0, mscale_all_dim=1.0)
LLAMA3 = STRETCHED | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)

# By model type: fields that the sizes above get wrong, and kinds of layer that the
# family has but its default config leaves out.
HINTS = by_name(
    {
        "apertus1p5": dict(
            image_token_offset=104,
            audio_token_offset=116,
            vision_config=dict(codebook_size=12),
            audio_config=dict(codebook_dim=128, codebook_size=12),
        ),
        "axk2 deepseek_v2": GROUPED | dict(first_k_dense_replace=1),
        "bamba": MAMBA2 | dict(attn_layer_indices=[1]),
        "blt": dict(encoder_hash_byte_group_vocab=64, num_hidden_layers=2),
        "blt_local_encoder blt_local_decoder": dict(
            hidden_size_global=128, vocab_size=VOCABULARY
        ),
        "blt_patcher": dict(vocab_size=VOCABULARY),
        "chameleon": dict(vocabulary_map={"<image>": 100, "IMGIMGBZ": 101}),
        "cohere glm4_moe": dict(use_qk_norm=True),
        "cohere2_moe": dict(num_shared_experts=1),
        "cohere_compass_text": dict(
            layer_types=SLIDING_AND_FULL,
            rope_parameters=dict.fromkeys(SLIDING_AND_FULL, SECTIONS),
        ),
        "dbrx": dict(attn_config=dict(rope_theta=1e4, clip_qkv=2.0)),
        "deepseek_ocr2_text": GROUPED | dict(mlp_layer_types=["dense", "sparse"]),
        "deepseek_v3": dict(rope_parameters=YARN),
        "deepseek_v4": dict(
            compress_rates=dict(
                compressed_sparse_attention=2, heavily_compressed_attention=4
            ),
            index_topk=4,
            hc_sinkhorn_iters=3,
            partial_rotary_factor=0.5,
            rope_parameters=None,
        ),
        "diffusion_gemma_text": GEMMA_EXPERTS,
        "doge": dict(is_moe=True, num_experts=16),
        "dory": dict(
            num_hidden_layers=4,
            layer_types=SLIDING_AND_FULL * 2,
            n_input_layers=1,
            n_recurrent_layers=2,
            n_output_layers=1,
        ),
        "dots1": GROUPED
        | dict(n_shared_experts=1, n_routed_experts=8, first_k_dense_replace=1),
        "dots3_note": dict(
            vision_config=dict(adapter_in_dim=128, adapter_out_dim=128),
            audio_config=dict(adapter_input_size=128, adapter_output_size=128),
        ),
        "dots3_note_text": dict(
            head_dim=32,
            sliding_window=WINDOW,
            per_layer_config={2: dict(num_attention_heads=2, num_key_value_heads=2)},
            rope_parameters=None,
        ),
        "emu3": dict(vocabulary_map={"<|extra_200|>": 100, "<image>": 101}),
        "ernie4_5_vl_moe_text": dict(moe_intermediate_size=[48, 16]),
        "fast_vlm": dict(
            vision_config=dict(
                architecture="test_convnext", model_args={}, hidden_size=64
            )
        ),
        "falcon": dict(new_decoder_architecture=True, num_kv_heads=2),
        "falcon_h1": MAMBA2 | dict(mamba_d_ssm=256, mamba_rms_norm=True),
        "gemma3n": dict(vision_config=dict(architecture="test_convnext")),
        "gemma3n_text": SHARING
        | dict(intermediate_size=[48] * 4, activation_sparsity_pattern=[0.9, 0.0] * 2),
        "gemma4_text": SHARING | GEMMA_EXPERTS | dict(enable_moe_block=True),
        "gemma4_unified_text": SHARING | dict(attention_k_eq_v=True),
        "glm5_next_text": dict(index_kpool=2, hc_sinkhorn_iters=3),
        "gpt_neo": dict(attention_types=[[["global", "local"], 1]]),
        "granite4_vision": dict(deepstack_layer_map=[[-1, 0]], downsample_rate="1/2"),
        "granitemoehybrid": MAMBA2
        | dict(
            layer_types=["linear_attention", "full_attention"],
            position_embedding_type="rope",
        ),
        "granitemoeshared granitemoe_swa": dict(shared_intermediate_size=48),
        "hrm_text": dict(num_hidden_layers=1, num_layers_per_stack=None, L_cycles=2),
        "hy_v4_vl_text": dict(rope_parameters=SECTIONS | dict(mrope_section=[2, 3, 3])),
        "inkling2_loop_text": dict(
            num_hidden_layers=4,
            layer_types=["hybrid_sliding", "hybrid"] * 2,
            n_layers_per_attn_res_block=1,
            loop_layer_index_start=1,
            loop_layer_index_end=3,
            loop_num_passes=2,
        ),
        "inkling_text": dict(
            num_hidden_layers=2,
            layer_types=["hybrid_sliding", "hybrid"],
            mlp_layer_types=["dense", "sparse"],
            log_scaling_n_floor=WINDOW,
        ),
        "inkling2_text": dict(n_layers_per_attn_res_block=2),
        "jamba": dict(attn_layer_period=2, attn_layer_offset=1, expert_layer_offset=0),
        "kolibri1_1": dict(
            num_hidden_layers=3,
            layer_types=["sliding_attention", *["indexed_attention"] * 2],
            index_layers=[1],
            kv_source_layers=[0, 1, 1],
            mlp_only_layers=[0],
            index_pool_size=16,
            index_compression=2,
            index_num_heads=2,
            index_num_local_tokens=2,
            index_num_sink_tokens=2,
        ),
        "lfm2 lfm2_moe": dict(
            num_hidden_layers=2, layer_types=["conv", "full_attention"]
        ),
        "llama": dict(rope_parameters=LLAMA3),
        "longcat_flash": dict(head_dim=16, zero_expert_num=4),
        "mamba2": dict(num_heads=8),
        "mellum": dict(mlp_layer_types=["dense", "sparse"]),
        "minimax_m3_vl_text": dict(
            layer_types=["full_attention", "indexed_attention"],
            index_block_size=2,
            index_n_heads=2,
            index_topk_blocks=3,
        ),
        "mistral_large4_text": dict(kv_source_layers=None, head_dim=16),
        "mistral mixtral phi3 phimoe starcoder2": dict(sliding_window=WINDOW),
        "mllama_text_model": dict(num_hidden_layers=3, cross_attention_layers=[1]),
        "molmo2 molmo3": dict(adapter_config=dict(vision_feature_layer=[0])),
        "muse_spark": dict(audio_config=dict(hidden_sizes=[8] * 4, depths=[1] * 4)),
        "nemotron": dict(num_key_value_heads=2),
        "nemotron_h_omni": dict(vision_config=dict(video_temporal_patch_size=2)),
        "olmo olmoe": dict(clip_qkv=2.0),
        "perception_lm": dict(
            vision_config=dict(architecture="test_vit", model_args=dict(embed_dim=64))
        ),
        "phi stablelm": dict(qk_layernorm=True),
        "qwen2_5_omni_thinker qwen3_omni_moe_thinker": dict(vision_start_token_id=99),
        "qwen2_moe qwen3_moe qwen3_vl_moe_text": dict(mlp_only_layers=[0]),
        "qwen2 qwen3": dict(
            use_sliding_window=True, sliding_window=WINDOW, layer_types=None
        ),
        "qwen4_text": INDEXER,
        "qwen4_exp_text qwen4_moe_text": INDEXER
        | dict(
            eos_token_id=2,
            ple_layer_ids=[1],
            ngram_vocab_size_base=100,
            split_ngram_parts=2,
        ),
        "recurrent_gemma": dict(num_hidden_layers=3),
        "reformer": dict(
            num_hidden_layers=2,
            attn_layers=["local", "lsh"],
            axial_pos_embds_dim=[64, 64],
            hash_seed=0,
        ),
        "step3p5": dict(sliding_window=WINDOW),
        "xlm": dict(causal=True),
        "xmod": dict(default_language="en_XX"),
        "zamba": ZAMBA,
        "zamba2": ZAMBA
        | dict(
            hybrid_layer_ids=None, use_shared_attention_adapter=True, use_mem_rope=True
        ),
    }
)

# These map images and text to something, but are no causal language models.
NOT_CAUSAL = (
    *("florence2", "pix2struct", "pp_formulanet", "t5gemma2", "udop"),
    *("vision-encoder-decoder", "diffusion_gemma", "pi0", "pi05"),
)

# Why transformers itself cannot continue a text with a family.
NEEDS_MORE = by_name(
    {
        "blip blip-2 idefics instructblip instructblipvideo": "It needs an image.",
        "gemma4_assistant gemma4_unified_assistant": "It needs another model's cache.",
        "musicgen musicgen_melody": "It predicts several streams of audio codes.",
    }
)
