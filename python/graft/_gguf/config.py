"""The config that a GGUF file's metadata stands for.

transformers' own reading passes over settings, such as the rotary factors of Llama 3,
and then gives other tokens. Here a setting that nothing reads is an error.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import transformers

from .._errors import Error

Fields: TypeAlias = dict[str, Any]
REQUIRED = object()
# They say again what others do, or do not change the logits.
REDUNDANT = {"attention.value_length", "rope.scaling.finetuned", "vocab_size"}


class Settings:
    """The metadata of the architecture, and the shapes of the tensors."""

    def __init__(self, name: str, description: Mapping[str, Any]) -> None:
        self.name = name
        self.shapes = {key: x["shape"] for key, x in description["tensors"].items()}
        self._values = description["settings"]
        self.unread = set(self._values) - REDUNDANT

    def __call__(self, key: str, otherwise: Any = REQUIRED) -> Any:
        self.unread.discard(key)
        if key not in self._values and otherwise is REQUIRED:
            raise Error(f"{self.name} lacks the setting {key}")
        return self._values.get(key, otherwise)

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.shapes)


def rotary(s: Settings, head_dim: int) -> Fields:
    kind = s("rope.scaling.type", "none")
    factor = s("rope.scaling.factor", 1.0)
    original = s("rope.scaling.original_context_length", s("context_length"))
    fields = {"rope_theta": s("rope.freq_base", 10000.0), "rope_type": "default"}
    if (width := s("rope.dimension_count", head_dim)) != head_dim:
        fields["partial_rotary_factor"] = width / head_dim
    if short := s("rope_factors_short.weight", None):
        return fields | {
            "rope_type": "longrope",
            "factor": s("context_length") / original,
            "short_factor": short,
            "long_factor": s("rope_factors_long.weight"),
            "attention_factor": s("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original,
        }
    if kind == "yarn":
        fields["original_max_position_embeddings"] = original
        for key, usual in (("beta_fast", 32.0), ("beta_slow", 1.0), ("truncate", None)):
            if (stated := s(f"rope.scaling.yarn_{key}", usual)) is not None:
                fields[key] = stated
    elif kind not in ("none", "linear"):
        raise Error(f"{s.name} scales its rotary angles by {kind}", "unsupported")
    return fields if kind == "none" else fields | {"rope_type": kind, "factor": factor}


def common(s: Settings) -> Fields:
    if "token_embd.weight" not in s.shapes:
        raise Error(f"{s.name} has no token_embd.weight")
    width, heads = s("embedding_length"), s("attention.head_count")
    head_dim = s("attention.key_length", width // heads)
    return {
        "vocab_size": s.shapes["token_embd.weight"][0],
        "hidden_size": width,
        "intermediate_size": s("feed_forward_length", width),
        "num_hidden_layers": s("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": s("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": s("context_length"),
        "rms_norm_eps": s("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rotary(s, head_dim),
        "tie_word_embeddings": "output.weight" not in s.shapes,
        "attention_bias": s.has_tensor(".attn_q.bias"),
        "mlp_bias": s.has_tensor(".ffn_down.bias"),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }


def layer_types(s: Settings, period: int) -> Fields:
    """Unless the file says otherwise, the last layer of each period sees all keys."""
    window = s("attention.sliding_window", 0)
    slides = s("attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [slides == 0 or (i + 1) % slides for i in range(s("block_count"))]
    kinds = ["sliding_attention" if x and window else "full_attention" for x in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def llama(s: Settings, fields: Fields) -> Fields:
    experts, chosen = s("expert_count", 0), s("expert_used_count", 0)
    if not experts:
        return {}
    return {
        "model_type": "mixtral",
        "num_local_experts": experts,
        "num_experts_per_tok": chosen,
    }


def qwen_experts(s: Settings, fields: Fields) -> Fields:
    shared = s.shapes.get("blk.0.ffn_up_shexp.weight", [0])[0]
    own = s.shapes.get("blk.0.ffn_down_exps.weight", [0])[-1]
    return {
        "num_experts": s("expert_count"),
        "num_experts_per_tok": s("expert_used_count"),
        "moe_intermediate_size": s("expert_feed_forward_length", own),
        "shared_expert_intermediate_size": s(
            "expert_shared_feed_forward_length", shared
        ),
        "norm_topk_prob": s("expert_weights_norm", s("architecture") != "qwen2moe"),
    }


def gemma_scale(fields: Fields, layers_of_27b: int) -> Fields:
    """The file lacks it, so llama.cpp too knows the one exception by its size."""
    by_width = fields["hidden_size"] // fields["num_attention_heads"]
    is_27b = fields["num_hidden_layers"] == layers_of_27b
    return {"query_pre_attn_scalar": by_width if is_27b else fields["head_dim"]}


def gemma2(s: Settings, fields: Fields) -> Fields:
    return {
        "attn_logit_softcapping": s("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": s("final_logit_softcapping", 30.0),
        **layer_types(s, 2),
        **gemma_scale(fields, 46),
    }


def gemma3(s: Settings, fields: Fields) -> Fields:
    local = {"rope_type": "default", "rope_theta": s("rope.freq_base_swa", 10000.0)}
    return {
        "final_logit_softcapping": s("final_logit_softcapping", None),
        "rope_parameters": {
            "full_attention": fields["rope_parameters"],
            "sliding_attention": local,
        },
        **layer_types(s, 6),
        **gemma_scale(fields, 62),
    }


def phi3(s: Settings, fields: Fields) -> Fields:
    return {
        "sliding_window": s("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": s("rope.scaling.original_context_length"),
    }


def gpt_oss(s: Settings, fields: Fields) -> Fields:
    return {
        "num_local_experts": s("expert_count"),
        "num_experts_per_tok": s("expert_used_count"),
        "intermediate_size": s("expert_feed_forward_length"),
        "rope_parameters": {"truncate": False} | fields["rope_parameters"],
        **layer_types(s, 2),
    }


def granite(s: Settings, fields: Fields) -> Fields:
    return {
        "attention_multiplier": s("attention.scale", fields["head_dim"] ** -0.5),
        "embedding_multiplier": s("embedding_scale", 1.0),
        "residual_multiplier": s("residual_scale", 1.0),
        "logits_scaling": s("logit_scale"),
    }


def smollm3(s: Settings, fields: Fields) -> Fields:
    rotates = s("attention.rope_pattern", None)
    return {"no_rope_layers": list(map(int, rotates))} if rotates else {}


def lfm2(s: Settings, fields: Fields) -> Fields:
    heads = fields["num_key_value_heads"]
    return {
        "num_key_value_heads": max(heads),
        "layer_types": ["full_attention" if x else "conv" for x in heads],
        "norm_eps": fields["rms_norm_eps"],
        "conv_L_cache": s("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def qwen35(s: Settings, fields: Fields) -> Fields:
    layers = s("block_count") - s("nextn_predict_layers", 0)
    period, heads = s("full_attention_interval", 4), s("ssm.time_step_rank")
    recurs = s("attention.recurrent_layers", [(i + 1) % period for i in range(layers)])
    kinds = ["linear_attention" if x else "full_attention" for x in recurs[:layers]]
    sections = {
        "mrope_section": s("rope.dimension_sections")[:3],
        "mrope_interleaved": True,
    }
    return {
        "num_hidden_layers": layers,
        "layer_types": kinds,
        "linear_conv_kernel_dim": s("ssm.conv_kernel"),
        "linear_key_head_dim": s("ssm.state_size"),
        "linear_num_key_heads": s("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": s("ssm.inner_size") // heads,
        "rope_parameters": {"partial_rotary_factor": 1.0}
        | fields["rope_parameters"]
        | sections,
    }


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # Each gives further fields of the config, from the common ones.
    readers: tuple[Callable[[Settings, Fields], Fields], ...] = ()
    # The rows of a query's or a key's head are in rotary pairs, not halves.
    pairs_rotary: bool = False
    # A norm's weight is stored with the 1 that the model adds to it.
    shifts_norms: bool = False


ARCHITECTURES = {
    "gemma": Architecture("gemma", shifts_norms=True),
    "gemma2": Architecture("gemma2", (gemma2,), shifts_norms=True),
    "gemma3": Architecture("gemma3_text", (gemma3,), shifts_norms=True),
    "gpt-oss": Architecture("gpt_oss", (gpt_oss,)),
    "granite": Architecture("granite", (granite,), pairs_rotary=True),
    "lfm2": Architecture("lfm2", (lfm2,)),
    "llama": Architecture("llama", (llama,), pairs_rotary=True),
    "olmo2": Architecture("olmo2"),
    "phi3": Architecture("phi3", (phi3,)),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", (qwen_experts,)),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", (qwen_experts,)),
    "qwen35": Architecture("qwen3_5_text", (qwen35,), shifts_norms=True),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", (qwen35, qwen_experts), shifts_norms=True
    ),
    "smollm3": Architecture("smollm3", (smollm3,), pairs_rotary=True),
}


def own_dtype(description: Mapping[str, Any]) -> str:
    """A quantised model computes in f32, as in llama.cpp."""
    tensors = description["tensors"].values()
    halves = {x["dtype"] for x in tensors} & {"f16", "bf16"}
    is_half = len(halves) == 1 and not any(x["quantised"] for x in tensors)
    return str(halves.pop()) if is_half else "f32"


def config_of(name: str, description: Mapping[str, Any]) -> Any:
    settings = Settings(name, description)
    stated = settings("architecture")
    if stated not in ARCHITECTURES:
        raise Error(
            f"{name} cannot run: its architecture is {stated}, and Graft reads GGUF "
            f"files of {', '.join(ARCHITECTURES)}",
            "unsupported",
        )
    # They divide the frequencies, once the model has been made.
    settings("rope_freqs.weight", None)
    try:
        fields = common(settings) | {"model_type": ARCHITECTURES[stated].model_type}
        for read in ARCHITECTURES[stated].readers:
            fields |= read(settings, fields)
        config = transformers.AutoConfig.for_model(**fields)
    except Error:
        raise
    except Exception as error:  # A value of the wrong kind raises all kinds.
        raise Error(f"{name} has settings that make no model: {error}") from None
    if settings.unread:
        raise Error(
            f"{name} cannot run: Graft does not know the setting "
            f"{stated}.{min(settings.unread)}",
            "unsupported",
        )
    return config
