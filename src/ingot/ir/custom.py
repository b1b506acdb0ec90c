"""Calls of the user's own C functions, and the objects that they work on."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ingot.ir.dtypes import DType
from ingot.ir.graph import Op, TensorType, Weight
from ingot.ir.sizes import Size

HANDLE = TensorType(DType.uint64, ())
"""An object, in a Graph, is its address."""


@dataclass(frozen=True)
class Parameter:
    """An argument or a result of a custom operator, for a runtime to check calls against."""

    kind: Literal["tensor", "number", "string", "instance"]
    dtypes: frozenset[DType] = frozenset()
    is_list: bool = False
    is_optional: bool = False
    is_written: bool = False
    is_like_first: bool = False
    """Whether it has the type of the first tensor."""
    owner: "Export | None" = None
    """The class of an instance."""


@dataclass(frozen=True)
class Export:
    """A function or a class in an `ingot.Library`'s C, which generated code may use."""

    name: str
    """As users know it: `namespace::name`."""
    symbol: str = field(repr=False)
    file: str = field(repr=False)
    text: str = field(repr=False)
    """The content of `file`, a whole translation unit."""
    parameters: tuple[Parameter, ...] = field(default=(), repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Instance(Weight):
    """The handle of an object. Each session makes one of its own, from `state`."""

    kind: Export
    state: bytes = field(repr=False)


@dataclass(frozen=True)
class Tensors:
    operands: tuple[int, ...]
    """Positions among the node's inputs followed by its outputs."""


@dataclass(frozen=True)
class Element:
    """An operand of rank 0, which C sees as a number or an object."""

    operand: int


@dataclass(frozen=True)
class Numbers:
    dtype: DType
    values: tuple[Size | float, ...] = field(compare=False)
    values_text: str = field(init=False, repr=False)
    """Compared in place of the values, as for `Full`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "values_text", repr(self.values))


Argument: TypeAlias = Tensors | Element | Numbers | str | None


@dataclass(frozen=True)
class Custom(Op):
    function: Export
    arguments: tuple[Argument, ...]
    """One for each argument of the schema, and then for each result."""
    results: tuple[TensorType, ...]
    copies: tuple[tuple[int, int], ...] = ()
    """Pairs of an input that the function writes to, and the output that it is copied to first."""
    is_ordered: bool = False

    @property
    def has_effect(self) -> bool:
        return self.is_ordered

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.results
