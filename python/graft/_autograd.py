"""What PyTorch asks of a call that works on its tensors outside autograd."""

import sys
from collections.abc import Mapping
from typing import TypeAlias

from ._arrays import Array, is_torch
from ._errors import Error

Named: TypeAlias = Mapping[str, Array | None]


def tensors(*groups: Named) -> list[tuple[str, Array]]:
    return [(name, x) for group in groups for name, x in group.items() if is_torch(x)]


def check(read: Named, written: Named) -> None:
    """Refuses what PyTorch's own functions refuse when they are given `out=`."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    for name, x in tensors(read, written):
        if x.requires_grad and torch.is_grad_enabled():
            raise Error(
                f"{name} requires a gradient, but this call records no gradients; "
                "use graft.torch.attention, or torch.no_grad()"
            )
        if torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
            raise Error(f"{name} has a tangent, but this call computes none")
    for name, x in tensors(written):
        if x.is_inference() and not torch.is_inference_mode_enabled():
            raise Error(
                f"{name} was made in inference mode, and cannot be written outside it"
            )


class Writing:
    """Tells autograd of writes, so that a backward pass refuses the old values."""

    def __init__(self, written: Named) -> None:
        self._written = written

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, raised: object, _traceback: object) -> None:
        # A refused call has written nothing; an interrupted one may have.
        if not isinstance(raised, Error | TypeError):
            for _, x in tensors(self._written):
                sys.modules["torch"].autograd.graph.increment_version(x)
