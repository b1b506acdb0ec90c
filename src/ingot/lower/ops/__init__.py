"""The lowerings and decompositions of ATen operators, in a package for each family.

A module's lowerings are its `TABLE`. Its decompositions are in a `Category` for each category that
they belong to: usually `RULES`, and `GRADIENTS` for backward operators. All are collected here, so
a new module needs no registration. Tables are keyed by name, since an operator may be missing:
PyTorch removes some, and those of other packages exist only once they are imported.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from types import MappingProxyType

from ingot.lower.lowering import Lowering, OpOverload
from ingot.lower.ops.common import by_full_name, merge
from ingot.lower.policy.registry import Category
from ingot.lower.rule import Rule

_NAMES = [module.name for module in pkgutil.walk_packages(__path__, f"{__name__}.")]
_MODULES = [importlib.import_module(name) for name in _NAMES]
_TABLES = [by_full_name(module.TABLE) for module in _MODULES if hasattr(module, "TABLE")]
_CATEGORIES = [x for module in _MODULES for x in vars(module).values() if isinstance(x, Category)]

LOWERINGS: Mapping[str, Lowering] = MappingProxyType(merge(_TABLES))
"""By the full name of each overload."""

RULES: Mapping[OpOverload, Rule] = MappingProxyType(merge(_CATEGORIES))

CURATED: Mapping[str, str] = {
    f"aten.{name}": category.name for category in _CATEGORIES for name in category.curated
}
"""The category of each operator whose rule in PyTorch is trusted, by packet or overload.

Left out are the rules that disagree with eager, read strides or data, or unroll a loop.
"""


def lowering_of(operator: OpOverload) -> Lowering | None:
    return LOWERINGS.get(str(operator))
