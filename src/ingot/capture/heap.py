"""The objects that a run of the model found in place: what it read of them, and what it changed.

An object joins the heap when the run first reaches it, which is before the run can change it.
Whatever has not joined was made by the run itself. Nothing here runs an object's own code.
"""

import builtins
import contextlib
import gc
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from ingot.capture import purity
from ingot.capture.places import (
    ABSENT,
    MUTABLE,
    PLAIN,
    ClassItem,
    Contents,
    Item,
    Names,
    Place,
    Slot,
    is_a,
    is_same,
)
from ingot.frontend import torch_private

UNKNOWN: Any = object()
"""The value of an attribute that only running some code would give."""

_CELL = vars(types.CellType)["cell_contents"]
_FUNCTION_SLOTS = [
    vars(types.FunctionType)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")
]


@dataclass(frozen=True)
class _Namespace:
    live: Any
    """A dict, or a class."""
    found: dict[str, Any]
    prefix: str
    is_shared: bool
    """Whether it is a module's or a class's, which imports and other threads also write to."""

    def place(self, name: str) -> Place:
        kind = ClassItem if is_a(self.live, type) else Item
        return kind(self.live, name, f"{self.prefix}{name}")


class Heap:
    def __init__(
        self, judge: Callable[[Any], None], line: Callable[[], Any], given: Collection[Place] = ()
    ) -> None:
        """`judge` sees each object before the run can use it, and `line` tells where that is.

        The `given` places hold what the caller has put there for this run, which does not join.
        """
        self.reads: dict[Place, Any] = {}
        """What the run may have depended on, with the values that it found."""
        self.overwritten: dict[Place, Any] = {}
        """The attributes that it assigned to, if only the value that they had."""
        self.holders: defaultdict[int, dict[Place, None]] = defaultdict(dict)
        """By the identity of a tensor or any other mutable object, where the run found it."""
        self.tensors: dict[int, Tensor] = {}
        self.held_immutably: set[tuple[int, Place | None]] = set()
        """The identity of each that lay in a tuple or the like of a `partial`, and where that did."""
        self.inspected: dict[int, Any] = {}
        """The objects whose classes and attribute tables the reads rely on."""
        self.lines: dict[Place, Any] = {}
        """Where it first read each place."""
        self._judge, self._line, self._given = judge, line, given
        self._paths: dict[int, tuple[Any, str]] = {}
        self._used: set[int] = set()
        self._found: dict[Place, Any] = {}
        self._namespaces: dict[int, _Namespace] = {}
        self._stored_names: set[str | None] = set()
        self._functions: defaultdict[types.CodeType, list[tuple[Any, Place | None]]]
        self._functions = defaultdict(list)
        self._cells: defaultdict[str, list[Place]] = defaultdict(list)
        self._marks: dict[int, Any] = {}
        self._reads_everything = False
        self._caches: list[tuple[Any, int]] = []
        self._candidates: list[Any] = []
        """The objects that an operand of unknown origin may be."""
        self._candidates_asked: defaultdict[str | None, int] = defaultdict(int)

    def knows(self, value: object) -> bool:
        return id(value) in self._paths

    def path_of(self, value: object) -> str:
        return self._paths[id(value)][1]

    def found_in(self, place: Place) -> Any:
        if isinstance(place, Item | ClassItem):
            return self._namespaces[id(place.owner)].found.get(place.key, ABSENT)
        return self._found[place]

    def use(self, value: Any, path: str, holder: Place | None = None) -> None:
        """Takes in an object with which the run may do anything, so with all that it contains."""
        if is_a(value, PLAIN) and not _has_attributes(value):
            return
        self._add(value, path, holder)
        if id(value) in self._used:
            if callable(value):  # What it may do depends on how it is called.
                self._judge(value)
            return
        self._used.add(id(value))
        self._judge(value)
        if self._reads_everything:
            self._read_anywhere(None)
        if value is sys.modules:
            self._candidates += filter(_is_own_module, list(value.values()))
        elif is_a(value, types.ModuleType):
            self._candidates.append(value)
        elif is_a(value, np.ndarray) and not value.dtype.hasobject:
            self._read(Contents(value, path))
        elif is_a(value, MUTABLE):
            place = Contents(value, self.path_of(value))
            if self._read(place):
                contents = self._found[place]
                items = value.flat if is_a(value, np.ndarray) else contents
                for item, label in zip(items, _labels(place, contents), strict=False):
                    self.use(item, place.path + label, place)
        elif is_a(value, tuple):
            for position, item in enumerate(tuple.__iter__(value)):
                self.use(item, f"{path}[{position}]", holder)
                self.held_immutably.add((id(item), holder))
        elif purity.reads_itself_unobserved(value):
            self.read_all(value)
        else:
            for inner in _behind(value):
                self.use(inner, path)
                self.held_immutably.add((id(inner), holder))

    def globals_of(self, frame: types.FrameType) -> dict[str, Any]:
        self._namespace(frame.f_globals, "", is_shared=True)
        return frame.f_globals

    def read_global(self, namespace: dict[str, Any], name: str, taken: str | None) -> Any:
        for table in (namespace, vars(builtins)):
            place = self._namespace(table, "", is_shared=True).place(name)
            if (value := self._load(place, taken)) is not ABSENT:
                return value
        return UNKNOWN

    def read_free(self, name: str, value: object, taken: str | None) -> None:
        """A frame does not show its cells, so this reads each of that name and value."""
        for place in self._cells[name]:
            if place.get() is value:
                self._load(place, taken)

    def read_attribute(self, owner: Any, name: str, taken: str | None = None) -> Any:
        """The attribute, as far as it can be had without running code; or `UNKNOWN`."""
        if owner is UNKNOWN:
            self._read_anywhere(name)
            return UNKNOWN
        if is_a(owner, super):
            bases = owner.__self_class__.__mro__
            self._read_class_attribute(bases[bases.index(owner.__thisclass__) + 1 :], name)
            return UNKNOWN
        if name in ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__"):
            self.read_all(owner)
            return UNKNOWN
        if is_a(owner, type | types.ModuleType):
            self._add(owner, _name(owner))
        inherited = self._read_class_attribute(type(owner).__mro__, name)
        if is_a(owner, type) and not hasattr(type(inherited), "__set__"):
            found = self._read_class_attribute(owner.__mro__, name, taken)
            return UNKNOWN if found is ABSENT or hasattr(type(found), "__get__") else found
        if is_a(inherited, types.MemberDescriptorType):
            if self.knows(owner):
                return _present(self._load(self._slot(owner, inherited), taken))
            return _present(Slot(owner, inherited, name).get())
        self._inspect(owner)
        if hasattr(type(inherited), "__set__") or (is_a(owner, Tensor) and inherited is not ABSENT):
            return UNKNOWN
        tables = tables_of(owner)
        for table, key in zip(tables, (None, *torch_private.MEMBER_TABLES), strict=False):
            if key and inherited is not ABSENT:
                break
            if (namespace := self._namespaces.get(id(table))) is None:
                value = table.get(name, ABSENT)
            elif (value := self._load(namespace.place(name), taken)) is not ABSENT and key:
                self._read(self._namespaces[id(tables[0])].place(key))
            if value is not ABSENT:
                return UNKNOWN if _overrides_lookup(type(owner)) else value
        if inherited is ABSENT and is_a(owner, nn.Module) and "__wrapped__" in tables[0]:
            return self.read_attribute(tables[0]["__wrapped__"], name, taken)
        is_computed = hasattr(type(inherited), "__get__") or _overrides_lookup(type(owner))
        return UNKNOWN if is_computed else _present(inherited)

    def read_all(self, owner: Any) -> None:
        """For code that picks attributes by names that only it knows."""
        if owner is UNKNOWN:
            self._read_anywhere(None)
            return
        if is_a(owner, type | types.ModuleType):
            self._add(owner, _name(owner))
        if not self.knows(owner) or (
            is_a(owner, types.ModuleType) and purity.is_trusted(_name(owner))
        ):
            return
        names = [name for table in tables_of(owner) for name in table]
        for kind in (owner if is_a(owner, type) else type(owner)).__mro__:
            is_data = (x for x, value in vars(kind).items() if not is_a(value, types.FunctionType))
            names += () if purity.is_built_in(kind) or kind is nn.Module else is_data
        for name in names:
            if is_a(name, str) and not name.startswith("__"):
                self.read_attribute(owner, name)
        for table in tables_of(owner):
            self._read_names(table, self.path_of(owner))

    def read_everything(self) -> None:
        """For code that may read any attribute of any object, now or later."""
        self._reads_everything = True
        self._read_anywhere(None)

    def read_unexecuted(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Reads all that some code names, for a tracer that interprets it in place of Python."""
        for name in code.co_freevars:
            for place in self._cells[name]:
                self._load(place, None)
        for name in code.co_names:
            self.read_global(namespace, name, None)
        for name in code.co_names * 2:  # An attribute may lead to an object with an earlier one.
            self._read_anywhere(name)

    def store(self, owner: Any, name: str | None) -> None:
        """Notes an assignment that is about to happen. The name is None if it is unknown."""
        self._stored_names.add(name)
        if is_a(owner, type | types.ModuleType):
            self._add(owner, _name(owner))
        for each in list(self._candidates) if owner is UNKNOWN else [owner]:
            for place in self._own_places(each, name) if name else ():
                if (found := self.found_in(place)) is not ABSENT:
                    self.overwritten.setdefault(place, found)

    def store_global(self, frame: types.FrameType, name: str) -> None:
        self._stored_names.add(name)
        place = self._namespace(frame.f_globals, "", is_shared=True).place(name)
        self.overwritten.setdefault(place, self.found_in(place))

    def enter(self, code: types.CodeType) -> None:
        """Takes in the functions that have this code, as one of them starts."""
        waiting = self._functions.get(code)
        while waiting:
            function, holder = waiting.pop()
            if holder:
                self._read(holder)
            for descriptor in _FUNCTION_SLOTS:
                self._load(self._slot(function, descriptor), None)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                place = Slot(cell, _CELL, name)
                if place not in self._found:
                    self._found[place] = place.get()
                    self._cells[name].append(place)

    def has_function(self, code: types.CodeType) -> bool:
        return code in self._functions

    def has_used(self, code: types.CodeType) -> bool:
        """Whether the run has had a function with this code in hand, and not only its class."""
        return any(id(function) in self._used for function, _ in self._functions.get(code, ()))

    def functions(self) -> list[types.FunctionType]:
        """Those that the run has had in hand, but has not entered."""
        waiting = (x for found in self._functions.values() for x, _ in found)
        return [function for function in waiting if id(function) in self._used]

    def changes(self) -> dict[Place, Any]:
        """The places that hold something else now, with what they held."""
        changed = {place: found for place, found in self._found.items() if not place.holds(found)}
        for namespace in self._namespaces.values():
            now = namespace.live
            if is_a(now, type):
                if purity.is_trusted(now.__module__):  # Tracers patch such classes for a while.
                    continue
                now = vars(now)
            for name in {**namespace.found, **now}:
                found = namespace.found.get(name, ABSENT)
                is_ours = not namespace.is_shared or self._stored_names & {name, None}
                if is_ours and not is_same(now.get(name, ABSENT), found):
                    changed[namespace.place(name)] = found
        return changed

    def restore(self) -> None:
        """Puts everything back as it was found."""
        changes = self.changes()
        for place, found in changes.items():
            place.set(found)
        for table in {id(x.owner): x.owner for x in changes if isinstance(x, Item)}.values():
            namespace = self._namespaces[id(table)]
            if not namespace.is_shared and list(table) != list(namespace.found):
                table.update({name: table.pop(name) for name in namespace.found})

    def hide_writes(self) -> None:
        """A traced write leaves a real tensor's elements alone, but autograd takes note of it."""
        for identity, mark in self._marks.items():
            torch_private.return_to_mark(self.tensors[identity], mark)

    def forget_cached_results(self) -> bool:
        """Empties each `functools.cache` that the run added to, since it may hold fake tensors.

        Tells whether there was one.
        """
        filled = [x for x, misses in self._caches if x.cache_info().misses != misses]
        for function in filled:
            function.cache_clear()
        return bool(filled)

    def _add(self, value: Any, path: str, holder: Place | None = None) -> None:
        """Records an object as it is, without what it contains."""
        if holder:
            self.holders[id(value)][holder] = None
        if self.knows(value):
            return
        self._paths[id(value)] = value, path
        if is_a(value, Tensor):
            self.tensors[id(value)] = value
            self._marks[id(value)] = torch_private.autograd_mark(value)
        if is_a(value, type):
            self._add_class(value)
            return
        if is_a(value, types.FunctionType):
            self._functions[value.__code__].append((value, None))
        elif is_a(value, purity.CACHED_FUNCTION):
            self._caches.append((value, value.cache_info().misses))
        elif (
            is_a(value, MUTABLE) and value is not sys.modules and id(value) not in self._namespaces
        ):
            place = Contents(value, path)
            self._found[place] = place.get()
        is_module = is_a(value, types.ModuleType)
        for table in tables_of(value):
            self._namespace(table, f"{path}.", is_shared=is_module)
        for kind in type(value).__mro__:
            self._add(kind, _name(kind))
            for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
                if is_a(slot, types.MemberDescriptorType):
                    self._slot(value, slot)
        if not is_module:
            self._candidates.append(value)

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__[1:]:
            self._add(base, _name(base))
        self._candidates.append(kind)
        if purity.is_built_in(kind):
            return
        namespace = self._namespace(kind, f"{_name(kind)}.", is_shared=True)
        # Python calls special methods and properties without an instruction that names them.
        for name, member in namespace.found.items():
            for function in (member, *(_behind(member) if is_a(member, purity.WINDOWS) else ())):
                if is_a(function, types.FunctionType):
                    self._paths.setdefault(id(function), (function, f"{namespace.prefix}{name}"))
                    self._functions[function.__code__].append((function, namespace.place(name)))

    def _namespace(self, live: Any, prefix: str, is_shared: bool) -> _Namespace:
        if id(live) not in self._namespaces:
            found = dict(vars(live) if is_a(live, type) else live)
            self._namespaces[id(live)] = _Namespace(live, found, prefix, is_shared)
        return self._namespaces[id(live)]

    def _slot(self, owner: object, descriptor: Any) -> Place:
        place = Slot(owner, descriptor, f"{self.path_of(owner)}.{descriptor.__name__}")
        if place not in self._found:
            self._found[place] = place.get()
        return place

    def _own_places(self, owner: Any, name: str) -> Iterator[Place]:
        for table in [owner] if is_a(owner, type) else tables_of(owner):
            if namespace := self._namespaces.get(id(table)):
                yield namespace.place(name)
        slot = next((vars(x)[name] for x in type(owner).__mro__ if name in vars(x)), None)
        if is_a(slot, types.MemberDescriptorType) and self.knows(owner):
            yield self._slot(owner, slot)

    def _inspect(self, owner: object) -> None:
        if self.knows(owner) and not is_a(owner, Tensor):
            self.inspected[id(owner)] = owner

    def _read(self, place: Place) -> bool:
        """Notes a read, unless the run has replaced the value. Tells if what it found can join."""
        found = self._found.get(place, UNKNOWN)
        if isinstance(place, Contents):
            if found is UNKNOWN:  # It is a namespace, such as a module's parameters.
                namespace = self._read_names(place.owner, place.path)
                for name in namespace.found:
                    self._load(namespace.place(name), None)
                return False
        elif not place.holds(found := self.found_in(place)):
            return False
        if place not in self.reads:
            self.reads[place], self.lines[place] = found, self._line()
        return place not in self._given

    def _read_names(self, table: dict[str, Any], path: str) -> _Namespace:
        namespace = self._namespace(table, f"{path}.", is_shared=False)
        self.reads.setdefault(Names(table, path), tuple(namespace.found))
        return namespace

    def _load(self, place: Place, taken: str | None) -> Any:
        """Reads a place for code that takes just that attribute of the value, or does anything."""
        value = place.get()
        if self._read(place) and value is not ABSENT:
            is_appended_to = taken in ("append", "extend") and _only_grows(value)
            is_looked_into = taken is not None and is_a(value, types.ModuleType)
            if is_appended_to or is_looked_into:
                self._add(value, place.path, place)
            else:
                self.use(value, place.path, place)
        return value

    def _read_class_attribute(
        self, bases: Sequence[type], name: str, taken: str | None = None
    ) -> Any:
        for base in bases:
            if namespace := self._namespaces.get(id(base)):
                value = self._load(namespace.place(name), taken)
            elif (value := vars(base).get(name, ABSENT)) is not ABSENT and _is_code(value):
                self._judge(value)
            if value is not ABSENT:
                return value
        return ABSENT

    def _read_anywhere(self, name: str | None) -> None:
        """Reads an attribute, or all, of each object that an unknown operand may be."""
        start, self._candidates_asked[name] = self._candidates_asked[name], len(self._candidates)
        for owner in self._candidates[start:]:
            if name is None or name == "__dict__":
                if not is_a(owner, type | Tensor | types.FunctionType):
                    self.read_all(owner)
            elif is_a(owner, type):
                if name in vars(owner):
                    self.read_attribute(owner, name)
            elif any(name in x for x in (*tables_of(owner), *map(vars, type(owner).__mro__))):
                self.read_attribute(owner, name)


def _present(value: Any) -> Any:
    return UNKNOWN if value is ABSENT else value


def _only_grows(value: Any) -> bool:
    return type(value) is list or (type(value) is deque and value.maxlen is None)


def _is_code(value: object) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


def _name(defined: Any) -> str:
    return str(defined.__name__ if is_a(defined, type) else vars(defined).get("__name__"))


def _has_attributes(value: object) -> bool:
    return bool(type(value).__dictoffset__) and value is not ABSENT


def tables_of(owner: Any) -> list[dict[str, Any]]:
    """The dicts that hold an object's attributes, in the order in which it searches them."""
    if is_a(owner, type):
        return []
    base: Any = threading.local if is_a(owner, threading.local) else object
    with contextlib.suppress(Exception):  # It has none, or its class has replaced the usual one.
        own = base.__getattribute__(owner, "__dict__")
        if is_a(own, dict):
            names = torch_private.MEMBER_TABLES if is_a(owner, nn.Module) else ()
            return [own, *(own[name] for name in names if is_a(own.get(name), dict))]
    return []


def _overrides_lookup(kind: type) -> bool:
    return is_a(kind.__getattribute__, types.FunctionType)


def _labels(place: Contents, contents: tuple[Any, ...]) -> list[str]:
    is_array = place.key is np.ndarray
    return ["[...]"] * place.owner.size if is_array else place.labels(contents)


def _is_own_module(module: object) -> bool:
    file = vars(module).get("__file__") if is_a(module, types.ModuleType) else None
    return (
        isinstance(file, str) and "-packages" not in file and not purity.is_library(_name(module))
    )


def _behind(value: Any) -> list[Any]:
    """The objects to which one that is written in C, or is trusted, gives access."""
    if is_a(value, purity.WINDOWS):
        return gc.get_referents(value)
    if is_a(value, weakref.ref):
        return [weakref.ref.__call__(value)]
    if is_a(value, types.BuiltinMethodType):
        return (
            [] if value.__module__ or is_a(value.__self__, types.ModuleType) else [value.__self__]
        )
    own = next(iter(tables_of(value)), {})
    return [own["__wrapped__"]] if "__wrapped__" in own else []
