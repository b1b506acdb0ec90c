"""Records the Python values that a run can reach, so that an arm's changes can be undone."""

import collections.abc
import gc
import itertools
import operator
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow.lists import GrowingList
from ingot.capture.python import purity
from ingot.capture.python.heap import Heap
from ingot.capture.python.introspection import tables_of
from ingot.capture.python.observer import unobserved
from ingot.capture.python.places import (
    MUTABLE,
    PLAIN,
    Absent,
    ContainerContents,
    DescriptorSlot,
    Place,
    cell_place,
    is_a,
    is_same,
)

Contents: TypeAlias = tuple[Any, ...]
"""The value of each of an object's `places_in`."""

_ATOMS = (*PLAIN, Tensor, Absent, type, types.ModuleType, types.CodeType, types.FrameType)
_TEE: type = type(itertools.tee(())[0])
_COMBINATORIC = (
    *(itertools.product, itertools.permutations),
    *(itertools.combinations, itertools.combinations_with_replacement),
)


def places_in(value: Any) -> list[Place]:
    """The places in which a mutable object keeps its values."""
    if is_a(value, types.CellType):
        return [cell_place(value)]
    if is_a(value, GrowingList):
        return [DescriptorSlot(value, vars(GrowingList)["parts"], "")]
    if is_a(value, types.FunctionType | types.MethodType):
        return []
    containers = [value] if is_a(value, MUTABLE) else []
    slots = (
        x for kind in type(value).__mro__ if "__slots__" in vars(kind) for x in vars(kind).values()
    )
    return [
        *(ContainerContents(x, "") for x in (*containers, *tables_of(value)[:1])),
        *(DescriptorSlot(value, x, "") for x in slots if is_a(x, types.MemberDescriptorType)),
    ]


@dataclass
class Snapshot:
    variables: dict[Place, Any]
    changed: dict[Place, Any]
    """The places of objects older than the run that differ from how the run found them."""
    originals: dict[Place, Any]
    held: list[Any]
    """What the frames and objects refer to that cannot be assigned to."""
    contents: dict[int, tuple[Any, Contents]]
    """By `id`, each mutable object that the run made and can reach."""
    positions: dict[int, tuple[Any, Any]]
    """By `id`, each iterator with how far it has advanced, which cannot be undone."""

    @staticmethod
    def take(heap: Heap, variables: Iterable[Place], held: Sequence[Any]) -> "Snapshot":
        originals = heap.effects()
        changed = {place: place.get() for place in (*originals, *heap.given)}
        taken = Snapshot({x: x.get() for x in variables}, changed, originals, [*held], {}, {})
        own = {id(place.owner) for place in taken.variables}
        pending, seen = [*taken.variables.values(), *changed.values(), *held], {}
        for value in pending:
            if id(value) in seen or id(value) in own or _is_opaque(value, heap):
                continue
            seen[id(value)] = value
            if is_a(value, tuple):
                pending += tuple.__iter__(value)
            elif places := places_in(value):
                contents = tuple(place.get() for place in places)
                taken.contents[id(value)] = value, contents
                pending += contents
            else:
                inner = _referents(value)
                pending += inner
                taken.held += (x for x in inner if id(x) not in own and not _is_opaque(x, heap))
            if is_a(value, collections.abc.Iterator) and not places_in(value):
                taken.positions[id(value)] = value, _position(value)
        return taken

    def equals(self, other: "Snapshot") -> bool:
        def values(x: Snapshot) -> tuple[Any, ...]:
            return (*x.variables.values(), *x.changed.values(), *x.contents.values())

        return is_unchanged(values(self), values(other))

    def has_advanced_iterator(self) -> bool:
        return any(_position(iterator) != then for iterator, then in self.positions.values())

    @unobserved
    def restore(self, heap: Heap) -> None:
        assignments: dict[Place, Any] = {**heap.effects(), **self.changed, **self.variables}
        for value, contents in self.contents.values():
            assignments.update(zip(places_in(value), contents, strict=True))
        assign(assignments)


def assign(values: Mapping[Place, Any]) -> None:
    for place, value in values.items():
        if not is_unchanged(place.get(), value):
            place.set(value)


def is_unchanged(left: Any, right: Any) -> bool:
    if type(left) is tuple and type(right) is tuple:
        return len(left) == len(right) and all(map(is_unchanged, left, right))
    return is_same(left, right)


def _is_opaque(value: Any, heap: Heap) -> bool:
    """Whether nothing changes in a value, or else the heap records that, or it is the tracer's."""
    if is_a(value, _ATOMS) or is_a(value, torch_compat.Symbolic) or heap.knows(value):
        return True
    module = str(type(value).__module__)
    is_data = is_a(value, (*MUTABLE, tuple, GrowingList)) or torch_compat.is_model_code(module, "")
    return purity.is_trusted(module) and not is_data


def _referents(value: Any) -> list[Any]:
    if is_a(value, types.FunctionType):
        return [
            *(value.__closure__ or ()),
            *(value.__defaults__ or ()),
            *filter(None, [vars(value)]),
        ]
    return gc.get_referents(value)


def _position(iterator: Any) -> Any:
    if is_a(iterator, (itertools.cycle, _TEE)):  # It does not tell, so it may always have advanced.
        return object()
    if is_a(iterator, _COMBINATORIC):  # It keeps its last result.
        return [list(map(id, x)) for x in gc.get_referents(iterator) if type(x) is tuple]
    if is_a(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return frame and (frame.f_lasti, *map(id, frame.f_locals.values()))
    return repr(iterator) if is_a(iterator, itertools.count) else operator.length_hint(iterator, -1)
