"""Finds what a function reaches besides its arguments, so that each call can look there again.

A place is a key in a container: a module's parameter, a global, a cell of a closure, an item of a
list. The container is held directly; that it is still the right one is the place above's concern.
"""

import contextlib
import functools
import gc
import sys
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Container, Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ingot.frontend import torch_private
from ingot.just_in_time.inputs import PLAIN
from ingot.just_in_time.profiling import Profile, is_library_file

_MOST_ITEMS = 4096
"""A larger container is taken for data: of its contents, only tensors and modules are followed."""
_CELL = "cell_contents"
_MISSING = object()
_WINDOWS = (
    property,
    staticmethod,
    classmethod,
    types.BuiltinMethodType,
    types.MappingProxyType,
    MappingView,
)
"""Each only gives access to the objects that it holds."""


@dataclass(frozen=True)
class Place:
    container: Any
    key: Any
    value: Any
    path: str


@dataclass(frozen=True)
class Reach:
    places: list[Place]
    lengths: list[Place]
    """Containers that may be walked, with their lengths as values."""
    tables: list[Place]
    """The attributes of objects, with their names as values. A new one may hide a default."""


class _Attributes:
    """An object's attributes as items, for cells and slots."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name, None)

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self.owner, name, value)


class _Members:
    """A set as a container of one item, which stays the same object while its members do."""

    def __init__(self, owner: set[Any]) -> None:
        self._owner, self._first = owner, frozenset(owner)

    def __getitem__(self, _: object) -> frozenset[Any]:
        return self._first if self._owner == self._first else frozenset(self._owner)

    def __setitem__(self, _: object, members: frozenset[Any]) -> None:
        self._owner &= members
        self._owner |= members


class _InContext:
    """A context variable as a container of one item."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable

    def __getitem__(self, _: object) -> Any:
        try:
            return self._variable.get()
        except LookupError:
            return None


class _HoldsTensor:
    """Says of each item of a container whether it is a tensor, without keeping that alive."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __getitem__(self, key: object) -> bool:
        return isinstance(self._container[key], torch.Tensor)


def tested_tensors(unused: Iterable[Place], names: Container[str]) -> Iterator[Place]:
    """Code that names a tensor, but gives it to no operator, may have asked if there is one."""
    for place in unused:
        if place.key in names or place.key == _CELL:
            yield Place(_HoldsTensor(place.container), place.key, True, place.path)


def _same_plain_value(left: object, right: object) -> bool:
    """PyTorch tells 1 from 1.0 and from True, and 0.0 from -0.0."""
    return type(left) is type(right) and isinstance(left, PLAIN) and repr(left) == repr(right)


def reach(roots: Mapping[str, object], profile: Profile) -> Reach:
    search = _Search(profile)
    search.pending += roots.items()
    search.pending += (x for x in torch_private.GLOBAL_HOOKS.items() if x[0] in profile.names)
    # A function may import a module for itself.
    search.pending += ((x, sys.modules[x]) for x in sorted(profile.user_names) if x in sys.modules)
    for namespace, names in profile.namespaces.values():
        search.add(namespace, sorted(names & namespace.keys()), "{}")
    while search.pending:
        path, value = search.pending.popleft()
        if id(value) not in search.seen and not isinstance(value, (*PLAIN, torch.Tensor)):
            search.seen[id(value)] = value
            search.expand(path, value)
    return Reach(search.places, search.lengths, search.tables)


class _Search:
    def __init__(self, profile: Profile) -> None:
        self.names, self.user_names = profile.names, profile.user_names
        self.places: list[Place] = []
        self.lengths: list[Place] = []
        self.tables: list[Place] = []
        self.pending: deque[tuple[str, Any]] = deque()
        self.seen: dict[int, object] = {}

    def add(self, container: Any, keys: Iterable[Any], spelling: str, prefix: str = "") -> None:
        for key in keys:
            value, path = container[key], prefix + spelling.format(key)
            self.places.append(Place(container, key, value, path))
            self.pending.append((path, value))

    def expand(self, path: str, value: Any) -> None:
        if isinstance(value, dict | list | tuple | deque):
            self._items(value, "[{!r}]", path)
        elif isinstance(value, set) and len(value) <= _MOST_ITEMS:
            self.add(_Members(value), ["members"], "", path)
        if isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # It may be empty.
                    self.add(_Attributes(cell), [_CELL], "", name)
            self.pending += ((path, x) for x in (value.__defaults__, value.__kwdefaults__))
            self._named_by_user(path, value)
        elif isinstance(value, types.MethodType):
            self.pending += (("self", value.__self__), (path, value.__func__))
        elif isinstance(value, _WINDOWS):
            self.pending += ((path, x) for x in gc.get_referents(value))
        elif isinstance(value, weakref.ref):
            self.pending.append((f"{path}()", value()))
        elif isinstance(value, ContextVar):
            self.add(_InContext(value), ["get()"], ".{}", path)
        elif isinstance(value, functools.partial):
            self.pending += ((path, x) for x in (value.func, value.args, value.keywords))
        elif isinstance(value, type):
            for ancestor in filter(_is_users, value.__mro__):
                self._attributes(vars(ancestor), path)
        elif isinstance(value, types.ModuleType):
            if _is_users(value):
                self._attributes(vars(value), path)
        elif hasattr(type(value), "jitted_source"):
            self.pending.append((path, value.jitted_source))
        elif isinstance(value, nn.Module) or _is_users(type(value)) or _is_record(value):
            self._object(path, value)
        else:
            self._named_by_user(path, value)

    def _named_by_user(self, path: str, value: Any) -> None:
        """Of a library's object, such as an optimizer, the rest is that library's own business."""
        attributes = getattr(value, "__dict__", {})
        self.add(attributes, sorted(self.user_names.intersection(attributes)), ".{}", path)
        self.pending.append((path, attributes.get("__wrapped__")))

    def _items(self, container: Any, spelling: str, path: str) -> None:
        keys = list(container) if isinstance(container, dict) else range(len(container))
        if len(keys) > _MOST_ITEMS:
            keys = [key for key in keys if isinstance(container[key], torch.Tensor | nn.Module)]
        self.lengths.append(Place(container, None, len(container), path))
        self.add(container, keys, spelling, path)

    def _object(self, path: str, value: Any) -> None:
        attributes = getattr(value, "__dict__", {})
        self.pending.append((type(value).__name__, type(value)))
        slots = (x for kind in type(value).__mro__ for x in vars(kind).get("__slots__", ()))
        self.add(_Attributes(value), self.names.intersection(slots), ".{}", path)
        self._attributes(attributes, path, tables_stay=isinstance(value, nn.Module))

    def _attributes(
        self, attributes: Mapping[str, Any], path: str, tables_stay: bool = False
    ) -> None:
        """A module never replaces its tables of parameters and hooks, so those need no place."""
        self.tables.append(Place(attributes, None, frozenset(attributes), path))
        for name, value in list(attributes.items()):
            if tables_stay and name in _module_tables():
                if name in self.names or name in ("_parameters", "_buffers", "_modules"):
                    self._items(value, ".{}" if "hook" not in name else f".{name}[{{}}]", path)
            elif name in self.names or isinstance(value, torch.Tensor | nn.Module):
                self.add(attributes, [name], ".{}", path)


@functools.cache
def _module_tables() -> frozenset[str]:
    return frozenset(name for name, x in vars(nn.Module()).items() if isinstance(x, dict))


def _is_record(value: object) -> bool:
    """Whether it is of a standard type that only holds the user's values."""
    is_namespace = type(value).__name__.endswith("Namespace")
    return is_namespace or isinstance(value, ChainMap | UserDict | UserList)


def _is_users(defined: type | types.ModuleType) -> bool:
    module = sys.modules.get(defined.__module__) if isinstance(defined, type) else defined
    if module is None or module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None)
    return file is not None and not is_library_file(file)


def changed(places: Iterable[Place]) -> Iterator[Place]:
    for place in places:
        now = current(place)
        if now is not place.value and not _same_plain_value(now, place.value):
            yield place


def resized(lengths: Iterable[Place]) -> Iterator[Place]:
    return (place for place in lengths if len(place.container) != place.value)


def added(tables: Iterable[Place], names: Container[str]) -> Iterator[str]:
    """The paths of the attributes that are new, and have one of these names."""
    for table in tables:
        new = table.container.keys() - table.value
        yield from (f"{table.path}.{name}" for name in new if name in names)


def current(place: Place) -> Any:
    try:
        return place.container[place.key]
    except (LookupError, ValueError):
        return _MISSING
