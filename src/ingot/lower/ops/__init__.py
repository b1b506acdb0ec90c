"""The lowerings and decompositions of ATen operators, in a package for each family.

A module's lowerings are its `TABLE`, and its decompositions are its `RULES`. Both are collected
here, so a new module needs no registration. Tables go by name, since an operator may be missing:
PyTorch removes some, and those of other packages exist only once they are imported.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from types import MappingProxyType

from ingot.lower.lowering import Lowering, OpOverload, Table
from ingot.lower.ops.common import merge
from ingot.lower.policy.registry import Category, Registry

_NAMES = [module.name for module in pkgutil.walk_packages(__path__, f"{__name__}.")]
_MODULES = [importlib.import_module(name) for name in _NAMES]
_CATEGORIES: list[Category] = [x.RULES for x in _MODULES if hasattr(x, "RULES")]

LOWERINGS: Table = MappingProxyType(merge(x.TABLE for x in _MODULES if hasattr(x, "TABLE")))

RULES = Registry(item for category in _CATEGORIES for item in category.items())

CURATED: Mapping[str, str] = {
    f"aten.{name}": category.name for category in _CATEGORIES for name in category.curated
}
"""The category of each operator whose rule in PyTorch is trusted, by packet or overload.

Left out are the rules that disagree with eager, read strides or data, or unroll a loop.
"""


def lowering_of(operator: OpOverload) -> Lowering | None:
    return LOWERINGS.get(str(operator))
