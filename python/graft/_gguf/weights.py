"""A GGUF file's tensors, which are fake, as the weights of transformers' model."""

import re
from collections.abc import Mapping
from typing import Any

import gguf
import torch
import transformers

from .._errors import Error
from .config import ARCHITECTURES

LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.")
# Tensors that a converter may have joined by rows, and the first of their two parts.
JOINED = {
    "attn_qkv": ("attn_qkv_gate", True),
    "attn_gate": ("attn_qkv_gate", False),
    "ssm_beta": ("ssm_beta_alpha", True),
    "ssm_alpha": ("ssm_beta_alpha", False),
}


class Weights:
    def __init__(
        self, name: str, architecture: str, config: Any, tensors: Mapping[str, Any]
    ) -> None:
        self._name, self._config, self._tensors = name, config, tensors
        self._architecture = ARCHITECTURES[architecture]
        known = {text: x for x, text in gguf.MODEL_ARCH_NAMES.items()}
        if architecture not in known:
            raise Error(f"{name} needs a later version of the gguf package")
        layers = config.num_hidden_layers
        self._names = gguf.get_tensor_name_map(known[architecture], layers)
        # Layers after the last predict further tokens.
        self._unread = {
            key
            for key in tensors
            if not key.startswith("rope_")
            and not ((layer := LAYER.match(key)) and int(layer[1]) >= layers)
        }
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        self._shapes = {key: x.shape for key, x in model.named_parameters()}

    def state_dict(self) -> dict[str, Any]:
        weights = {key: self._find(key, shape) for key, shape in self._shapes.items()}
        if self._unread:
            raise Error(
                f"{self._name} cannot run: Graft does not know the tensor "
                f"{min(self._unread)}",
                "unsupported",
            )
        return weights

    def _take(self, name: str, rows: int = 0) -> Any:
        part = name.removesuffix(".weight").rpartition(".")[2]
        if name not in self._tensors and part in JOINED:
            whole, is_first = JOINED[part]
            joined = self._take(name.replace(part, whole))
            return joined[:rows] if is_first else joined[-rows:]
        if name not in self._tensors:
            raise Error(f"{self._name} lacks the tensor {name}")
        self._unread.discard(name)
        return self._tensors[name]

    def _find(self, key: str, shape: torch.Size) -> Any:
        if ".experts." in key:
            x = self._experts(key)
        else:
            suffixes = (".weight", ".bias")
            name = self._names.get_name(
                key.replace("dt_bias", "dt_proj.bias"), suffixes
            )
            if name is None:
                raise Error(f"{self._name}: the gguf package has no name for {key}")
            if name not in self._tensors and not name.endswith(suffixes):
                name += ".weight"
            x = self._restored(name, self._take(name, shape[0]))
        if x.numel() != shape.numel() or (x.ndim == len(shape) and x.shape != shape):
            raise Error(
                f"{self._name} has a {key} of shape {list(x.shape)}, and its settings "
                f"need {list(shape)}"
            )
        return x.reshape(shape)

    def _experts(self, key: str) -> Any:
        layer = LAYER.search(key)
        is_bias = key.endswith("_bias")
        assert layer is not None

        def name(part: str) -> str:
            return f"blk.{layer[1]}.ffn_{part}_exps.{'bias' if is_bias else 'weight'}"

        # gpt-oss has its matrices transposed, and gate and up in turn.
        transposed = self._config.model_type == "gpt_oss"
        if "down_proj" in key:
            x = self._take(name("down"))
        else:
            if name("gate_up") in self._tensors:
                parts = self._take(name("gate_up")).chunk(2, 1)
            else:
                parts = self._take(name("gate")), self._take(name("up"))
            x = torch.stack(parts, 2 if transposed else 1).flatten(1, 2)
        return x.transpose(1, 2) if transposed and not is_bias else x

    def _restored(self, name: str, x: Any) -> Any:
        part = name.split(".")[2] if name.startswith("blk.") else name.split(".")[0]
        if self._architecture.pairs_rotary and part in ("attn_q", "attn_k"):
            heads = x.unflatten(0, (-1, self._config.head_dim // 2, 2))
            return heads.transpose(1, 2).flatten(0, 2)
        if self._architecture.shifts_norms and part.endswith("norm"):
            return x if part == "ssm_norm" else x - 1
        if hasattr(self._config, "linear_num_value_heads"):
            return self._of_delta_net(part, x)
        return x

    def _of_delta_net(self, part: str, x: Any) -> Any:
        """The file takes the key heads in turn, and the model keeps each together."""
        config = self._config
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        wide = part in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out")
        if not wide and part not in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            return x
        size = values * (config.linear_value_head_dim if wide else 1)
        axis = 1 if part == "ssm_out" else 0
        first = x.shape[axis] - size
        tiled = torch.arange(first, first + size).view(values // keys, keys, -1)
        order = torch.cat([torch.arange(first), tiled.transpose(0, 1).flatten()])
        x = x.index_select(axis, order)
        return torch.log(-x) if part == "ssm_a" else x


def scale_frequencies(model: Any, factors: list[float]) -> None:
    for module in model.modules():
        if hasattr(module, "inv_freq"):
            module.inv_freq = module.inv_freq / torch.tensor(factors)
