"""Takes a long reduction with few results in two steps, so that threads can share the first."""

from collections.abc import Sequence

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import HALVES
from ingot.ir.graph import Graph, Node, Op, Value
from ingot.ir.layout import LARGE_REDUCTION, row_major, runs_along_rows
from ingot.ir.primitives import Elementwise, Reduce, View
from ingot.ir.program import Program
from ingot.ir.sizes import Size
from ingot.passes.graph.choose_layouts import Layouts
from ingot.passes.graph.rewrite import rewrite

_ENOUGH_ROWS = 4
_ENOUGH_COLUMNS = 128
_TALL = 256
"""From this many rows, each thread should reduce the rows that are in its own cache."""
_FEW_RESULTS = 1 << 14
"""More partial results than this, for each part, would cost more traffic than they save."""
_PARTS = range(32, 1, -1)
_SHORTEST_ACCUMULATED_ROW = 64
_MOST_ACCUMULATED_ROWS = 1024
"""They are added one by one, so with more the rounding errors would show."""


def split_reductions(program: Program) -> Program:
    return program.transform(_split)


def _split(graph: Graph) -> Graph:
    layouts, spread = Layouts(), _spread(graph)
    reductions = ((x.op, x.inputs[0]) for x in graph.nodes if isinstance(x.op, Reduce))
    old_layouts = Layouts()
    by_rows = {x.shape for op, x in reductions if runs_along_rows(op, x, old_layouts)}

    def rule(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
        if not isinstance(op, Reduce) or _elements(source := inputs[0]) < LARGE_REDUCTION:
            return None
        along_rows = runs_along_rows(op, source, layouts)
        results = _elements(node.output)
        is_tall = not along_rows and results <= min(_FEW_RESULTS, _elements(source) // _TALL)
        if results >= (_ENOUGH_ROWS if along_rows else _ENOUGH_COLUMNS) and not is_tall:
            return None
        # A softmax or a norm stays one kernel, which has its row in the cache.
        if along_rows and spread.get(node.output, 0) >= _elements(source):
            return None
        outer, *inner = (x for x in layouts[source] if x in op.axes and source.shape[x] != 1)
        if (parts := _parts(source.shape[outer], alone=not inner)) == 1:
            return None
        before, (size, *after) = source.shape[:outer], source.shape[outer:]
        cut = builder.reshape(source, (*before, parts, size // parts, *after))
        within = [axis + (axis >= outer) for axis in op.axes]
        # A norm's backward sums along its rows and down its columns, and can do both in one pass.
        if is_tall and source.shape in by_rows and _can_accumulate(source, op, parts, layouts):
            kept = tuple(axis for axis in within if cut.shape[axis] != 1)
            partial = builder.apply(Reduce(op.combiner, kept, accumulates=True), cut)
            shape = tuple(size for axis, size in enumerate(cut.shape) if axis not in within)
            partial = builder.reshape(partial, shape)
        else:
            partial = builder.reduce(op.combiner.name, cut, within)
        position = outer - sum(axis < outer for axis in op.axes)
        return [builder.reduce(op.combiner.name, partial, [position])]

    return rewrite(graph, rule)


def _can_accumulate(source: Value, op: Reduce, parts: Size, layouts: Layouts) -> bool:
    """Whether the reduced axes lie outermost, and each part has a fair number of long rows."""
    last = max(op.axes)
    rows, width = (sizes.product(x) for x in (source.shape[: last + 1], source.shape[last + 1 :]))
    are_outermost = all(axis in op.axes or source.shape[axis] == 1 for axis in range(last))
    return (
        are_outermost
        and layouts[source] == row_major(source.shape)
        and source.dtype not in HALVES
        and isinstance(in_part := rows // parts, int)
        and 1 < in_part <= _MOST_ACCUMULATED_ROWS
        and sizes.at_most(_SHORTEST_ACCUMULATED_ROW, width)
    )


def _parts(size: Size, alone: bool) -> Size:
    """Into how many equal parts to cut an axis. `alone` says that no other axis is reduced."""
    if isinstance(size, int) and (alone or size > _PARTS.start):
        return next((parts for parts in _PARTS if size % parts == 0), 1 if alone else size)
    return 1 if alone else size


def _spread(graph: Graph) -> dict[Value, int]:
    """The size of the largest tensor that each value flows into, element by element."""
    spread: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, Elementwise | View):
            reached = max(_elements(node.output), spread.get(node.output, 0))
            spread.update((x, max(reached, spread.get(x, 0))) for x in node.inputs)
    return spread


def _elements(value: Value) -> int:
    return sizes.typical(value.type.numel)
