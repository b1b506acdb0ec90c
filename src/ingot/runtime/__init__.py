"""Loads and calls compiled models. It needs neither PyTorch nor a C compiler."""

from ingot.runtime.model import Model, load

__all__ = ["Model", "load"]
