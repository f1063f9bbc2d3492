"""What a model keeps between calls, found by looking at the cache that it returns."""

import copy
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

# The attributes, keys and indices that lead from the cache to one of its parts.
Path: TypeAlias = tuple[str | int, ...]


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


def rebuilt(holder: Any, given: Mapping[Path, Any], path: Path = ()) -> Any:
    """A copy with other leaves, in which a layer with a window keeps every token."""
    if path in given or isinstance(holder, torch.Tensor):
        return given.get(path, holder)
    inner = {key: rebuilt(x, given, (*path, key)) for key, x in parts(holder).items()}
    if isinstance(holder, list | tuple):
        return type(holder)(inner.values())
    if not inner and not isinstance(holder, dict):
        return holder
    made = copy.copy(holder)
    (made if isinstance(made, Mapping) else vars(made)).update(inner)
    if isinstance(made, DynamicLayer):
        made.get_seq_length = lambda: made.keys.shape[-2] if made.is_initialized else 0
    if isinstance(made, DynamicSlidingWindowLayer):
        # The mask has the window, and the decoder drops what that hides.
        for method in (DynamicLayer.update, DynamicLayer.get_mask_sizes):
            setattr(made, method.__name__, functools.partial(method, made))
    return made


def name_of(path: Path) -> str:
    """As "3.key" or "3.conv", for layers[3].keys and layers[3].conv_states[0]."""
    name = ".".join(map(str, path)).removeprefix("layers.")
    return re.sub(r"_states(\.0)?$|(?<=\.key)s$|(?<=\.value)s$", "", name)


@dataclass
class Slot:
    """A tensor of the state."""

    path: Path
    dtype: torch.dtype
    # A number, "batch" or "past" for each axis.
    shape: list[int | str]

    @property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def grows(self) -> bool:
        return "past" in self.shape

    @property
    def takes_prompts(self) -> bool:
        """Code that scans a prompt loops over it, or does not start from the state."""
        return self.grows or "conv_states" in self.path


class State:
    """From the cache after a first call on one token in each of `batch` rows."""

    def __init__(self, cache: Any, batch: int) -> None:
        self._cache = cache
        self.slots: list[Slot] = []
        # Those that hold the number of tokens so far, with the type of any tensor.
        self._counters: dict[Path, torch.dtype | None] = {}
        for path, x in leaves(cache):
            if isinstance(x, torch.Tensor) and batch in x.shape:
                shape: list[int | str] = list(x.shape)
                shape[shape.index(batch)] = "batch"
                if path[-1] in ("keys", "values"):
                    shape[-2] = "past"
                self.slots.append(Slot(path, x.dtype, shape))
            elif "cumulative_length" in str(path[-1]):
                self._counters[path] = getattr(x, "dtype", None)

    def cache(self, tensors: list[torch.Tensor], past: Any) -> Any:
        given = {slot.path: x for slot, x in zip(self.slots, tensors, strict=True)}
        for path, dtype in self._counters.items():
            given[path] = past if dtype is None else torch.full((), past, dtype=dtype)
        return rebuilt(self._cache, given)

    def tensors(self, cache: Any) -> list[torch.Tensor]:
        found = dict(leaves(cache))
        return [found[slot.path] for slot in self.slots]
