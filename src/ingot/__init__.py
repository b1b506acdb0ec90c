"""Compiles PyTorch models into small, fast C. Every name not listed here is private."""

from typing import TYPE_CHECKING

from ingot import stored_names
from ingot._jit.public import jit, synchronize
from ingot.api import build, compile, pack
from ingot.custom_ops.public import Library
from ingot.errors import FormatError, IngotError, InputError, ToolchainError, UnsupportedError
from ingot.lower.policy.public import Decompositions, decomposition
from ingot.runtime import Model, load
from ingot.tools.public import explain, profile, verify

__all__ = [
    "Decompositions",
    "FormatError",
    "IngotError",
    "InputError",
    "Library",
    "Model",
    "Tokenizer",
    "ToolchainError",
    "UnsupportedError",
    "build",
    "compile",
    "decomposition",
    "explain",
    "jit",
    "load",
    "pack",
    "profile",
    "synchronize",
    "verify",
]

if TYPE_CHECKING:
    from ingot.tasks.tokenizer.public import Tokenizer
else:

    def __getattr__(name: str) -> object:
        """A tokenizer is a module of PyTorch's, which loading a model must not import."""
        if name != "Tokenizer":
            raise AttributeError(f"module 'ingot' has no attribute {name!r}")
        from ingot.tasks.tokenizer.public import Tokenizer

        return Tokenizer


stored_names.register()
