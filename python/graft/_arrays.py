"""NumPy arrays and PyTorch tensors, to and from the library."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ._errors import Error

# A NumPy array or a PyTorch tensor. PyTorch is optional, so it has no type here.
Array: TypeAlias = Any
Operands: TypeAlias = dict[str, tuple[Any, int | None]]

# DLPack's code and bits for each type, under the name that both frameworks use.
DLPACK = {
    "bool": (6, 8),
    "int8": (0, 8),
    "int16": (0, 16),
    "int32": (0, 32),
    "int64": (0, 64),
    "uint8": (1, 8),
    "uint16": (1, 16),
    "uint32": (1, 32),
    "uint64": (1, 64),
    "float8_e4m3fn": (10, 8),
    "float16": (2, 16),
    "bfloat16": (4, 16),
    "float32": (2, 32),
    "float64": (2, 64),
}
NAMES = {code: name for name, code in DLPACK.items()}
# NumPy has these only through ml_dtypes, and exports neither.
EXTENSIONS = {np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)}


def is_torch(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def operand(name: str, x: Array, written: bool) -> tuple[Any, int | None]:
    if is_torch(x):
        # Unlike __dlpack__, this makes no stream wait for another.
        return sys.modules["torch"].to_dlpack(x.detach()), None
    if not isinstance(x, np.ndarray):
        kind = type(x).__name__
        raise TypeError(f"{name} is a {kind}, not a NumPy array or a PyTorch tensor")
    if x.dtype.name not in DLPACK:
        raise Error(f"{name}: {x.dtype} is none of {', '.join(DLPACK)}", "unsupported")
    plain = x.dtype.isnative and x.flags.aligned
    if written and not (plain and x.flags.writeable):
        raise Error(f"{name} must be writeable, aligned and in native byte order")
    if not plain:
        x = x.astype(x.dtype.newbyteorder("="))
    if x.dtype in EXTENSIONS:
        return x.view(f"u{x.itemsize}"), DLPACK[x.dtype.name][0]
    return x, None


def operands(
    read: Mapping[str, Array | None], written: Mapping[str, Array | None] | None = None
) -> Operands:
    """Views of the tensors that are present."""
    return {
        name: operand(name, x, tensors is written)
        for tensors in (read, written or {})
        for name, x in tensors.items()
        if x is not None
    }


def on_host(inputs: Mapping[str, Array]) -> Operands:
    """A model's inputs, which may also be lists and numbers."""
    return operands(
        {name: x.cpu() if is_torch(x) else np.asarray(x) for name, x in inputs.items()}
    )


def settled(weights: Mapping[str, Array]) -> dict[str, Array]:
    """Dense, and with all work on them done. Only what is not dense is copied."""
    dense: dict[str, Array] = {
        name: x.detach().contiguous()
        if is_torch(x)
        else np.require(x, np.asarray(x).dtype.newbyteorder("="), ["C", "A"])
        for name, x in weights.items()
    }
    for device in {x.device for x in dense.values() if is_torch(x) and x.is_cuda}:
        sys.modules["torch"].cuda.synchronize(device)
    return dense


def empty(like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
    """In the framework and on the device of `like`; by default of its type."""
    if is_torch(like):
        return like.new_empty(
            shape, dtype=dtype and getattr(sys.modules["torch"], dtype)
        )
    return np.empty(shape, dtype or like.dtype.newbyteorder("="))


def maker_of(x: Array) -> Callable[[], Array]:
    """Of dense tensors with the type, shape and device of `x`. It does not keep `x`."""
    one = empty(x, ())
    if not is_torch(x):
        return partial(np.empty, x.shape, one.dtype)
    torch = sys.modules["torch"]
    # This takes half the time of any call that is given the shape.
    pattern = one.expand(x.shape)
    return partial(torch.empty_like, pattern, memory_format=torch.contiguous_format)


def current_stream(x: Array) -> Callable[[], int]:
    """What gives PyTorch's stream on the device of `x`, or 0 on the CPU."""
    if not getattr(x, "is_cuda", False):
        return int
    # What Inductor calls. torch.cuda.current_stream takes longer than a launch.
    return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, x.get_device())


def stream_of(x: Array) -> int:
    return current_stream(x)()


def from_result(
    result: tuple[NDArray[np.uint8], int, int, list[int]], like: Array = None
) -> Array:
    """A NumPy array, unless `like` is a PyTorch tensor."""
    data, code, bits, shape = result
    name = NAMES[code, bits]
    if not is_torch(like):
        return data.view(name).reshape(shape)
    if data.size == 0:
        return empty(like, shape, name)
    torch = sys.modules["torch"]
    return torch.from_numpy(data).view(getattr(torch, name)).view(shape).to(like.device)
