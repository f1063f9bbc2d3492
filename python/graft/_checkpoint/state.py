"""What a model keeps between calls, found by looking at what a first call leaves."""

import copy
import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch._subclasses import FakeTensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .._builder import Value
from .eager import Eager
from .lengths import Untraceable
from .starts import start_of

# The attributes, keys and indices that lead from the cache to one of its parts.
Path: TypeAlias = tuple[str | int, ...]
# Starts the path of a tensor that a module keeps itself: its name, and the attribute.
MODULES = "modules"


def parts(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, Mapping):
        return dict(holder)
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    own = type(holder).__module__.startswith("transformers.") and (
        not hasattr(holder, "model_type") and not isinstance(holder, torch.nn.Module)
    )
    return dict(getattr(holder, "__dict__", {})) if own else {}


def leaves(holder: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Its tensors and numbers."""
    if isinstance(holder, torch.Tensor | torch.SymInt | int | float):
        yield path, holder
        return
    for key, part in parts(holder).items():
        yield from leaves(part, (*path, key))


def append_compressed(
    layer: Any,
    spare: int,
    states: Any,
    _counts: Any,
    _length: Any,
    group_size: int = 1,
    name: str = "indexer",
    tail: Any = None,
    *_: Any,
) -> Any:
    """Keeps a row for each token, and gives that of the last token of each group.

    `spare` more rows follow, which the model hides as it does those of a static cache.
    """
    if tail is not None:
        layer.compression_tails[name] = tail
    rows = torch.cat([layer.compressed_states[name], states], dim=1)
    layer.compressed_states[name] = rows
    groups = torch.arange((rows.shape[1] + group_size - 1) // group_size + spare)
    return rows[:, (groups * group_size + group_size - 1).clamp_max(rows.shape[1] - 1)]


def spare_rows(config: Any) -> int:
    """With as many as an indexer picks, its code asks no question of the length."""
    fields = config.get_text_config().to_dict().items()
    picks = (n for key, n in fields if re.fullmatch(r"index\w*_(topk|budget)", key))
    return max([2, *(n for n in picks if isinstance(n, int))])


def layers_of(cache: Any) -> list[Any]:
    return list(getattr(getattr(cache, "self_attention_cache", cache), "layers", ()))


def make_growing(layer: Any, spare: int) -> None:
    """The mask has any window, and the decoder drops what that hides."""
    layer.get_seq_length = lambda: layer.keys.shape[-2] if layer.is_initialized else 0
    if isinstance(layer, DynamicSlidingWindowLayer):
        layer.update = functools.partial(DynamicLayer.update, layer)
        layer.get_mask_sizes = functools.partial(DynamicLayer.get_mask_sizes, layer)
    if hasattr(layer, "compressed_states"):
        layer.update_compressed_states = functools.partial(
            append_compressed, layer, spare
        )


def rebuilt(holder: Any, given: Mapping[Path, Any], path: Path = ()) -> Any:
    """A copy with other leaves."""
    if path in given:
        return given[path]
    inner = {key: rebuilt(x, given, (*path, key)) for key, x in parts(holder).items()}
    if not inner and not isinstance(holder, dict | list):
        return holder
    if isinstance(holder, list | tuple):
        return type(holder)(inner.values())
    made = copy.copy(holder)
    entries: Any = made if isinstance(made, Mapping) else vars(made)
    entries.update(inner)
    return made


@dataclass
class Slot:
    """A tensor of the state."""

    path: Path
    dtype: torch.dtype
    # A number, "batch" or "past" for each axis.
    shape: list[int | str]
    # What it holds at first. The graph's state is less by that, and so starts as zeros.
    start: int = 0

    @property
    def name(self) -> str:
        """As "3.key" or "3.conv", for layers[3].keys and layers[3].conv_states[0]."""
        name = ".".join(map(str, self.path)).removeprefix("layers.")
        return re.sub(r"_states(\.0)?$|(?<=\.key)s$|(?<=\.value)s$", "", name)

    @property
    def input_name(self) -> str:
        return f"past_key_values.{self.name}"

    @property
    def output_name(self) -> str:
        return f"present.{self.name}"

    @property
    def grows(self) -> bool:
        return "past" in self.shape

    @property
    def scanned(self) -> bool:
        """Code that scans a prompt loops over it, or does not start from the state."""
        return not self.grows and "conv_states" not in self.path


def slot_of(path: Path, tensor: torch.Tensor, value: Value, batch: int) -> Slot:
    shape: list[int | str] = list(tensor.shape)
    shape[shape.index(batch)] = "batch"
    if path[-1] in ("keys", "values") or "compressed_states" in path:
        shape[-2] = "past"
        return Slot(path, tensor.dtype, shape)
    start = start_of(value)
    if math.isnan(start) or (start and tensor.is_floating_point()):
        raise Untraceable("it has a state that does not start as zeros")
    return Slot(path, tensor.dtype, shape, int(start))


class State:
    """From the cache after a first call on one token in each of `batch` rows."""

    def __init__(self, eager: Eager, model: Any, cache: Any, batch: int) -> None:
        self._eager = eager
        self._modules = dict(model.named_modules())
        self._cache = cache
        self._spare = spare_rows(model.config)
        self.slots = [
            slot_of(path, x, eager.tracer.memory.read(x), batch)
            for path, x in self._leaves(cache).items()
            if isinstance(x, torch.Tensor) and batch in x.shape
        ]
        self._numbers: dict[Path, Any] = {}

    @property
    def grows(self) -> bool:
        return any(slot.grows for slot in self.slots)

    @property
    def takes_padding(self) -> bool:
        """Compressed keys leave padding out, so their rows would not be the tokens'."""
        return self.grows and not any("compressed_states" in x.path for x in self.slots)

    @property
    def windows(self) -> set[int]:
        layers = layers_of(self._cache)
        windowed = (x for x in layers if isinstance(x, DynamicSlidingWindowLayer))
        return {x.sliding_window for x in windowed if x.keys is not None}

    def install(self, tensors: list[Any], past: Any) -> Any:
        """Gives the cache for a call. Its other tensors are not known."""
        eager = self._eager
        pairs = zip(self.slots, tensors, strict=True)
        given = {slot.path: self._shifted(x, slot.start) for slot, x in pairs}
        self._numbers = {}
        for path, x in leaves(self._cache):
            tensor = isinstance(x, torch.Tensor)
            if "cumulative_length" in str(path[-1]) and self.grows:
                given[path] = (
                    eager.traced(torch.full_like, (x, past), {}) if tensor else past
                )
            elif not tensor:
                self._numbers[path] = x
            elif path not in given:
                given[path] = eager.input(x.shape, x.dtype)
        for path, x in given.items():
            if path[0] == MODULES:
                setattr(self._modules[path[1]], str(path[2]), x)
        cache = rebuilt(self._cache, given)
        for layer in layers_of(cache):
            if isinstance(layer, DynamicLayer):
                make_growing(layer, self._spare)
        return cache

    def after(self, cache: Any, sizes: Mapping[Any, Any]) -> list[torch.Tensor]:
        """The tensor of each slot, once a call has returned `cache`."""
        found = self._leaves(cache)
        for path, x in self._numbers.items():
            if str(found.get(path)) != str(x):
                raise Untraceable(f"its cache counts in Python, in {path[-1]}")
        if added := [x for x in dict(leaves(cache)) if x not in self._known]:
            raise Untraceable(f"its cache gains a {added[0][-1]} after the first call")
        ends = {**sizes, "past": sizes["past"] + sizes["new"]}
        for slot in self.slots:
            x = found[slot.path]
            wanted = [str(ends.get(extent, extent)) for extent in slot.shape]
            if x.dtype != slot.dtype or list(map(str, x.shape)) != wanted:
                raise Untraceable(
                    f"its state {slot.name} neither keeps its type nor gains a row "
                    "for each token"
                )
        return [self._shifted(found[x.path], -x.start) for x in self.slots]

    def _shifted(self, x: torch.Tensor, by: int) -> Any:
        """A copy, which the model may write."""
        if by:
            return self._eager.traced(torch.add, (x, by), {})
        return self._eager.traced(torch.clone, (x,), {})

    @functools.cached_property
    def _known(self) -> set[Path]:
        return set(dict(leaves(self._cache)))

    def _leaves(self, cache: Any) -> dict[Path, Any]:
        return dict(leaves(cache)) | {
            (MODULES, name, attribute): x
            for name, module in self._modules.items()
            for attribute, x in vars(module).items()
            if type(x) is FakeTensor
        }
