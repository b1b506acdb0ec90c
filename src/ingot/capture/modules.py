"""Finds the modules that a source uses, and their buffers."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


def modules_of(source: Any) -> list[nn.Module]:
    """The modules that a source is seen to use. Their buffers can be state, and have names."""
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


def own_buffers(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_buffers(recurse=False, remove_duplicate=False))


def all_buffers(roots: Sequence[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    """Each with the module that holds it, and its name there."""
    return [
        (module, name, buffer)
        for module in dict.fromkeys(x for root in roots for x in root.modules())
        for name, buffer in own_buffers(module).items()
    ]
