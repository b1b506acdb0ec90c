"""What a trace read of the program's objects, in a form that each call can check again."""

import functools
import gc
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ingot._jit.effects import Carried
from ingot.capture.python.heap import Heap
from ingot.capture.python.introspection import tables_of
from ingot.capture.python.places import (
    ABSENT,
    PLAIN,
    ClassItem,
    ContainerContents,
    DescriptorSlot,
    Item,
    MemberNames,
    Place,
    is_a,
    is_same,
)
from ingot.capture.python.purity import is_built_in

_ANY_TENSOR = object()
"""Is expected in place of a tensor, which may be replaced and must not be kept alive."""


class Watch(NamedTuple):
    """The identity checks that `check_watch` makes on every call.

    Each field is a flat tuple of records. An expected value may be given by a weak reference.
    """

    live: tuple[Any, ...]
    """For each tensor to fetch: a container and a key, or a function and None."""
    items: tuple[Any, ...]
    """A dict, a key, and the expected value."""
    sequences: tuple[Any, ...]
    """A sized iterable, and a tuple of its expected items."""
    objects: tuple[Any, ...]
    """An object, its expected class, and its expected `__dict__` or None."""
    queries: tuple[Any, ...]
    """A function, and its expected result."""
    absent: object = ABSENT
    """The expected value of a key that must be missing."""


@dataclass(frozen=True)
class Live:
    """Where a call finds a tensor: under a key, or without one by calling the container."""

    container: Any
    key: Any
    path: str

    def get(self) -> Any:
        try:
            return self.container() if self.key is None else self.container[self.key]
        except LookupError:
            return ABSENT


class Dependencies:
    def __init__(self, heaps: Sequence[Heap], used: Collection[int], carried: Carried) -> None:
        """`used` has the identities of the tensors that the trace took. `carried` is left out.

        The objects must be as the traces found them.
        """
        tensors = {k: x for heap in heaps for k, x in heap.tensors.items()}
        places = {x: None for heap in heaps for x in (*heap.reads, *heap.overwritten)}
        read = {id(place.owner) for place in places}
        # A tensor whose own attributes were read cannot be exchanged for another.
        fixed = {k for k, x in tensors.items() if any(id(table) in read for table in tables_of(x))}
        self._expected = {x: _expectation(x, fixed) for x in places if not carried.covers(x)}
        self.live = [
            live
            for place in self._expected
            for live in _tensors_in(place)
            if id(live.get()) in used
        ]
        held = {
            identity: heap.path_of(tensors[identity])
            for heap in heaps
            for identity, holder in heap.held_immutably
            if identity in used and not (holder and carried.covers(holder))
        }
        self.live += (Live((tensors[x],), 0, held[x]) for x in sorted(held, key=held.__getitem__))
        self._objects = {
            identity: (x, type(x), next(iter(tables_of(x)), None), heap.path_of(x))
            for heap in heaps
            for identity, x in heap.inspected.items()
            if not is_built_in(type(x)) or type(x).__name__ == "_local"
        }

    def changes(self) -> Iterator[str]:
        for value, kind, table, path in self._objects.values():
            if type(value) is not kind or next(iter(tables_of(value)), None) is not table:
                yield f"{path} has changed its class or its attributes"
        for place, expected in self._expected.items():
            now = place.get()
            if not isinstance(place, ContainerContents):
                yield from _difference(place.path, now, expected)
            elif len(now) != len(expected) or place.key in (np.ndarray, set):
                yield from () if is_same(now, expected) else [f"{place.path} has changed"]
            else:
                for label, item, wanted in zip(place.labels(now), now, expected, strict=True):
                    yield from _difference(place.path + label, item, wanted)

    def watch(self, live: Sequence[Live], settings: Sequence[Callable[[], object]]) -> Watch:
        """For as long as all stays the very object that it is now."""
        items, sequences, answers = list[Any](), list[Any](), list[Any]()
        looked_up = {(id(x.container), x.key) for x in live}
        for place, expected in self._expected.items():
            owner, now = place.owner, place.get()
            if isinstance(place, Item | ClassItem):
                table = gc.get_referents(vars(owner))[0] if isinstance(place, ClassItem) else owner
                if expected is not _ANY_TENSOR or (id(table), place.key) not in looked_up:
                    items += table, place.key, _weak(now)
            elif isinstance(place, MemberNames):
                sequences += vars(owner) if is_a(owner, type) else owner, now
            elif isinstance(place, DescriptorSlot):
                ask = functools.partial(place.key.__get__, owner)
                answers += place.get if now is ABSENT else ask, _weak(now)
            elif type(owner) in (dict, OrderedDict):
                sequences += owner, tuple(map(_weak, now[::2]))
                sequences += (owner.values(), tuple(map(_weak, now[1::2]))) if now else ()
            elif type(owner) in (list, deque, set):
                sequences += owner, tuple(map(_weak, now))
            else:
                answers += functools.partial(place.holds, now), True
        for setting in settings:
            answer = setting()
            is_unique = answer is setting()
            answers += (
                (setting, answer)
                if is_unique
                else (functools.partial(_gives, setting, answer), True)
            )
        return Watch(
            tuple(x for each in live for x in (each.container, each.key)),
            tuple(items),
            tuple(sequences),
            tuple(x for each in self._objects.values() for x in each[:3]),
            tuple(answers),
        )


def _expectation(place: Place, fixed: Collection[int]) -> Any:
    def of(value: object) -> object:
        return _ANY_TENSOR if is_a(value, Tensor) and id(value) not in fixed else value

    return tuple(map(of, place.get())) if isinstance(place, ContainerContents) else of(place.get())


def _tensors_in(place: Place) -> Iterator[Live]:
    value = place.get()
    if isinstance(place, ContainerContents):
        for at, (item, label) in enumerate(zip(value, place.labels(value), strict=True)):
            if is_a(item, Tensor) and type(place.owner) is list:
                yield Live(place.owner, at, place.path + label)
            elif is_a(item, Tensor):
                yield Live(functools.partial(_item, place, at), None, place.path + label)
    elif is_a(value, Tensor) and isinstance(place, Item):
        yield Live(place.owner, place.key, place.path)
    elif is_a(value, Tensor):
        yield Live(place.get, None, place.path)


def _item(place: ContainerContents, position: int) -> Any:
    return place.get()[position]


def _weak(value: object) -> object:
    return weakref.ref(value) if is_a(value, Tensor) else value


def _gives(setting: Callable[[], object], answer: object) -> bool:
    return setting() == answer


def _difference(path: str, now: object, expected: object) -> Iterator[str]:
    if expected is _ANY_TENSOR:
        yield from () if is_a(now, Tensor) else [f"{path} is no longer a tensor"]
    elif is_same(now, expected):
        return
    elif expected is ABSENT:
        yield f"{path} is new"
    elif now is not ABSENT and is_a(now, PLAIN) and is_a(expected, PLAIN):
        yield f"{path} is {now!r:.40}, not {expected!r:.40}"
    else:
        yield f"{path} has changed"
