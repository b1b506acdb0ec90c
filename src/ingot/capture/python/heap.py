"""The objects that existed before a run of the model: what it read of them, and what it changed.

An object is *tracked* from when the run first reaches it, which is before the run can change it.
Any untracked object was made by the run itself.
"""

import contextlib
import enum
import functools
import operator
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ingot import torch_compat
from ingot.capture.python import purity
from ingot.capture.python.introspection import (
    CacheMark,
    defined_name,
    is_own_module,
    objects_behind,
    tables_of,
)
from ingot.capture.python.places import (
    ABSENT,
    MUTABLE,
    PLAIN,
    ClassItem,
    ContainerContents,
    DescriptorSlot,
    Gradient,
    Item,
    MemberNames,
    Place,
    cell_place,
    is_a,
    is_same,
)

_FUNCTION_SLOTS = [
    vars(types.FunctionType)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")
]


class Restoring(enum.IntEnum):
    """How much of each real tensor the heap restores."""

    NOTHING, AUTOGRAD, ELEMENTS = range(3)


@dataclass(frozen=True)
class DictSnapshot:
    """A namespace, with the entries that it had when the run first reached it."""

    live: Any
    """A dict, or a class."""
    found: dict[str, Any]
    prefix: str
    is_shared: bool
    """Whether it belongs to a module or a class, so that imports and threads also write to it."""

    def place(self, name: str) -> Place:
        kind = ClassItem if is_a(self.live, type) else Item
        return kind(self.live, name, f"{self.prefix}{name}")

    def is_intact(self, now: Mapping[str, Any]) -> bool:
        """A quick test, which may miss that a namespace has equal values."""
        found = self.found
        return list(now) == list(found) and all(map(operator.is_, now.values(), found.values()))


class Heap:
    def __init__(
        self,
        check_purity: Callable[[Any], None],
        current_line: Callable[[], Any],
        given: Collection[Place],
        restores: Restoring,
    ) -> None:
        """`check_purity` is called on each object before the run can use it.

        The `given` places hold values that the caller installed for this run, which are not
        tracked.
        """
        self.reads: dict[Place, Any] = {}
        """The places that the run may have depended on, with the line that first read each."""
        self.overwritten: dict[Place, bool] = {}
        """The places that the run may have assigned, even their old value; True if certain."""
        self.holders: defaultdict[int, dict[Place, None]] = defaultdict(dict)
        """By the `id` of a tensor or other mutable object, the places where the run found it."""
        self.held_immutably: set[tuple[int, Place | None]] = set()
        """The `id` of each object in a tuple or a `partial`, with the place of that container."""
        self.tensors: dict[int, Tensor] = {}
        self.objects: list[Any] = []
        """Every object that an operand of unknown origin may be."""
        self.inspected: dict[int, Any] = {}
        """The objects whose classes and attribute tables the reads rely on."""
        self.cells: defaultdict[str, list[Place]] = defaultdict(list)
        """The closure cells of the functions that have been entered, by variable name."""
        self.caches: list[CacheMark] = []
        self.check_purity, self._line, self.given = check_purity, current_line, given
        self._paths: dict[int, tuple[Any, str]] = {}
        self._used: set[int] = set()
        self._loaded: set[tuple[int, str, str | None]] = set()
        self._found: dict[Place, Any] = {}
        self._namespaces: dict[int, DictSnapshot] = {}
        self._stored_names: set[str | None] = set()
        self._functions = defaultdict[int, list[tuple[Any, Place | None]]](list)
        """By the `id` of their code, the functions not yet entered, and the place of each."""
        self._restores = restores
        self._undo_log: list[Callable[[], None]] = []
        """Restores tensors and arrays. They may share memory, so the order matters."""

    def knows(self, value: object) -> bool:
        return id(value) in self._paths

    def path_of(self, value: object) -> str:
        return self._paths[id(value)][1]

    def namespace(self, live: object) -> DictSnapshot | None:
        """The snapshot of an attribute dict or a class; None if it is not tracked."""
        return self._namespaces.get(id(live))

    def globals(self, table: dict[str, Any]) -> DictSnapshot:
        return self._add_namespace(table, "", is_shared=True)

    def slot(self, owner: object, descriptor: Any) -> Place:
        return self.add_place(
            DescriptorSlot(owner, descriptor, f"{self.path_of(owner)}.{descriptor.__name__}")
        )

    def add_if_definition(self, value: object) -> None:
        """Tracks a class or a Python module. The run is never taken to have made one."""
        if is_a(value, type | types.ModuleType):
            self._add(value, defined_name(value))

    def use(self, value: Any, path: str, holder: Place | None = None) -> None:
        """Tracks an object that the run may use in any way, and everything that it contains."""
        if value is ABSENT or (is_a(value, PLAIN) and not type(value).__dictoffset__):
            return
        self._add(value, path, holder)
        is_new = id(value) not in self._used
        self._used.add(id(value))
        if is_new or callable(value):  # What a function may do depends on how it is called.
            self.check_purity(value)
        if not is_new and not is_a(value, tuple):
            return
        if value is sys.modules:
            self.objects += filter(is_own_module, list(value.values()))
        elif is_a(value, types.ModuleType):
            self.objects.append(value)
        elif is_a(value, MUTABLE):
            self._use_contents(value)
        else:
            is_tuple = is_a(value, tuple)
            held = tuple.__iter__(value) if is_tuple else objects_behind(value)
            for at, inner in enumerate(held):
                if (id(inner), holder) not in self.held_immutably:
                    self.held_immutably.add((id(inner), holder))
                    inner_path = f"{path}[{at}]" if is_tuple else path
                    self.use(inner, inner_path, holder if is_tuple else None)

    def read(self, place: Place) -> bool:
        """Records a read, unless the run replaced the value. Returns whether to track the value."""
        if not isinstance(place, ContainerContents) and not place.holds(self._found_in(place)):
            return False
        if place not in self.reads:
            self.reads[place] = self._line()
        return place not in self.given

    def read_names(self, table: dict[str, Any], path: str) -> DictSnapshot:
        self.reads.setdefault(MemberNames(table, path), None)
        return self._add_namespace(table, f"{path}.", is_shared=False)

    def load(self, place: Place, next_attr: str | None = None) -> Any:
        """Reads a place and tracks its value: shallowly, if `next_attr` shows that to be enough."""
        value = place.get()
        if isinstance(place, ContainerContents):
            self._use_contents(place.owner)  # It may by now hold objects that the run has made.
        elif self.read(place):
            is_appended_to = next_attr in ("append", "extend") and _only_grows(value)
            is_module_access = next_attr is not None and is_a(value, types.ModuleType)
            if is_appended_to or is_module_access:
                self._add(value, place.path, place)
            else:
                self.use(value, place.path, place)
        return value

    def load_name(self, namespace: DictSnapshot, name: str, next_attr: str | None) -> Any:
        """Like `load`, with a fast path for the common case of a name that was loaded before."""
        live, key = namespace.live, (id(namespace), name, next_attr)
        value = dict.get(live, name, ABSENT) if is_a(live, dict) else vars(live).get(name, ABSENT)
        is_unchanged = value is namespace.found.get(name, ABSENT)
        if not (is_unchanged and key in self._loaded):
            self.load(place := namespace.place(name), next_attr)
            if is_unchanged and place not in self.given:
                self._loaded.add(key)
        elif callable(value):
            self.check_purity(value)
        return value

    def store(self, name: str | None, places: Iterable[Place], is_certain: bool) -> None:
        """Records that one of `places` is about to be assigned. `name` is None if unknown."""
        self._stored_names.add(name)
        for place in places:
            if is_certain or self._found_in(place) is not ABSENT:
                self.overwritten[place] = is_certain or self.overwritten.get(place, False)

    def enter(self, code: types.CodeType) -> None:
        """Tracks the defaults and closures of the functions with this code, as one is entered."""
        waiting = self._functions.get(id(code))
        while waiting:
            function, holder = waiting.pop()
            if holder:
                self.read(holder)
            # A reloader may edit the user's functions in place, but not those of a trusted package.
            is_fixed = purity.is_trusted(str(function.__globals__.get("__name__")))
            for descriptor in () if is_fixed else _FUNCTION_SLOTS:
                self.load(self.slot(function, descriptor))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if (place := cell_place(cell, name)) not in self._found:
                    self.cells[name].append(self.add_place(place))

    def functions(self) -> list[types.FunctionType]:
        return [x for x, _ in self._paths.values() if is_a(x, types.FunctionType)]

    def has_function(self, code: types.CodeType) -> bool:
        return id(code) in self._functions

    def unentered_functions(self, code: types.CodeType | None = None) -> list[types.FunctionType]:
        """The functions, of `code` if given, that the run has reached but not entered."""
        waiting = [self._functions.get(id(code), [])] if code else self._functions.values()
        return [function for each in waiting for function, _ in each if id(function) in self._used]

    def changes(self) -> dict[Place, Any]:
        """The places whose values have changed, with their original values."""
        changed = {place: found for place, found in self._found.items() if not place.holds(found)}
        for namespace in self._namespaces.values():
            is_class = is_a(namespace.live, type)
            if namespace.is_intact(vars(namespace.live) if is_class else namespace.live):
                continue
            if is_class and purity.is_trusted(str(namespace.live.__module__)):
                continue  # Tracers patch such classes for a while.
            now = vars(namespace.live) if is_class else namespace.live
            for name in {**namespace.found, **now}:
                found = namespace.found.get(name, ABSENT)
                is_by_this_run = not namespace.is_shared or self._stored_names & {name, None}
                if is_by_this_run and not is_same(now.get(name, ABSENT), found):
                    changed[namespace.place(name)] = found
        return changed

    def effects(self) -> dict[Place, Any]:
        """The changes, less those by which a package merely adapts to the tracer's tensors."""

        def is_incidental(place: Place, found: Any) -> bool:
            new_keys = place.get()[len(found) :: 2] if place.key is dict else ()
            is_type_cache = bool(new_keys) and all(map(torch_compat.is_fake_class, new_keys))
            return is_type_cache or place.key in torch_compat.DERIVED_ATTRIBUTES

        return {k: found for k, found in self.changes().items() if not is_incidental(k, found)}

    def undo_with(self, undo: Callable[[], None]) -> None:
        """Registers a function for `restore` to call."""
        self._undo_log.append(undo)

    def restore(self) -> None:
        """Restores everything to how it was found, including the order of attributes."""
        changes = self.changes()
        for place, found in changes.items():
            place.set(found)
        for table in {id(x.owner): x.owner for x in changes if isinstance(x, Item)}.values():
            namespace = self._namespaces[id(table)]
            if not namespace.is_shared and list(table) != list(namespace.found):
                table.update({name: table.pop(name) for name in namespace.found})
        with contextlib.ExitStack() as undos:  # If one fails, the others still run.
            for undo in self._undo_log:
                undos.callback(undo)
        for cache in self.caches:
            cache.forget_later_results()

    def _restore_place(self, place: Place) -> None:
        if not place.holds(self._found[place]):
            place.set(self._found[place])

    def _found_in(self, place: Place) -> Any:
        if isinstance(place, Item | ClassItem):
            return self._namespaces[id(place.owner)].found.get(place.key, ABSENT)
        return self._found[place]

    def _use_contents(self, container: Any) -> None:
        place = ContainerContents(container, self.path_of(container))
        if place not in self._found:  # It is a namespace, such as a module's parameters.
            namespace = self.read_names(container, place.path)
            for name in namespace.found:
                self.load(namespace.place(name))
        elif not self.read(place):
            return
        elif place.key is np.ndarray:
            for item in container.flat if container.dtype.hasobject else ():
                self.use(item, f"{place.path}[...]")
                self.held_immutably.add((id(item), place))
        else:
            contents = self._found[place]
            for item, label in zip(contents, place.labels(contents), strict=True):
                self.use(item, place.path + label, place)

    def _add(self, value: Any, path: str, holder: Place | None = None) -> None:
        """Takes a snapshot of an object, but not of the objects that it contains."""
        if holder:
            self.holders[id(value)][holder] = None
        if self.knows(value):
            return
        self._paths[id(value)] = value, path
        if is_a(value, type):
            self._add_class(value)
            return
        if torch_compat.is_operator(value):
            return  # Its attributes are caches that a tracer fills.
        if is_a(value, Tensor):
            self.tensors[id(value)] = value
            if self._restores:
                mark = torch_compat.TensorMark(value, self._restores is Restoring.ELEMENTS)
                self.undo_with(mark.restore)
        elif is_a(value, types.FunctionType):
            self._functions[id(value.__code__)].append((value, None))
        elif is_a(value, purity.CACHED_FUNCTION):
            self.caches.append(CacheMark(value))
        is_module = is_a(value, types.ModuleType)
        for table in tables_of(value):
            self._add_namespace(table, f"{path}.", is_shared=is_module)
        if is_a(value, MUTABLE) and value is not sys.modules and not self.namespace(value):
            self.add_place(ContainerContents(value, path))
        for kind in type(value).__mro__:
            self._add(kind, defined_name(kind))
            for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
                if is_a(slot, types.MemberDescriptorType):
                    self.slot(value, slot)
        if not is_module:
            self.objects.append(value)
        if not is_a(value, Tensor) and is_own_module(sys.modules.get(type(value).__module__)):
            self.inspected[id(value)] = value  # `isinstance` and operators consult its class.
            self.reads.setdefault(MemberNames(type(value), defined_name(type(value))), None)

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__[1:]:
            self._add(base, defined_name(base))
        self.objects.append(kind)
        if purity.is_built_in(kind):
            return
        namespace = self._add_namespace(kind, f"{defined_name(kind)}.", is_shared=True)
        # Python calls special methods and properties without an instruction that names them.
        for name, member in namespace.found.items():
            inner = objects_behind(member) if is_a(member, purity.WRAPPER_TYPES) else ()
            for function in (x for x in (member, *inner) if is_a(x, types.FunctionType)):
                self._paths.setdefault(id(function), (function, f"{namespace.prefix}{name}"))
                self._functions[id(function.__code__)].append((function, namespace.place(name)))

    def _add_namespace(self, live: Any, prefix: str, is_shared: bool) -> DictSnapshot:
        if id(live) not in self._namespaces:
            found = dict(vars(live)) if is_a(live, type) else dict(dict.items(live))
            self._namespaces[id(live)] = DictSnapshot(live, found, prefix, is_shared)
        return self._namespaces[id(live)]

    def add_place(self, place: Place) -> Place:
        if place not in self._found:
            self._found[place] = place.get()
            if place.key is np.ndarray or type(place) is Gradient:  # A tensor's mark covers it too.
                self.undo_with(functools.partial(self._restore_place, place))
        return place


def _only_grows(value: Any) -> bool:
    return type(value) is list or (type(value) is deque and value.maxlen is None)
