"""Temporary changes to PyTorch's tables."""

import contextlib
from typing import Any

from torch._ops import OpOverload


class Patches(contextlib.ExitStack):
    """Undoes its changes on exit."""

    def entry(self, table: dict[Any, Any], key: object, value: object) -> None:
        """Sets an entry of a table, or removes it if `value` is None."""
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        elif value is not None:
            self.callback(table.pop, key)
        if value is None:
            table.pop(key, None)
        else:
            table[key] = value

    def kernel(self, operator: OpOverload, key: object, kernel: object) -> None:
        """Sets or removes an operator's Python kernel for a dispatch key."""
        self.callback(operator._dispatch_cache.clear)
        self.entry(operator.py_kernels, key, kernel)
        operator._dispatch_cache.clear()
