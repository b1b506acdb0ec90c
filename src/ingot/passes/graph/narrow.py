"""Computes only the rows of a product that are read, such as those of a first or a last token.

This pushes slices up through their producers. A backward walk finds, for each value, the one
selection that serves all of its readers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.graph import Graph, Node, Op, Value
from ingot.ir.hot import Attention, Matmul
from ingot.ir.indexing import Index
from ingot.ir.plan import can_fail
from ingot.ir.primitives import Elementwise, Reduce, View
from ingot.ir.program import Program
from ingot.ir.sizes import Shape, Size, Symbol
from ingot.passes.graph.rewrite import rewrite


@dataclass(frozen=True)
class _Selection:
    """Some positions along one axis."""

    axis: int
    count: Size
    position: Size
    """A formula of `_counter(count)`."""

    def applied(self, shape: Shape, index: Index) -> tuple[Shape, Index]:
        """The selected part of the view with this shape and index."""
        smaller = _with(shape, self.axis, self.count)
        at = indexing.axes(smaller)
        (position,) = indexing.compose((self.position,), (self.count,), (at[self.axis],))
        return smaller, indexing.compose(index, shape, _with(at, self.axis, position))


def narrow(program: Program) -> Program:
    return program.transform(_narrow)


def _narrow(graph: Graph) -> Graph:
    selections = _find_selections(graph)

    def rule(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
        own = selections.get(node.outputs[0]) if node.outputs else None
        if isinstance(op, View) and (own or node.inputs[0] in selections):
            shape, index = own.applied(op.shape, op.index) if own else (op.shape, op.index)
            if taken := selections.get(node.inputs[0]):
                index = _with(index, taken.axis, _flattened(shape, index[taken.axis])[1])
            return [builder.view(inputs[0], shape, index)]
        if not own:
            return None
        parts = list(inputs)
        for at, wanted in enumerate(_operand_selections(node, own) or ()):
            if wanted and node.inputs[at] not in selections:
                whole = parts[at].shape
                parts[at] = builder.view(parts[at], *wanted.applied(whole, indexing.axes(whole)))
        return [builder.apply(op, *parts)]

    return rewrite(graph, rule) if selections else graph


def _find_selections(graph: Graph) -> dict[Value, _Selection]:
    after_product: set[Value] = set()
    for node in graph.nodes:
        passes_on = isinstance(node.op, Elementwise | Reduce | View) and not can_fail(node)
        follows = passes_on and not after_product.isdisjoint(node.inputs)
        if follows or isinstance(node.op, Matmul | Attention):
            after_product.add(node.output)
    demands: dict[Value, _Selection | None] = dict.fromkeys(graph.results)
    selections = {}
    for node in reversed(graph.nodes):
        own = demands.get(node.output) if not after_product.isdisjoint(node.outputs) else None
        needs = _operand_selections(node, own)
        if own and needs:
            selections[node.output] = own
        for value, wanted in zip(node.reads, needs or [None] * len(node.reads), strict=True):
            demands[value] = wanted if demands.get(value, wanted) == wanted else None
    return selections


def _operand_selections(node: Node, own: _Selection | None) -> list[_Selection | None] | None:
    """What the node needs of each operand (None is all); None if it cannot be narrowed."""
    match node.op:
        case View(shape, index):
            part = own.applied(shape, index) if own else (shape, index)
            found = _selections_in(node.inputs[0], *part)
            return [min(found, key=lambda x: x[0], default=(0, None))[1]]
        case Elementwise() if own:
            return [own] * len(node.inputs)
        case Reduce(axes=reduced) if own:
            kept = [axis for axis in range(node.inputs[0].rank) if axis not in reduced]
            return [replace(own, axis=kept[own.axis])]
        case Matmul() if own and own.axis == 2:
            return [own, None]
        case Attention(causal=False) if own and own.axis == 1:
            queries, masks = replace(own, axis=2), node.inputs[3:]
            return [queries, None, None, *(queries for _ in masks)]
    return None


def _selections_in(source: Value, shape: Shape, index: Index) -> Iterator[tuple[float, _Selection]]:
    """Yields a selection for each axis of which a view reads at most half, with that share."""
    for axis, (size, position) in enumerate(zip(source.shape, index, strict=True)):
        counted, _ = _flattened(shape, position)
        count = sizes.product(counted)
        share = sizes.typical(count) / max(1, sizes.typical(size))
        if share <= 0.5 and sizes.at_most(count, size):
            at = indexing.unflatten(_counter(count), counted)
            yield share, _Selection(axis, count, indexing.compose((position,), shape, at)[0])


def _flattened(shape: Shape, position: Size) -> tuple[Shape, Size]:
    """`shape` with the axes that `position` ignores set to 1, and the flat index into that."""
    counters, used = indexing.axes(shape), sizes.symbols(position)
    moving = [isinstance(counter, Symbol) and counter in used for counter in counters]
    counted = tuple(size if moves else 1 for size, moves in zip(shape, moving, strict=True))
    return counted, indexing.address(indexing.axes(counted), indexing.dense_strides(counted))


def _counter(count: Size) -> Size:
    return indexing.axes((count,))[0]


def _with(items: tuple[Size, ...], axis: int, item: Size) -> tuple[Size, ...]:
    return (*items[:axis], item, *items[axis + 1 :])
