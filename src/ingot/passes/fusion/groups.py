"""A fusion group, which becomes a kernel: the values that it stores, and the order of its loops."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeAlias

from ingot.ir import indexing, sizes
from ingot.ir.graph import Graph, Node, Value
from ingot.ir.indexing import Index
from ingot.ir.layout import Order, Orders, row_major
from ingot.ir.plan import Kernel
from ingot.ir.primitives import Full
from ingot.ir.sizes import Shape, Size, Symbol

Level: TypeAlias = frozenset[Symbol]
"""The counters of the loops that surround a statement."""

MOST_NODES = 96
"""A group of this size inlines no more: register pressure and compile time grow with it."""


class Direction(Enum):
    """How a large reduction walks memory. The two are vectorized along different axes."""

    ALONG_ROWS = auto()
    ACROSS_ROWS = auto()


class GroupKind(Enum):
    OPEN = auto()
    """A loop nest whose loops may be reordered, and which may store further values."""
    CLOSED = auto()
    """A loop nest that stores one value and keeps the order of its loops."""
    EPILOGUE = auto()
    """Runs on the output tiles of a hot kernel, so there are no outer loops to hoist work into."""


@dataclass(frozen=True)
class Access:
    """A place where a kernel needs a value. Without an index, all of it must be in memory."""

    index: Index | None
    share: float = 1.0
    """The part of the surrounding loops in which it is needed; less than 1 in a concatenation."""


@dataclass(eq=False)
class Group:
    place: int
    """The position among the Graph's nodes at which it runs."""
    kind: GroupKind
    domain: Shape
    order: Order
    stores: dict[Value, Index] = field(default_factory=dict)
    nodes: set[Node] = field(default_factory=set)
    staged: dict[Value, tuple[int, ...]] = field(default_factory=dict)
    needed: set[Value] = field(default_factory=set)
    """All operands of its nodes, but for pieces of a concatenation that it never reaches."""
    sources: set[Value] = field(default_factory=set)
    """Some of the tensors that it loads, to tell whether another value shares its traffic."""
    size: int = 0
    direction: Direction | None = None
    """The direction of its large reductions, if it has any."""
    accumulates: bool = False
    _hoisted: set[Level] = field(default_factory=set)
    """Levels that work was hoisted to. Each contains the smaller ones, so one nest has them all."""
    _inner: dict[Symbol, Level] = field(default_factory=dict)
    """The level of the body of each reduction's loop."""

    def __post_init__(self) -> None:
        self.axes = indexing.axes(self.domain)
        self.innermost: Level = frozenset(indexing.binding(self.domain, self.domain))

    def start_accumulating(self) -> None:
        """Fixes the order of its loops, since threads may divide only the outermost."""
        self.accumulates, self.direction = True, Direction.ALONG_ROWS
        for depth in range(1, len(self.axes)):
            self.hoist(self.level(self.axes[:depth]))

    def walks(self, shape: Shape, order: Order) -> bool:
        """Whether its loops pass over such a tensor in the order of memory."""
        if not self.accumulates:
            return (self.domain, self.order) == (shape, order)
        is_as_large = sizes.product(shape) == sizes.product(self.domain)
        return is_as_large and shape[-1:] == self.domain[-1:] and order == row_major(shape)

    def conflicts_with(self, direction: Direction | None) -> bool:
        return {direction, self.direction} == set(Direction)

    def level(self, index: Iterable[Size]) -> Level:
        """The loops that must surround a statement that uses `index`."""
        used = {symbol for part in index for symbol in sizes.symbols(part)}
        nested = (self._inner[symbol] for symbol in used if symbol in self._inner)
        return (self.innermost & used).union(*nested)

    def open_loops(self, around: Level, extents: Mapping[int, Size]) -> dict[int, Size]:
        """Makes counters for the loops of a reduction or a staged row, by axis."""
        counters = {
            axis: sizes.counter(f"r{len(self._inner)}_{axis}", extent)
            for axis, extent in extents.items()
            if extent != 1
        }
        self._inner.update(dict.fromkeys(counters.values(), around.union(counters.values())))
        return {axis: counters.get(axis, 0) for axis in extents}

    def can_hoist(self, level: Level, reorder: bool) -> bool:
        """Whether the loops of `level` can be the outer ones, if need be after reordering."""
        level &= self.innermost
        if level == self.innermost:
            return True
        if self.kind is GroupKind.EPILOGUE:
            return False
        if reorder and self.kind is GroupKind.OPEN:
            return all(level <= other or other <= level for other in self._hoisted)
        return level == {self.axes[axis] for axis in self.nesting()[: len(level)]}

    def hoist(self, level: Level) -> None:
        self._hoisted.add(level & self.innermost)

    def trips(self, level: Level, reorder: bool = False) -> int:
        """How often a statement at `level` runs."""
        loops = level if self.can_hoist(level, reorder) else level | self.innermost
        return math.prod(
            sizes.typical(symbol.extent) for symbol in loops if symbol.extent is not None
        )

    def nesting(self) -> Order:
        def depth(axis: int) -> int:
            return sum(self.axes[axis] not in level for level in self._hoisted)

        return tuple(sorted(self.order, key=depth))

    def finish(self, orders: Orders) -> tuple[Kernel, tuple[Value, ...]]:
        """Builds the Kernel, with a Graph of its own, and lists the values that it reads."""
        inside: dict[Value, Value] = {}
        reads: list[Value] = []
        nodes: list[Node] = []

        # Depth first, so that equal kernels have their nodes in the same order.
        def visit(value: Value) -> Value:
            if value in inside:
                return inside[value]
            if value not in self.needed and value not in self.stores:
                nodes.append(Node(Full(value.type, 0), ()))
            elif (node := value.node) and node in self.nodes:
                nodes.append(Node(node.op, tuple(map(visit, node.inputs)), node.origin))
            else:
                reads.append(value)
                return inside.setdefault(value, Value(value.type))
            return inside.setdefault(value, nodes[-1].output)

        results = tuple(map(visit, self.stores))
        params = tuple(inside[value] for value in reads)
        kernel = Kernel(
            Graph(params, tuple(nodes), results),
            self.domain,
            self.nesting(),
            tuple(self.stores.values()),
            {new: orders[old] for old, new in inside.items()},
            {inside[value]: axes for value, axes in self.staged.items()},
        )
        return kernel, tuple(reads)
