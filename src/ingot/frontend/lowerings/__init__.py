"""The lowerings from ATen operators and `prims` to primitives, a module for each family.

Each module here that has a `TABLE` is found by itself.
"""

import importlib
import pkgutil
from types import MappingProxyType

from ingot.frontend.lowering import Table
from ingot.frontend.lowerings.common import merge

_MODULES = [importlib.import_module(x.name) for x in pkgutil.iter_modules(__path__, f"{__name__}.")]

LOWERINGS: Table = MappingProxyType(merge(x.TABLE for x in _MODULES if hasattr(x, "TABLE")))
