"""Tiny checkpoints of transformers' causal families, and transformers' logits."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from family_hints import HEAD_DIM, HINTS, NOT_CAUSAL, SIZES, TOWER_SIZES, VOCABULARY
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WITH_VISION = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
CLASSES = {
    family: name
    for family, name in sorted({**CAUSAL, **WITH_VISION}.items())
    if family not in NOT_CAUSAL
}

# The parts of a config that are no tower.
TEXT_PARTS = ("text_config", "attn_config", "ffn_config", "decoder")
SPECIAL_TOKEN = re.compile(r".*_token_(id|index)|im_\w+_id|(image|point|seg)_\w+_id")
ORDINARY_TOKENS = range(8, 96)
LARGEST_PARAMETER = 1 << 23
# Both prompts are longer than any window, and the first than a part of a prompt.
PROMPT_LENGTHS = (21, 11)
STEPS = 6

Fields = dict[str, Any]


def model_class(family: str) -> Any:
    return getattr(transformers, CLASSES[family])


def sequences() -> list[list[int]]:
    """Each is a prompt, and then the tokens of the steps."""
    random = np.random.default_rng(0)
    return [random.choice(ORDINARY_TOKENS, n + STEPS).tolist() for n in PROMPT_LENGTHS]


def kept_layers(lists: Fields) -> list[int]:
    """The first layer of each kind, and the last of all."""
    kinds = [repr(kind) for kind in zip(*lists.values(), strict=True)]
    return sorted({*map(kinds.index, kinds), len(kinds) - 1})


def fewer_layers(default: Any, fields: Fields) -> Fields:
    """The lists with an entry for each layer, cut to one layer of each kind."""
    count = getattr(default, "num_hidden_layers", None)
    lists = {
        name: x
        for name, x in fields.items()
        if isinstance(x, list | tuple) and len(x) == count
    }
    # A list with more values than kinds of layer has numbers of layers in it.
    lists = {name: x for name, x in lists.items() if len(set(map(repr, x))) <= 4}
    if not lists:
        return {}
    kept = kept_layers(lists)
    name = default.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    return {name: len(kept)} | {k: [x[i] for i in kept] for k, x in lists.items()}


def smaller(name: str, value: Any, sizes: Fields) -> Any:
    """None, if the field keeps its value."""
    if isinstance(value, list) and value and SPECIAL_TOKEN.fullmatch(name):
        return smaller(name, value[0], sizes)
    if isinstance(value, bool) or not isinstance(value, int | float) or value <= 0:
        return None
    if SPECIAL_TOKEN.fullmatch(name) and value >= ORDINARY_TOKENS.start:
        return ORDINARY_TOKENS.stop + value % (VOCABULARY - ORDINARY_TOKENS.stop)
    matches = (size for names, size in sizes.items() if re.fullmatch(names, name))
    return next((min(size, value) for size in matches), None)


def rotary_sections(default: Any, fields: Fields) -> Fields:
    """Rotary embeddings over time, height and width share out a head's features."""
    source = Path(inspect.getfile(type(default)).replace("configuration_", "modeling_"))
    rope = fields.get("rope_parameters")
    if not rope or not source.exists() or "mrope_section" not in source.read_text():
        return {}
    pairs = int(HEAD_DIM // 2 * rope.get("partial_rotary_factor", 1))
    sections = [pairs * 3 // 8, pairs * 3 // 8, pairs - pairs * 3 // 8 * 2]
    return {"rope_parameters": rope | {"mrope_section": sections}}


def given_fields(default: Any) -> Fields:
    """Without the numbers and the lists of layers that its class works out."""
    fields = {}
    for field in dataclasses.fields(default):
        x = vars(default).get(default.attribute_map.get(field.name, field.name))
        counts = isinstance(x, list) and x == list(range(len(x)))
        if x is not None and not (field.default is None and (counts or type(x) is int)):
            fields[field.name] = x
    return fields


def shrunk(default: Any, sizes: Fields, hints: Fields) -> Any:
    """A config like `default`. A hint of None leaves a field to its class."""
    hints = HINTS.get(default.model_type, {}) | hints
    fields = given_fields(default)
    heads = fields.get("num_attention_heads", 0)
    ungrouped = fields.get("num_key_value_heads") == heads
    layers = fewer_layers(default, fields)
    fields |= layers
    for name, x in fields.items():
        if isinstance(x, transformers.PreTrainedConfig):
            inner = sizes if name in TEXT_PARTS else TOWER_SIZES | SIZES
            fields[name] = shrunk(x, inner, hints.pop(name, {}))
        elif name not in layers:
            fields[name] = smaller(name, x, sizes) or x
        elif isinstance(x, list):
            fields[name] = [smaller(name, each, sizes) or each for each in x]
    if sizes is SIZES:
        fields |= rotary_sections(default, fields)
        fields |= {"is_decoder": True} if "is_decoder" in fields else {}
    if vars(default).get("head_dim", 0) is None:
        fields["head_dim"] = HEAD_DIM
    if ungrouped:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    fields = {name: x for name, x in (fields | hints).items() if x is not None}
    return type(default)(**fields)


def randomise(model: Any) -> None:
    """Makes each part matter, also one that starts as a constant, such as a bias."""
    parameters = {id(x) for x in model.parameters()}
    for x in model.state_dict(keep_vars=True).values():
        if x.numel() == 0:
            continue
        constant = bool((x == x.flatten()[0]).all())
        if x.is_floating_point() and (constant or id(x) in parameters):
            mean = float(x.data.flatten()[0]) if constant else 0
            spread = 0.3 if x.dim() < 2 else x.shape[-1] ** -0.5
            # A small constant has a large factor in the model's code.
            x.data.copy_(torch.randn_like(x) * spread * min(abs(mean) or 1, 1) + mean)
        elif constant and x.dtype == torch.int64 and x.dim() > 1:
            x.random_(4)


def refuse_large(module: Any, name: str, parameter: Any) -> None:
    if parameter is not None and parameter.numel() > LARGEST_PARAMETER:
        shape = list(parameter.shape)
        raise ValueError(f"{type(module).__name__}.{name} is still {shape}")


def save(family: str, folder: Path) -> None:
    config = shrunk(transformers.AutoConfig.for_model(family), SIZES, {})
    torch.manual_seed(0)
    hooks = torch.nn.modules.module
    with hooks.register_module_parameter_registration_hook(refuse_large):
        model = model_class(family)._from_config(config)
    randomise(model)
    model.save_pretrained(folder)


def logits_of(model: Any, tokens: list[int]) -> Any:
    """[STEPS + 1, vocabulary]: what `generate` sees when it must choose `tokens`."""
    prompt = torch.tensor([tokens[:-STEPS]])
    made = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) % len(tokens)]],
        max_new_tokens=STEPS + 1,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    if made.sequences[0, :-1].tolist() != tokens:
        raise ValueError("its generate chose other tokens")
    return torch.cat(made.logits).numpy()


def answers(family: str, folder: Path) -> Any:
    """[sequence, STEPS + 1, vocabulary]. Only eager attention has every feature."""
    model = model_class(family).from_pretrained(folder, attn_implementation="eager")
    logits = np.stack([logits_of(model, tokens) for tokens in sequences()])
    if np.isnan(logits).any() or np.allclose(logits[0], logits[1], atol=1e-3):
        raise ValueError("its logits do not depend on the prompt")
    return logits
