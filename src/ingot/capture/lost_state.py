"""Warns of Python state that a model changes as it is traced, and that no compiled call will."""

import contextlib
import functools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ingot.frontend.diagnostics import LostStateWarning

_MOST_ITEMS = 4096
"""A larger container is taken for data, such as a vocabulary."""
_MEMBERS = ("_parameters", "_buffers", "_modules")
_LIBRARIES = sys.stdlib_module_names | {"torch", "ingot"}
_MISSING = object()


@contextlib.contextmanager
def undoing_assignments(roots: Sequence[nn.Module]) -> Iterator[None]:
    before = [(spell, table, _items(table)) for spell, table in _tables(roots)]
    lost: list[str] = []
    try:
        yield
    finally:
        for spell, table, old in before:
            keys = [k for k, new in _items(table).items() if _differs(old.get(k, _MISSING), new)]
            lost += map(spell, keys)
            if keys:
                _restore(table, old, keys)
    if lost:
        warnings.warn(
            f"the model assigns to {', '.join(sorted(lost))}, which the compiled model will not "
            "do; use register_buffer for whatever must last from one call to the next",
            LostStateWarning,
            stacklevel=1,
        )


def _tables(roots: Sequence[nn.Module]) -> Iterator[tuple[Callable[[Any], str], Any]]:
    """The dicts and lists in the model, each after what gives the path of its items."""
    pending: deque[tuple[str, Any]] = deque(("", root) for root in roots)
    seen = set()
    while pending:
        path, value = pending.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | deque):
            if len(value) <= _MOST_ITEMS:
                spell = functools.partial("{}[{!r}]".format, path)
                yield spell, value
                pending += ((spell(key), x) for key, x in _items(value).items())
        elif isinstance(value, nn.Module | SimpleNamespace) or _is_users(value):
            spell, attributes = functools.partial("{}{}".format, path and f"{path}."), vars(value)
            for table in (attributes, *(attributes[x] for x in _MEMBERS if x in attributes)):
                if isinstance(table, dict):
                    seen.add(id(table))
                    yield spell, table
                    pending += ((spell(k), x) for k, x in table.items() if not _is_cache(k))


def _is_users(value: object) -> bool:
    is_plain = hasattr(value, "__dict__") and not isinstance(value, Tensor | type)
    return is_plain and type(value).__module__.partition(".")[0] not in _LIBRARIES


def _is_cache(name: str) -> bool:
    """Recurrent layers keep their parameters in a list as well."""
    return name.startswith("_flat_weight")


def _items(table: Any) -> dict[Any, Any]:
    return dict(table) if isinstance(table, dict) else dict(enumerate(table))


def _differs(old: object, new: object) -> bool:
    """Only tensors and numbers count. The rest is mostly what libraries set up on first use."""
    if isinstance(new, Tensor):
        return new is not old
    if isinstance(old, int | float) and old is not new:
        return not isinstance(new, int | float) or old != new
    return False


def _restore(table: Any, old: dict[Any, Any], keys: Sequence[Any]) -> None:
    if not isinstance(table, dict):
        table.clear()
        table.extend(old.values())
        return
    for key in keys:
        if key in old:
            table[key] = old[key]
        else:
            del table[key]
