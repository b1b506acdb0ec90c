"""The Python objects that a trace read, in a form that each call can check again."""

import functools
import gc
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ingot._jit.effects import CarriedState
from ingot.capture.python.heap import Heap
from ingot.capture.python.introspection import tables_of
from ingot.capture.python.places import (
    ABSENT,
    PLAIN,
    ClassItem,
    ContainerContents,
    DescriptorSlot,
    Gradient,
    Item,
    MemberNames,
    Place,
    is_a,
    is_same,
)
from ingot.capture.python.purity import is_built_in

_ANY_TENSOR = object()
"""The expected value where a tensor was. The tensor may be replaced, and is not kept alive."""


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
class LiveTensor:
    """A tensor that each call fetches anew: `container[key]`, or `container()` if key is None."""

    container: Any
    key: Any
    path: str

    def get(self) -> Any:
        try:
            return self.container() if self.key is None else self.container[self.key]
        except LookupError:
            return ABSENT


class Dependencies:
    """The expected value of each place that a trace read, and the tensors that it found there."""

    def __init__(self, heaps: Sequence[Heap], used: Collection[int], carried: CarriedState) -> None:
        """Records the present values, so the objects must be as the traces found them.

        `used` has the ids of the tensors that the trace took. The `carried` places are skipped.
        """
        tensors = {k: x for heap in heaps for k, x in heap.tensors.items()}
        places = {x: None for heap in heaps for x in (*heap.reads, *heap.overwritten)}
        owners = {id(place.owner) for place in places}
        # A tensor that is a key, or whose own attributes were read, is pinned: it may not be replaced.
        pinned = {
            k for k, x in tensors.items() if not owners.isdisjoint(map(id, (x, *tables_of(x))))
        }
        keyed = (
            x.get()[::2] for x in places if isinstance(x, ContainerContents) and is_a(x.owner, dict)
        )
        pinned.update(id(key) for keys in keyed for key in keys if is_a(key, Tensor))
        self._expected = {x: _expectation(x, pinned) for x in places if not carried.covers(x)}
        self.live = [
            live
            for place in self._expected
            for live in _tensors_in(place)
            if id(live.get()) in used
        ]
        # A tensor in a tuple or a `partial` cannot be replaced, so it is held directly.
        immutable_paths = {
            identity: heap.path_of(tensors[identity])
            for heap in heaps
            for identity, holder in heap.held_immutably
            if identity in used and not (holder and carried.covers(holder))
        }
        for identity, path in sorted(immutable_paths.items(), key=itemgetter(1)):
            self.live.append(LiveTensor((tensors[identity],), 0, path))
        self._objects = {
            identity: (x, type(x), _attribute_table(x), heap.path_of(x))
            for heap in heaps
            for identity, x in heap.inspected.items()
            if not is_built_in(type(x)) or type(x).__name__ == "_local"  # `threading.local`
        }

    def changes(self) -> Iterator[str]:
        """Describes each thing that no longer has its expected value."""
        for value, kind, table, path in self._objects.values():
            if type(value) is not kind or _attribute_table(value) is not table:
                yield f"{path} has changed its class or its attributes"
        for place, expected in self._expected.items():
            now = place.get()
            if not isinstance(place, ContainerContents):
                yield from _difference(place.path, now, expected)
            elif len(now) != len(expected) or place.key in (np.ndarray, set):
                if not is_same(now, expected):
                    yield f"{place.path} has changed"
            else:
                for label, item, wanted in zip(place.labels(now), now, expected, strict=True):
                    yield from _difference(place.path + label, item, wanted)

    def watch(
        self,
        live: Sequence[LiveTensor],
        shared: Collection[int],
        settings: Sequence[Callable[[], object]],
    ) -> Watch:
        """Returns a Watch that holds while every place and setting keeps its present object.

        The `live` tensors may be replaced, except those whose `id` is `shared` by several places.
        """
        items, sequences, queries = list[Any](), list[Any](), list[Any]()
        fetched = {(id(x.container), x.key) for x in live if id(x.get()) not in shared}
        for place, expected in self._expected.items():
            owner, now = place.owner, place.get()
            if isinstance(place, Item | ClassItem):
                # A class's `vars` is a read-only proxy, whose only referent is the real dict.
                table = gc.get_referents(vars(owner))[0] if isinstance(place, ClassItem) else owner
                if expected is not _ANY_TENSOR or (id(table), place.key) not in fetched:
                    items += table, place.key, _weak_if_tensor(now)
            elif isinstance(place, Gradient):
                if expected is not _ANY_TENSOR or id(now) in shared:
                    queries += place.get, _weak_if_tensor(now)
                else:
                    queries += functools.partial(_has_tensor, place), True
            elif isinstance(place, MemberNames):
                sequences += vars(owner) if is_a(owner, type) else owner, now
            elif isinstance(place, DescriptorSlot):
                ask = functools.partial(place.key.__get__, owner)
                queries += place.get if now is ABSENT else ask, _weak_if_tensor(now)
            elif type(owner) in (dict, OrderedDict, defaultdict):
                sequences += owner, tuple(map(_weak_if_tensor, now[::2]))
                if now:  # It has keys and values in turn.
                    sequences += owner.values(), tuple(map(_weak_if_tensor, now[1::2]))
            elif type(owner) in (list, deque, set):
                sequences += owner, tuple(map(_weak_if_tensor, now))
            else:
                queries += functools.partial(place.holds, now), True
        for setting in settings:
            answer = setting()
            if answer is setting():
                queries += setting, answer
            else:  # Each call returns a new object, so compare by value.
                queries += functools.partial(_returns, setting, answer), True
        return Watch(
            tuple(x for each in live for x in (each.container, each.key)),
            tuple(items),
            tuple(sequences),
            tuple(x for each in self._objects.values() for x in each[:3]),
            tuple(queries),
        )


def _attribute_table(value: object) -> object:
    return next(iter(tables_of(value)), None)


def _expectation(place: Place, pinned: Collection[int]) -> Any:
    def expect(value: object) -> object:
        return _ANY_TENSOR if is_a(value, Tensor) and id(value) not in pinned else value

    value = place.get()
    return tuple(map(expect, value)) if isinstance(place, ContainerContents) else expect(value)


def _tensors_in(place: Place) -> Iterator[LiveTensor]:
    value = place.get()
    if isinstance(place, ContainerContents):
        for at, (item, label) in enumerate(zip(value, place.labels(value), strict=True)):
            if is_a(item, Tensor):
                yield LiveTensor(*_access(place, value, at), place.path + label)
    elif is_a(value, Tensor) and isinstance(place, Item):
        yield LiveTensor(place.owner, place.key, place.path)
    elif is_a(value, Tensor):
        yield LiveTensor(place.get, None, place.path)


def _access(place: ContainerContents, contents: Sequence[Any], at: int) -> tuple[Any, Any]:
    """The quickest container and key for a `LiveTensor`."""
    if type(place.owner) is list:
        return place.owner, at
    if is_a(place.owner, dict) and at % 2 == 0:  # It is pinned.
        return (contents[at],), 0
    if type(place.owner) is dict and is_a(contents[at - 1], str):
        return place.owner, contents[at - 1]
    return functools.partial(_item, place, at), None


def _item(place: ContainerContents, position: int) -> Any:
    return place.get()[position]


def _has_tensor(place: Place) -> bool:
    return place.get() is not None


def _weak_if_tensor(value: object) -> object:
    return weakref.ref(value) if is_a(value, Tensor) else value


def _returns(setting: Callable[[], object], answer: object) -> bool:
    return setting() == answer


def _difference(path: str, now: object, expected: object) -> Iterator[str]:
    if expected is _ANY_TENSOR:
        if not is_a(now, Tensor):
            yield f"{path} is no longer a tensor"
    elif is_same(now, expected):
        return
    elif expected is ABSENT:
        yield f"{path} is new"
    elif now is not ABSENT and is_a(now, PLAIN) and is_a(expected, PLAIN):
        yield f"{path} is {now!r:.40}, not {expected!r:.40}"
    else:
        yield f"{path} has changed"
