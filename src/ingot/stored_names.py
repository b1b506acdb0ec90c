"""Lets pickles from earlier releases find the functions and classes that they name.

A pickle, and so a `.pt2` or a checkpoint, holds the module of each such name. When one moves, its
old module gets a row here. Nothing else of that module is to be found under the old name.
"""

import importlib
import sys
from types import ModuleType

_MOVED = {
    "ingot.library.classes": ("restored", "ingot.custom_ops.classes"),
    "ingot.just_in_time.wrappers": ("wrap", "ingot._jit.wrappers"),
    "ingot.decompose.public": ("Decompositions", "ingot.lower.policy.public"),
}


class _FormerModule(ModuleType):
    """Imports the present module only when asked, since that may import PyTorch."""

    def __getattr__(self, name: str) -> object:
        stored_name, present_module = _MOVED[self.__name__]
        if name != stored_name:
            raise AttributeError(name)
        return getattr(importlib.import_module(present_module), name)


def register() -> None:
    for module in _MOVED:
        package = module.rpartition(".")[0]
        sys.modules[package], sys.modules[module] = ModuleType(package), _FormerModule(module)
