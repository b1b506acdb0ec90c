"""Chooses the order in which each value's axes lie, and copies where that order will not do.

A value follows its operands, and a hot kernel's result most of all. So the tensors between two
convolutions stay channels-last, and the permutes around each convolution cost nothing. A `copy`
is always row-major; like any pointwise node, it fuses with what computes its operand.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from ingot.ir import indexing, layout, sizes
from ingot.ir.builder import Builder
from ingot.ir.graph import Graph, Node, Op, Value
from ingot.ir.hot import HotOp
from ingot.ir.layout import Order
from ingot.ir.primitives import (
    COPY,
    Concat,
    Constant,
    Elementwise,
    Full,
    Gather,
    Iota,
    Primitive,
    Reduce,
    View,
)
from ingot.ir.program import Program
from ingot.ir.sizes import Shape, Size
from ingot.passes.graph.repeats import varying_axes, without_repeats
from ingot.passes.graph.rewrite import rewrite

_FEWEST_IN_PLANES = 1 << 13
"""Planes may take one more kernel, which a smaller tensor does not repay."""


class _Strength(IntEnum):
    NONE = 0
    MEMORY = 1
    PLANES = 2
    HOT_KERNEL = 3


@dataclass(frozen=True)
class _Preference:
    order: Order
    strength: _Strength


class Layouts(Mapping[Value, Order]):
    """The order of any value, worked out from the nodes before it when it is first asked for."""

    def __init__(self) -> None:
        self._known: dict[Value, _Preference] = {}

    def __getitem__(self, value: Value) -> Order:
        pending = [value]
        while pending:
            missing = [x for x in pending[-1].operands if x not in self._known]
            if missing:
                pending += missing
            elif (ready := pending.pop()) not in self._known:
                self._known[ready] = self._prefer(ready)
        return self._known[value].order

    def __iter__(self) -> Iterator[Value]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)

    def _prefer(self, value: Value) -> _Preference:
        plain = layout.row_major(value.shape)
        operands = [self._known[operand] for operand in value.operands]
        match value.op:
            case HotOp():
                return _Preference(plain, _Strength.HOT_KERNEL)
            case Full() | Iota():
                return _Preference(plain, _Strength.NONE)
            case View() if varying_axes(value) != set(plain):
                return _Preference(plain, _Strength.NONE)
            case View():
                return _Preference(self._order_by_stride(value), operands[0].strength)
            case Reduce(axes=reduced):
                kept = [axis for axis in range(value.operands[0].rank) if axis not in reduced]
                order = tuple(kept.index(axis) for axis in operands[0].order if axis in kept)
                return _Preference(order, operands[0].strength)
            case Gather(picks) if operands[0].order != layout.row_major(value.operands[0].shape):
                order = _gathered_order(value.shape, picks, operands[0].order)
                return _Preference(order, operands[0].strength)
            case Elementwise() | Concat() if value.op != COPY:
                leader = max(operands, key=lambda x: (x.strength, len(x.order)))
                if leader.strength is _Strength.NONE and _is_large_grid_of_points(value.shape):
                    return _Preference((plain[-1], *plain[:-1]), _Strength.PLANES)
                added = tuple(axis for axis in plain if axis not in leader.order)
                # Stacking adds an axis, which keeps its place if the others are in theirs.
                in_place = list(leader.order) == sorted(leader.order)
                return _Preference(plain if in_place else added + leader.order, leader.strength)
        return _Preference(plain, _Strength.MEMORY)

    def _order_by_stride(self, view: Value) -> Order:
        address = layout.offset(*layout.beneath(view), self)

        def at(axis: int, steps: int) -> int:
            position = indexing.shifted((0,) * view.rank, axis, steps)
            return sizes.typical(indexing.compose((address,), view.shape, position)[0])

        def stride(axis: int) -> float:
            """Where elements repeat, as in upsampling, it is the mean along the axis."""
            last = max(1, sizes.typical(view.shape[axis]) - 1)
            return abs(at(axis, 1) - at(axis, 0)) or abs(at(axis, last) - at(axis, 0)) / last

        strides = {axis: stride(axis) for axis in layout.row_major(view.shape)}
        irregular = 0 in strides.values()
        return tuple(strides if irregular else sorted(strides, key=lambda axis: -strides[axis]))


def _is_large_grid_of_points(shape: Shape) -> bool:
    """Whether a short axis follows two long ones, as in the differences of all pairs of points.

    What is made of broadcasts alone may lie in any order, and a plane for each coordinate lets
    vectors be stored whole.
    """
    is_long = [layout.is_long(size) for size in shape if size != 1]
    is_large = sizes.typical(sizes.product(shape)) >= _FEWEST_IN_PLANES
    return is_large and is_long[-3:] == [True, True, False]


def _gathered_order(shape: Shape, picks: Sequence[Size | None], source: Order) -> Order:
    """The axes that walk the source keep their order, and the others replace an indexed axis."""
    counters, plain = indexing.axes(shape), layout.row_major(shape)
    walking = {
        at: [axis for axis in plain if counters[axis] in sizes.symbols(pick)]
        for at, pick in enumerate(picks)
        if pick is not None
    }
    others = [axis for axis in plain if not any(axis in axes for axes in walking.values())]
    placed = (axis for at in source for axis in walking.get(at, others))
    return tuple(dict.fromkeys((*placed, *plain)))


def choose_layouts(program: Program) -> Program:
    return program.transform(insert_copies)


def insert_copies(graph: Graph) -> Graph:
    """Copies what hot kernels and control flow cannot read. Rerun it if any layout changes."""
    layouts = Layouts()

    def is_plain_buffer(value: Value) -> bool:
        formula = isinstance(value.op, View | Full | Iota)
        return not formula and layouts[value] == layout.row_major(value.shape)

    @cache
    def readable(builder: Builder, op: HotOp, position: int, value: Value) -> Value:
        place = layout.placement(value, layouts)
        stored = not isinstance(layout.beneath(value)[0].op, Full | Iota)
        if stored and place and op.accepts(position, value.shape, place[1]):
            return value
        if 0 in value.shape:  # The builder would turn any view or copy of it into a `Full`.
            return builder.emit(COPY, value)[0]
        smaller = without_repeats(builder, value, varying_axes(value) | {value.rank - 1})
        repeated = builder.broadcast(builder.apply(COPY, smaller), value.shape)
        place = layout.placement(repeated, layouts)
        fits = place and op.accepts(position, value.shape, place[1])
        return repeated if fits else builder.apply(COPY, value)

    def rule(builder: Builder, node: Node, op: Op, old: Sequence[Value]) -> Sequence[Value] | None:
        if isinstance(op, HotOp):
            inputs = [readable(builder, op, position, x) for position, x in enumerate(old)]
        elif not isinstance(op, Primitive):
            inputs = [x if is_plain_buffer(x) else builder.emit(COPY, x)[0] for x in old]
        else:
            return None
        return builder.emit(op, *inputs)

    def own_buffers(builder: Builder, results: Sequence[Value]) -> list[Value]:
        """Copies results as needed, so that each has a row-major buffer of its own."""
        local = set(builder.nodes)
        owned: dict[Value, None] = {}
        for value in reversed(results):  # New state comes last, and gains most by no copy.
            computed = value.node in local and not isinstance(value.op, Constant)
            if not computed or not is_plain_buffer(value) or value in owned:
                builder.origin = value.node.origin if value.node else builder.origin
                value = builder.emit(COPY, value)[0]
            owned[value] = None
        return list(reversed(owned))

    return rewrite(graph, rule, own_buffers)
