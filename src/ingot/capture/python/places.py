"""A place is where a Python object keeps a value: an attribute, a global, a container's items."""

import contextlib
import copy
import enum
import itertools
import types
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from ingot import torch_compat


class Absent(enum.Enum):
    ABSENT = "absent"


ABSENT = Absent.ABSENT
"""What a place holds if it has not been set."""

PLAIN = (
    *(bool, int, float, complex, str, bytes, types.NoneType, types.EllipsisType, range, enum.Enum),
    *(np.generic, torch.dtype, torch.device, torch.layout, torch.memory_format),
)
"""The immutable types, which are compared by value and not by identity."""

MUTABLE = (OrderedDict, dict, list, deque, set, bytearray, np.ndarray, ContextVar)
"""The types that have `ContainerContents`. A subclass comes before its base."""
_CELL = vars(types.CellType)["cell_contents"]


def is_a(value: object, kinds: Any) -> bool:
    """Like `isinstance`, but never runs the object's own code, such as a `__class__` property."""
    return issubclass(type(value), kinds)


def is_same(left: Any, right: Any) -> bool:
    """Whether two values are indistinguishable, except by `is` on immutable values."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if type(left) in (tuple, torch.Size):
        return len(left) == len(right) and all(map(is_same, left, right))
    if type(left) in (int, str, bytes):
        return bool(left == right)
    # By `repr`, so that 0.0 differs from -0.0, as in PyTorch, and NaN equals itself.
    return is_a(left, PLAIN) and repr(left) == repr(right)


class Place(ABC):
    """Two places are equal if they are the same key of the same object."""

    def __init__(self, owner: Any, key: Any, path: str) -> None:
        self.owner, self.key, self.path = owner, key, path

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Place) or type(other) is not type(self):
            return False
        return other.owner is self.owner and bool(other.key == self.key)

    def __hash__(self) -> int:
        return hash((id(self.owner), self.key))

    def __repr__(self) -> str:
        return self.path

    def renamed(self, path: str) -> "Place":
        place = copy.copy(self)
        place.path = path
        return place

    @abstractmethod
    def get(self) -> Any: ...

    @abstractmethod
    def set(self, value: Any) -> None: ...

    def holds(self, value: Any) -> bool:
        return is_same(self.get(), value)


class Item(Place):
    """An entry of a dict that serves as a namespace: an attribute, a parameter or a global."""

    def get(self) -> Any:
        return dict.get(self.owner, self.key, ABSENT)

    def set(self, value: Any) -> None:
        if value is ABSENT:
            self.owner.pop(self.key, None)
        else:
            self.owner[self.key] = value


class ClassItem(Place):
    """An attribute that a class itself defines."""

    def get(self) -> Any:
        return vars(self.owner).get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if value is not ABSENT:
            type.__setattr__(self.owner, self.key, value)
        elif self.key in vars(self.owner):
            type.__delattr__(self.owner, self.key)


class DescriptorSlot(Place):
    """An attribute stored in C, as for `__slots__` or a cell. The key is its descriptor."""

    def get(self) -> Any:
        try:
            return self.key.__get__(self.owner)
        except (AttributeError, ValueError):
            return ABSENT

    def set(self, value: Any) -> None:
        if value is not ABSENT:
            self.key.__set__(self.owner, value)
        elif self.get() is not ABSENT:
            self.key.__delete__(self.owner)


def cell_place(cell: types.CellType, name: str = "") -> Place:
    return DescriptorSlot(cell, _CELL, name)


class Gradient(Place):
    """The `.grad` of a tensor."""

    def __init__(self, owner: Any, path: str, key: Any = "grad") -> None:
        super().__init__(owner, key, path)

    @property
    def tensor(self) -> Any:
        return self.owner

    def get(self) -> Any:
        return torch_compat.gradient_of(self.tensor)

    def set(self, value: Any) -> None:
        torch_compat.set_gradient(self.tensor, value)


class ContainerContents(Place):
    """All the items of a mutable container, as a tuple. A dict's keys and values alternate.

    The key is the built-in base class, through which all access goes, so that a subclass's methods
    never run.
    """

    def __init__(self, owner: Any, path: str) -> None:
        super().__init__(owner, next(kind for kind in MUTABLE if is_a(owner, kind)), path)

    def get(self) -> tuple[Any, ...]:
        owner, kind = self.owner, self.key
        if issubclass(kind, dict):
            return tuple(itertools.chain.from_iterable(kind.items(owner)))
        if kind is np.ndarray:
            return (*owner.shape, np.asarray(owner).tobytes())
        if kind is ContextVar:
            with contextlib.suppress(LookupError):
                return (owner.get(),)
            return ()
        return (bytes(owner),) if kind is bytearray else tuple(kind.__iter__(owner))

    def set(self, value: tuple[Any, ...]) -> None:
        owner, kind = self.owner, self.key
        if kind is np.ndarray:
            owner[...] = np.frombuffer(value[-1], owner.dtype).reshape(owner.shape)
        elif kind is ContextVar:
            for only in value:  # Without its token, a variable cannot be unset.
                owner.set(only)
        elif kind is bytearray:
            owner[:] = value[0]
        elif issubclass(kind, dict):
            if not is_same(self.get()[::2], value[::2]):  # Otherwise a loop over it may go on.
                kind.clear(owner)
            for key, item in zip(value[::2], value[1::2], strict=True):
                kind.__setitem__(owner, key, item)
        else:
            kind.clear(owner)
            (kind.update if kind is set else kind.extend)(owner, value)

    def labels(self, contents: tuple[Any, ...]) -> list[str]:
        """For each item, the suffix that extends the container's path to it."""
        if issubclass(self.key, dict):
            keys = enumerate(contents[::2])
            return [x for at, key in keys for x in (f".keys()[{at}]", _label(at, key))]
        return [f"[{position}]" for position in range(len(contents))]


class MemberNames(Place):
    """The ordered names in a dict or a class. They change only through their `Item` places."""

    def __init__(self, owner: Any, path: str) -> None:
        super().__init__(owner, None, path)

    def get(self) -> tuple[str, ...]:
        return tuple(vars(self.owner) if is_a(self.owner, type) else self.owner)

    def set(self, value: Any) -> None:
        raise AssertionError("names change with their items")


def _label(position: int, key: Any) -> str:
    parts = tuple.__iter__(key) if is_a(key, tuple) else [key]
    return f"[{key!r}]" if all(is_a(x, PLAIN) for x in parts) else f".values()[{position}]"
