"""Finds the modules that a source uses."""

import contextlib
import functools
import inspect
from typing import Any

from torch import nn


def modules_of(source: Any) -> list[nn.Module]:
    """The modules reachable from a callable. Their buffers can be state, and have names."""
    found: list[nn.Module] = []
    pending, seen = [source], set()
    while pending:
        item = pending.pop(0)
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, nn.Module):
            found.append(item)
        elif isinstance(item, functools.partial):
            pending += [item.func, *item.args, *item.keywords.values()]
        elif inspect.ismethod(item):
            pending.append(item.__self__)
        elif inspect.isfunction(item) and (item is source or not found):
            with contextlib.suppress(ValueError):  # A cell may be empty.
                used = inspect.getclosurevars(item)
                modules = (x for x in used.globals.values() if isinstance(x, nn.Module))
                pending += [*used.nonlocals.values(), *modules]
    return found
