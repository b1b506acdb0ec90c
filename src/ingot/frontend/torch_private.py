"""The only module that touches PyTorch's private APIs. It works on PyTorch 2.11 and newer."""

from torch._ops import OpOverload

__all__ = ["OpOverload"]
