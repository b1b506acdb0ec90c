"""Merges common subexpressions and applies identities that hold for every input, NaN included."""

from collections.abc import Sequence

from ingot.ir import indexing, layout, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS, HALVES, INTEGERS, DType
from ingot.ir.graph import Graph, Node, Op, Value
from ingot.ir.hot import Attention
from ingot.ir.primitives import Cast, Concat, Elementwise, Full, Iota, Pointwise, View
from ingot.ir.program import Program
from ingot.ir.sizes import Size
from ingot.passes.graph.repeats import varying_axes, without_repeats
from ingot.passes.graph.rewrite import keep, rewrite


def simplify(program: Program) -> Program:
    return program.transform(lambda graph: _merge_common(rewrite(graph, _simplify_node)))


def _merge_common(graph: Graph) -> Graph:
    seen: dict[tuple[object, ...], Sequence[Value]] = {}

    def merge(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        key = (builder, op, *inputs)
        if node.has_effect or key not in seen:
            seen[key] = keep(builder, op, inputs)
        return seen[key]

    return rewrite(graph, merge)


def _simplify_node(
    builder: Builder, node: Node, op: Op, inputs: Sequence[Value]
) -> Sequence[Value] | None:
    if isinstance(op, Attention):
        masks = [mask for mask in inputs[3:] if not _masks_nothing(mask)]
        return builder.emit(op, inputs[0], *_distinct_heads(builder, inputs[1:3]), *masks)
    if isinstance(op, Concat):
        pieces = _without_cuts(builder, op.axis, inputs)
        return [builder.concat(pieces, op.axis)] if len(pieces) < len(inputs) else None
    if not isinstance(op, Elementwise):
        return None
    if (same := _identity(builder, op, inputs)) is not None:
        return [same]
    # Work on repeated operands is done once, and its result is repeated instead.
    varying = set().union(*map(varying_axes, inputs))
    shape = node.output.shape
    repeated = [size for axis, size in enumerate(shape) if axis not in varying and size != 1]
    if not repeated or (op.has_effect and not all(sizes.at_most(1, size) for size in repeated)):
        return None
    smaller = builder.apply(op, *(without_repeats(builder, value, varying) for value in inputs))
    return [builder.broadcast(smaller, shape)]


def _without_cuts(builder: Builder, axis: int, pieces: Sequence[Value]) -> list[Value]:
    """Makes one view of neighbouring pieces that were cut from one tensor, as by `chunk`."""
    joined = [pieces[0]]
    for piece in pieces[1:]:
        if both := _one_view(builder, axis, joined[-1], piece):
            joined[-1] = both
        else:
            joined.append(piece)
    return joined


def _one_view(builder: Builder, axis: int, first: Value, second: Value) -> Value | None:
    (source, index), (other, next_index) = layout.beneath(first), layout.beneath(second)
    if source is not other:
        return None
    shape = indexing.shifted(second.shape, axis, first.shape[axis])
    longer = indexing.compose(index, first.shape, indexing.axes(shape))
    after = indexing.shifted(indexing.axes(second.shape), axis, first.shape[axis])
    parts = [indexing.compose(longer, shape, at) for at in (indexing.axes(first.shape), after)]
    return builder.view(source, shape, longer) if parts == [index, next_index] else None


def _masks_nothing(mask: Value) -> bool:
    return _number(mask) == (True if mask.dtype is DType.bool else 0)


def _distinct_heads(builder: Builder, tensors: Sequence[Value]) -> Sequence[Value]:
    """Keys and values without the repeats that models make for grouped queries."""

    def repeats(value: Value, times: int) -> bool:
        batch, head, *rest = indexing.axes(value.shape)
        first = (batch, head // times * times, *rest)
        op = value.op
        return isinstance(op, View) and indexing.compose(op.index, op.shape, first) == op.index

    heads = tensors[0].shape[1]
    for times in range(heads, 1, -1) if isinstance(heads, int) else ():
        if heads % times == 0 and all(repeats(value, times) for value in tensors):
            return [builder.slice(value, 1, 0, heads // times, times) for value in tensors]
    return tensors


def _identity(builder: Builder, op: Elementwise, inputs: Sequence[Value]) -> Value | None:
    first, last = inputs[0], inputs[-1]
    if isinstance(op, Cast):
        widened = isinstance(first.op, Cast) and first.dtype in FLOATS and op.dtype in HALVES
        return first.operands[0] if widened and first.operands[0].dtype is op.dtype else None
    if not isinstance(op, Pointwise):
        return None
    name, left, right = op.function.name, _number(first), _number(last)
    if name == "where":
        return None if left is None else inputs[1 if left else 2]
    if name in ("lt", "le"):
        return _decided_comparison(builder, first, last, strict=name == "lt")
    # Adding a float zero is no identity: it turns -0.0 into 0.0.
    neutral = {"mul": 1, "div": 1, "or": 0, "add": 0 if first.dtype in INTEGERS else None}.get(name)
    if name == "and" and first.dtype is DType.bool:
        neutral = 1
    if neutral is not None and right == neutral:
        return first
    return last if neutral is not None and left == neutral and name != "div" else None


def _decided_comparison(builder: Builder, left: Value, right: Value, strict: bool) -> Value | None:
    low, high = _formula(left), _formula(right)
    if low is None or high is None:
        return None
    for outcome, margin in ((True, high - low - strict), (False, low - high - (not strict))):
        if sizes.at_most(0, margin):
            return builder.full(left.shape, outcome, DType.bool)
    return None


def _number(value: Value) -> float | None:
    return value.op.value if isinstance(value.op, Full) else None


def _formula(value: Value) -> Size | None:
    match value.op:
        case Iota(formula=formula) if value.dtype is DType.int64:
            return formula
        case Full(value=int(number)):
            return number
    return None
