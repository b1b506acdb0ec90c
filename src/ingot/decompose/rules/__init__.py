"""Ingot's own rules, and the names of those of PyTorch's that it trusts, by category.

Each module here that has a `Category` called `RULES` is found by itself. Left out of the curated
names are the rules that disagree with eager, read strides or data, or unroll a loop.
"""

import importlib
import pkgutil
from collections.abc import Mapping

from ingot.decompose.registry import Category, Registry

_MODULES = [importlib.import_module(x.name) for x in pkgutil.iter_modules(__path__, f"{__name__}.")]
_GROUPS: list[Category] = [module.RULES for module in _MODULES if hasattr(module, "RULES")]

RULES = Registry(item for group in _GROUPS for item in group.items())

CURATED: Mapping[str, str] = {
    f"aten.{name}": group.name for group in _GROUPS for name in group.curated
}
"""The category of each trusted operator, by the name of its packet or its overload."""
