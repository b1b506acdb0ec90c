"""How an entry point's Python arguments and results map to flat lists of tensors."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Leaf:
    """The next port. With `scalar`, Python sees a number and the port is a tensor of rank 0."""

    scalar: bool = False
    complex: bool = False
    """Whether Python sees a complex tensor, and the port has a last axis for its two parts."""


@dataclass(frozen=True)
class Fixed:
    """A value that capture froze. As an argument, any other value is an error."""

    value: bool | int | float | str | None


@dataclass(frozen=True)
class Sequence:
    items: tuple["Tree", ...]
    is_list: bool = False


@dataclass(frozen=True)
class Fields:
    """A dict, or an object with named fields: a named tuple, a dataclass, a model's output."""

    items: tuple[tuple[str | int, "Tree"], ...]
    is_tuple: bool = False


Tree: TypeAlias = Leaf | Fixed | Sequence | Fields


@dataclass(frozen=True)
class Convention:
    """The parameters in the order of their ports. The first `positional` need no keyword."""

    parameters: tuple[tuple[str, Tree], ...]
    positional: int
    result: Tree
