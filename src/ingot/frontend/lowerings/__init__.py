"""The lowerings from ATen operators and `prims` to primitives, a module for each family.

Each module here that has a `TABLE` is found by itself. Tables go by name, since an operator may be
missing: PyTorch removes some, and those of other libraries exist only once they are imported.
"""

import importlib
import pkgutil
from types import MappingProxyType

from ingot.frontend.lowering import Lowering, OpOverload, Table
from ingot.frontend.lowerings.common import merge

_MODULES = [importlib.import_module(x.name) for x in pkgutil.iter_modules(__path__, f"{__name__}.")]

LOWERINGS: Table = MappingProxyType(merge(x.TABLE for x in _MODULES if hasattr(x, "TABLE")))


def lowering_of(operator: OpOverload) -> Lowering | None:
    return LOWERINGS.get(str(operator))
