"""Compiles PyTorch models into small, fast C. Every name not listed here is private."""

from ingot.api import build, compile, pack
from ingot.decompose.public import Decompositions, decomposition
from ingot.errors import FormatError, IngotError, InputError, ToolchainError, UnsupportedError
from ingot.inspection.public import explain, profile, verify
from ingot.just_in_time.public import jit, synchronize
from ingot.library.public import Library
from ingot.runtime import Model, load

__all__ = [
    "Decompositions",
    "FormatError",
    "IngotError",
    "InputError",
    "Library",
    "Model",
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
