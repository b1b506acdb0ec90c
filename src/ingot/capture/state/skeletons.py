"""Splits the Python state of a model into a skeleton and variables.

The variables are its tensors and the numbers that change from call to call. The skeleton is all the
rest: containers, keys, flags and `None`. A trace is valid for one skeleton and any variables.
"""

import functools
import itertools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn

from ingot import torch_compat
from ingot.capture.python.heap import Heap
from ingot.capture.python.places import MUTABLE, PLAIN, ContainerContents, Place, is_a, is_same
from ingot.errors import UnsupportedError

_CONTAINERS = (list, dict, OrderedDict, defaultdict, deque, set)
_MAX_DEPTH = 32


class UnstorableError(UnsupportedError):
    """A value that the model keeps cannot be state. `at` adds the model's line to the message."""

    def __init__(self, path: str, action: str, remedy: str) -> None:
        super().__init__(f"the model {action}; {remedy}")
        self.path, self.action, self.remedy = path, action, remedy

    def at(self, place: str) -> UnsupportedError:
        return UnsupportedError(f"the model {self.action}{place}; {self.remedy}")


@dataclass(frozen=True)
class Variable:
    index: int


@dataclass(frozen=True, eq=False)
class Invariant:
    """A plain value, or an object that the state only refers to."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Invariant) and is_same(self.value, other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))


@dataclass(frozen=True)
class Container:
    kind: type
    setting: Any
    """A deque's limit, or a defaultdict's factory."""
    items: tuple["Skeleton", ...]

    @functools.cached_property
    def invariants(self) -> tuple[Any, ...]:
        """The value of each item that is invariant. Other items stand for themselves."""
        return tuple(x.value if isinstance(x, Invariant) else x for x in self.items)


@dataclass(frozen=True)
class BackReference:
    """A mutable container that occurred earlier, by its index in order of first occurrence."""

    index: int


Skeleton: TypeAlias = Variable | Invariant | Container | BackReference


@dataclass
class Splitter:
    is_owned: Callable[[Any], bool]
    """Whether a mutable object is part of the state, and not just referred to by it."""
    counters: Collection[str] = ()
    """The paths of the Python numbers that are variables."""
    containers: list[Any] = field(default_factory=list)
    variables: list[Any] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    """The path of each variable."""
    constants: dict[str, Any] = field(default_factory=dict)

    def place(self, place: Place) -> Skeleton:
        if isinstance(place, ContainerContents):
            return self.contents(place.owner, place.path)
        return self.split(place.get(), place.path)

    def contents(self, container: Any, path: str, depth: int = 0) -> Container:
        """Splits a container's items, and returns them as the skeleton of a tuple."""
        items, labels = items_of(container), _labels(container)
        # A tensor as a key, as in an optimizer's state, stands for its identity.
        keys = items[::2] if is_a(container, dict) else ()
        identities = {2 * at for at, key in enumerate(keys) if is_a(key, Tensor)}
        parts = (
            Invariant(x) if at in identities else self.split(x, path + labels[at], depth + 1)
            for at, x in enumerate(items)
        )
        return Container(tuple, None, tuple(parts))

    def split(self, value: Any, path: str, depth: int = 0) -> Skeleton:
        if is_a(value, Tensor):
            earlier = next((at for at, x in enumerate(self.variables) if x is value), None)
            return self._variable(value, path) if earlier is None else Variable(earlier)
        if is_a(value, torch_compat.Symbolic) or (
            type(value) in (int, float, np.float64) and path in self.counters
        ):
            return self._variable(value, path)
        for at, container in enumerate(self.containers):
            if container is value:
                return BackReference(at)
        is_tuple = is_a(value, tuple) and not type(value).__dictoffset__
        if is_a(value, (*PLAIN, type)) or not (is_tuple or self.is_owned(value)):
            self.constants[path] = value
            return Invariant(value)
        if not (is_tuple or can_split(value)) or depth > _MAX_DEPTH:
            action = f"keeps a new {type(value).__name__} in {path}"
            raise UnstorableError(path, action, "that cannot be state, so make it beforehand")
        if not is_tuple:
            self.containers.append(value)
        return Container(type(value), _setting(value), self.contents(value, path, depth).items)

    def _variable(self, value: Any, path: str) -> Variable:
        self.variables.append(value)
        self.paths.append(path)
        return Variable(len(self.variables) - 1)


def join(skeleton: Skeleton, variables: Sequence[Any], containers: list[Any]) -> Any:
    """The inverse of `Splitter.split`. Appends each mutable container it makes to `containers`."""
    if isinstance(skeleton, Variable):
        return variables[skeleton.index]
    if isinstance(skeleton, Invariant):
        return skeleton.value
    if isinstance(skeleton, BackReference):
        return containers[skeleton.index]
    kind: Any = skeleton.kind
    if issubclass(kind, tuple):
        items = [join(x, variables, containers) for x in skeleton.items]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if kind in (deque, defaultdict):
        made = deque[Any](maxlen=skeleton.setting) if kind is deque else kind(skeleton.setting)
    else:
        made = kind() if kind in (*_CONTAINERS, types.SimpleNamespace) else object.__new__(kind)
    containers.append(made)
    refill(made, tuple(join(x, variables, containers) for x in skeleton.items))
    return made


def match(skeleton: Skeleton, value: Any, variables: list[Any], containers: list[Any]) -> bool:
    """Whether a value has this skeleton. Appends what it finds to the lists, as `split` would."""
    if isinstance(skeleton, Variable):
        if skeleton.index < len(variables):
            return variables[skeleton.index] is value
        variables.append(value)
        return True
    if isinstance(skeleton, Invariant):
        return is_same(value, skeleton.value)
    if isinstance(skeleton, BackReference):
        return containers[skeleton.index] is value
    if type(value) is not skeleton.kind or _setting(value) != skeleton.setting:
        return False
    if not isinstance(value, tuple):
        if any(value is x for x in containers):
            return False
        containers.append(value)
    items = items_of(value)
    if len(items) != len(skeleton.items):
        return False
    # This runs on each jitted call, and most items are the very objects that were traced.
    differing = map(operator.is_not, items, skeleton.invariants)
    for at in itertools.compress(itertools.count(), differing):
        if not match(skeleton.items[at], items[at], variables, containers):
            return False
    return True


def can_split(value: Any) -> bool:
    """Whether a value can be split: a mutable container, or an object that is only attributes."""
    kind: Any = type(value)
    if kind in (*_CONTAINERS, types.SimpleNamespace):
        return True
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_ordinary = kind.__new__ is object.__new__ and bool(kind.__dictoffset__) and not has_slots
    return is_ordinary and not callable(value) and not is_a(value, nn.Module)


def items_of(container: Any) -> tuple[Any, ...]:
    if isinstance(container, tuple):
        return container if type(container) is tuple else tuple(tuple.__iter__(container))
    return _contents(container).get()


def refill(container: Any, items: tuple[Any, ...]) -> None:
    _contents(container).set(items)


def owned_by(
    places: Collection[Place], found: Mapping[Place, Any], heaps: Iterable[Heap]
) -> tuple[list[Place], dict[int, Any]]:
    """Returns the outermost places, and the containers that are reachable only through them.

    Those containers are part of the state. Any other object must keep its identity.
    """
    holders: defaultdict[int, set[Place]] = defaultdict(set)
    for heap in heaps:
        for identity, where in heap.holders.items():
            holders[identity].update(where)
    owned: dict[int, Any] = {}
    pending = [found[place] for place in places]
    while pending:
        value = pending.pop()
        if is_a(value, tuple):
            pending += items_of(value)
        elif type(value) is list and value and all(map(_is_trained, value)):
            continue  # An optimizer's parameters must keep their identities.
        elif id(value) not in owned and can_split(value) and len(holders[id(value)]) <= 1:
            owned[id(value)] = value
            pending += items_of(value)
    inner = owners(owned.values())
    return [place for place in places if id(place.owner) not in inner], owned


def _is_trained(value: Any) -> bool:
    return is_a(value, nn.Parameter) or (
        is_a(value, Tensor) and value.requires_grad and value.is_leaf
    )


def owners(containers: Iterable[Any]) -> set[int]:
    """The `id` of each object that owns the places inside these containers."""
    return {id(_contents(container).owner) for container in containers}


def referents(skeletons: Iterable[Skeleton]) -> Iterator[Any]:
    for skeleton in skeletons:
        if isinstance(skeleton, Container):
            yield from referents(skeleton.items)
        elif isinstance(skeleton, Invariant):
            yield skeleton.value


def moves(old: object, new: object) -> bool:
    """Whether a Python number has changed its value, and kept its type."""
    return type(old) in (int, float) and type(new) is type(old) and not is_same(old, new)


def _contents(container: Any) -> ContainerContents:
    return ContainerContents(container if is_a(container, MUTABLE) else vars(container), "")


def _labels(container: Any) -> list[str]:
    items = items_of(container)
    if isinstance(container, tuple):
        return [f"[{position}]" for position in range(len(items))]
    if is_a(container, MUTABLE):
        return _contents(container).labels(items)
    return [x for name in items[::2] for x in (f".{name} by name", f".{name}")]


def _setting(container: Any) -> Any:
    if type(container) is deque:
        return container.maxlen
    return container.default_factory if type(container) is defaultdict else None
