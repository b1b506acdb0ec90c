"""Loads and calls compiled models. It needs neither PyTorch nor a C compiler."""

from ingot.runtime.loading import load
from ingot.runtime.model import Model

__all__ = ["Model", "load"]
