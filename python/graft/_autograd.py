"""What PyTorch asks of a call that works on its tensors outside autograd."""

import sys
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ._arrays import Array, is_torch
from ._errors import Error

Named: TypeAlias = Mapping[str, Array | None]


def check(tensors: Named, written: Sequence[str]) -> list[Array]:
    """Refuses what PyTorch's own functions refuse when they are given `out=`.

    Returns PyTorch's tensors among the written ones, for `note_writes`.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    if torch.is_grad_enabled():
        for name, x in tensors.items():
            if getattr(x, "requires_grad", False):
                raise Error(
                    f"{name} requires a gradient, but this call records no gradients; "
                    "use graft.torch.attention, or torch.no_grad()"
                )
    forward = torch.autograd.forward_ad
    if forward._current_level >= 0:
        for name, x in tensors.items():
            if is_torch(x) and forward.unpack_dual(x).tangent is not None:
                raise Error(f"{name} has a tangent, but this call computes none")
    own = []
    for name in written:
        x = tensors.get(name)
        if x is None or not isinstance(x, torch.Tensor):
            continue
        if x.is_inference() and not torch.is_inference_mode_enabled():
            raise Error(
                f"{name} was made in inference mode, and cannot be written outside it"
            )
        own.append(x)
    return own


def note_writes(written: Sequence[Array], raised: BaseException | None = None) -> None:
    """So that a backward pass refuses the old values."""
    # A refused call has written nothing; an interrupted one may have.
    if raised is None or not isinstance(raised, Error | TypeError):
        for x in written:
            sys.modules["torch"].autograd.graph.increment_version(x)
