"""The Graph: flat, typed SSA over primitives, in which each node knows where it came from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ingot.ir import sizes
from ingot.ir.dtypes import Array, DType, item_size
from ingot.ir.sizes import Shape, Size, Symbol


class InvalidIRError(Exception):
    """An IR breaks one of its own rules. This is a fault in Ingot, never in the user's model."""


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidIRError(problem)


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.numel * item_size(self.dtype)

    @property
    def squeezed(self) -> TensorType:
        """Without its axes of size 1, which change nothing in memory."""
        return TensorType(self.dtype, tuple(size for size in self.shape if size != 1))

    def at_capacity(self, capacities: Mapping[Symbol, Size]) -> TensorType:
        """The largest that it can be, given the capacity of each size from data."""
        largest = (
            sizes.maximum(sizes.upper_bound(size, capacities), 0) if sizes.from_data(size) else size
            for size in self.shape
        )
        return TensorType(self.dtype, tuple(largest))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Origin:
    """The ATen operator that a node came from, and the place in the model that called it."""

    operator: str = ""
    line: str = ""
    """A file's name, without its folder, then a line number and that line's text."""
    module: str = ""
    node: str = ""
    """The name of the call in PyTorch's graph."""

    @property
    def listed(self) -> frozenset[str]:
        """The operator's name in operator lists, as in `aten::add.Tensor`, if it has one."""
        name = self.operator.replace(".", "::", 1).removesuffix(".default")
        return frozenset([name] if "::" in name else [])

    def after(self, message: str) -> str:
        """The message of a check that fails here, and the place."""
        return f"{message}, at {self.line}" if self.line else message

    def __str__(self) -> str:
        return f"{self.operator} at {self.line}" if self.line else self.operator


class Op(ABC):
    """A primitive with its attributes. Subclasses are frozen dataclasses."""

    @property
    def has_effect(self) -> bool:
        """Whether it must run, in program order, even if its results are unused."""
        return False

    @property
    def bodies(self) -> tuple[Graph, ...]:
        """The Graphs that a control-flow node owns."""
        return ()

    def with_bodies(self, bodies: Sequence[Graph]) -> Op:
        return self

    @property
    def defined_sizes(self) -> tuple[Symbol, ...]:
        """The sizes from data to which it gives values, for the nodes after it."""
        return ()

    @abstractmethod
    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        """The type rule. It raises `InvalidIRError` for operands that do not fit."""

    def evaluate(
        self, types: Sequence[TensorType], arrays: Sequence[Array], known: Mapping[Symbol, int]
    ) -> Array | None:
        """The result in NumPy, given the operands and the symbols' values; None if NumPy lacks it.

        The result's dtype may be wider than its type says. A bad index raises `IndexError`, a
        division by zero `ZeroDivisionError`, and a failed check `ValueError`.
        """
        return None


@dataclass(eq=False, repr=False)
class Value:
    type: TensorType
    node: Node | None = None
    """What computes it; None for a parameter."""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    def __repr__(self) -> str:
        return f"<{self.type}>"


@dataclass(eq=False, repr=False)
class Node:
    """One use of a primitive. It is not changed once made: passes build new Graphs."""

    op: Op
    inputs: tuple[Value, ...]
    origin: Origin = Origin()
    outputs: tuple[Value, ...] = field(init=False)
    captures: tuple[Value, ...] = field(init=False)
    """The values of enclosing Graphs that its bodies use."""

    def __post_init__(self) -> None:
        types = self.op.result_types(*(value.type for value in self.inputs))
        self.outputs = tuple(Value(result, self) for result in types)
        free = (value for body in self.op.bodies for value in body.free_values())
        self.captures = tuple(dict.fromkeys(free))

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.inputs + self.captures

    @property
    def has_effect(self) -> bool:
        inner = (node for body in self.op.bodies for node in body.nodes)
        return self.op.has_effect or any(node.has_effect for node in inner)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Nodes in an order in which they can run. A body may use the values of enclosing Graphs."""

    params: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    def free_values(self) -> list[Value]:
        defined = {*self.params, *(value for node in self.nodes for value in node.outputs)}
        used = [*(value for node in self.nodes for value in node.reads), *self.results]
        return [value for value in dict.fromkeys(used) if value not in defined]

    @property
    def defined_sizes(self) -> list[Symbol]:
        return [symbol for node in self.nodes for symbol in node.op.defined_sizes]

    def users(self) -> defaultdict[Value, list[Node | None]]:
        """For each value, a node for each time that it is read, and None for each return."""
        users: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.reads:
                users[value].append(node)
        for value in self.results:
            users[value].append(None)
        return users

    def walk(self) -> Iterator[Node]:
        """Every node, those of bodies included."""
        for node in self.nodes:
            yield node
            for body in node.op.bodies:
                yield from body.walk()


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor known at compile time. Weights are the same only if they are one object."""

    name: str
    dtype: DType
    array: Array = field(repr=False)
    role: Literal["parameter", "tensor", ""] = ""
    """What it is, or derives from, in the user's model. Empty for the compiler's own constants."""

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, tuple(self.array.shape))
