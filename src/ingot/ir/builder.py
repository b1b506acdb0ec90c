"""Builds Graphs. Views compose as they are made, and empty tensors become `Full` at once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ingot.ir import indexing, sizes
from ingot.ir.control import Loop
from ingot.ir.dtypes import FLOATS, HALVES, INTEGERS, DType, convert
from ingot.ir.functions import COMBINERS, FUNCTIONS, Scalar
from ingot.ir.graph import Graph, Node, Op, Origin, TensorType, Value, Weight, require
from ingot.ir.indexing import Index
from ingot.ir.measuring import Measure, Require
from ingot.ir.primitives import Cast, Concat, Constant, Full, Iota, Pointwise, Reduce, View
from ingot.ir.program import Condition
from ingot.ir.sizes import Shape, Size, Symbol

Operand: TypeAlias = Value | Scalar

MOST_INDEX_ATOMS = 200
"""Chains of reshapes and transposes can grow an index exponentially. Past this, a copy cuts it."""


def representable(value: Scalar, dtype: DType) -> Scalar:
    """`value` as `dtype` holds it: rounded, or wrapped around."""
    if isinstance(value, int) and dtype in INTEGERS:
        source, array = DType.uint64, np.array(value % 2**64, np.uint64)
    else:
        source, array = DType.float64, np.array(value, np.float64)
    wide = DType.float64 if dtype in FLOATS | HALVES else dtype
    result: Scalar = convert(convert(array, source, dtype), dtype, wide).item()
    return result


class Builder:
    """Appends nodes to a Graph. Axes are never negative, and dtypes are never promoted."""

    def __init__(self, outer: Builder | None = None) -> None:
        self.params: list[Value] = []
        self.nodes: list[Node] = []
        self.origin: Origin = outer.origin if outer else Origin()
        self.conditions: list[Condition] = outer.conditions if outer else []
        self._outer = outer
        self._names: Iterator[int] = outer._names if outer else itertools.count()
        self._earlier: dict[Hashable, Node] = {}
        """The nodes that measure or require something, by what that is."""
        self._depth: int = outer._depth + 1 if outer else 0

    def param(self, type: TensorType) -> Value:
        self.params.append(Value(type))
        return self.params[-1]

    def finish(self, results: Sequence[Value]) -> Graph:
        """The Graph, without the nodes that neither its results nor an effect need."""
        needed, kept = set(results), []
        for node in reversed(self.nodes):
            if node.has_effect or not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.reads)
        return Graph(tuple(self.params), tuple(reversed(kept)), tuple(results))

    def emit(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        self.nodes.append(Node(op, inputs, self.origin))
        return self.nodes[-1].outputs

    def apply(self, op: Op, *inputs: Value) -> Value:
        """Adds a primitive that has one result."""
        if isinstance(op, View):
            return self.view(inputs[0], op.shape, op.index)
        (result,) = self.emit(op, *inputs)
        return self.full(result.shape, 0, result.dtype) if 0 in result.shape else result

    def demand(self, margin: Size, text: str) -> None:
        """Adds a run-time guard that `margin` is not negative, unless that can be proved."""
        if sizes.at_most(0, margin):
            return
        if sizes.from_data(margin):
            if not self._recall(margin):
                self.emit(Require(margin, text))
                self._earlier[margin] = self.nodes[-1]
        elif Condition(margin, text) not in self.conditions:
            self.conditions.append(Condition(margin, text))

    def measure(self, count: Value, bound: Size | None, key: Value | None = None) -> Size:
        """Makes a size of an int64 scalar. Calls with one `key` must count the same thing."""
        if not (node := self._recall(key or count)):
            self.emit(Measure(self.new_size(bound)), count)
            node = self._earlier[key or count] = self.nodes[-1]
        assert isinstance(node.op, Measure)
        return node.op.symbol

    def new_size(self, bound: Size | None) -> Symbol:
        """A size from data, which a node has yet to define."""
        return sizes.measured(f"data{next(self._names)}", bound)

    def _recall(self, key: Hashable) -> Node | None:
        """A lowering that declines takes its nodes back, so a remembered one may be gone."""
        if (node := self._earlier.get(key)) and node in self.nodes:
            return node
        return self._outer._recall(key) if self._outer else None

    def demand_equal(self, left: Size, right: Size) -> None:
        if left != right:
            require(not isinstance(left - right, int), f"the sizes {left} and {right} differ")
            self.demand(sizes.minimum(left - right, right - left), f"{left} == {right}")

    def constant(self, weight: Weight) -> Value:
        return self.apply(Constant(weight))

    def full(self, shape: Shape, value: Scalar, dtype: DType) -> Value:
        return self.emit(Full(TensorType(dtype, shape), representable(value, dtype)))[0]

    def iota(self, shape: Shape, formula: Size, dtype: DType = DType.int64) -> Value:
        """A formula of the sizes and of `indexing.axes(shape)`, as a tensor."""
        if isinstance(formula, int):
            return self.full(shape, formula, dtype)
        counted = dtype if dtype in INTEGERS else DType.int64
        return self.cast(self.apply(Iota(TensorType(counted, shape), formula)), dtype)

    def cast(self, source: Value, dtype: DType) -> Value:
        return source if source.dtype is dtype else self.apply(Cast(dtype), source)

    def pointwise(self, name: str, *operands: Operand) -> Value:
        """Applies a function of the table. Operands broadcast, and numbers take their dtype."""
        function = FUNCTIONS[name]
        data = operands[1:] if function.conditional else operands
        dtype = next(x.dtype for x in data if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.full((), x, dtype) for x in operands]
        shape = broadcast_shape(*(value.shape for value in values))
        return self.apply(Pointwise(function), *(self.broadcast(x, shape) for x in values))

    def reduce(
        self, combiner: str, source: Value, axes: Sequence[int], keep_axes: bool = False
    ) -> Value:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
        if not keep_axes:
            shape = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        if 0 in source.shape:
            return self.full(shape, COMBINERS[combiner].identity(source.dtype), source.dtype)
        if any(source.shape[axis] != 1 for axis in axes):
            source = self.apply(Reduce(COMBINERS[combiner], tuple(sorted(axes))), source)
        return self.reshape(source, shape)

    def view(self, source: Value, shape: Shape, index: Index) -> Value:
        """The tensor of `shape` that reads `source` at a formula of `indexing.axes(shape)`."""
        index = tuple(0 if size == 1 else at for size, at in zip(source.shape, index, strict=True))
        match source.op:
            case _ if 0 in shape or 0 in source.shape:
                return self.full(shape, 0, source.dtype)
            case _ if shape == source.shape and index == indexing.axes(shape):
                return source
            case Full(value=value):
                return self.full(shape, value, source.dtype)
            case Iota(formula=formula):
                (moved,) = indexing.compose((formula,), source.shape, index)
                if sizes.complexity(moved) <= MOST_INDEX_ATOMS:
                    return self.iota(shape, moved, source.dtype)
            case View(index=inner):
                composed = indexing.compose(inner, source.shape, index)
                if sum(map(sizes.complexity, composed)) <= MOST_INDEX_ATOMS:
                    return self.view(source.operands[0], shape, composed)
                source = self.pointwise("copy", source)
        return self.emit(View(shape, index), source)[0]

    def reshape(self, source: Value, shape: Shape) -> Value:
        self.demand_equal(source.type.numel, sizes.product(shape))
        if 0 in shape or 0 in source.shape:
            return self.full(shape, 0, source.dtype)
        return self.view(source, shape, indexing.reshaped(source.shape, shape))

    def permute(self, source: Value, order: Sequence[int]) -> Value:
        shape = tuple(source.shape[axis] for axis in order)
        position = dict(zip(order, indexing.axes(shape), strict=True))
        return self.view(source, shape, tuple(position[axis] for axis in range(source.rank)))

    def broadcast(self, source: Value, shape: Shape) -> Value:
        """Repeats the axes of static size 1. The others are guarded to be equal at run time."""
        added = len(shape) - source.rank
        for size, wanted in zip(source.shape, shape[added:], strict=True):
            if size != 1:
                self.demand_equal(size, wanted)
        return self.view(source, shape, indexing.axes(shape)[added:])

    def slice(self, source: Value, axis: int, start: Size, length: Size, step: Size = 1) -> Value:
        shape = (*source.shape[:axis], length, *source.shape[axis + 1 :])
        index = list(indexing.axes(shape))
        index[axis] = start + step * index[axis]
        return self.view(source, shape, tuple(index))

    def select(self, source: Value, axis: int, position: Size) -> Value:
        shape = source.shape[:axis] + source.shape[axis + 1 :]
        index = indexing.axes(shape)
        return self.view(source, shape, (*index[:axis], position, *index[axis:]))

    def concat(self, pieces: Sequence[Value], axis: int) -> Value:
        filled = [piece for piece in pieces if piece.shape[axis] != 0] or [pieces[0]]
        before, after = filled[0].shape[:axis], filled[0].shape[axis + 1 :]
        filled = [self.broadcast(x, (*before, x.shape[axis], *after)) for x in filled]
        return filled[0] if len(filled) == 1 else self.apply(Concat(axis), *filled)

    def pad(self, source: Value, axis: int, before: Size, after: Size, fill: Scalar) -> Value:
        def border(length: Size) -> Value:
            shape = (*source.shape[:axis], length, *source.shape[axis + 1 :])
            return self.full(shape, fill, source.dtype)

        return self.concat([border(before), source, border(after)], axis)

    def loop(
        self,
        count: Size,
        initial: Sequence[Value],
        step: Callable[[Builder, Symbol, Sequence[Value]], Sequence[Value]],
    ) -> tuple[Value, ...]:
        """Adds a `Loop`. `step` builds the body, given its builder, counter and parameters."""
        body = Builder(self)
        counter = sizes.counter(f"step{self._depth}", count)
        results = step(body, counter, [body.param(value.type) for value in initial])
        return self.emit(Loop(counter, body.finish(results)), *initial)

    def body(
        self, params: Sequence[Value], build: Callable[[Builder, Sequence[Value]], Sequence[Value]]
    ) -> Graph:
        """A Graph for a `While` or a `Branch`, with parameters of the types of `params`."""
        inner = Builder(self)
        return inner.finish(build(inner, [inner.param(value.type) for value in params]))


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)
