"""Tells quickly that nothing has changed since a call passed its guard."""

import operator
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

Items: TypeAlias = tuple[Any, ...]


class Watch(NamedTuple):
    containers: Items
    keys: Items
    values: Items
    """What must be under the last keys. Under those before them lie the live tensors."""
    collections: Items
    lengths: tuple[int, ...]
    settings: tuple[Callable[[], object], ...]
    answers: Items


def look_in_python(watch: Watch, arguments: Items) -> Items | None:
    """The arguments and then the live tensors, if all else is the very object that it was."""
    try:
        items = tuple(map(operator.getitem, watch.containers, watch.keys))
    except (LookupError, ValueError):
        return None
    live = len(items) - len(watch.values)
    now = (*items[live:], *map(operator.call, watch.settings))
    same = all(map(operator.is_, now, watch.values + watch.answers))
    fits = same and tuple(map(len, watch.collections)) == watch.lengths
    return arguments + items[:live] if fits else None


look: Callable[[Watch, Items], Items | None]
try:
    look = import_module("ingot.just_in_time._watch").look
except ImportError:
    look = look_in_python
