"""Python's attribute lookup, modelled as reads of the places that it consults."""

import builtins
import itertools
import operator
import types
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ingot import torch_compat
from ingot.capture.python import purity
from ingot.capture.python.heap import Heap
from ingot.capture.python.introspection import defined_name, objects_behind, tables_of
from ingot.capture.python.places import ABSENT, DescriptorSlot, Place, is_a

UNKNOWN: Any = object()
"""A value that only running code would give. As an owner, it stands for any object."""

_EXPOSE_ALL = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")
"""Each of these exposes all the attributes of an object."""


class Lookup:
    """Resolves names and records the reads. `next_attr` is as in `bytecode.NameOperand`."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._searched: defaultdict[str | None, int] = defaultdict(int)
        """By name, how many of the heap's objects have been searched for it."""
        self._fully_read: set[int] = set()
        """The `id` of each object whose attributes have all been read."""
        self._tables: list[tuple[Any, ...]] = []
        """For each of the heap's objects, its attribute dicts and those of its classes."""

    def variable(self, namespace: dict[str, Any], name: str, next_attr: str | None = None) -> Any:
        """Looks up a global or a builtin."""
        for table in (namespace, vars(builtins)):
            value = self._heap.load_name(self._heap.globals(table), name, next_attr)
            if value is not ABSENT:
                return value
        return UNKNOWN

    def attribute(self, owner: Any, name: str, next_attr: str | None = None) -> Any:
        heap = self._heap
        if is_a(owner, weakref.ProxyTypes):
            owner = next(iter(objects_behind(owner)), None)
        if owner is UNKNOWN:
            self._on_any_object(name)
        elif is_a(owner, super):
            bases = owner.__self_class__.__mro__
            self._in_classes(bases[bases.index(owner.__thisclass__) + 1 :], name)
        elif name in _EXPOSE_ALL:
            self.all_attributes(owner)
        else:
            heap.add_if_definition(owner)
            found = self._on_object(owner, name, next_attr)
            is_computed = is_a(type(owner).__getattribute__, types.FunctionType)
            return UNKNOWN if found is ABSENT or is_computed else found
        return UNKNOWN

    def all_attributes(self, owner: Any) -> None:
        """Reads every attribute, for code that computes the names at run time."""
        heap = self._heap
        if owner is UNKNOWN:
            self._on_any_object(None)
            return
        heap.add_if_definition(owner)
        is_trusted = is_a(owner, types.ModuleType) and purity.is_trusted(defined_name(owner))
        if is_trusted or torch_compat.is_operator(owner) or not heap.knows(owner):
            return
        if id(owner) in self._fully_read:
            return
        self._fully_read.add(id(owner))
        names = [name for table in tables_of(owner) for name in table]
        for kind in (owner if is_a(owner, type) else type(owner)).__mro__:
            if not (purity.is_built_in(kind) or kind is nn.Module):
                names += (k for k, x in vars(kind).items() if not is_a(x, types.FunctionType))
        for name in names:
            if is_a(name, str) and not name.startswith("__"):
                self.attribute(owner, name)
        for table in tables_of(owner):
            heap.read_names(table, heap.path_of(owner))

    def all_named(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Reads every name in `code`, which Dynamo will interpret without the observer."""
        for place in (x for name in code.co_freevars for x in self._heap.cells[name]):
            self._heap.load(place)
        for name in code.co_names:
            self.variable(namespace, name)
        for name in code.co_names * 2:  # Twice: a later name may reach an earlier one's owner.
            self._on_any_object(name)

    def store(self, owner: Any, name: str | None) -> None:
        """Records an assignment that is about to happen. `name` is None if unknown."""
        heap = self._heap
        heap.add_if_definition(owner)
        owners = list(heap.objects) if owner is UNKNOWN else [owner]
        places = [x for each in owners if name for x in self._own_places(each, name)]
        heap.store(name, places, is_certain=owner is not UNKNOWN)

    def _on_object(self, owner: Any, name: str, next_attr: str | None) -> Any:
        heap, inherited = self._heap, self._in_classes(type(owner).__mro__, name)
        is_data_descriptor = hasattr(type(inherited), "__set__")
        if is_a(owner, type) and not is_data_descriptor:
            return _unless_descriptor(self._in_classes(owner.__mro__, name, next_attr))
        if is_a(inherited, types.MemberDescriptorType):
            if heap.knows(owner):
                return heap.load(heap.slot(owner, inherited), next_attr)
            return DescriptorSlot(owner, inherited, name).get()
        if heap.knows(owner) and not is_a(owner, Tensor):
            heap.inspected[id(owner)] = owner
        is_method = is_a(owner, Tensor) and inherited is not ABSENT and name not in vars(owner)
        if is_data_descriptor or is_method:
            return UNKNOWN
        tables = tables_of(owner)
        for table in tables if inherited is ABSENT else tables[:1]:
            namespace = heap.namespace(table)
            value = (
                heap.load_name(namespace, name, next_attr) if namespace else table.get(name, ABSENT)
            )
            if value is not ABSENT:
                own = heap.namespace(tables[0])
                for key in torch_compat.MEMBER_TABLES:  # The table itself could be replaced.
                    if own and tables[0].get(key) is table:
                        heap.read(own.place(key))
                return value
        if inherited is ABSENT and is_a(owner, nn.Module) and "__wrapped__" in tables[0]:
            return self.attribute(tables[0]["__wrapped__"], name, next_attr)
        return _unless_descriptor(inherited)

    def _in_classes(self, bases: Sequence[type], name: str, next_attr: str | None = None) -> Any:
        for base in bases:
            if namespace := self._heap.namespace(base):
                value = self._heap.load_name(namespace, name, next_attr)
            elif (value := vars(base).get(name, ABSENT)) is not ABSENT:
                self._heap.check_purity(value)
            if value is not ABSENT:
                return value
        return ABSENT

    def _on_any_object(self, name: str | None) -> None:
        """Reads an attribute of every object not yet searched for it; for None, all attributes."""
        objects = self._heap.objects
        start, self._searched[name] = self._searched[name], len(objects)
        self._tables += (
            () if is_a(x, type) else (*tables_of(x), *map(vars, type(x).__mro__))
            for x in objects[len(self._tables) :]
        )
        for owner, tables in zip(objects[start:], self._tables[start:], strict=True):
            if name is None or name in _EXPOSE_ALL:
                if not is_a(owner, type | Tensor | types.FunctionType):
                    self.all_attributes(owner)
            elif is_a(owner, type):
                if name in vars(owner):
                    self.attribute(owner, name)
            elif any(map(operator.contains, tables, itertools.repeat(name))):
                self.attribute(owner, name)

    def _own_places(self, owner: Any, name: str) -> Iterator[Place]:
        for table in [owner] if is_a(owner, type) else tables_of(owner):
            if namespace := self._heap.namespace(table):
                yield namespace.place(name)
        slot = next((vars(x)[name] for x in type(owner).__mro__ if name in vars(x)), None)
        if is_a(slot, types.MemberDescriptorType) and self._heap.knows(owner):
            yield self._heap.slot(owner, slot)


def _unless_descriptor(value: Any) -> Any:
    return UNKNOWN if hasattr(type(value), "__get__") else value
