"""Graft inside PyTorch."""

from ._attention import attention

__all__ = ["attention"]
