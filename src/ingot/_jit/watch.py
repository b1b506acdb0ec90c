"""Tells quickly that nothing has changed since a call passed its guard."""

import operator
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

from ingot.capture.python.places import ABSENT

Items: TypeAlias = tuple[Any, ...]


class Watch(NamedTuple):
    """Each field is flat. An expected value may be a weak reference to the true one."""

    live: Items
    """A container and a key for each tensor; or a function and None."""
    items: Items
    """A dict, a key, and what must be under it."""
    sequences: Items
    """Something with a length, and a tuple of what iterating over it must give."""
    objects: Items
    """An object, its class, and its `__dict__` or None."""
    answers: Items
    """A function, and what it must give."""
    absent: object = ABSENT


def look_in_python(watch: Watch, arguments: Items) -> Items | None:
    """The arguments and then the live tensors, if all else is as it was and none occurs twice."""

    def rows(flat: Items, width: int) -> Any:
        return zip(*[iter(flat)] * width, strict=True)

    def fits(found: object, wanted: Any) -> bool:
        return found is wanted or (type(wanted) is weakref.ref and wanted() is found is not None)

    try:
        live = [x() if key is None else operator.getitem(x, key) for x, key in rows(watch.live, 2)]
        holds = (
            all(fits(dict.get(x, key, ABSENT), value) for x, key, value in rows(watch.items, 3))
            and all(
                len(x) == len(items) and all(map(fits, x, items))
                for x, items in rows(watch.sequences, 2)
            )
            and all(
                type(x) is kind and (table is None or x.__dict__ is table)
                for x, kind, table in rows(watch.objects, 3)
            )
            and all(fits(ask(), answer) for ask, answer in rows(watch.answers, 2))
        )
    except (LookupError, ValueError, AttributeError):
        return None
    found = (*arguments, *live)
    return found if holds and len({*map(id, found)}) == len(found) else None


look: Callable[[Watch, Items], Items | None]
try:
    look = import_module("ingot._jit._watch").look
except ImportError:
    look = look_in_python
