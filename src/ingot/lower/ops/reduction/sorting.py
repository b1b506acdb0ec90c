"""Sorting and searching. Every sort is stable, and NaN is larger than any number."""

from collections.abc import Sequence

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS, DType
from ingot.ir.graph import Value
from ingot.ir.primitives import Argsort, Bitcast
from ingot.ir.sizes import Size, Symbol
from ingot.lower.lowering import Context, RefusedError
from ingot.lower.ops.common import Argument, axis_of, demand_at_most, finish, operand, table
from ingot.lower.ops.elementwise.promotion import common_dtype
from ingot.lower.ops.indexing.gathering import IndexedElements, elements, with_an_axis
from ingot.lower.ops.terms import Term, where

_SAME_WIDTH = {
    DType.float32: (DType.int32, 2**31 - 1),
    DType.float64: (DType.int64, 2**63 - 1),
}
"""The integers that hold the bits of each float, and the largest of them."""


def _keys(x: Term) -> Term:
    """int64 in the order of `x`. The two zeros are equal, and so are all NaNs."""
    if x.dtype is DType.uint64:
        return x.cast(DType.int64).map("xor", -(2**63))
    if x.dtype not in FLOATS:
        return x.cast(DType.int64)
    integer, largest = _SAME_WIDTH[x.dtype]
    magnitude = Term(x.builder, x.builder.apply(Bitcast(integer), abs(x).value))
    return where(x.is_nan(), largest, where(x < 0, -magnitude, magnitude)).cast(DType.int64)


def _sorted(
    context: Context, source: Value, dim: int, descending: bool, count: Size | None = None
) -> Sequence[Value]:
    """The first `count` elements of each row in sorted order, or all, and their positions."""
    builder, rows = context.builder, with_an_axis(context.builder, source)
    axis = axis_of(dim, rows.rank)
    count = rows.shape[axis] if count is None else count
    demand_at_most(builder, count, rows.shape[axis], "topk takes no more than there is")
    keys = _keys(operand(context, rows, rows.dtype))
    order = builder.apply(Argsort(axis, count), (~keys if descending else keys).value)
    values = elements(builder, rows, axis, order).read(builder, rows)
    return [builder.reshape(x, context.result.shape) for x in (values, order)]


def _sort(
    context: Context, source: Value, dim: int, descending: bool, **_: object
) -> Sequence[Value]:
    return _sorted(context, source, dim, descending)


def _topk(
    context: Context, source: Value, count: Size, dim: int, largest: bool, _: bool
) -> Sequence[Value]:
    return _sorted(context, source, dim, largest, count)


def _bit_length(size: Size) -> Size:
    most = int(sizes.bounds(size)[1]).bit_length()
    return sizes.total(sizes.minimum(size // 2**bit, 1) for bit in range(most))


def _bisect(rows: Value, sought: Term, right: bool) -> Term:
    """Where each of `sought` belongs in its row. It probes what eager does, sorted or not."""
    builder, length = sought.builder, rows.shape[-1]
    for size, wanted in zip(rows.shape[:-1], sought.shape, strict=False):
        builder.demand_equal(size, wanted)
    picks = (*indexing.axes(sought.shape)[: rows.rank - 1], None)

    def halve(body: Builder, _: Symbol, bounds: Sequence[Value]) -> Sequence[Value]:
        low, high = (Term(body, bound) for bound in bounds)
        middle = (low + high).map("shift_right", 1)
        at = middle.clamp(high=length - 1).value
        probe, target = Term(body, IndexedElements(picks, (at,)).read(body, rows)), sought.value
        stops = probe > Term(body, target) if right else probe >= Term(body, target)
        below = stops | (high <= low)
        return where(below, low, middle + 1).value, where(below, middle, high).value

    bounds = [builder.iota(sought.shape, end) for end in (0, length)]
    found = bounds if length == 0 else builder.loop(_bit_length(length), bounds, halve)
    return Term(builder, found[0])


def _searchsorted(
    context: Context,
    rows: Value,
    sought: Argument,
    *,
    right: bool,
    side: str | None,
    sorter: Value | None,
    **_: bool,
) -> Value:
    if side not in (None, "right") and (right or side != "left"):
        raise RefusedError(f"side='{side}' does not go with right={right}; give only one of them")
    builder, dtype = context.builder, common_dtype(rows, sought)
    if sorter and 0 not in sorter.shape:
        rows = elements(builder, rows, -1, sorter).read(builder, rows)
    rows, targets = operand(context, rows, dtype).value, operand(context, sought, dtype)
    return finish(context, _bisect(rows, targets, right or side == "right"))


TABLE = table(
    {
        "sort sort.stable": _sort,
        "topk": _topk,
        "searchsorted.Tensor searchsorted.Scalar": _searchsorted,
    }
)
