"""Graft inside PyTorch."""

from . import _transformers
from ._attention import attention
from ._compile import backend, fuse
from ._sdpa import scaled_dot_product_attention

__all__ = ["attention", "backend", "fuse", "scaled_dot_product_attention"]

_transformers.register()
