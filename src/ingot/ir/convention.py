"""How an entry point's Python arguments and results map to flat lists of tensors."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Leaf:
    """The next port. With `scalar`, Python sees a number and the port is a tensor of rank 0."""

    scalar: bool = False
    complex: bool = False
    """Whether Python sees a complex tensor, and the port has a last axis for its two parts."""
    axes: tuple[int, ...] | None = None
    """If results depend on an argument's strides, it must be dense in this order of its axes."""


@dataclass(frozen=True)
class EnumMember:
    """A member of an enum, as text, so that a file needs none of the user's classes."""

    kind: str
    name: str
    value: str

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{self.kind}.{self.name}: {self.value}>"


def storable(value: Any) -> Any:
    """Describes a member of an enum, and returns anything else as it is."""
    if not isinstance(value, enum.Enum):
        return value
    return EnumMember(type(value).__name__, str(value.name), repr(value.value))


def storable_key(key: Any) -> Any:
    """A member that is an int or a str finds the same item of a dict as its value does."""
    return key if isinstance(key, int | str) else storable(key)


Key: TypeAlias = str | int | EnumMember


@dataclass(frozen=True)
class Fixed:
    """A value that capture froze. As an argument, any other value is an error."""

    value: bool | int | float | str | EnumMember | None


@dataclass(frozen=True)
class Sequence:
    items: tuple["Tree", ...]
    is_list: bool = False
    is_exact: bool = False
    """Whether results depend on whether an argument is a list or a tuple."""


@dataclass(frozen=True)
class Fields:
    """A dict, or an object with named fields: a named tuple, a dataclass, a model's output."""

    items: tuple[tuple[Key, "Tree"], ...]
    is_tuple: bool = False
    is_ordered: bool = False
    """Whether results depend on the order of an argument's keys."""
    kind: str = ""
    """The name of an argument's dataclass or named tuple, whose methods have been traced."""


Tree: TypeAlias = Leaf | Fixed | Sequence | Fields


@dataclass(frozen=True)
class Convention:
    """The parameters in the order of their ports. The first `positional` need no keyword."""

    parameters: tuple[tuple[str, Tree], ...]
    positional: int
    result: Tree
    task: str = ""
    """If set, the entry point is one of those that this task has."""
    ordered: tuple[str, ...] = ()
    """The keyword arguments on whose order results depend."""


def task_among(conventions: Iterable[Convention]) -> str:
    return next((x.task for x in conventions if x.task), "")
